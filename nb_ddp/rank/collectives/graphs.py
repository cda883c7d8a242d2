"""Tracks CUDA graphs that contain NCCL kernels, which run at each replay and not at the capture."""

import dataclasses
import functools
import threading
import time
import weakref
from dataclasses import dataclass
from typing import Any

import torch

from nb_ddp.base import interrupts
from nb_ddp.compat import patches
from nb_ddp.compat.internals import autograd, groups, recorder
from nb_ddp.model.traffic import Counter, Operation, Wait
from nb_ddp.rank import stacks
from nb_ddp.rank.collectives.streams import Launch, Streams, own_counter
from nb_ddp.rank.collectives.tracker import Tracker

# A peer that misses a replay misses its first operations, so those are enough to prove a hang.
# Keeping more would only slow the proof down.
_STEPS_TO_PROVE_FROM = 32
_DROPPED = (
    "this CUDA graph holds collectives of a process group that is gone: nb_ddp forms the groups "
    "again after a hang, an error or an interrupt. Capture the graph again."
)


@dataclass
class Contents:
    counts: dict[Counter, int]
    steps: list[Launch]
    firsts: list[Wait]
    """The graph's first operation on each counter. These and `steps` are numbered from 1."""


class Graphs:
    def __init__(self, tracker: Tracker, streams: Streams) -> None:
        self._tracker = tracker
        self._streams = streams
        self._contents: weakref.WeakKeyDictionary[Any, Contents] = weakref.WeakKeyDictionary()
        self._dropped: weakref.WeakSet[Any] = weakref.WeakSet()
        self._using = threading.RLock()
        self._before: dict[Counter, int] = {}
        self._noted: dict[Counter, int] = {}
        self._has_dropped = False
        streams.before_capturing = self._note_calls_from_cpp
        patches.CAPTURE_BEGIN.wrap(self._begin)
        patches.CAPTURE_END.wrap(self._end)
        patches.REPLAY.wrap(self._replay)

    def drop(self, group: str | None = None) -> None:
        """NCCL frees a communicator only once every graph that holds it is gone."""
        with self._using:
            for graph, contents in list(self._contents.items()):
                if group is None or any(counter[1] == group for counter in contents.counts):
                    del self._contents[graph]
                    self._dropped.add(graph)
                    self._has_dropped = True
                    graph.reset()

    def forget_compiled(self) -> None:
        """After graphs were dropped, makes `torch.compile` capture its own graphs again."""
        if self._has_dropped and autograd.may_have_compiled_graphs():
            torch.compiler.reset()
        self._has_dropped = False

    def _begin(self, begin: Any, graph: Any, *args: Any, **kwargs: Any) -> None:
        streams = self._streams
        # A capture is under way. It is another thread's, or torch will raise its own error.
        if streams.captured is not None:
            return begin(graph, *args, **kwargs)  # type: ignore[no-any-return]
        with streams.driver.outside_captures:
            recorder.forget_nccl()
            groups.forget_failed_collectives()
            begin(graph, *args, **kwargs)
            self._before = self._tracker.traffic().counters
            self._noted = dict(self._before)
            streams.captured, streams.driver.is_capturing = [], True
        streams.shift(None)
        self._dropped.discard(graph)
        self._contents.pop(graph, None)

    def _note_calls_from_cpp(self) -> None:
        """Adds the collectives that C++ issued, such as DDP's.

        Only the backend's count shows them.
        """
        traffic, steps = self._tracker.traffic(), self._streams.captured
        assert steps is not None
        self._noted |= {wait.counter: wait.goal for step in steps[-1:] for wait in step.waits}
        for group, members in sorted(traffic.members.items()):
            counter = ("collectives", group)
            count = self._tracker.launched(group)
            for number in range(self._noted.get(counter, count) + 1, count + 1):
                operation = Operation(group, number, "collective", frame=stacks.calling_line())
                wait = Wait(operation, members, counter, number, is_on_gpu=True)
                steps.append(Launch([wait], time.time_ns(), is_from_cpp=True))
            self._noted[counter] = count

    def _end(self, end: Any, graph: Any) -> None:
        try:
            end(graph)
        finally:
            if (steps := self._streams.captured) is not None:
                self._note_calls_from_cpp()
                self._keep(graph, _renumbered(steps, {c: -n for c, n in self._before.items()}))
                self._streams.captured, self._streams.driver.is_capturing = None, False

    def _keep(self, graph: Any, steps: list[Launch]) -> None:
        waits = [wait for step in steps for wait in step.waits]
        counts = {own_counter(wait): wait.goal for wait in waits}
        firsts = {own_counter(wait): wait for wait in reversed(waits)}
        self._tracker.count({counter: -count for counter, count in counts.items()})
        self._tracker.renumber()
        if steps:
            self._contents[graph] = Contents(
                counts, steps[:_STEPS_TO_PROVE_FROM], [*firsts.values()]
            )

    def _replay(self, replay: Any, graph: Any) -> None:
        # An interrupt between counting a replay and launching it would leave a peer stuck unseen.
        with interrupts.held_back(), self._using:
            if graph in self._dropped:
                raise RuntimeError(_DROPPED)
            contents = self._contents.get(graph)
            if contents is None or self._streams.captured is not None:
                return replay(graph)  # type: ignore[no-any-return]
            self._streams.require_communicators()
            before = self._tracker.count(contents.counts)
            self._tracker.renumber()
            firsts = [_shifted(wait, before) for wait in contents.firsts]
            steps = functools.partial(_replayed, contents, before, stacks.calling_line())
            with self._streams.replaying(firsts, steps):
                replay(graph)


def _replayed(contents: Contents, before: dict[Counter, int], line: Any) -> list[Launch]:
    """The launches of one replay. They carry the line of the replay, not that of the capture."""
    steps = _renumbered(contents.steps, before)
    for step in steps:
        step.waits = [
            dataclasses.replace(wait, operation=wait.operation._replace(frame=line))
            for wait in step.waits
        ]
    return steps


def _renumbered(steps: list[Launch], by: dict[Counter, int]) -> list[Launch]:
    return [dataclasses.replace(s, waits=[_shifted(w, by) for w in s.waits]) for s in steps]


def _shifted(wait: Wait, by: dict[Counter, int]) -> Wait:
    goal = wait.goal + by.get(own_counter(wait), 0)
    return dataclasses.replace(wait, operation=wait.operation._replace(number=goal), goal=goal)
