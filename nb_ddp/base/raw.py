"""Reads objects and memory without running any of the objects' own code."""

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
"""A view of the whole address space. Slicing it takes a third of the time of a ctypes call."""
_WORD = ctypes.sizeof(ctypes.c_size_t)
_WORDS = _MEMORY[_WORD - 1 :].cast("P")
_ITEMS_AT = object.__basicsize__ + _WORD  # a list's item pointer follows its length


def bytes_at(address: int, size: int) -> memoryview:
    """Returns a view of raw memory, which is valid only while the memory's owner lives.

    `Tensor.numpy()` is no alternative, since it forbids resizing the tensor afterwards.
    """
    return _MEMORY[address - 1 : address - 1 + size] if size else memoryview(bytearray())


def _pointers(objects: list[Any]) -> memoryview:
    """Returns the list's internal array of item pointers. No other thread may use the list."""
    return bytes_at(_WORDS[(id(objects) + _ITEMS_AT) // _WORD - 1], len(objects) * _WORD)


def identities(objects: list[Any]) -> bytes:
    """Hashes the objects' addresses. The caller must own the list, and keep the objects alive."""
    return xxhash.xxh3_128_digest(_pointers(objects))


def addresses(objects: Iterable[Any]) -> "array[int]":
    """Returns the `id` of every object, without one Python call per object."""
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


def set_locals(frame: Any, values: dict[str, Any]) -> None:
    frame.f_locals.update(values)
    if sys.version_info < (3, 13):  # there, `f_locals` is a copy
        ctypes.pythonapi.PyFrame_LocalsToFast(ctypes.py_object(frame), 0)
        frame.f_locals.clear()
