"""A rank's own copies of the files that another rank writes for all."""

import os
import shutil
import tempfile
from collections.abc import Iterable
from pathlib import Path

import psutil

_SUFFIXES = ("", "-wal")
"""SQLite keeps its latest changes in a second file."""


class Copies:
    def __init__(self, folder: Path) -> None:
        self._folder = folder.resolve()
        self._made: dict[str, str] = {}

    def find(self, path: str) -> str | None:
        return self._made.get(path) if os.path.exists(path) else None

    def make(self, path: str, is_empty: bool) -> str:
        """Connections to one file share one copy, since each must see the others' changes."""
        if found := self.find(path):
            return found
        self._folder.mkdir(exist_ok=True)
        copy = self._made[path] = os.path.join(tempfile.mkdtemp(dir=self._folder), "copy")
        for suffix in () if is_empty else _SUFFIXES:
            if os.path.isfile(path + suffix):
                shutil.copyfile(path + suffix, copy + suffix)
        return copy

    def stand_in(self, path: str, is_copied: bool) -> str:
        """A path with the same ending, for one call that writes. Earlier ones go if closed."""
        self.remove_unused(keeps=self._made.values())
        self._folder.mkdir(exist_ok=True)
        other = os.path.join(tempfile.mkdtemp(dir=self._folder), os.path.basename(path))
        if is_copied:
            (shutil.copytree if os.path.isdir(path) else shutil.copyfile)(path, other)
        return other

    def forget(self, path: str) -> None:
        self._made.pop(path, None)

    def forget_closed(self) -> None:
        """For when another program may have changed any of the files."""
        held = _open_files() if self._made else ()
        self._made = {path: copy for path, copy in self._made.items() if copy in held}

    def remove_unused(self, keeps: Iterable[str] = ()) -> None:
        """A connection may outlive the cell. Its copy then goes later, or with the pool."""
        if self._folder.exists():
            used = {part for each in (*keeps, *_open_files()) for part in Path(each).parts}
            for each in self._folder.iterdir():
                if each.name not in used:
                    shutil.rmtree(each)


def _open_files() -> set[str]:
    return {each.path for each in psutil.Process().open_files()}
