"""Finds the sockets that a library opens, and shuts them to free whoever waits on them."""

import contextlib
import os
import socket
import stat
from collections.abc import Iterator


def _open_sockets() -> dict[int, int]:
    """Each open socket's descriptor and inode. The inode shows if a descriptor has been reused."""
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
            connection.getpeername()  # this raises for a listening socket, which must stay open
            connection.shutdown(socket.SHUT_RDWR)
