"""Large buffers are written once into anonymous files, which each receiver maps copy-on-write."""

import mmap
import os
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

from nb_ddp.base import pages, system

SHARED_FROM = 8 << 20
"""Buffers this large stay in the mapped file. Smaller ones are copied out, and can be resized."""
CHUNK = 64 << 20
_INLINE_BELOW = 16 << 10
_STRIPED_FROM = 4 << 20
_ALIGNMENT = 64
_MOST_THREADS = 4
_LASTING_LANE = -1


class Span(NamedTuple):
    file: int
    offset: int
    size: int
    lasting: bool


class Stripes(NamedTuple):
    spans: list[Span]


Blob = bytes | Span | Stripes


def threads_for_copying() -> int:
    return min(_MOST_THREADS, system.usable_cores())


class BufferWriter:
    """Writes buffers into anonymous files.

    A `lasting` buffer may stay mapped in the receiver. Those go into a separate file, so that they
    do not keep the memory of the other buffers alive.
    """

    def __init__(
        self,
        progress: Callable[[int], None] | None = None,
        inline: bool = False,
        share: bool = True,
        new_file: Callable[[], int] = system.anonymous_file,
    ) -> None:
        """`share` says whether the reader's objects may keep using these files as their memory."""
        self.share = share
        self.descriptors: list[int] = []
        self._files: dict[int, int] = {}
        """For each lane (a file that is written separately), the file's index in `descriptors`."""
        self._progress = progress
        self._inline, self._new_file = inline, new_file
        self._written = 0

    def put(self, chunks: Iterable[memoryview], size: int, lasting: bool) -> Blob:
        if self._inline or size < _INLINE_BELOW:
            return b"".join(map(bytes, chunks))
        span = self._reserve(_LASTING_LANE if lasting and size >= SHARED_FROM else 0, size)
        position = span.offset
        for chunk in chunks:
            for piece in _split(chunk, CHUNK):
                _write(self.descriptors[span.file], piece, position)
                position += len(piece)
                self._count(len(piece))
        return span

    def put_striped(self, data: memoryview) -> Blob:
        """Writes to several files in parallel, for a reader that can take the bytes in pieces.

        This is faster than `put`: most of the time goes into allocating pages, and a file allows
        only one writer at a time.
        """
        if self._inline or len(data) < _STRIPED_FROM or (lanes := threads_for_copying()) == 1:
            return self.put([data], len(data), lasting=False)

        def write(span: Span, piece: memoryview) -> None:
            _write(self.descriptors[span.file], piece, span.offset)

        stripes = Stripes([])
        with ThreadPoolExecutor(lanes) as threads:
            for batch in _split(data, lanes * CHUNK):
                pieces = _split(batch, -(-len(batch) // lanes))
                spans = [self._reserve(lane, len(piece)) for lane, piece in enumerate(pieces)]
                list(threads.map(write, spans, pieces))
                stripes.spans.extend(spans)
                self._count(len(batch))
        return stripes

    def _reserve(self, lane: int, size: int) -> Span:
        if lane not in self._files:
            self._files[lane] = len(self.descriptors)
            self.descriptors.append(self._new_file())
        end = os.fstat(self.descriptors[self._files[lane]]).st_size
        return Span(self._files[lane], end + -end % _ALIGNMENT, size, lane == _LASTING_LANE)

    def _count(self, size: int) -> None:
        self._written += size
        if self._progress:
            self._progress(self._written)

    def close(self) -> None:
        while self.descriptors:
            os.close(self.descriptors.pop())


def _split(data: memoryview, size: int) -> list[memoryview]:
    return [data[start : start + size] for start in range(0, len(data), size)]


def _write(descriptor: int, data: memoryview, position: int) -> None:
    while data:
        done = os.pwrite(descriptor, data, position)
        data, position = data[done:], position + done


class BufferReader:
    def __init__(self, descriptors: Sequence[int], share: bool) -> None:
        self._share = share
        self._files = [mmap.mmap(each, 0, access=mmap.ACCESS_COPY) for each in descriptors]
        self._maps = [memoryview(each) for each in self._files]

    def view(self, blob: Blob) -> memoryview:
        """Returns the blob's bytes, for the caller to copy from."""
        if isinstance(blob, bytes):
            return memoryview(bytearray(blob))
        if isinstance(blob, Stripes):
            return memoryview(bytearray().join(self.pieces(blob)))
        return self._maps[blob.file][blob.offset : blob.offset + blob.size]

    def pieces(self, blob: Blob) -> list[memoryview]:
        """Returns the same bytes as `view`, as consecutive pieces that are not joined."""
        return list(map(self.view, blob.spans if isinstance(blob, Stripes) else [blob]))

    def lasting(self, blob: Blob) -> memoryview | None:
        """Returns the blob's bytes if an object may keep them as its memory, and otherwise None.

        Writes to them are private to this process.
        """
        if not (self._share and isinstance(blob, Span) and blob.lasting):
            return None
        pages.watch(self._files[blob.file])
        return self.view(blob)
