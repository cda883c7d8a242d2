"""All that one rank has printed, in a file of bounded size."""

import contextlib
import os
import threading
import weakref
from collections.abc import Iterator
from pathlib import Path

CAP = 256 << 20


class Log:
    """The file stays open, so it can be read after a crash has taken the pool's folder away."""

    def __init__(self, path: Path, cap: int = CAP) -> None:
        self.path = path
        self.cap = cap
        self.size = 0
        self.lost = 0
        """Bytes that came when the file or the disk was full."""
        self.has_restarted = False
        self._file = os.open(path, os.O_RDWR | os.O_CREAT | os.O_TRUNC, 0o600)
        self._closer = weakref.finalize(self, os.close, self._file)
        self._closer.atexit = False
        self._lock = threading.Lock()

    def close(self) -> None:
        """Give its disk space back now. An old error's traceback can hold this object for long."""
        with self._lock:
            self._closer()
            self._file = -1

    def write(self, data: bytes) -> None:
        written = 0
        if not self.lost:
            with self._lock, contextlib.suppress(OSError):  # a full disk must not block the rank
                written = os.pwrite(self._file, data[: self.cap - self.size], self.size)
        self.size += written
        self.lost += len(data) - written

    def make_room(self) -> None:
        """Every cell has at least half of the cap."""
        if self.lost or self.size > self.cap // 2:
            os.ftruncate(self._file, 0)
            self.size, self.lost, self.has_restarted = 0, 0, True

    def read(self, start: int = 0) -> Iterator[bytes]:
        for offset in range(start, self.size, 1 << 20):
            yield os.pread(self._file, 1 << 20, offset)
