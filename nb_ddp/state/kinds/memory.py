"""What tensor storages and NumPy arrays have in common: a block of bytes, known by its hash."""

import ctypes
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import xxhash

from nb_ddp.base import pages
from nb_ddp.base.buffers import CHUNK, SHARED_FROM, threads_for_copying
from nb_ddp.base.raw import bytes_at
from nb_ddp.state.kinds.base import Capture, Content, Kind


def copy_to(address: int, sources: list[memoryview]) -> None:
    """Copies `sources`, which must be writable. One thread cannot use all the memory bandwidth."""
    if sum(map(len, sources)) <= CHUNK:
        for source in sources:
            bytes_at(address, len(source))[:] = source
            address += len(source)
        return
    moves = []
    for source in filter(None, sources):
        origin = pages.address_of(source)
        for start in range(0, len(source), CHUNK):
            moves.append((address + start, origin + start, min(CHUNK, len(source) - start)))
        address += len(source)
    with ThreadPoolExecutor(threads_for_copying()) as threads:
        list(threads.map(lambda move: ctypes.memmove(*move), moves))


def hash_of(data: memoryview) -> bytes:
    """Hashes a big block in threads. The result does not depend on their count, as hosts differ."""
    if len(data) < SHARED_FROM:
        return xxhash.xxh3_128_digest(data)
    if len(data) <= CHUNK:
        return _hash_piece(data)
    pieces = (data[start : start + CHUNK] for start in range(0, len(data), CHUNK))
    with ThreadPoolExecutor(threads_for_copying()) as threads:
        return xxhash.xxh3_128_digest(b"".join(threads.map(_hash_piece, pieces)))


def _hash_piece(piece: memoryview) -> bytes:
    """Memory that is mapped from the kernel is hashed once, and again only after a write."""
    if (known := pages.notes_if_untouched(piece)) is None:
        return xxhash.xxh3_128(piece).digest()
    if (place := (pages.address_of(piece), len(piece))) not in known:
        digest = xxhash.xxh3_128(piece).digest()
        if pages.notes_if_untouched(piece) is None:  # another thread has written meanwhile
            return digest
        known[place] = digest
    return known[place]


class Memory(Kind):
    """The stamp is (bytes, hash, details). Only a hash sees writes through `.data` or NumPy.

    A new block that lies inside another, as after `torch.from_numpy`, arrives with that host as
    its one part and an offset as its payload.
    """

    head = 1

    def size(self, stamp: Any) -> int:
        return int(stamp[0])

    def address(self, obj: Any) -> int | None:
        """Where its bytes start, if they are contiguous and in main memory."""
        raise NotImplementedError

    def is_borrowed(self, obj: Any) -> bool:
        """Whether its bytes may belong to another object."""
        raise NotImplementedError

    def known_capture(self, obj: Any, content: Content) -> Capture | None:
        return (), content.stamp
