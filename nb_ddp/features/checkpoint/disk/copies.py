"""Copies of the user's files as they were at some moment. A host's ranks share them."""

import contextlib
import fcntl
import itertools
import os
import shutil
from collections.abc import Iterator
from pathlib import Path

from nb_ddp.features.checkpoint.store import Folder, digest_of

MARKS = CHANGED, CHANGED_NATIVELY, NAMED, ABSENT = ".path", ".native", ".named", ".absent"
"""Beside each copy, a link with one of these endings leads to its file."""
WHOLE = CHANGED, CHANGED_NATIVELY, ABSENT
"""A resume puts such a file back whole, or removes it."""
BEGUN = ".begun"
"""Like `ABSENT`, for a file to which others may add too."""
SETTLED = ".settled"
"""The run went on after it had changed this file."""
_JOURNALS = "-journal", "-wal"
"""SQLite would apply one that a crash has left to the earlier file."""


class Copies:
    def __init__(self, folder: Folder, name: str) -> None:
        self._folder, self._path = folder, folder.path / name

    def _copy_of(self, file: Path) -> Path:
        return self._path / digest_of([os.fsencode(file)])

    def has(self, file: Path, marks: tuple[str, ...] = MARKS) -> bool:
        copy = self._copy_of(file)
        return any(os.path.lexists(f"{copy}{each}") for each in marks)

    @contextlib.contextmanager
    def _locked(self) -> Iterator[None]:
        self._path.mkdir(mode=0o700, parents=True, exist_ok=True)
        with open(self._path / "lock", "a") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            yield

    def keep_all(self, path: Path, is_removed: bool) -> None:
        for file in [path] if path.is_symlink() and is_removed else [path, *path.rglob("*")]:
            if is_removed and file.is_symlink():
                self.keep(file, CHANGED, is_removed)
            elif file.is_file():
                self.keep(file.resolve(), CHANGED, is_removed)

    def keep(self, file: Path, mark: str, is_removed: bool = False) -> None:
        """The first rank to get here copies it."""
        copy = self._copy_of(file)
        with self._locked():
            if self.has(file, (mark,) if mark == SETTLED else (mark, ABSENT)):
                return
            is_needless = mark in (ABSENT, BEGUN, SETTLED) or self.has(file)
            if not (is_needless or (is_removed and _link(file, copy))):
                self._folder.require_room(file.stat().st_size)
                shutil.copyfile(file, copy)
            copy.with_suffix(mark).symlink_to(file)

    def marked(self, *marks: str) -> dict[Path, Path]:
        """The copy of each file."""
        links = (it for mark in marks for it in self._path.glob(f"*{mark}"))
        return {it.readlink(): it.with_suffix("") for it in links}

    def drop(self, file: Path) -> None:
        for each in *MARKS, "":
            self._copy_of(file).with_suffix(each).unlink(missing_ok=True)

    def put_back(self) -> list[Path]:
        """In place, since the cell may hold a file open. Returns the files."""
        if not self._path.exists():
            return []
        with self._locked():
            for file, copy in (changed := self.marked(CHANGED, CHANGED_NATIVELY)).items():
                file.parent.mkdir(parents=True, exist_ok=True)
                if copy.is_symlink():
                    file.unlink(missing_ok=True)
                for each in _JOURNALS:
                    Path(f"{file}{each}").unlink(missing_ok=True)
                with contextlib.suppress(shutil.SameFileError):  # it was not removed after all
                    shutil.copyfile(copy, file, follow_symlinks=False)
                self.drop(file)
            for file in self.marked(NAMED):
                self.drop(file)
        return [*changed]


def free_name_beside(file: Path) -> Path:
    names = (file.with_stem(f"{file.stem}-before-resume-{it}") for it in itertools.count(1))
    return next(it for it in names if not it.exists())


def _link(file: Path, copy: Path) -> bool:
    """A file that is about to go needs no copy on its own file system."""
    if file.is_symlink():
        copy.symlink_to(file.readlink())
        return True
    with contextlib.suppress(OSError):
        if file.stat().st_nlink == 1:
            os.link(file, copy)
            return True
    return False
