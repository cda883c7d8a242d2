"""Notes which files a cell reads and writes, and how far its communication had got each time."""

import os
import stat
import sys
from collections import Counter
from collections.abc import Callable
from pathlib import PurePath
from typing import Any

from nb_ddp.base import system
from nb_ddp.base.sources import OWN_FOLDER, is_users_file
from nb_ddp.model.notes import Access, Version, Written
from nb_ddp.model.protocol import FileIdentity
from nb_ddp.model.traffic import Traffic
from nb_ddp.rank import stacks
from nb_ddp.rank.audit.context import AuditContext, is_sampled

_MOST_FILES = 1000
_IN_FULL = 32
"""How many of a line's file accesses are all noted. Later ones, as in a data set, are sampled."""
_NO_DATA = (".py", ".pyc", ".so", ".lock")
_SYSTEM = ("/proc/", "/sys/", "/dev/null", "/dev/tty", "/etc/")
_DEEP = 8
"""A file outside the working directory that is opened this many calls deep is a library's own."""
_UNLOCK = 8


class FileAudit:
    """Watches the files that one cell opens."""

    def __init__(self, context: AuditContext, traffic: Callable[[], Traffic]) -> None:
        self._context, self._traffic = context, traffic
        self._counts: Counter[tuple[str, int, bool]] = Counter()
        self._serial = 0
        self._being_written: dict[str, int] = {}
        self._overwritten: set[str] = set()
        self._locks: dict[int, int] = {}

    def see(self, target: Any, is_write: bool, is_atomic: bool = False) -> None:
        if not isinstance(target, str | bytes | os.PathLike):
            return
        path = os.fsdecode(target)
        if path.endswith(_NO_DATA) or path.startswith(_SYSTEM) or not (caller := _caller()):
            return
        path, (file, line, depth) = os.path.abspath(path), caller
        if (depth and _is_librarys_own(path, depth)) or self._holds_lock():
            return
        if is_write:
            self._end_write(path)
            if not is_atomic and len(self._overwritten) < _MOST_FILES:
                self._overwritten.add(path)
        count = self._counts[file, line, is_write] = self._counts[file, line, is_write] + 1
        is_due = "file_race" in self._context.checks and (count <= _IN_FULL or is_sampled(count))
        if is_due and (frame := stacks.calling_line()):
            self._serial += 1
            clock = self._traffic().counters
            self._context.note(Access(path, self._serial, is_write, frame, _version(path), clock))
            if is_write:
                self._being_written[path] = self._serial

    def see_lock(self, descriptor: int, operation: int) -> None:
        self._locks.pop(descriptor, None)
        if not operation & _UNLOCK:
            self._locks[descriptor] = os.fstat(descriptor).st_ino

    def end_cell(self) -> dict[str, FileIdentity]:
        """Returns the files that the cell wrote in place."""
        for path in list(self._being_written):
            self._end_write(path)
        return system.file_identities(list(filter(_version, self._overwritten)))

    def _end_write(self, path: str) -> None:
        if serial := self._being_written.pop(path, None):
            self._context.note(Written(serial, _version(path)))

    def _holds_lock(self) -> bool:
        """Whether the rank holds a file lock. Closing a file releases its lock too."""
        self._locks = {
            descriptor: inode
            for descriptor, inode in self._locks.items()
            if (found := _version(descriptor)) and found[0] == inode
        }
        return bool(self._locks)


def _caller() -> tuple[str, int, int] | None:
    """The user's file and line, and the number of library calls below it. None during an import."""
    depth = 0
    for frame in stacks.outward(sys._getframe(1)):
        file = frame.f_code.co_filename
        if is_users_file(file):
            return file, frame.f_lineno, depth
        if file.startswith("<frozen importlib"):
            return None
        depth += not file.startswith(OWN_FOLDER)
    return None


def _is_librarys_own(path: str, depth: int) -> bool:
    """Whether the file is a library's own, such as a cache, a lock or compiled code."""
    parts = PurePath(os.path.relpath(path)).parts
    is_hidden = any(part.startswith((".", "__")) and part != os.pardir for part in parts)
    return is_hidden or not is_users_file(path) or (depth >= _DEEP and os.pardir in parts)


def _version(file: str | int) -> Version:
    """The file's inode, size and modification time, or None unless it is a regular file.

    Another rank may be removing the file at this moment.
    """
    try:
        status = os.stat(file)
    except (OSError, ValueError):
        return None
    is_file = stat.S_ISREG(status.st_mode)
    return (status.st_ino, status.st_size, status.st_mtime_ns) if is_file else None
