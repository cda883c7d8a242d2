"""A SQLite database or an HDF5 file that a variable holds open is saved and put back through it.

Its bytes on disk lack what is not committed, and must not change under the library.
"""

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


def handle_of(value: Any) -> Any:
    """The open connection or the writable file, also behind a cursor or a data set. Or None."""
    sqlite, hdf5, cls = sys.modules.get("sqlite3"), sys.modules.get("h5py"), type(value)
    if sqlite and issubclass(cls, sqlite.Connection | sqlite.Cursor):
        connection = getattr(value, "connection", value)
        with contextlib.suppress(sqlite.ProgrammingError):  # it is closed, or of another thread
            return connection.cursor().connection
    if hdf5 and issubclass(cls, hdf5.HLObject) and value and value.file.mode == "r+":
        return value.file
    return None


def path_of(handle: Any) -> str:
    if _is_hdf5(handle):
        return os.path.realpath(handle.filename) if files.stamp(handle.filename) else ""
    return os.fsdecode(_ask(handle, "database_list")[2])


def read(handle: Any) -> tuple[Facts, bytes]:
    path, content, is_open = path_of(handle), b"", False
    if _is_hdf5(handle):
        handle.flush()
        if handle.id.get_filesize() <= _LARGEST:
            with sys.modules["h5py"].File(file := io.BytesIO(), "w") as copy:
                _mirror(handle, copy)
            content = file.getvalue()
    elif handle.total_changes:
        size = _ask(handle, "page_count")[0] * _ask(handle, "page_size")[0]
        content, is_open = handle.serialize() if size <= _LARGEST else b"", handle.in_transaction
    facts = path, bool(content), not _is_hdf5(handle), [is_open, time.time()], stamps(path)
    return Facts(*facts), content


def let_go(handle: Any) -> None:
    """Ends what the resumed cell has begun on its way back, whose lock would stop another rank."""
    if not _is_hdf5(handle):
        handle.rollback()


def write(handle: Any, content: bytes) -> None:
    if _is_hdf5(handle):
        with sys.modules["h5py"].File(io.BytesIO(content)) as saved:
            _mirror(saved, handle)
        return
    with tempfile.TemporaryDirectory() as folder:
        (file := Path(folder, "saved")).write_bytes(content)
        with _connected(file) as saved:
            saved.backup(handle, progress=_refuse_to_wait)


def copy(path: str, to: Path) -> None:
    with _connected(path) as source, _connected(to) as target:
        source.backup(target, progress=_refuse_to_wait)


def stamps(path: str) -> str:
    return repr([files.stamp(path + each) for each in _PARTS])


def last_changed(path: str) -> float:
    return max(os.path.getmtime(it) for each in _PARTS if os.path.exists(it := path + each))


def _is_hdf5(handle: Any) -> bool:
    return hasattr(handle, "attrs")


def _connected(path: str | Path) -> Any:
    return contextlib.closing(importlib.import_module("sqlite3").connect(path))


def _ask(connection: Any, pragma: str) -> Any:
    """With a cursor of our own, since the user's may give rows of another form."""
    return sys.modules["sqlite3"].Cursor(connection).execute(f"PRAGMA {pragma}").fetchall()[0]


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
