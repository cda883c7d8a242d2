"""All that one rank has printed, in a file of bounded size."""

import contextlib
import os
import threading
from collections.abc import Iterator
from pathlib import Path

from nb_ddp.base.handover import HeldFile

CAP = 256 << 20


def _open_privately(path: str, flags: int) -> int:
    return os.open(path, flags, 0o600)


class Log:
    """The file stays open, so it can be read after a crash has taken the pool's folder away."""

    def __init__(self, path: Path, cap: int = CAP, is_written: bool = False) -> None:
        """With `is_written`, another process writes the file, and this one only reads it."""
        self.path = path
        self.cap = cap
        self.size = 0
        self.lost = 0
        """The number of bytes that were dropped because the file or the disk was full."""
        self.has_restarted = False
        self._file = HeldFile(path, "r" if is_written else "w+", opener=_open_privately)
        self._lock = threading.Lock()
        if is_written:
            self.size = os.fstat(self._file.fileno()).st_size

    def close(self) -> None:
        """Frees the disk space now, since an old error's traceback can keep this object alive."""
        with self._lock:
            self._file.close()

    def write(self, data: bytes) -> None:
        written = 0
        if not self.lost:
            # A full disk must not block the rank.
            with self._lock, contextlib.suppress(OSError, ValueError):
                written = os.pwrite(self._file.fileno(), data[: self.cap - self.size], self.size)
        self.size += written
        self.lost += len(data) - written

    @property
    def is_cut(self) -> bool:
        """A process that only reads the file does not know how much was lost."""
        return bool(self.lost) or self.size >= self.cap

    def make_room(self) -> None:
        """Empties the file if need be, so that every cell has at least half of the cap."""
        if self.lost or self.size > self.cap // 2:
            self._file.truncate(0)
            self.size, self.lost, self.has_restarted = 0, 0, True

    def lines_before(self, offset: int) -> int:
        starts = range(0, offset, 1 << 20)
        parts = (os.pread(self._file.fileno(), min(1 << 20, offset - it), it) for it in starts)
        return sum(each.count(b"\n") for each in parts)

    def read(self, start: int = 0) -> Iterator[bytes]:
        for offset in range(start, self.size, 1 << 20):
            yield os.pread(self._file.fileno(), 1 << 20, offset)
