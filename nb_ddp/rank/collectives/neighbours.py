"""Collectives on the CPU among the ranks of one host, over Unix sockets.

gloo hands each call from thread to thread, which takes milliseconds when all cores are busy. Here
the calling thread sends and receives. The calls are counted as those of a group of their own, so a
hang in one is proven like any other.
"""

import os
import socket
import struct
import sys
import zlib
from pathlib import Path
from typing import Any

from nb_ddp.base import workspace
from nb_ddp.model.traffic import CollectiveMismatch, Wait
from nb_ddp.rank.collectives.tracker import Tracker

_PIECE = 128 << 10
"""It fits a socket's buffer, so ranks that all send before they receive do not block each other."""
_HEADER = struct.Struct("QQQ")
"""The call's number, a checksum of its form, and the number of bytes in all its pieces."""


class Neighbours:
    def __init__(self, tracker: Tracker, folder: Path) -> None:
        self._tracker, self._folder = tracker, folder
        self._rank, self._size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
        self._peers: dict[int, socket.socket] = {}
        self._room = memoryview(bytearray(_HEADER.size + _PIECE))
        # Only Linux has Unix sockets that keep long messages whole.
        self.is_available = sys.platform == "linux" and 1 < self._size == int(
            os.environ["LOCAL_WORLD_SIZE"]
        )

    def connect(self) -> None:
        """All ranks call this whenever the process group has been formed."""
        while self._peers:
            self._peers.popitem()[1].close()
        if not self.is_available:
            return
        store, own = self._tracker.store, workspace.neighbour_socket(self._folder, self._rank)
        own.unlink(missing_ok=True)
        with _socket() as listener:
            listener.bind(str(own))
            listener.listen(self._size)
            store.set(f"listening/{self._rank}", "")
            for rank in range(self._rank):
                store.wait([f"listening/{rank}"])
                peer = self._peers[rank] = _socket()
                peer.connect(str(workspace.neighbour_socket(self._folder, rank)))
                peer.send(str(self._rank).encode())
            for _ in range(self._rank + 1, self._size):
                peer, _ = listener.accept()
                peer.settimeout(None)
                self._peers[int(peer.recv(16))] = peer
        own.unlink()

    def gather(self, name: str, own: memoryview, tensor: Any = None) -> list[bytearray]:
        """Returns every rank's bytes. If they are a `tensor`'s, all must have its form."""
        wait = self._tracker.among_neighbours(name, tensor)
        call = wait.goal, zlib.crc32(repr(wait.operation.form).encode())
        header, start = _HEADER.pack(*call, len(own)), 0
        parts = [bytearray(own if rank == self._rank else b"") for rank in range(self._size)]
        self._tracker.stopwatch.count(len(own))
        awaited = list(self._peers)
        try:
            while awaited or start < len(own):
                for peer in self._peers.values() if not start or start < len(own) else ():
                    pieces = [header, own[start : start + _PIECE]]
                    self._tracker.during(wait, peer.sendmsg, pieces, (), socket.MSG_NOSIGNAL)
                start += _PIECE
                awaited = [it for it in awaited if not self._receive(it, wait, call, parts[it])]
        except ConnectionError:
            raise RuntimeError("Connection closed by peer") from None
        return parts

    def _receive(self, rank: int, wait: Wait, call: tuple[int, int], part: bytearray) -> bool:
        """Adds a piece to `part`. Returns whether that was the last one."""
        number = 0
        while number < wait.goal:  # an interrupted call may have left its pieces
            if not (size := self._tracker.during(wait, self._peers[rank].recv_into, self._room)):
                raise ConnectionResetError
            number, form, total = _HEADER.unpack_from(self._room)
        if (number, form) != call:
            raise CollectiveMismatch.between(rank, wait.operation)
        part += self._room[_HEADER.size : size]
        return bool(len(part) == total)


def _socket() -> socket.socket:
    made = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    made.settimeout(None)  # whatever default the user has set
    return made
