"""Connects and aborts NCCL's communicators. Only process groups on NCCL need this."""

import contextlib
import functools
import threading
import time
from collections.abc import Callable, Iterator
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from nb_ddp.compat.internals import groups
from nb_ddp.model.traffic import Operation
from nb_ddp.rank.collectives.graphs import Graphs
from nb_ddp.rank.collectives.meetings import Meetings
from nb_ddp.rank.collectives.streams import Streams
from nb_ddp.rank.collectives.tracker import Tracker

_LEAVING_MAY_TAKE = 2.0
_MOMENT = 0.05


class Communicators:
    def __init__(self, rank: int, tracker: Tracker, streams: Streams, timeout: timedelta) -> None:
        self.device = streams.driver.device
        self.meetings = Meetings(rank, tracker)
        self.graphs = Graphs(tracker, streams)
        self._tracker, self._streams, self._timeout = tracker, streams, timeout
        self._stream = torch.cuda.Stream()
        self._token = torch.empty(1, device=self.device)
        self._pairs: dict[tuple[Any, int], Any] = {}
        self._aborting = threading.Lock()
        self._log_level: int | None = None
        if groups.aborts_one_by_one():
            tracker.carrier = self._backend_of_pair

    def reset(self) -> None:
        self.meetings.reset()
        self._pairs = {}
        if self._log_level is not None:
            groups.set_log_level(self._log_level)
        self._log_level = None

    def adopt(self, group: Any) -> None:
        group.bound_device_id = self.device  # otherwise the group's barrier would run on gloo
        if groups.nccl_backend(group):
            self._streams.is_timed = groups.time_collectives(group)
            self._streams.needs_marks = groups.is_nccl2(groups.nccl_backend(group))

    def connect(self, group: Any) -> None:
        """Connects the group's communicator by running a collective on it.

        torch's eager initialization would put all sends and receives in one queue.
        """
        members = groups.members(group)
        if groups.nccl_backend(group) and len(members) > 1:
            self.meetings.hold(Operation(group.group_name, 0, "new_group"), members, members)
            with torch.cuda.stream(self._stream):
                dist.all_reduce(self._token, group=group)

    def _backend_of_pair(self, group: Any, peer: int) -> Any:
        """Gives each pair of ranks its own backend, so that all can be aborted at once."""
        if (group, peer) not in self._pairs:
            prefix = f"pair {group.group_name} {sorted((group.rank(), peer))}"
            store = dist.PrefixStore(prefix, self._tracker.store)
            self._pairs[group, peer] = groups.sibling_backend(group, store, self._timeout)
        return self._pairs[group, peer]

    def begin_abort(self) -> threading.Thread:
        self._streams.is_aborted = self.meetings.is_aborted = True
        if self._log_level is None:  # torch's watchdogs would print C++ traces of our abort
            self._log_level = groups.set_log_level(groups.ONLY_FATAL)
        return self._streams.driver.start(self._abort_in_turn)

    def _abort_in_turn(self) -> None:
        with self._aborting:
            self._abort()

    def _abort(self) -> None:
        """Ends the kernels, lets every thread leave NCCL, and only then frees the communicators."""
        backends = [groups.nccl_backend(each) or each for each in groups.live().values()]
        backends = [each for each in (*backends, *self._pairs.values()) if hasattr(each, "abort")]
        ended: list[bool] = []
        own = [each for each in backends if not isinstance(each, dist.ProcessGroup)]
        self._at_once([lambda: ended.extend(map(groups.end_kernels, own))])
        deadline = time.monotonic() + (_LEAVING_MAY_TAKE if any(ended) else _MOMENT)
        while self._streams.callers and time.monotonic() < deadline:
            time.sleep(_MOMENT / 10)
        # Each abort waits for the kernels of all communicators, and for every CUDA graph that holds
        # its own, so they must all run at once.
        self._at_once([*(functools.partial(_free, each) for each in backends), self._drop_graphs])

    def _drop_graphs(self) -> None:
        while not self._streams.driver.answers(_MOMENT):
            time.sleep(_MOMENT)
        self.graphs.drop()

    def _at_once(self, jobs: list[Callable[[], None]]) -> None:
        for thread in list(map(self._streams.driver.start, jobs)):
            thread.join()


def _free(backend: Any) -> None:
    with contextlib.suppress(RuntimeError):  # forming the groups again will show what is wrong
        backend.abort()


@contextlib.contextmanager
def world_unbound() -> Iterator[None]:
    """While the world is bound to a GPU, torch makes a new group by splitting it."""
    world = dist.group.WORLD
    if world is None or (device := world.bound_device_id) is None:
        yield
        return
    try:
        world.bound_device_id = None
        yield
    finally:
        world.bound_device_id = device
