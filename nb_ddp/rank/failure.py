"""Describes a cell's exception for the kernel."""

import contextlib
import inspect
import re
import sys
import time
import traceback

import torch
from torch.nn.parallel import DistributedDataParallel

from nb_ddp.base import text
from nb_ddp.base.buffers import BufferWriter
from nb_ddp.base.threads import reporting
from nb_ddp.compat.accelerators import runtime
from nb_ddp.compat.internals import modules
from nb_ddp.model.protocol import Failed
from nb_ddp.rank import stacks
from nb_ddp.rank.costs import memory
from nb_ddp.state import pack_copy

_LONGEST_MESSAGE = 20_000
_MOST_CAUSES = 5
_LACKS = re.compile(r"'DistributedDataParallel' object has no attribute '(\w+)'")
_HAS_FORWARD_SYNC = "forward_sync_buffers" in inspect.signature(DistributedDataParallel).parameters


def describe(error: BaseException) -> Failed:
    """Each part of the description may run the user's code and fail.

    Only that part is then lost.
    """
    failed = Failed(time.time(), type(error).__name__, text.error(error), [], [], None, {})
    failed.text = text.message(error)[:_LONGEST_MESSAGE]
    mishaps: list[str] = []
    for add in (_add_text, _add_causes, _add_facts, _add_memory):
        with reporting("description of this error", mishaps.append):
            add(failed, error)
    failed.message += "".join(f"\n({words}.)" for words in mishaps[:1])
    with contextlib.suppress(BaseException):
        # The notebook's exception classes go by name, so that `except` matches in the kernel.
        notebook = vars(sys.modules["__main__"])
        failed.exception = pack_copy("error", error, BufferWriter(inline=True), notebook)
    return failed


def _add_text(failed: Failed, error: BaseException) -> None:
    failed.stack = stacks.of_traceback(error.__traceback__)
    failed.message = _text(error)


def _add_causes(failed: Failed, link: BaseException) -> None:
    while len(failed.causes) < _MOST_CAUSES:
        earlier = link.__cause__ if link.__suppress_context__ else link.__context__
        if earlier is None:
            break
        failed.causes.insert(0, (_text(earlier), stacks.of_traceback(earlier.__traceback__)))
        link = earlier


def _add_memory(failed: Failed, error: BaseException) -> None:
    if isinstance(error, torch.OutOfMemoryError) and runtime.is_started(torch):
        failed.memory = memory.survey(error)


def _text(error: BaseException) -> str:
    message = "".join(traceback.format_exception_only(error)).rstrip().removeprefix("__main__.")
    if len(message) > _LONGEST_MESSAGE:
        return f"{message[:_LONGEST_MESSAGE]} ... ({len(message)} characters)"
    return message


def _add_facts(failed: Failed, error: BaseException) -> None:
    failed.facts["has_forward_sync_buffers"] = _HAS_FORWARD_SYNC
    if isinstance(error, AttributeError) and error.name:
        cls = type(error.obj)
        is_module = inspect.ismodule(error.obj)
        home = (
            (vars(error.obj).get("__name__"), "") if is_module else (cls.__module__, cls.__name__)
        )
        failed.facts["attribute"] = (*home, error.name)
    if isinstance(error, AttributeError) and (found := _LACKS.search(str(error))):
        frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
        held = getattr(frames[-1].f_locals.get("self"), "module", None)
        failed.facts["is_in_module"] = hasattr(held, found[1])
    for frame, _ in traceback.walk_tb(error.__traceback__):
        if names := modules.parameter_names(frame):
            failed.facts["parameters"] = names
