"""Carries messages and their files over one byte stream, with heartbeats while it is idle.

A frame is a kind, a length and that many bytes. Large messages are split into many frames, so that
an urgent message can pass between them.
"""

import contextlib
import os
import pickle
import queue
import select
import struct
import threading
from collections import deque
from collections.abc import Iterator, Sequence

from nb_ddp.base import system
from nb_ddp.base.channel import Delivery
from nb_ddp.base.threads import in_background

_HEADER = struct.Struct("!cI")
_NEW_FILE, _FILE_PART, _PART, _LAST_PART, _URGENT, _BEAT = b"F", b"f", b"m", b"M", b"U", b"B"
_PIECE = 1 << 18
_BEAT_EVERY = 0.5

Frame = tuple[bytes, bytes]


class Tunnel:
    def __init__(self, reading: int, writing: int, patience: float) -> None:
        """The tunnel closes `writing`. `patience` seconds of silence count as a cut link."""
        self.patience = patience
        self.coming = self.going = 0
        """The bytes received and sent so far of the messages that are under way."""
        self._reading, self._writing = reading, writing
        self._poll = select.poll()
        self._poll.register(reading, select.POLLIN)
        self._outbox: queue.SimpleQueue[tuple[Delivery, threading.Event] | None]
        self._outbox = queue.SimpleQueue()
        self._urgent: deque[bytes] = deque()
        self._is_closed = False
        in_background(self._write)

    def send(self, delivery: Delivery, is_urgent: bool = False) -> threading.Event:
        """Queues a message, and owns its descriptors. The returned event is set once it is sent."""
        data, written = pickle.dumps(delivery.message, pickle.HIGHEST_PROTOCOL), threading.Event()
        if is_urgent:
            self._urgent.append(data)
            self._outbox.put(None)
            written.set()
        else:
            self._outbox.put((Delivery(data, delivery.descriptors), written))
        return written

    def close(self) -> None:
        """Ends the stream for the other side, and drops whatever has not been written yet."""
        self._is_closed = True
        self._outbox.put(None)

    def _write(self) -> None:
        with contextlib.suppress(OSError):  # the reader reports a lost peer
            while not self._is_closed:
                self._write_next()
        os.close(self._writing)

    def _write_next(self) -> None:
        entry = None
        with contextlib.suppress(queue.Empty):
            entry = self._outbox.get(timeout=_BEAT_EVERY)
        for frame in _frames(entry[0]) if entry else [(_BEAT, b"")]:
            if self._is_closed:
                break
            while self._urgent:
                self._put(_URGENT, self._urgent.popleft())
            self._put(*frame)
            self.going += len(frame[1])
        self.going = 0
        if entry:
            entry[0].close()
            entry[1].set()

    def _put(self, kind: bytes, data: bytes) -> None:
        _write_all(self._writing, _HEADER.pack(kind, len(data)) + data)

    def deliveries(self) -> Iterator[Delivery]:
        """Yields messages until the stream ends. Raises TimeoutError if it is silent too long."""
        parts: list[bytes] = []
        partial = Delivery(None)
        with contextlib.suppress(EOFError):
            try:
                while True:
                    kind, size = _HEADER.unpack(self._read(_HEADER.size))
                    self.coming += size * (kind in (_FILE_PART, _PART))
                    if kind == _FILE_PART:
                        _write_all(partial.descriptors[-1], self._read(size))
                    elif kind == _NEW_FILE:
                        partial.descriptors.append(system.anonymous_file())
                    elif kind == _URGENT:
                        yield Delivery(pickle.loads(self._read(size)))
                    elif kind == _PART:
                        parts.append(self._read(size))
                    elif kind == _LAST_PART:
                        partial.message = pickle.loads(b"".join([*parts, self._read(size)]))
                        whole, parts, partial = partial, [], Delivery(None)
                        self.coming = 0
                        yield whole
                    elif kind != _BEAT:
                        raise OSError("something else wrote into the stream")
            finally:
                partial.close()

    def _read(self, size: int) -> bytes:
        pieces = []
        while size:
            if not self._poll.poll(1000 * self.patience):
                raise TimeoutError
            if not (piece := os.read(self._reading, size)):
                raise EOFError
            pieces.append(piece)
            size -= len(piece)
        return b"".join(pieces)


def _frames(delivery: Delivery) -> Iterator[Frame]:
    yield from _file_frames(delivery.descriptors)
    data = delivery.message
    for start in range(0, len(data), _PIECE):
        yield _LAST_PART if start + _PIECE >= len(data) else _PART, data[start : start + _PIECE]


def _file_frames(descriptors: Sequence[int]) -> Iterator[Frame]:
    for descriptor in descriptors:
        yield _NEW_FILE, b""
        for offset in range(0, os.fstat(descriptor).st_size, _PIECE):
            yield _FILE_PART, os.pread(descriptor, _PIECE, offset)


def _write_all(descriptor: int, data: bytes) -> None:
    rest = memoryview(data)
    while rest:
        rest = rest[os.write(descriptor, rest) :]
