"""Notes what a run adds to files after a checkpoint, and takes that out again when it resumes.

Others may add to the same file, so each write is noted with its place and its digest.
"""

import contextlib
import functools
import io
import json
import os
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

from nb_ddp.base.files import is_path
from nb_ddp.compat import patches
from nb_ddp.compat.patching import StandIn, when_imported
from nb_ddp.features.checkpoint import handlers, place
from nb_ddp.features.checkpoint.disk import changes
from nb_ddp.features.checkpoint.store import CHUNK, SINCE, Folder, digest_of

_Write = tuple[int, int, str]
"""Its place, its size and its digest."""
Noted = dict[str, set[_Write]]


class Appends:
    def __init__(self, journals_for: Callable[[str], list[Path]]) -> None:
        self._journals_for = journals_for
        self._is_over = self._has_flushed = False
        self._files = weakref.WeakValueDictionary[int, Any]()
        self._trackers: weakref.WeakSet[Any] = weakref.WeakSet()

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:

            def watch_trackers() -> None:
                stack.enter_context(patches.EVENT_WRITER.wrapped(self._add_event))

            opening = functools.cache(lambda plain: StandIn(self._open, "io:open", plain))
            stack.enter_context(patches.OPEN.replaced(opening))
            stack.enter_context(patches.IO_OPEN.replaced(opening))
            stack.enter_context(when_imported(patches.EVENT_WRITER.module, watch_trackers))
            stack.callback(self._stop)
            yield

    def _open(self, plain: Any, /, *args: Any, **kwargs: Any) -> Any:
        self._see(file := plain(*args, **kwargs))
        return file

    def _stop(self) -> None:
        if self._has_flushed:  # a checkpoint may outlive the cell
            self.flush()
        self._is_over = True
        for raw in filter(None, map(_raw, self._open_files())):
            vars(raw).pop("write", None)

    def _open_files(self) -> list[Any]:
        """It takes the references in one step, since another thread may be opening a file."""
        return [it for each in self._files.valuerefs() if (it := each()) is not None]

    def _add_event(self, add: Any, writer: Any, event: Any) -> None:
        self._trackers.add(writer)
        add(writer, event)

    def _see(self, file: Any) -> None:
        """A file with no name may be a pipe, whose flush would wait."""
        raw = None if self._is_over else _raw(file)
        if raw and raw.writable() and is_path(raw.name):
            self._files[id(file)] = file
            if "a" in raw.mode:
                self._follow(raw)

    def flush(self, known: Iterable[Any] = ()) -> None:
        """So that all later writes are of later steps. `known` may be from before the cell."""
        self._has_flushed = True
        for each in *known, *handlers.files():
            self._see(each)
        for each in [*self._trackers, *self._open_files()]:
            with contextlib.suppress(OSError, ValueError):  # it is closed, or its disk is full
                each.flush()
        for raw in filter(None, map(_raw, self._open_files())):
            self._follow(raw)

    def _follow(self, raw: io.FileIO) -> None:
        if "write" in vars(raw):
            return
        path = os.path.realpath(os.fsdecode(raw.name))
        with contextlib.suppress(OSError):
            # Under `--auto`, all ranks but one have a scratch file of that name.
            is_there = os.path.samestat(os.fstat(raw.fileno()), os.lstat(path))
            if is_there and raw.seekable() and not changes.is_a_librarys(Path(path)):
                # A strong reference would keep a file open that the user has dropped.
                file = weakref.ref(raw)
                vars(raw)["write"] = lambda data: self._write(file(), path, data)

    def _write(self, raw: Any, path: str, data: Any) -> int:
        if not (journals := self._journals_for(path)):
            return io.FileIO.write(raw, data)
        end, content = os.fstat(raw.fileno()).st_size, memoryview(data)
        if "a" not in raw.mode and raw.tell() != end:
            return io.FileIO.write(raw, data)
        # Noted first, since the rank may be killed in between.
        _note(journals, path, (end, content.nbytes, digest := digest_of([content.tobytes()])))
        count = io.FileIO.write(raw, data)
        if (start := raw.tell() - count) != end:  # another process was faster
            _note(journals, path, (start, count, digest))
        return count


def own_journal(folder: Folder, name: str) -> Path:
    return folder.path / f"{SINCE}{name}.added{place.RANK}"


def _note(journals: list[Path], path: str, write: _Write) -> None:
    for journal in journals:
        with contextlib.suppress(OSError):
            descriptor = os.open(journal, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o600)
            try:
                os.write(descriptor, json.dumps([path, *write]).encode() + b"\n")
            finally:
                os.close(descriptor)


def _raw(file: Any) -> io.FileIO | None:
    """The lowest layer of an open file."""
    with contextlib.suppress(ValueError):  # a layer was detached
        file = file.buffer if type(file) is io.TextIOWrapper else file
        file = file.raw if type(file) in (io.BufferedWriter, io.BufferedRandom) else file
    return file if type(file) is io.FileIO and not file.closed else None


def noted_since(folder: Folder, name: str) -> Noted:
    found: Noted = defaultdict(set)
    for journal in folder.path.glob(f"{SINCE}{name}.added*"):
        for line in journal.read_bytes().splitlines():
            with contextlib.suppress(ValueError):  # a crash has cut it off
                path, start, size, digest = json.loads(line)
                found[path].add((start, size, digest))
    return found


def take_out(path: str, writes: set[_Write]) -> None:
    """Only bytes that are still as they were written. In place, since the file may be open."""
    with contextlib.suppress(FileNotFoundError), open(path, "r+b", buffering=0) as file:
        descriptor, to, since = file.fileno(), -1, 0
        for start, size, digest in sorted(writes, key=lambda it: (it[0], -it[1])):
            if start >= since and digest_of([os.pread(descriptor, size, start)]) == digest:
                to = start if to < 0 else _move(descriptor, since, start, to)
                since = start + size
        if to >= 0:
            file.truncate(_move(descriptor, since, os.fstat(descriptor).st_size, to))


def _move(descriptor: int, start: int, end: int, to: int) -> int:
    """Returns where the moved bytes end."""
    for at in range(start, end, CHUNK):
        to += os.pwrite(descriptor, os.pread(descriptor, min(CHUNK, end - at), at), to)
    return to
