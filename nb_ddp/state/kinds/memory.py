"""What tensor storages and NumPy arrays have in common: a block of bytes, known by its hash."""

import ctypes
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from nb_ddp import system
from nb_ddp.state.buffers import CHUNK
from nb_ddp.state.kinds.base import Capture, Content, Kind

_view_of = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.c_ssize_t, ctypes.c_int)(
    ("PyMemoryView_FromMemory", ctypes.pythonapi)
)
_WRITABLE = 0x200
_MOST_THREADS = 4


def bytes_at(address: int, size: int) -> memoryview:
    """Raw memory, valid while its owner lives. `Tensor.numpy()` would forbid a later resize."""
    return _view_of(address, size, _WRITABLE) if size else memoryview(bytearray())


def copy_to(address: int, source: memoryview) -> None:
    """`source` is writable. One thread is far from what the memory can do, so several share it."""
    size = len(source)
    if size <= CHUNK:
        bytes_at(address, size)[:] = source
        return
    origin = ctypes.addressof(ctypes.c_char.from_buffer(source))

    def copy(start: int) -> None:
        ctypes.memmove(address + start, origin + start, min(CHUNK, size - start))

    with ThreadPoolExecutor(min(_MOST_THREADS, system.usable_cores())) as threads:
        list(threads.map(copy, range(0, size, CHUNK)))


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
