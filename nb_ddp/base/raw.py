"""Looking at objects and memory without running anyone's code."""

import ctypes
import sys
from array import array
from collections.abc import Iterable
from typing import Any

import xxhash

_view_of = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.c_ssize_t, ctypes.c_int)(
    ("PyMemoryView_FromMemory", ctypes.pythonapi)
)
_WRITABLE = 0x200
_MEMORY: memoryview = _view_of(1, sys.maxsize, _WRITABLE)
"""A slice of it takes a third of the time of a call through ctypes."""
_WORD = ctypes.sizeof(ctypes.c_size_t)
_WORDS = _MEMORY[_WORD - 1 :].cast("P")
_ITEMS_AT = object.__basicsize__ + _WORD  # after its length


def bytes_at(address: int, size: int) -> memoryview:
    """Raw memory, valid while its owner lives. `Tensor.numpy()` would forbid a later resize."""
    return _MEMORY[address - 1 : address - 1 + size] if size else memoryview(bytearray())


def _pointers(objects: list[Any]) -> memoryview:
    """A list has them side by side. No other thread may have that list."""
    return bytes_at(_WORDS[(id(objects) + _ITEMS_AT) // _WORD - 1], len(objects) * _WORD)


def identities(objects: list[Any]) -> bytes:
    """A hash of their addresses. The list is the caller's own, and they must be kept alive."""
    return xxhash.xxh3_128_digest(_pointers(objects))


def addresses(objects: Iterable[Any]) -> "array[int]":
    """The `id` of each, with no call for each."""
    found, held = array("Q"), list(objects)
    found.frombytes(_pointers(held))
    return found


def attributes(obj: Any) -> dict[str, Any]:
    """As `vars`, but it runs none of the object's code."""
    try:
        found = object.__getattribute__(obj, "__dict__")
    except AttributeError:
        return {}
    return found if type(found) is dict else {}
