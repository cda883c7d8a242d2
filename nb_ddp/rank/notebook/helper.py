"""What a compiled cell calls for the syntax that is not plain Python."""

import contextlib
import functools
import os
import shlex
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any

import torch

from nb_ddp.compat.adapters.base import mode
from nb_ddp.model import features
from nb_ddp.model.handle import Absent, Outlet
from nb_ddp.rank.notebook import link, scripts
from nb_ddp.rank.notebook.prompts import post_mortem as post_mortem

run_script = scripts.run
trained: list[Any] = []
"""The models that the last cell trained. `%ddp pull` fetches those that no variable holds."""


def feature(name: str) -> Any:
    return features.module(name, "rank")


def has(variable: str) -> bool:
    return variable in vars(sys.modules["__main__"])


def attempt(read: Callable[[], Any]) -> Any:
    """For a handle. These errors are answers, on which `hasattr` and a `for` loop rely."""
    try:
        return read()
    except (AttributeError, LookupError, StopIteration, TypeError) as error:
        kind = next(it for it in type(error).__mro__ if it.__module__ == "builtins")
        return Absent(kind(*error.args))


def call(target: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """For a handle. A model's tensors go to its device, which an ordinary cell cannot name."""
    owner = getattr(target, "__self__", target)
    first = next(owner.parameters(), None) if isinstance(owner, torch.nn.Module) else None

    def placed(value: Any) -> Any:
        return value.to(first.device) if first is not None and torch.is_tensor(value) else value

    if notebook := link.current():
        Outlet.send = functools.partial(notebook.tell, "handle")
    try:
        mode.wants_all_rows = True
        return target(*map(placed, args), **{key: placed(it) for key, it in kwargs.items()})
    finally:
        mode.wants_all_rows = False


@contextlib.contextmanager
def timed() -> Iterator[None]:
    wall, cpu = time.perf_counter(), time.process_time()
    yield
    print(f"CPU time: {time.process_time() - cpu:.3g} s")
    print(f"Wall time: {time.perf_counter() - wall:.3g} s")


def timed_value(function: Any) -> Any:
    with timed():
        return function()


def run_line(line: str, _mentions: object) -> None:
    scripts.run([os.path.expanduser(word) for word in shlex.split(_expanded(line, depth=2))])


def system(command: str, _mentions: object) -> None:
    _run(command)


def getoutput(command: str, _mentions: object) -> Any:
    from IPython.utils.text import SList

    return SList(_run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT).splitlines())


def _expanded(command: str, depth: int) -> str:
    from IPython.utils.text import DollarFormatter

    frame = sys._getframe(depth)
    # As in IPython, a command with an unknown name in it stays as it was typed.
    with contextlib.suppress(Exception):
        command = DollarFormatter().vformat(command, [], {**frame.f_globals, **frame.f_locals})
    return command


def _run(command: str, **streams: Any) -> str:
    command = _expanded(command, depth=3)
    return str(_shell(os.environ.get("SHELL") or "/bin/sh", command, **streams)[1])


def os_system(original: Any, command: Any) -> int:
    """Replaces `os.system`, because the C library's version ignores interrupts while it waits."""
    code, _ = _shell("/bin/sh", command)
    return code << 8 if code >= 0 else -code


@contextlib.contextmanager
def around_shell(wrapper: Callable[..., Any]) -> Iterator[None]:
    """Inside the block, each shell command is run by `wrapper(run, *args, **kwargs)`."""
    global _shell
    try:
        _shell = functools.partial(wrapper, _run_in_shell)
        yield
    finally:
        _shell = _run_in_shell


def _run_in_shell(shell: str, command: Any, **streams: Any) -> tuple[int, str | None]:
    options: dict[str, Any] = {"text": True, "errors": "replace", "process_group": 0, **streams}
    with subprocess.Popen([shell, "-c", command], **options) as child:
        try:
            output, _ = child.communicate()
        except BaseException:
            with contextlib.suppress(OSError):
                os.killpg(child.pid, signal.SIGKILL)
                child.wait()
            raise
    return child.returncode, output


_shell: Callable[..., tuple[int, str | None]] = _run_in_shell
