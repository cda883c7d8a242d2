"""Asks the page table whether this process has written to a copy-on-write mapping."""

import ctypes
import mmap
import os
import weakref
from functools import cache

from nb_ddp.base import system

# The top three bits of a page entry's last byte are `present`, `swapped` and `backed by its file`.
_AS_IN_FILE = bytes(it for it in range(256) if it & 0x20 or not it & 0xC0)
_ENTRY = 8

Notes = dict[tuple[int, int], bytes]
_watched: weakref.WeakKeyDictionary[mmap.mmap, tuple[range, Notes]] = weakref.WeakKeyDictionary()


def address_of(data: memoryview | mmap.mmap) -> int:
    return ctypes.addressof(ctypes.c_char.from_buffer(data))


def watch(mapping: mmap.mmap) -> None:
    """Starts tracking writes to a mapping. Nobody may write to the mapped file from now on."""
    if mapping not in _watched and _can_tell():
        start = address_of(mapping)
        _watched[mapping] = range(start, start + len(mapping)), {}


def notes_if_untouched(data: memoryview) -> Notes | None:
    """Returns a cache for these bytes' hashes if they are unmodified and in a watched mapping."""
    if not _watched or data.readonly:
        return None
    start = address_of(data)
    for extent, notes in list(_watched.values()):
        if start in extent and start + len(data) - 1 in extent:
            return notes if _is_untouched(start, len(data)) else None
    return None


def _is_untouched(address: int, size: int) -> bool:
    first, last = address // mmap.PAGESIZE, (address + size - 1) // mmap.PAGESIZE
    length = (last - first + 1) * _ENTRY
    try:
        with open("/proc/self/pagemap", "rb", buffering=0) as table:
            entries = os.pread(table.fileno(), length, first * _ENTRY)
    except OSError:
        return False
    return len(entries) == length and not entries[_ENTRY - 1 :: _ENTRY].translate(None, _AS_IN_FILE)


@cache
def _can_tell() -> bool:
    """Whether the page table shows writes. In a sandbox it may be missing, or say nothing."""
    if not system.LINUX:
        return False
    with open(system.anonymous_file(), "wb") as file:
        file.truncate(mmap.PAGESIZE)
        with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY) as trial:
            was_untouched = trial[0] == 0 and _is_untouched(address_of(trial), 1)
            trial[0] = 1
            return was_untouched and not _is_untouched(address_of(trial), 1)
