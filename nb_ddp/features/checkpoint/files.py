"""Keeps the user's files from what a resumed cell does on its way back to the checkpoint.

That code opens logs anew, and after a loop that is cut short it may save a useless model.
"""

import contextlib
import fcntl
import os
import shutil
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path, PurePath
from typing import Any

import psutil

from nb_ddp.base import workspace
from nb_ddp.compat import patches
from nb_ddp.features.checkpoint.store import Folder, digest_of
from nb_ddp.rank import python_events

_WRITES = os.O_WRONLY | os.O_RDWR


class Files:
    def __init__(self, folder: Folder, aside: Callable[[Callable[[], Any]], Any]) -> None:
        self._folder, self._aside = folder, aside
        self._copies = folder.path / "files"
        self._cells, self._began = (os.getpid(), threading.get_ident()), time.time()

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        events = "open", "os.remove", "os.rename", "os.truncate", "shutil.rmtree", "os.symlink"
        with (
            python_events.listening(events, self._hear),
            patches.MAKE_FOLDER.wrapped(_make_folder_again),
            patches.SAVE.wrapped(lambda call, *it: self._before(it[0], call, *it)),
            patches.TENSORS_WRITE.wrapped(lambda call, *a, **k: self._before(a[1], call, *a, **k)),
        ):
            yield

    def _before(self, target: Any, call: Any, *args: Any, **kwargs: Any) -> Any:
        self._keep(target)
        return call(*args, **kwargs)

    def _hear(self, event: str, arguments: tuple[Any, ...]) -> None:
        if event == "os.symlink":
            self._keep(arguments[1], must_be_new=True)
        elif event == "open" and arguments[2] & _WRITES:
            self._keep(arguments[0], must_be_new=bool(arguments[2] & os.O_EXCL))
        elif event != "open":
            for each in arguments[: 1 + (event == "os.rename")]:
                self._keep(each)

    def _keep(self, target: Any, must_be_new: bool = False) -> None:
        is_cells = (os.getpid(), threading.get_ident()) == self._cells
        if is_cells and isinstance(target, str | bytes | os.PathLike):
            path = Path(os.path.abspath(os.fsdecode(target)))
            if not is_a_librarys(path):
                self._aside(lambda: self._make_way(path) if must_be_new else self._copy_all(path))

    def _make_way(self, path: Path) -> None:
        """The first try has made it. One that is newer may be another rank's lock."""
        with contextlib.suppress(FileNotFoundError):
            if path.lstat().st_ctime < self._began and (path.is_symlink() or path.is_file()):
                if not path.is_symlink():
                    self._copy_all(path)
                path.unlink()

    def _copy_all(self, path: Path) -> None:
        for file in filter(Path.is_file, [path, *path.rglob("*")]):
            self._copies.mkdir(mode=0o700, parents=True, exist_ok=True)
            copy = self._copies / digest_of([os.fsencode(file)])
            with open(self._copies / "lock", "a") as lock:
                fcntl.flock(lock, fcntl.LOCK_EX)  # the first rank to get here copies it
                if not copy.with_suffix(".path").is_symlink():
                    self._folder.require_room(file.stat().st_size)
                    shutil.copyfile(file, copy)
                    copy.with_suffix(".path").symlink_to(file)

    def originals(self) -> dict[Path, Path]:
        return {it.readlink(): it.with_suffix("") for it in self._copies.glob("*.path")}

    def put_back(self) -> None:
        """In place, since the cell may hold a file open."""
        with contextlib.suppress(FileNotFoundError), open(self._copies / "lock", "a") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            for file, copy in self.originals().items():
                file.parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(copy, file)
                copy.with_suffix(".path").unlink()
                copy.unlink()


def _make_folder_again(make: Any, path: Any, *args: Any, **kwargs: Any) -> None:
    try:
        make(path, *args, **kwargs)
    except FileExistsError:
        if not os.path.isdir(path) or is_a_librarys(Path(os.path.abspath(os.fsdecode(path)))):
            raise


def go_on_writing(put_back: list[Path], saved: list[tuple[Any, Any]]) -> None:
    """`saved` has the files among the variables, each with its name and position."""
    for each in psutil.Process().open_files():
        if Path(each.path) in put_back and getattr(each, "mode", "w") != "r":
            os.lseek(each.fd, 0, os.SEEK_END)
    for file, facts in saved:
        is_same = facts and not file.closed and file.name == facts[0] and file.seekable()
        if is_same and os.fstat(file.fileno()).st_size >= facts[1]:
            file.seek(facts[1])
            file.truncate()


def is_a_librarys(path: Path) -> bool:
    """As a cache is. Another process may be using that."""
    is_hidden = any(it.startswith((".", "__")) and it != ".." for it in _relative(path).parts)
    is_ours = workspace.is_in_a_checkpoint(path)
    return is_hidden or is_ours or path.parts[1:2] in [("dev",), ("proc",), ("sys",)]


def _relative(path: Path) -> PurePath:
    return PurePath(os.path.relpath(path))
