"""The files and folders that a run has read, so that a resume can name those that have changed."""

import contextlib
import os
import sys
import time
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

from nb_ddp.base import sources, system
from nb_ddp.base.files import is_path
from nb_ddp.features.checkpoint.disk import changes
from nb_ddp.features.checkpoint.store import digest_of
from nb_ddp.rank import python_events

_BLOCK, _MOST_BLOCKS = 64 << 10, 256
"""Of a larger file, so many blocks are compared, from its beginning to its end."""
_MOST_NOTES, _MOST_READ = 64 << 10, 512 << 20
_SYSTEMS = "/etc/", "/usr/share/", "/usr/lib", "/run/", "/dev/", "/proc/", "/sys/"
_CODE = ".py", ".pyc", ".ipynb"


class DataFiles:
    def __init__(self) -> None:
        self._began = self._try_began = time.time()
        self._is_full = False
        self._noted: set[str] = set()
        self._stamps: dict[str, str] = {}
        self._read = 0
        self._known: Collection[str] = ()

    def go_on(self, began: float, known: Collection[str]) -> None:
        """What an earlier try has written is no data. `known` may have been copied since."""
        self._began, self._known = began, known

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        """The notes are in a file, which a loader's forked workers share."""
        with (
            open(system.anonymous_file(), "a+b", buffering=0) as self._notes,
            python_events.listening(("open", "os.listdir", "os.scandir"), self._hear),
        ):
            yield

    def _hear(self, event: str, arguments: tuple[Any, ...]) -> None:
        if event != "open" or not arguments[2] & os.O_WRONLY:
            self.note(arguments[0])

    def note(self, file: Any) -> None:
        if self._is_full or not is_path(file):
            return
        with contextlib.suppress(OSError, ValueError):
            path = os.path.abspath(os.fsdecode(file))
            if path not in self._noted and _may_be_data(path):
                self._noted.add(path)
                self._notes.write(os.fsencode(path) + b"\0")
                self._is_full = self._notes.tell() > _MOST_NOTES

    def stamps(self) -> dict[str, str]:
        """By path. Whatever has changed since the run began counts as its own output."""
        notes = os.pread(self._notes.fileno(), 2 * _MOST_NOTES, 0).split(b"\0")[:-1]
        found, paths = {}, [*dict.fromkeys(Path(os.fsdecode(each)) for each in notes)]
        holders = {it for each in paths if each.is_file() for it in each.parents[:2]}
        holders -= {Path(each).absolute() for each in ("", *sys.path)}
        for path in paths:
            with contextlib.suppress(OSError):
                is_old = (status := path.stat()).st_ctime < self._began or (
                    str(path) in self._known and status.st_ctime < self._try_began
                )
                is_data = is_old and (path.is_file() or path in holders)
                if is_data and str(path) not in self._stamps and self._read < _MOST_READ:
                    self._read += min(status.st_size, _BLOCK * _MOST_BLOCKS)
                    self._stamps[str(path)] = _stamp(path)
                if is_data and str(path) in self._stamps:
                    found[str(path)] = self._stamps[str(path)]
        return found


def _may_be_data(path: str) -> bool:
    is_users = sources.is_users_file(f"{path}/") and not changes.is_a_librarys(Path(path))
    return is_users and not (path.startswith(_SYSTEMS) or path.endswith(_CODE))


def _stamp(path: Path) -> str:
    """Without the time of its last change, which a copy or a new mount does not keep."""
    if path.is_dir():
        return digest_of(sorted(it + b"/" for it in os.listdir(bytes(path)) if it[:1] != b"."))
    with open(path, "rb", buffering=0) as file:
        size = os.fstat(file.fileno()).st_size
        stride = max(_BLOCK, size // _MOST_BLOCKS)
        starts = *range(0, size, stride), max(0, size - _BLOCK)
        return f"{size} {digest_of(os.pread(file.fileno(), _BLOCK, it) for it in starts)}"


def changed(stamps: dict[str, str]) -> list[str]:
    """One that is missing may be on another host, or the cell may fetch it again."""
    found = []
    for path, stamp in stamps.items():
        with contextlib.suppress(OSError):
            found += [path] * (_stamp(Path(path)) != stamp)
    return found


def named(paths: list[str]) -> list[str]:
    own = [it.removeprefix(os.getcwd() + os.sep) for it in paths]
    words = [f"the {'folder' if os.path.isdir(it) else 'file'} `{it}`" for it in own[:3]]
    return words + [f"{len(own) - 3:,} more on disk"] * (len(own) > 3)
