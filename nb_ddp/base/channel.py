"""Messages over a Unix socket: a length, a pickle, and any file descriptors that go with it."""

import contextlib
import os
import pickle
import queue
import socket
import struct
import threading
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from nb_ddp.base.threads import in_background

_HEADER = struct.Struct("!Q")
_MOST_DESCRIPTORS = 8
_SMALL = 2048
"""A Unix socket accepts a message this small either whole or not at all."""


def patient(connection: socket.socket) -> socket.socket:
    """Makes a socket blocking. Every new one needs this: a notebook may set a default timeout."""
    connection.setblocking(True)
    return connection


@dataclass
class Delivery:
    message: Any
    descriptors: list[int] = field(default_factory=list)

    def close(self) -> None:
        while self.descriptors:
            os.close(self.descriptors.pop())


class Channel:
    """Sends whole messages, even if the peer is stopped or an interrupt arrives.

    To ensure that, a background thread writes any message that one system call might not finish.
    """

    def __init__(self, connection: socket.socket) -> None:
        self.connection = connection
        self._outbox: queue.SimpleQueue[Delivery | threading.Event | None] = queue.SimpleQueue()
        self._is_closed = False
        self._pid = os.getpid()
        self._is_writing = False
        self._turn = threading.RLock()  # a signal handler may send
        self._writer = in_background(self._write)

    def __reduce__(self) -> tuple[Any, ...]:
        return Channel, (self.connection,)

    def let_go(self) -> None:
        """Writes all that was sent, and leaves the connection open for another channel."""
        self._is_closed = True
        self._outbox.put(None)
        self._writer.join()

    def send(self, message: object, descriptors: Sequence[int] = ()) -> None:
        """Never blocks. The caller still owns the descriptors."""
        if self._is_closed or os.getpid() != self._pid:
            return
        data = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
        with self._turn:
            if not (descriptors or len(data) > _SMALL or self._is_writing):
                with contextlib.suppress(OSError):
                    self.connection.send(_HEADER.pack(len(data)) + data, socket.MSG_DONTWAIT)
                    return
            self._is_writing = True
            self._outbox.put(Delivery(data, [os.dup(fd) for fd in descriptors]))

    def flush(self) -> None:
        """Wait until all that was sent has been written."""
        self._outbox.put(reached := threading.Event())
        reached.wait()

    def _write(self) -> None:
        while (delivery := self._outbox.get()) is not None:
            if isinstance(delivery, threading.Event):
                delivery.set()
            else:
                self._write_whole(delivery)
            with self._turn:
                self._is_writing = not self._outbox.empty()

    def _write_whole(self, delivery: Delivery) -> None:
        header = _HEADER.pack(len(delivery.message))
        with contextlib.suppress(OSError):  # the reader reports a lost peer
            if delivery.descriptors:
                sent = socket.send_fds(self.connection, [header], delivery.descriptors)
                header = header[sent:]
            self.connection.sendall(header + delivery.message)
        delivery.close()

    def receive(self) -> Delivery | None:
        """The next message, or None once either end has closed."""
        descriptors: list[int] = []
        try:
            start, descriptors, _, _ = socket.recv_fds(
                self.connection, _HEADER.size, _MOST_DESCRIPTORS
            )
            for descriptor in descriptors:
                os.set_inheritable(descriptor, False)
            (size,) = _HEADER.unpack(start + self._read(_HEADER.size - len(start)))
            data = self._read(size)
        except (OSError, EOFError):
            Delivery(None, descriptors).close()
            return None
        return Delivery(pickle.loads(data), descriptors)

    def _read(self, size: int) -> bytearray:
        data = bytearray(size)
        view = memoryview(data)
        while view:
            count = self.connection.recv_into(view)
            if not count:
                raise EOFError
            view = view[count:]
        return data

    def close(self, flush_for: float = 0) -> None:
        self._is_closed = True
        self._outbox.put(None)
        self._writer.join(flush_for)
        with contextlib.suppress(OSError):
            self.connection.shutdown(socket.SHUT_RDWR)
        self._writer.join(1)
        self.connection.close()
