"""A rank's own copies of the databases that another rank writes for all."""

import os
import shutil
import tempfile
from pathlib import Path

import psutil

_SUFFIXES = ("", "-wal")
"""SQLite keeps its latest changes in a second file."""


class Copies:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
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

    def forget(self, path: str) -> None:
        self._made.pop(path, None)

    def remove_unused(self) -> None:
        """A connection may outlive the cell. Its copy then goes later, or with the pool."""
        if self._folder.exists():
            used = {Path(each.path).parent.name for each in psutil.Process().open_files()}
            for each in self._folder.iterdir():
                if each.name not in used:
                    shutil.rmtree(each)
