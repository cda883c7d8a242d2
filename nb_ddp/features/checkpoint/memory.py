"""The bytes of a storage or an array: read in chunks, copied to the host, and written back."""

import contextlib
import ctypes
import itertools
import mmap
import sys
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from nb_ddp.base import system
from nb_ddp.base.raw import bytes_at
from nb_ddp.features.checkpoint import place
from nb_ddp.features.checkpoint.store import CHUNK, DIRECT_FROM, PAGE, digest_of

_SHARE_OF_FREE_MEMORY = 0.6


def flat(storage: Any) -> Any:
    torch = sys.modules["torch"]
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)


class Content:
    def __init__(self, source: Any) -> None:
        """`source` is a flat tensor of bytes, or a buffer."""
        self._source, self.size = source, len(source)
        self._digest = ""
        self.is_left_out = False
        """Whether the notebook's earlier cells provide it."""

    def chunks(self) -> Iterator[memoryview]:
        for start in range(0, self.size, CHUNK):
            if hasattr(self._source, "data_ptr"):
                piece = self._source[start : start + CHUNK].cpu()
                yield bytes_at(piece.data_ptr(), len(piece))
            else:
                yield memoryview(self._source)[start : start + CHUNK]

    @property
    def digest(self) -> str:
        self._digest = self._digest or digest_of(self.chunks())
        return self._digest

    def as_bytes(self) -> bytes:
        return b"".join(map(bytes, self.chunks()))

    def move_to(self, target: memoryview) -> None:
        if hasattr(self._source, "data_ptr"):
            sys.modules["torch"].frombuffer(target, dtype=self._source.dtype).copy_(self._source)
        else:
            target[:] = self._source
        self._source = target

    def overwrite(self, chunks: Iterable[Any], start: int = 0) -> None:
        """The first chunk goes to `start`. What falls outside is dropped."""
        for chunk in chunks:
            first, last = max(0, start), min(self.size, start + len(chunk))
            if first < last:
                self._write(first, memoryview(chunk)[first - start : last - start])
            start += len(chunk)

    def _write(self, start: int, piece: memoryview) -> None:
        target = self._source[start : start + len(piece)]
        if not hasattr(target, "data_ptr"):
            target[:] = piece
        elif target.is_cpu:
            bytes_at(target.data_ptr(), len(piece))[:] = piece
        else:
            target.copy_(sys.modules["torch"].frombuffer(bytearray(piece), dtype=target.dtype))


class HostCopy:
    """The memory into which a rank copies its state, so that training can go on.

    Most of a copy's time goes into new pages. So they are touched beforehand, and afterwards the
    system takes them back only if it needs them.
    """

    def __init__(self) -> None:
        self._memory, self._ready = mmap.mmap(-1, 1), 0
        self.last_size = 0

    def _provide(self, size: int) -> bool:
        if size - self._ready > _SHARE_OF_FREE_MEMORY * system.free_memory() / place.ON_THIS_HOST:
            return False
        if size > len(self._memory):
            self._memory, self._ready = mmap.mmap(-1, size + size // 16, flags=mmap.MAP_PRIVATE), 0
            self._advise("MADV_DONTFORK")
        return True

    def _advise(self, name: str) -> None:
        with contextlib.suppress(AttributeError, OSError):
            self._memory.madvise(getattr(mmap, name))

    def prepare(self, size: int, between: Callable[[], None]) -> None:
        if size > self._ready and self._provide(size):
            address = ctypes.addressof(ctypes.c_char.from_buffer(self._memory))
            for start in range(0, size, CHUNK):
                ctypes.memset(address + start, 0, min(CHUNK, size - start))  # it frees the GIL
                between()
            self._ready = size

    def take(self, contents: list[Content]) -> bool:
        """False if the host has no room. A large one begins at a page, to go straight to disk."""
        contents = sorted(contents, key=lambda each: -each.size)
        sizes = [it.size + -it.size % (PAGE if it.size >= DIRECT_FROM else 1) for it in contents]
        self.last_size = sum(sizes)
        if not self._provide(self.last_size):
            return False
        for each, start in zip(contents, itertools.accumulate([0, *sizes]), strict=False):
            if each.size:
                each.move_to(memoryview(self._memory)[start : start + each.size])
        return True

    def release(self) -> None:
        self._advise("MADV_FREE")
        self._ready = 0
