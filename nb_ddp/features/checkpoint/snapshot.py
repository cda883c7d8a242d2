"""One rank's part of a checkpoint, between the moment that it is taken and its writing."""

import threading
from collections.abc import Callable, Collection
from typing import Any

from nb_ddp.features.checkpoint import place, variables
from nb_ddp.features.checkpoint.capture import INLINE_BELOW, Capture, Record
from nb_ddp.features.checkpoint.disk import present
from nb_ddp.features.checkpoint.memory import HostCopy
from nb_ddp.features.checkpoint.store import Folder, Json


class Snapshot:
    def __init__(
        self,
        folder: Folder,
        summary: Json,
        state: dict[str, Any],
        capture: Capture,
        given: Collection[str],
        stored: Collection[str],
        host: HostCopy,
    ) -> None:
        """`summary` is what the kernel may read, and `state` is what a rank needs to go on.

        `given` and `stored` have the digests of what need not be written.
        """
        self._folder, self._summary, self._state = folder, summary, state
        self._tables, self._roots = capture.tables, capture.roots
        self._is_released = threading.Event()
        self._is_copied = host.take(capture.to_copy(given, stored.__contains__))
        self.blobs: set[str] = set()

    def await_release(self) -> None:
        """If the host has no room for a copy, training waits until the state is on disk."""
        if not self._is_copied:
            self._is_released.wait()

    def release(self) -> None:
        self._tables = {}
        self._is_released.set()

    def write(self, between: Callable[[], None]) -> Json:
        folder, rank, left_out = self._folder, place.RANK, {}
        large = [(n, it.content) for n, table in self._tables.items() for it in table if it.content]
        large = [pair for pair in large if pair[1].size >= INLINE_BELOW]
        # Replicas have equal blobs, so each rank begins at its own place and skips the others'.
        start = len(large) * place.LOCAL_RANK // place.ON_THIS_HOST
        for name, content in large[start:] + large[:start]:
            if content.is_left_out:
                left_out[content.digest] = variables.shown(name)
            else:
                folder.put(content.digest, content.size, content.chunks())
                self.blobs.add(content.digest)
            between()
        tables = {
            name: folder.put_object([_stored(each) for each in table])
            for name, table in self._tables.items()
            if table
        }
        listed = {} if place.LOCAL_RANK else {"present": present.now()}
        state = folder.put_object(self._state | {"tables": tables, "roots": self._roots} | listed)
        summary = self._summary | {"left_out": left_out}
        blobs = sorted({*self.blobs, *tables.values(), state})
        own = {"state": state, "blobs": blobs}
        folder.flush_blobs()
        folder.write(f"{summary['name']}.{rank}", summary | own)
        return summary


def _stored(record: Record) -> tuple[Any, ...]:
    if content := record.content:
        is_small = content.size < INLINE_BELOW
        stored = content.as_bytes() if is_small else (content.digest, content.size)
        record = record._replace(content=stored)
    return tuple(record)
