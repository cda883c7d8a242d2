"""Finds the sockets that a library opens, and shuts them to free whoever waits on them."""

import contextlib
import os
import socket
import stat
from collections.abc import Iterator


def _open_sockets() -> dict[int, int]:
    """Descriptors with their inodes, which tell a socket from a later one of the same number."""
    found = {}
    for descriptor in map(int, os.listdir("/dev/fd")):
        with contextlib.suppress(OSError):
            status = os.fstat(descriptor)
            if stat.S_ISSOCK(status.st_mode):
                found[descriptor] = status.st_ino
    return found


@contextlib.contextmanager
def collecting(into: dict[int, int]) -> Iterator[None]:
    before = _open_sockets().items()
    try:
        yield
    finally:
        into.update(_open_sockets().items() - before)


def shut(sockets: dict[int, int]) -> None:
    for descriptor, _ in sockets.copy().items() & _open_sockets().items():
        with contextlib.suppress(OSError), socket.socket(fileno=os.dup(descriptor)) as connection:
            connection.getpeername()  # a listening socket has none, and must stay as it is
            connection.shutdown(socket.SHUT_RDWR)
