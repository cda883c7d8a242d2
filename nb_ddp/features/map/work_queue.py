"""Gives the items of a map to whichever rank is free, and keeps the results, all as bytes."""

import functools
import threading
import time
from collections import deque
from typing import Any, NamedTuple

import xxhash

from nb_ddp.errors import StateError
from nb_ddp.model.layout import Layout
from nb_ddp.model.parts import RunPart
from nb_ddp.model.protocol import Execute
from nb_ddp.model.report import RunReport

_MOST_BYTES_AT_ONCE = 4 << 20


class Request(NamedTuple):
    """A rank's request for work. The answer has further items, by index."""

    results: dict[int, bytes]
    wanted: int
    """How many items the rank can take, or 0 if it has stopped."""
    has_named_item: bool = False
    """Whether the rank's exception already says in which item it was raised."""


class WorkQueue(RunPart):
    holds_results = True

    def __init__(
        self, items: list[bytes], results: dict[int, bytes], notices: list[str], seeds: list[int]
    ) -> None:
        self.items, self.results, self._notices, self.seeds = items, results, notices, seeds
        self.assigned: dict[int, list[int]] = {}
        """Each rank's unfinished items. Empty for a rank whose exception names its item."""
        self._plan()
        self._began = self._latest = 0.0
        self._lock = threading.Lock()

    def prepare(self, cell: Execute, report: RunReport) -> None:
        self._ranks = len(cell.selected)
        cell.checks &= {"devices", "shared_file"}  # the ranks are meant to differ
        cell.has_own_noise = False  # each item has its own seed
        report.notices += self._notices

    def finished_work(self) -> tuple[Any, dict[int, bytes]]:
        with self._lock:
            done = {index: it for index, it in self.results.items() if it}
        return (self._digest, list(self.seeds)), done

    def take_work(self, plan: Any, results: dict[int, bytes]) -> None:
        digest, self.seeds[:] = plan
        if digest != self._digest:
            raise StateError("the map's items have changed since its checkpoint, which is kept.")
        self.results |= results
        self._plan()

    def _plan(self) -> None:
        self._left = deque(index for index in range(len(self.items)) if index not in self.results)
        self._done_before = len(self.results)

    @functools.cached_property
    def _digest(self) -> bytes:
        return xxhash.xxh3_128_digest(b"".join(map(xxhash.xxh3_64_digest, self.items)))

    def answer(self, rank: int, request: Request | None) -> Any:
        """A rank first asks for the seeds, with None."""
        if request is None:
            return self.seeds
        with self._lock:
            self._latest = time.monotonic()
            self._began = self._began or self._latest
            self.results |= request.results
            unfinished = [each for each in self.assigned.pop(rank, ()) if each not in self.results]
            if not request.wanted:
                self.assigned[rank] = [] if request.has_named_item else unfinished[:1]
                return {}
            self._left.extendleft(reversed(unfinished))
            wanted = min(request.wanted, 1 + len(self._left) // (4 * self._ranks))
            given, size = dict[int, bytes](), 0
            while self._left and len(given) < wanted and size < _MOST_BYTES_AT_ONCE:
                index = self._left.popleft()
                given[index] = self.items[index]
                size += len(given[index])
            self.assigned[rank] = list(given)
            return given

    def progress(self) -> tuple[str, float]:
        words = f"{len(self.results):,} of {len(self.items):,} items"
        if (done := len(self.results) - self._done_before) and self._latest > self._began:
            rate = done / (self._latest - self._began)
            words += f", {rate:,.1f} items/s" if rate >= 1 else f", {1 / rate:,.1f} s each"
        return words, len(self.results) / max(1, len(self.items))

    def conclude(
        self, results: dict[int, Any], report: RunReport, layout: Layout, has_failed: bool
    ) -> None:
        report.summaries.append(self.progress()[0])
