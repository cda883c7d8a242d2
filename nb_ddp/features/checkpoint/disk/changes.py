"""Tells of each file that the cell is about to change."""

import contextlib
import functools
import os
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path, PurePath
from typing import Any, Literal

from nb_ddp.base import workspace
from nb_ddp.base.files import is_path
from nb_ddp.compat import patches
from nb_ddp.compat.patching import Patch, when_imported
from nb_ddp.rank import python_events

Change = Literal["write", "append", "make", "remove"]
"""To make a file, a link or a folder fails if it exists."""
Aside = Callable[[Callable[[], Any]], Any]
"""Does some work in another thread. Under `--auto`, the ranks would open a file together."""
_EVENTS = "open os.remove os.rename os.truncate os.symlink os.mkdir shutil.rmtree"
_NATIVE = patches.SAVE, patches.TENSORS_WRITE, *patches.NATIVE_WRITES


@contextlib.contextmanager
def watching(
    on_change: Callable[[Path, Change], None], counts: Callable[[], bool]
) -> Iterator[None]:
    """`counts` tells whether the calling thread's changes do."""
    temporary = f"{tempfile.gettempdir()}/tmp"

    def tell(target: Any, change: Change) -> None:
        if is_path(target) and _has_a_folder():
            path = Path(os.path.abspath(os.fsdecode(target)))
            is_temporary = f"{path.parent}/{path.name[:3]}" == temporary
            if not (is_temporary or is_a_librarys(path)) and counts():
                on_change(Path(os.path.realpath(path.parent), path.name), change)

    def hear(event: str, arguments: tuple[Any, ...]) -> None:
        for target, change in _changes_by(event, arguments):
            tell(target, change)

    def before_native(write: Any, *args: Any, **kwargs: Any) -> Any:
        tell(next(filter(is_path, (*args[:2], *kwargs.values())), None), "write")
        return write(*args, **kwargs)

    with contextlib.ExitStack() as stack:

        def wrap(patch: Patch) -> None:
            stack.enter_context(patch.wrapped(before_native))

        stack.enter_context(python_events.listening(_EVENTS.split(), hear))
        for each in _NATIVE:
            stack.enter_context(when_imported(each.module, functools.partial(wrap, each)))
        yield


def _has_a_folder() -> bool:
    """The cell may have removed its working folder."""
    with contextlib.suppress(OSError):
        return bool(os.getcwd())
    return False


def _changes_by(event: str, arguments: tuple[Any, ...]) -> list[tuple[Any, Change]]:
    first = arguments[0]
    if event == "open":
        if (flags := arguments[2]) & os.O_EXCL:
            return [(first, "make")]
        is_written = flags & (os.O_WRONLY | os.O_RDWR)
        return [(first, "append" if flags & os.O_APPEND else "write")] if is_written else []
    if event == "os.truncate":
        return [(first, "write")]
    if isinstance(arguments[-1], int) and arguments[-1] >= 0:  # a folder's descriptor
        return []
    if event == "os.rename":
        return [(first, "write"), (arguments[1], "remove"), *_arriving(first, arguments[1])]
    if event == "os.symlink":
        return [(arguments[1], "make")]
    return [(first, "make" if event == "os.mkdir" else "remove")]


def _arriving(source: Any, target: Any) -> Iterator[tuple[Any, Change]]:
    """What is new after a file or a folder has been renamed."""
    yield target, "write"
    for parent, folders, names in os.walk(source := os.fsdecode(source)):
        inner = Path(os.fsdecode(target), os.path.relpath(parent, source))
        yield from ((inner / each, "write") for each in (*folders, *names))


def is_a_librarys(path: Path) -> bool:
    """As a cache is. Another process may be using that."""
    parts = PurePath(os.path.relpath(path)).parts
    is_hidden = any(it.startswith((".", "__")) and it != ".." for it in parts)
    is_ours = workspace.is_in_a_checkpoint(path)
    return is_hidden or is_ours or path.parts[1:2] in [("dev",), ("proc",), ("sys",)]
