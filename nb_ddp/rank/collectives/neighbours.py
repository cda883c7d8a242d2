"""Collectives on the CPU among the ranks of one host, over Unix sockets.

gloo hands each call from thread to thread, which takes milliseconds when all cores are busy. Here
the calling thread sends and receives. The calls are counted as those of a group of their own, so a
hang in one is proven like any other.
"""

import functools
import os
import socket
import struct
import sys
import zlib
from pathlib import Path
from typing import Any, NamedTuple

import torch

from nb_ddp.base import workspace
from nb_ddp.base.raw import bytes_at
from nb_ddp.model.traffic import CollectiveMismatch, Wait
from nb_ddp.rank.collectives.tracker import Tracker

_PIECE = 128 << 10
"""A socket takes two, so ranks that all send before they receive do not block each other."""
_HEADER = struct.Struct("QQQ8x")
"""The call's number, a checksum of its form, and the number of bytes in all its pieces."""


class _Call(NamedTuple):
    wait: Wait
    form: int
    header: bytes


class Neighbours:
    def __init__(self, tracker: Tracker, folder: Path) -> None:
        self._tracker, self._folder = tracker, folder
        self._rank, self._size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
        self._peers: dict[int, socket.socket] = {}
        others = (it for it in range(self._size) if it != self._rank)
        # Only Linux has Unix sockets that keep long messages whole.
        self.is_available = sys.platform == "linux" and 1 < self._size == int(
            os.environ["LOCAL_WORLD_SIZE"]
        )
        size = _HEADER.size + _PIECE
        self._rooms = {it: memoryview(bytearray(size)) for it in others if self.is_available}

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
                _prepare(peer)
                self._peers[int(peer.recv(16))] = peer
        own.unlink()

    def gather(self, name: str, own: memoryview, tensor: Any = None) -> list[bytearray]:
        """Returns every rank's bytes. If they are a `tensor`'s, all must have its form."""
        call, start = self._begin(name, own, tensor), 0
        parts = [bytearray(own if rank == self._rank else b"") for rank in range(self._size)]
        awaited = list(self._peers)
        while awaited or start < len(own):
            if not start or start < len(own):
                self._send(call, own[start : start + _PIECE])
            start += _PIECE
            for rank in list(awaited):
                piece, total = self._receive(call, rank)
                parts[rank] += piece
                if len(parts[rank]) == total:
                    awaited.remove(rank)
        return parts

    def add_up(self, flat: torch.Tensor) -> None:
        """In place, and in the order of the ranks, so that all get the same bits."""
        call = self._begin("all_reduce", own := bytes_at(flat.data_ptr(), flat.nbytes), flat)
        arrived = {
            rank: torch.frombuffer(room, dtype=flat.dtype, offset=_HEADER.size)
            for rank, room in self._rooms.items()
        }
        self._send(call, own[:_PIECE])
        for at, piece in enumerate(flat.split(_PIECE // flat.itemsize), 1):
            if at * _PIECE < len(own):  # it travels while this one is added
                self._send(call, own[at * _PIECE : (at + 1) * _PIECE])
            else:
                arrived = {rank: each[: len(piece)] for rank, each in arrived.items()}
            for rank in self._peers:
                self._receive(call, rank)
            *firsts, last = (arrived.get(rank, piece) for rank in range(self._size))
            torch.add(functools.reduce(torch.Tensor.add_, firsts), last, out=piece)

    def _begin(self, name: str, own: memoryview, tensor: Any) -> _Call:
        wait = self._tracker.among_neighbours(name, tensor)
        self._tracker.stopwatch.count(len(own))
        form = zlib.crc32(repr(wait.operation.form).encode())
        return _Call(wait, form, _HEADER.pack(wait.goal, form, len(own)))

    def _send(self, call: _Call, piece: memoryview) -> None:
        for peer in self._peers.values():
            self._during(call, peer.sendmsg, [call.header, piece], (), socket.MSG_NOSIGNAL)

    def _receive(self, call: _Call, rank: int) -> tuple[memoryview, int]:
        """Returns the next piece, which is in that rank's room, and the size of all its pieces."""
        number, room = 0, self._rooms[rank]
        while number < call.wait.goal:  # an interrupted call may have left its pieces
            size = self._during(call, self._peers[rank].recv_into, room)
            number, form, total = _HEADER.unpack_from(room)
        if (number, form) != (call.wait.goal, call.form):
            raise CollectiveMismatch.between(rank, call.wait.operation)
        return room[_HEADER.size : size], total

    def _during(self, call: _Call, transfer: Any, *args: Any) -> int:
        try:
            size: int = self._tracker.during(call.wait, transfer, *args)
        except ConnectionError:
            size = 0
        if not size:
            raise RuntimeError("Connection closed by peer")
        return size


def _socket() -> socket.socket:
    return _prepare(socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET))


def _prepare(made: socket.socket) -> socket.socket:
    made.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 2 * _PIECE)
    made.settimeout(None)  # whatever default the user has set
    return made
