"""A file that a variable holds open for changes in place is saved and put back through that.

Its bytes on disk may lack the latest changes, and must not change under the library.
"""

import abc
import contextlib
import importlib
import io
import os
import sys
import tempfile
import time
from pathlib import Path
from typing import Any, NamedTuple

from nb_ddp.base import files

_LARGEST = 256 << 20
_PARTS = "", "-wal"
"""SQLite may keep its latest changes in a second file."""


class Facts(NamedTuple):
    path: str
    """Empty for a database in memory."""
    is_saved: bool
    """False if it is too large, or if this rank has not written to it."""
    is_shared: bool
    """Whether others can write to it while the run does."""
    precedence: list[float]
    """Of several ranks' copies, the one with the highest is the most complete."""
    stamps: str


class Database(abc.ABC):
    is_shared = has_uncommitted = False

    def __init__(self, handle: Any, path: str, identity: object) -> None:
        self._handle, self.identity = handle, identity
        self.path = os.path.realpath(path) if files.stamp(path) else ""

    def read(self) -> tuple[Facts, bytes]:
        content, precedence = self._content(), [self.has_uncommitted, time.time()]
        facts = self.path, bool(content), self.is_shared, precedence, stamps(self.path)
        return Facts(*facts), content

    def let_go(self) -> None:  # noqa: B027
        """Ends what the resumed cell has begun, whose lock would stop another rank."""

    @abc.abstractmethod
    def _content(self) -> bytes: ...

    @abc.abstractmethod
    def write(self, content: bytes) -> None: ...


def behind(value: Any) -> Database | None:
    """Also behind a cursor, a data set or a view."""
    sqlite, hdf5, numpy = map(sys.modules.get, ("sqlite3", "h5py", "numpy"))
    if sqlite and issubclass(type(value), sqlite.Connection | sqlite.Cursor):
        with contextlib.suppress(sqlite.ProgrammingError):  # it is closed, or of another thread
            return _SQLite(getattr(value, "connection", value))
    if hdf5 and issubclass(type(value), hdf5.HLObject) and value and value.file.mode == "r+":
        return _HDF5(value.file, value.file.filename, value.file.id)
    if numpy and type(value) is numpy.memmap and value.mode in ("r+", "w+"):
        while type(value.base) is numpy.memmap:
            value = value.base
        return _Mapped(value, value.filename or "", id(value))
    return None


class _SQLite(Database):
    is_shared = True

    def __init__(self, connection: Any) -> None:
        self._handle, self.has_uncommitted = connection, connection.in_transaction
        super().__init__(connection, os.fsdecode(self._ask("database_list")[2]), connection)

    def _ask(self, pragma: str) -> Any:
        """With a cursor of our own, since the user's may give rows of another form."""
        return sys.modules["sqlite3"].Cursor(self._handle).execute(f"PRAGMA {pragma}").fetchall()[0]

    def _content(self) -> bytes:
        size = self._ask("page_count")[0] * self._ask("page_size")[0]
        return self._handle.serialize() if self._handle.total_changes and size <= _LARGEST else b""

    def let_go(self) -> None:
        self._handle.rollback()

    def write(self, content: bytes) -> None:
        with tempfile.TemporaryDirectory() as folder:
            (file := Path(folder, "saved")).write_bytes(content)
            with _connected(file) as saved:
                saved.backup(self._handle, progress=_refuse_to_wait)


class _HDF5(Database):
    def _content(self) -> bytes:
        self._handle.flush()
        if self._handle.id.get_filesize() > _LARGEST:
            return b""
        with sys.modules["h5py"].File(file := io.BytesIO(), "w") as copy:
            _mirror(self._handle, copy)
        return file.getvalue()

    def write(self, content: bytes) -> None:
        with sys.modules["h5py"].File(io.BytesIO(content)) as saved:
            _mirror(saved, self._handle)


class _Mapped(Database):
    def _content(self) -> bytes:
        return self._handle.tobytes() if self._handle.nbytes <= _LARGEST else b""

    def write(self, content: bytes) -> None:
        if content != self._content():
            saved = sys.modules["numpy"].frombuffer(content, self._handle.dtype)
            self._handle[...] = saved.reshape(self._handle.shape)


def copy(path: str, to: Path) -> None:
    with _connected(path) as source, _connected(to) as target:
        source.backup(target, progress=_refuse_to_wait)


def stamps(path: str) -> str:
    return repr([files.stamp(path + each) for each in _PARTS])


def last_changed(path: str) -> float:
    return max(os.path.getmtime(it) for each in _PARTS if os.path.exists(it := path + each))


def _connected(path: str | Path) -> Any:
    return contextlib.closing(importlib.import_module("sqlite3").connect(path))


def _refuse_to_wait(status: int, *_: int) -> None:
    """Python would try for ever, each time after the connection's own timeout."""
    sqlite = sys.modules["sqlite3"]
    if status in (sqlite.SQLITE_BUSY, sqlite.SQLITE_LOCKED):
        raise sqlite.OperationalError("another process has locked a database of the run's")


def _mirror(source: Any, target: Any) -> None:
    """In place, since variables may hold the target's groups and data sets."""
    hdf5 = sys.modules["h5py"]
    if isinstance(source, hdf5.Dataset):
        if source.shape != target.shape:
            target.resize(source.shape)
        if source.size:
            target[...] = source[...]
    elif isinstance(source, hdf5.Group):
        for name in {*target} - {*source}:
            del target[name]
        for name in source:
            is_link = not isinstance(link := source.get(name, getlink=True), hdf5.HardLink)
            if not is_link and _can_become(target.get(name), source[name]):
                _mirror(source[name], target[name])
                continue
            if name in target:
                del target[name]
            if is_link:
                target[name] = link
            else:
                source.copy(name, target, name)
    for name in {*target.attrs} - {*source.attrs}:
        del target.attrs[name]
    target.attrs.update(source.attrs)


def _can_become(own: Any, saved: Any) -> bool:
    form = "dtype", "maxshape"
    is_alike = all(getattr(own, it, None) == getattr(saved, it, None) for it in form)
    return type(own) is type(saved) and is_alike
