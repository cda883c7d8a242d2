"""Threads that read descriptors, and can be ended between two messages."""

import os
import select
import threading
from collections.abc import Callable
from typing import Any, Protocol

from nb_ddp.base.threads import in_background


class Source(Protocol):
    def fileno(self) -> int: ...


class Readers:
    def __init__(self) -> None:
        reading, writing = os.pipe()
        self._signal, self._switch = open(reading, "rb", 0), open(writing, "wb", 0)  # noqa: SIM115
        self._threads: list[threading.Thread] = []
        self.have_ended = False

    def __reduce__(self) -> tuple[Any, ...]:
        return Readers, ()

    def __del__(self) -> None:
        self._signal.close()
        self._switch.close()

    def close_when_done(self) -> None:
        """Closes the pipe once every source has ended, since garbage collection may come late."""
        for thread in self._threads:
            thread.join()
        self.__del__()

    def start(self, read: Callable[..., object], *arguments: Any) -> None:
        self._threads.append(in_background(read, *arguments))

    def await_data(self, source: Source) -> bool:
        """Waits until the source has data or has ended, and returns True.

        False means that `end` was called: the reader must return, and leave the source as it is.
        """
        # Another thread may close the source, and `poll` would then wait on whichever file got its
        # number next, and keep that file open. So it waits on a copy.
        try:
            copy = os.dup(source.fileno())
        except OSError:
            if source.fileno() >= 0:
                raise
            return True
        try:
            if source.fileno() < 0:
                return True
            poll, signal = select.poll(), self._signal.fileno()
            poll.register(copy, select.POLLIN)
            poll.register(signal, select.POLLIN)
            return signal not in dict(poll.poll())
        finally:
            os.close(copy)

    def end(self) -> None:
        self.have_ended = True
        if not self._switch.closed:
            self._switch.write(b".")
        for thread in self._threads:
            thread.join()
