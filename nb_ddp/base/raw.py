"""Looking at objects and memory without running anyone's code."""

import ctypes
from collections.abc import Iterable
from typing import Any

import xxhash

_view_of = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.c_ssize_t, ctypes.c_int)(
    ("PyMemoryView_FromMemory", ctypes.pythonapi)
)
_WRITABLE = 0x200


def bytes_at(address: int, size: int) -> memoryview:
    """Raw memory, valid while its owner lives. `Tensor.numpy()` would forbid a later resize."""
    return _view_of(address, size, _WRITABLE) if size else memoryview(bytearray())


def identities(objects: Iterable[Any]) -> bytes:
    """A hash of their addresses, which a tuple has side by side. They must be kept alive."""
    held = tuple(objects)
    return xxhash.xxh3_128_digest(
        bytes_at(id(held) + tuple.__basicsize__, len(held) * tuple.__itemsize__)
    )


def attributes(obj: Any) -> dict[str, Any]:
    """As `vars`, but it runs none of the object's code."""
    try:
        found = object.__getattribute__(obj, "__dict__")
    except AttributeError:
        return {}
    return found if type(found) is dict else {}
