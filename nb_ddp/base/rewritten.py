"""What the user's rewritten code calls. Outside a cell, as in a worker process, it does nothing."""

import builtins
import contextlib
import functools
import os
import re
import sys
import threading
from collections.abc import Callable
from dataclasses import dataclass
from types import FunctionType, SimpleNamespace
from typing import Any, NamedTuple, Protocol

from nb_ddp.base.sources import is_users_module

WRITES = re.compile(r"(?i)write|save(?!_for_)|dump|export")
LOOPS = "__nb_ddp_loops__"
_NOBODY = SimpleNamespace(
    enter=contextlib.nullcontext,
    bounds=lambda *given: given,
    iter=iter,
    over=iter,
    tick=bool,
    is_resuming=bool,
    mark=bool,
)


@dataclass
class Call:
    """A call of a library, which may read or write a file in native code."""

    name: str
    kind: object
    """Is equal for calls from one place in the user's code with equal modes and first words."""
    arguments: dict[int | str, Any]
    """By position or by keyword. A watcher may replace one."""

    @property
    def may_write(self) -> bool:
        return bool(WRITES.search(self.name))


class Watcher(Protocol):
    is_thorough: bool
    """Without it, only calls whose name tells of writing or opening are watched."""

    def begin(self, call: Call) -> None: ...

    def end(self) -> None:
        """Also after a call of which it was not told, and not after one that raised."""


watchers: list[Watcher] = []


class _Cell(NamedTuple):
    thread: tuple[int, int]
    on_definition: Callable[[FunctionType], None]
    on_import: Callable[[dict[str, Any]], None]


_cell: _Cell | None = None


def begin(
    on_definition: Callable[[FunctionType], None], on_import: Callable[[dict[str, Any]], None]
) -> None:
    global _cell
    _cell = _Cell((os.getpid(), threading.get_ident()), on_definition, on_import)


def stop() -> None:
    global _cell
    _cell = None


def _is_watched() -> bool:
    return bool(watchers and _cell and _cell.thread == (os.getpid(), threading.get_ident()))


def _is_a_librarys(function: Any) -> bool:
    holder = getattr(function, "__self__", None)
    module = str(
        getattr(function, "__module__", None)
        or type(function if holder is None else holder).__module__
    )
    package = module.partition(".")[0]
    is_seen_by_python = package in sys.stdlib_module_names and module != "_sqlite3"
    return not (is_seen_by_python or package == "torch" or is_users_module(module))


def prepare(function: Any, /, *args: Any, **kwargs: Any) -> Any:
    """The result is native, so the function still sees the user's frame as its caller."""
    if not callable(function):
        return function
    if _is_watched() and _is_a_librarys(function):
        frame = sys._getframe(1)
        arguments: dict[int | str, Any] = {**dict(enumerate(args)), **kwargs}  # type: ignore[dict-item]
        name = str(getattr(function, "__name__", ""))
        texts = (it[:64].split(maxsplit=1) for it in arguments.values() if type(it) is str)
        options = (it[0] for it in texts if it and (len(it) > 1 or len(it[0]) < 3))
        call = Call(name, (frame.f_code, frame.f_lasti, name, *options), arguments)
        for each in watchers:
            each.begin(call)
        args = tuple(arguments.pop(at) for at in range(len(args)))
        kwargs = {str(key): value for key, value in arguments.items()}
    return functools.partial(function, *args, **kwargs)


def end(result: Any) -> Any:
    for each in watchers if _is_watched() else ():
        each.end()
    return result


def loops() -> Any:
    """What a training loop reports to. After this call, it is also a built-in name."""
    return vars(builtins).setdefault(LOOPS, _NOBODY)


def note(function: FunctionType) -> FunctionType:
    """Decorates each function with rewritten code."""
    if _cell:
        _cell.on_definition(function)
    return function


def imported() -> None:
    if _cell:
        _cell.on_import(sys._getframe(1).f_globals)
