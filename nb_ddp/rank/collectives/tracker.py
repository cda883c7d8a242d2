"""Counts this rank's communication, so that the kernel can prove a hang from all ranks' counts."""

import collections
import dataclasses
import functools
import os
import queue
import sys
import threading
import time
import weakref
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch

from nb_ddp.base.threads import in_background
from nb_ddp.compat import patches
from nb_ddp.compat.internals import autograd, groups, recorder
from nb_ddp.model.traffic import ON_CPU, Counter, Frame, Operation, Traffic, Wait
from nb_ddp.rank import stacks
from nb_ddp.rank.collectives.board import Board
from nb_ddp.rank.collectives.operations import (
    bytes_in,
    called_operation,
    form_of,
    is_for_cpu,
    is_uneven,
    recorded_operation,
    users_name,
)
from nb_ddp.rank.collectives.streams import Launch, Streams, own_counter
from nb_ddp.rank.collectives.threads import Threads
from nb_ddp.rank.costs.stopwatch import Stopwatch

_RECORD_LIFETIME = 1.0
_HISTORY = 512
_NEIGHBOURS = "neighbours"
_NO_TIMEOUT = timedelta(days=1)


class Tracker:
    def __init__(
        self, rank: int, streams: Streams | None, board: Board, stopwatch: Stopwatch
    ) -> None:
        self.stopwatch = stopwatch
        self._rank, self._everyone = rank, tuple(range(int(os.environ["WORLD_SIZE"])))
        self._board = board
        self._main = threading.main_thread().ident
        self.streams = streams
        if streams:
            streams.count_collectives = lambda: {it: self.launched(it) for it in groups.live()}
        self.threads = Threads(lambda: self.store)
        self.store: Any = None
        """The store of the current process groups."""
        self.is_on = False
        """False if torch does not provide its own counts, in which case no call is tracked."""
        self.carrier: Callable[[Any, int], Any] = lambda group, peer: group
        """Returns the group or backend that carries an unbatched send or receive on the GPU."""
        self.on_call: Callable[[str, tuple[Any, ...], Frame | None], None] = lambda *_: None
        """Called with the kind, the arguments and the line of each call made from Python."""
        self.impatient_groups: set[str] = set()
        self._timed: set[int] = set()
        """The threads that are in a call for which the user has given a timeout."""
        self.reset()
        patches.COLLECTIVES.wrap(self._collective)
        patches.UNCOUNTED.wrap(self._uncounted_call)
        patches.START_BATCH.wrap(self._start_coalescing)
        patches.END_BATCH.wrap(self._end_coalescing)
        patches.WORK_WAIT.wrap(self._wait_for_work)
        patches.FUTURE_WAIT.wrap(functools.partial(self.during, None))

    @property
    def current(self) -> Wait | None:
        """The call that the main thread is inside, which the backend's record may not show."""
        return self.threads.inside.get(self._main)

    def will_time_out(self, waits: list[Wait]) -> bool:
        names = {wait.operation.group.removesuffix(ON_CPU) for wait in waits if not wait.is_on_gpu}
        return bool(self._timed or names & self.impatient_groups)

    def reset(self) -> None:
        self.threads.reset()
        self._counters: collections.Counter[Counter] = collections.Counter()
        self._uncounted: collections.Counter[str] = collections.Counter()
        self._frozen: dict[str, int] = {}
        self._journal: collections.deque[Operation] = collections.deque(maxlen=32)
        self._first: list[Operation] = []
        self._last: collections.deque[Operation] = collections.deque(maxlen=_HISTORY)
        self._board.clear()
        self._works: dict[int, Wait] = {}
        self._coalescing: dict[str, list[Wait]] = {}
        self.formed_at = time.time_ns()
        self._record: tuple[float, Any, list[Operation], list[Wait]] = (0, None, [], [])
        if self.streams:
            self.streams.reset()

    def begin_cell(self) -> None:
        self._journal.clear()
        self._first.clear()
        self._last.clear()
        self._board.clear()

    @property
    def history(self) -> list[Operation]:
        return [*self._first, *self._last]

    def route(self, group: Any, args: tuple[Any, ...]) -> tuple[str | None, bool]:
        """The name that a call counts under, and whether it goes to NCCL."""
        name = groups.name_of(group) if self.is_on else None
        if name is None or not (self.streams and groups.nccl_backend(group)):
            return name, False
        if is_for_cpu(args):
            return (name + ON_CPU if groups.cpu_backend(group) else None), False
        return name, True

    def _backend(self, name: str, group: Any) -> Any:
        if name.endswith(ON_CPU):
            return groups.cpu_backend(group)
        return (self.streams and groups.nccl_backend(group)) or groups.cpu_backend(group)

    def collectives(self, name: str, group: Any) -> int:
        """How many collectives this rank has issued on one backend of a group."""
        if name in self._frozen:
            return self._frozen[name]
        return self._issued(name, group) - self._uncounted[name]

    def _issued(self, name: str, group: Any) -> int:
        backend = self._backend(name, group)
        return (backend and groups.operations_issued(backend)) or 0

    def launched(self, name: str) -> int:
        """How many collectives this rank has issued on a group's NCCL backend."""
        group = groups.live().get(name)
        return self.collectives(name, group) if group and groups.nccl_backend(group) else 0

    def count(self, more: dict[Counter, int]) -> dict[Counter, int]:
        """Counts operations that no call to a backend shows. Returns the previous counts."""
        before = {}
        for counter, count in more.items():
            kind, group, *rest = counter
            if kind == "collectives":
                before[counter] = self.launched(group)
                self._uncounted[group] -= count
            else:
                before[counter] = self._counters[counter]
                self._counters[counter] += count
                if kind == "recv":
                    self._counters["recv all", group, rest[0]] += count
        return before

    def renumber(self) -> None:
        """Call this after a graph's capture or replay, which the backend's numbers ignore."""
        if self.streams:
            self.streams.shift(dict(self._uncounted))

    def traffic(self) -> Traffic:
        live = groups.live()
        for name, group in list(live.items()) if self.streams else ():
            if groups.nccl_backend(group) and groups.cpu_backend(group):
                live[name + ON_CPU] = group
        counters = dict(self._counters) | dict(self.threads.late_calls)
        if self.is_on:
            counters |= {("collectives", n): self.collectives(n, g) for n, g in live.items()}
        members = {name: groups.members(group) for name, group in live.items()}
        if self.is_on:
            counters.setdefault(("collectives", _NEIGHBOURS), 0)
            members[_NEIGHBOURS] = self._everyone
        journal, count = list(self._journal), groups.made_so_far()
        return Traffic(counters, members, journal, group_count=count, is_counted=self.is_on)

    def counts(self) -> dict[Counter, int] | None:
        return self.traffic().counters if self.is_on else None

    def is_coalescing(self, name: str) -> bool:
        return name in self._coalescing

    def _caller(self) -> int | None:
        """On a GPU, autograd's own thread works for the main one."""
        is_backward = self.streams and autograd.is_in_backward()
        return self._main if is_backward else threading.get_ident()

    def during(self, wait: Wait | None, call: Any, *args: Any, **kwargs: Any) -> Any:
        inside, caller = self.threads.inside, self._caller()
        is_nested, outer = caller in inside, inside.get(caller)
        try:
            inside[caller] = wait or outer
            if self.stopwatch.timed and caller == self._main:
                with self.stopwatch.waiting():
                    return call(*args, **kwargs)
            return call(*args, **kwargs)
        finally:
            if is_nested:
                inside[caller] = outer
            else:
                inside.pop(caller, None)

    def _until(self, timeout: Any, wait: Wait | None, call: Any) -> Any:
        ident = threading.get_ident()
        try:
            if isinstance(timeout, timedelta) and timedelta(0) < timeout < _NO_TIMEOUT:
                self._timed.add(ident)
            return self.during(wait, call)
        finally:
            self._timed.discard(ident)

    def meeting(self, kind: str, group: str, members: tuple[int, ...]) -> Wait:
        """Count a call that every member must make, and that is no collective to the backend."""
        self._board.clear()  # a new group may take an old one's name
        counter = (kind, group, members)
        self._counters[counter] += 1
        number = self._counters[counter]
        return Wait(Operation(group, number, kind), members, counter, number)

    def among_neighbours(self, kind: str, tensor: Any) -> Wait:
        """Counts a collective of `neighbours.py`."""
        self._counters[counter := ("collectives", _NEIGHBOURS)] += 1
        number, frame = self._counters[counter], stacks.calling_line()
        shape, dtype = (None, "") if tensor is None else form_of(tensor)
        self._note(operation := Operation(_NEIGHBOURS, number, kind, shape, dtype, frame))
        return Wait(operation, self._everyone, counter, number)

    def _note(self, operation: Operation) -> None:
        self._journal.append(operation)
        if sys.exc_info()[0] is None:
            (self._first if len(self._first) < _HISTORY else self._last).append(operation)

    def _collective(self, call: Any, group: Any, *args: Any, **kwargs: Any) -> Any:
        given = (*args, *kwargs.values())
        if self.streams and call.__name__ == "barrier" and groups.barrier_ignores_gpu():
            for options in given if groups.nccl_backend(group) else ():
                options.device = self.streams.driver.device
        name, is_on_gpu = self.route(group, given)
        if name is None:
            return call(group, *args, **kwargs)
        if self.streams and is_on_gpu:
            self.streams.require_communicators()
        issue = functools.partial(call, group, *args, **kwargs)
        if self._caller() == self._main:
            return self._count_collective(name, is_on_gpu, issue, is_late=False)
        operation = Operation(name, 0, users_name(call))
        with self.threads.calling(operation, groups.members(group)) as is_late:
            return self._count_collective(name, is_on_gpu, issue, is_late)

    def _count_collective(self, name: str, is_on_gpu: bool, issue: Any, is_late: bool) -> Any:
        kind, group, args = users_name(issue.func), issue.args[0], issue.args[1:]
        operation = called_operation(name, self.collectives(name, group) + 1, kind, args, is_late)
        self.on_call(kind, args, operation.frame)
        if self.stopwatch.timed:
            self.stopwatch.count(bytes_in(args))
        is_captured = is_on_gpu and self.streams and self.streams.captured is not None
        if not is_captured and name not in self._coalescing:
            self._note(operation)
            self._board.post(operation)
            if not (is_on_gpu or is_late):
                self._board.require_agreement(operation, groups.members(group))
        if not self.streams and recorder.sees_gloo():
            return issue()
        members, counter = groups.members(group), ("collectives", name)
        wait = Wait(operation, members, counter, operation.number, is_on_gpu=is_on_gpu)
        if not (is_on_gpu and self.streams):
            return self._remember(issue(), wait)
        given = (*args, *issue.keywords.values())
        is_async = any(getattr(x, "asyncOp", False) for x in given)
        if is_uneven(given) and not (is_async or is_captured or name in self._coalescing):
            # The recorder watches another stream than the one that this runs on.
            with self.streams.replaying([wait], lambda: [Launch([wait], 0)]):
                return issue()
        work = self._launch(name, [wait], issue, blocks=kind == "barrier" and not is_async)
        return self._remember(work, wait) if kind == "barrier" else work

    def _launch(self, name: str, waits: list[Wait], issue: Any, blocks: bool = False) -> Any:
        assert self.streams
        if name in self._coalescing:
            work = issue()
            self._coalescing[name] += waits
            return work
        return self.during(waits[0], self.streams.launch, waits, issue, blocks)

    def _start_coalescing(self, start: Any, group: Any, device: Any) -> None:
        name, is_on_gpu = self.route(group, (device,))
        if name and is_on_gpu:
            self._coalescing[name] = []
        start(group, device)

    def _end_coalescing(self, end: Any, group: Any, device: Any) -> Any:
        name = self.route(group, (device,))[0] or ""
        parts = self._coalescing.pop(name, [])
        waits = [wait for wait in parts if wait.counter[0] != "collectives"]
        if first := next((wait for wait in parts if wait.counter[0] == "collectives"), None):
            number = self.collectives(name, group)  # the collectives of a batch share one number
            operation = first.operation._replace(number=number)
            waits.append(dataclasses.replace(first, operation=operation, goal=number))
        issue = functools.partial(end, group, device)
        return self._launch(name, waits, issue) if waits else issue()

    def _uncounted_call(self, call: Any, group: Any, *args: Any, **kwargs: Any) -> Any:
        method, members = call.__name__, groups.members(group)
        is_barrier = method == "monitored_barrier"
        name, is_on_gpu = self.route(group, (torch.device("cpu"),) if is_barrier else args)
        issue = functools.partial(call, group, *args, **kwargs)
        if name is None or (is_on_gpu and (method == "recv_anysource" or len(args) != 3)):
            return issue()
        if self._caller() == self._main:
            return self._count_transfer(name, is_on_gpu, issue)
        is_pair = len(args) == 3 and 0 <= args[1] < len(members)
        pair = tuple(sorted({self._rank, members[args[1]]})) if is_pair else ()
        with self.threads.calling(Operation(name, 0, method), members if is_barrier else pair):
            return self._count_transfer(name, is_on_gpu, issue)

    def _count_transfer(self, name: str, is_on_gpu: bool, issue: Any) -> Any:
        method, group, args = issue.func.__name__, issue.args[0], issue.args[1:]
        members = groups.members(group)
        self.on_call(method, args, None)
        if self.stopwatch.timed and method == "send":
            self.stopwatch.count(bytes_in(args))
        if self.streams and is_on_gpu:
            self.streams.require_communicators()
            return self._transfer_on_gpu(method, name, members, args, issue)
        wait = self._describe(method, name, members, args)
        # gloo applies a monitored barrier's timeout on the first member alone.
        timeout = _timeout(args, issue.keywords) if members[:1] == (self._rank,) else None
        before = self._frozen[name] = self.collectives(name, group)
        try:
            return self._remember(self._until(timeout, wait, issue), wait)
        finally:
            self._uncounted[name] = self._issued(name, group) - before
            self._frozen.pop(name, None)

    def _transfer_on_gpu(
        self, method: str, name: str, members: tuple[int, ...], args: tuple[Any, ...], issue: Any
    ) -> Any:
        # NCCL ignores tags, but batched and unbatched transfers use different communicators.
        has_only_one = groups.is_nccl2(groups.nccl_backend(issue.args[0]))
        way = "batch" if name in self._coalescing or has_only_one else "single"
        wait = self._describe(method, name, members, (*args[:2], way))
        if wait is None:
            return issue()
        operation = wait.operation._replace(frame=stacks.calling_line())
        wait = dataclasses.replace(wait, operation=operation, is_on_gpu=True)
        if (
            way == "single"
            and (carrier := self.carrier(issue.args[0], args[1])) is not issue.args[0]
        ):
            issue = functools.partial(getattr(carrier, method), *args)
        try:
            return self._launch(name, [wait], issue)
        except Exception:
            self.count({own_counter(wait): -1})
            raise

    def _remember(self, work: Any, wait: Wait | None) -> Any:
        if work is not None and wait is not None:
            self._works[id(work)] = wait
            weakref.finalize(work, self._works.pop, id(work), None).atexit = False
        return work

    def _describe(
        self, method: str, group: str, members: tuple[int, ...], args: tuple[Any, ...]
    ) -> Wait | None:
        if method == "monitored_barrier":
            return self.meeting(method, group, members)
        counters, me = self._counters, self._rank
        if method == "recv_anysource" and len(args) == 2:
            counters["recv any", group, args[1]] += 1
            counters["recv all", group, args[1]] += 1
            goal = counters["recv all", group, args[1]]
            others = tuple(rank for rank in members if rank != me)
            return Wait(
                Operation(group, goal, "recv"), others, ("send", group, args[1], me), goal, True
            )
        if method not in ("send", "recv") or len(args) != 3 or not 0 <= args[1] < len(members):
            return None
        peer, tag = members[args[1]], args[2]
        counters[method, group, tag, peer] += 1
        if method == "recv":
            counters["recv all", group, tag] += 1
        goal = counters[method, group, tag, peer]
        answer = "send" if method == "recv" else "recv"
        return Wait(Operation(group, goal, method), (peer,), (answer, group, tag, me), goal)

    def _wait_for_work(self, call: Any, work: Any, *args: Any, **kwargs: Any) -> Any:
        if self.streams:
            self.streams.wait_for(work)
        wait = self._works.get(id(work))
        block = functools.partial(call, work, *args, **kwargs)
        if wait and wait.any_peer:
            block = functools.partial(_in_thread, block)
        return self._until(_timeout(args, kwargs), wait, block)

    def unfinished(self, traffic: Traffic) -> tuple[list[Operation], list[Wait]]:
        """gloo's record of collectives, and each group's oldest unfinished one."""
        if not recorder.sees_gloo():
            return [], self._latest(traffic)
        read_at, counters, operations, waits = self._record
        if counters != traffic.counters or time.monotonic() - read_at > _RECORD_LIFETIME:
            operations, waits = self._read_record(traffic)
            self._record = (time.monotonic(), traffic.counters, operations, waits)
        return operations, waits

    def _latest(self, traffic: Traffic) -> list[Wait]:
        """Without a record, assumes that each group's last collective is unfinished.

        The peers' counts may then show that it is no hang.
        """
        known, waits = {(it.group, it.number): it for it in traffic.journal}, []
        for group, members in traffic.members.items():
            number = traffic.counters.get(counter := ("collectives", group), 0)
            if number and not self.launched(group):
                operation = known.get((group, number), Operation(group, number, "collective"))
                waits.append(Wait(operation, members, counter, number))
        return waits

    def _read_record(self, traffic: Traffic) -> tuple[list[Operation], list[Wait]]:
        """gloo's own numbers include sends and receives, so ours are counted back from the last."""
        numbers = {name: traffic.counters.get(("collectives", name), 0) for name in traffic.members}
        operations: list[Operation] = []
        oldest: dict[str, Wait] = {}
        for entry in reversed(recorder.gloo()):
            group = entry["process_group"][0]
            group += ON_CPU if group + ON_CPU in numbers else ""
            if entry["time_created_ns"] < self.formed_at or group not in numbers:
                continue
            operation = recorded_operation(entry, group, numbers[group])
            numbers[group] -= 1
            operations.append(operation)
            if not entry["retired"] and entry["state"] != "completed":
                counter = ("collectives", group)
                oldest[group] = Wait(operation, traffic.members[group], counter, operation.number)
        return operations[::-1], list(oldest.values())


def _timeout(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return args[0] if args else kwargs.get("timeout")


def _in_thread(call: Any) -> Any:
    """Makes the call in a thread that can be abandoned.

    Nothing aborts gloo's any-source receive.
    """
    answers: queue.SimpleQueue[tuple[Any, Exception | None]] = queue.SimpleQueue()

    def work() -> None:
        try:
            answers.put((call(), None))
        except Exception as error:
            answers.put((None, error))

    in_background(work)
    result, error = answers.get()
    if error:
        raise error
    return result
