"""Which of a rank's NCCL kernels have not ended, and what each one holds up.

The flight recorder is the best source. Without it, or while the driver is locked, all of the latest
launches are treated as possibly unfinished. That is enough to prove a hang, because a kernel cannot
end if a peer has not issued its part.
"""

import bisect
import collections
import dataclasses
import functools
import linecache
import math
import time
from collections.abc import Iterator
from dataclasses import dataclass, field

from nb_ddp.base.sources import is_users_file
from nb_ddp.compat.internals import groups, recorder
from nb_ddp.model.traffic import Counter, Frame, Operation, Traffic, Wait
from nb_ddp.rank.collectives.operations import recorded_operation
from nb_ddp.rank.collectives.streams import Launch, Streams, own_counter

_SUSPECTS = 32
_DRIVER_MAY_TAKE = 0.1
Started = list[tuple[Launch, list[Launch]]]
"""Each started launch with its kernels. The replay of a CUDA graph has several."""


@dataclass
class Unfinished:
    running: list[Wait] = field(default_factory=list)
    awaited: list[Wait] = field(default_factory=list)
    """The running operations that one of the user's streams waits for."""
    recorded: list[Operation] = field(default_factory=list)
    """The backend's whole record, once a kernel has run for two probes."""
    is_idle: bool = False
    """True if no NCCL operation is queued or running."""
    seconds: float = 0
    """How long the oldest kernel has been seen to run. 0 if its start is not known."""
    has_failed: bool = False
    """True after an error in NCCL's transport. Its kernels then run until they are aborted."""


class Kernels:
    def __init__(self, streams: Streams) -> None:
        self._streams = streams
        self._idle_at: object = None
        self._seen: dict[tuple[Counter, int], float] = {}
        self._recorded: tuple[object, list[Operation]] = (None, [])
        self._lines: dict[int, Frame | None] = {}
        self._is_nccl2 = False
        self._ready: tuple[int | None, float] = None, 0
        """The oldest unfinished launch, and since when only the other ranks have held it up."""

    def look(self, traffic: Traffic, is_done: bool) -> Unfinished:
        """Call this only while the main thread is blocked or done, or it might lock the driver."""
        streams, moment = self._streams, (self._streams.formed_at, traffic.counters)
        if streams.captured is not None:
            return Unfinished()
        if self._idle_at == moment:
            return Unfinished(is_idle=True)
        # An abort may lock the driver at any time, and the recorder would wait holding the GIL.
        read = functools.partial(self._read, traffic, is_done)
        found = None if streams.is_aborted else streams.driver.run(read, _DRIVER_MAY_TAKE)
        if found is None:  # the thread that holds the driver's lock waits for the whole GPU
            guessed = self._guess(traffic).running if streams.captured is None else []
            return Unfinished(guessed, guessed)
        self._idle_at = moment if found.is_idle else None
        return found

    def _read(self, traffic: Traffic, is_done: bool) -> Unfinished:
        backends = list(map(groups.nccl_backend, groups.live().values()))
        self._is_nccl2 = any(map(groups.is_nccl2, backends))
        is_readable = self._is_nccl2 or self._streams.is_timed
        entries = recorder.nccl(self._is_nccl2, only_unfinished=True) if is_readable else None
        # After such an error, the record shows as finished what is still running.
        if any(map(groups.has_failed, backends)) or recorder.has_given_up(self._streams.formed_at):
            return dataclasses.replace(self._guess(traffic), has_failed=True)
        if entries is None:
            return self._guess(traffic)
        queued, started = self._unfinished(entries, traffic)
        oldest = queued[0].issued_at if queued and self._streams.is_ready(queued[0]) else None
        if self._is_nccl2 and recorder.ends_batches_early():
            latest = [*self._streams.launches.copy()][-_SUSPECTS:]
            batches = [it for it in latest if it.waits[0].counter[0] != "collectives"]
            queued += [it for it in batches if it not in queued]
        if self._is_nccl2:  # nccl2 does not record which kernels have started
            started += [(each, [each]) for each in queued[:_SUSPECTS]]
        self._add_replays(queued, started)
        for _, steps in started:
            for step in steps:
                self._add_line(step, is_done)
        found = _described(started, sorted(queued, key=lambda each: each.issued_at))
        found.is_idle = not (queued or started)
        now, earlier = time.monotonic(), self._seen
        self._seen = {
            (w.counter, w.goal): earlier.get((w.counter, w.goal), now) for w in found.running
        }
        if oldest is None or oldest != self._ready[0]:
            self._ready = oldest, now
        if (since := min(self._seen.values(), default=now)) < now:
            found.recorded = self._whole_record(traffic)
            found.seconds = now - (self._ready[1] if self._is_nccl2 else since)
        return found

    def _unfinished(
        self, entries: list[recorder.Entry], traffic: Traffic
    ) -> tuple[list[Launch], Started]:
        """The launches that are not known to have started, oldest first, and those that have."""
        queued: dict[int, Launch] = {}
        started: Started = []
        launches = collections.defaultdict(list)
        for each in self._streams.launches.copy():
            launches[each.waits[0].operation.group].append(each)
        for entry, operation in self._numbered(entries, traffic):
            at, own = entry["time_created_ns"], launches[operation.group]
            index = bisect.bisect(own, at, key=lambda each: each.issued_at)
            if index and at <= own[index - 1].returned_at:
                launch = own[index - 1]
            elif not entry["is_p2p"]:
                launch = Launch([_wait_in(operation, traffic)], at, is_from_cpp=True)
            elif self._is_nccl2 and index < len(own):  # a part of the batch that comes next
                launch = own[index]
            else:  # the batch's end has an entry of its own
                continue
            if entry["state"] == "started":
                started.append((launch, [launch]))
            else:
                queued[id(launch)] = launch
        return list(queued.values()), started

    def _add_replays(self, queued: list[Launch], started: Started) -> None:
        replays = self._streams.replays
        while replays and replays[0].end.query():
            replays.popleft()
        for replay in replays.copy():
            if not replay.start.query():
                queued.append(replay.launch)
            elif not replay.end.query():
                started.append((replay.launch, replay.steps()))

    def _numbered(
        self, entries: list[recorder.Entry], traffic: Traffic
    ) -> Iterator[tuple[recorder.Entry, Operation]]:
        """The current groups' entries that were really launched, with the tracker's numbers."""
        shifts = list(self._streams.shifts.copy())
        for entry, number in zip(entries, self._backends_numbers(entries), strict=True):
            group = entry["process_group"][0]
            index = bisect.bisect(shifts, entry["time_created_ns"], key=lambda each: each[0])
            if index and group in traffic.members and (ahead := shifts[index - 1][1]) is not None:
                yield entry, recorded_operation(entry, group, number - ahead.get(group, 0))

    def _backends_numbers(self, entries: list[recorder.Entry]) -> list[int]:
        """Each entry's number in its backend.

        nccl2's record counts gloo's calls too, so its numbers are counted back from the last entry.
        """
        if not self._is_nccl2:
            return [entry["collective_seq_id"] for entry in entries]
        backends = {name: groups.nccl_backend(group) for name, group in groups.live().items()}
        counts = collections.Counter(
            {name: groups.operations_issued(each) or 0 for name, each in backends.items() if each}
        )
        numbers = []
        for entry in reversed(entries):
            numbers.append(counts[group := entry["process_group"][0]])
            counts[group] -= not entry["is_p2p"]
        return numbers[::-1]

    def _whole_record(self, traffic: Traffic) -> list[Operation]:
        """Every collective in the flight recorder. The result is cached, since reading is slow."""
        moment = self._streams.formed_at, traffic.counters
        if self._recorded[0] != moment:
            entries = recorder.nccl(self._is_nccl2, only_unfinished=False) or []
            numbered = self._numbered([each for each in entries if not each["is_p2p"]], traffic)
            self._recorded = moment, [operation for _, operation in numbered]
        return self._recorded[1]

    def _add_line(self, launch: Launch, is_done: bool) -> None:
        """Fills in the user's line for a launch that has none.

        The recorder's stacks are slow to read, so in a running cell this waits until the launch is
        seen a second time.
        """
        at = launch.issued_at
        if all(wait.operation.frame for wait in launch.waits):
            return
        is_new = at not in self._lines
        if is_new:
            self._lines = dict([*self._lines.items()][-2 * _SUSPECTS :]) | {at: None}
        if self._lines[at] is None and (is_done or not is_new):
            lines = (
                Frame(file, line, function, linecache.getline(file, line))
                for file, line, function in recorder.stack_at(at, self._is_nccl2)
                if is_users_file(file)
            )
            self._lines[at] = next(lines, None) or self._streams.line_of_backward(at)
        launch.waits = [_at_line(wait, self._lines[at]) for wait in launch.waits]

    def _guess(self, traffic: Traffic) -> Unfinished:
        """Without the recorder, assumes that the latest launches are all unfinished.

        Those are the calls from Python, and the collectives that C++ must have issued to reach the
        backend's count.
        """
        streams = self._streams
        known = [*streams.launches.copy(), *(each.launch for each in streams.replays.copy())]
        latest = sorted(known, key=lambda each: each.issued_at)[-_SUSPECTS:]
        numbers = {(wait.counter, wait.goal) for each in known for wait in each.waits}
        from_cpp, now = [], time.time_ns()
        for name, group in groups.live().items():
            counter = ("collectives", name)
            count = traffic.counters.get(counter, 0) if groups.nccl_backend(group) else 0
            for number in range(max(0, count - _SUSPECTS) + 1, count + 1):
                if (counter, number) not in numbers:
                    later = (it.issued_at for it in latest if it.counts.get(name, 0) >= number)
                    at = next(later, now) - 1 - (count - number)
                    operation = Operation(
                        name, number, "collective", frame=streams.line_of_backward(at)
                    )
                    from_cpp.append(Launch([_wait_in(operation, traffic)], at, is_from_cpp=True))
        latest = sorted(latest + from_cpp, key=lambda each: each.issued_at)
        found = _described([(each, [each]) for each in latest], latest)
        for waits in found.running, found.awaited:
            waits.sort(key=lambda wait: wait.goal)
        return found


def _wait_in(operation: Operation, traffic: Traffic) -> Wait:
    members, counter = traffic.members[operation.group], ("collectives", operation.group)
    calls = (it for it in traffic.journal if it[:2] == operation[:2] and it.frame)
    operation = next(calls, operation) if operation.name == "coalesced" else operation
    return Wait(operation, members, counter, operation.number, is_on_gpu=True)


def _at_line(wait: Wait, line: Frame | None) -> Wait:
    operation = wait.operation._replace(frame=wait.operation.frame or line)
    return dataclasses.replace(wait, operation=operation)


def _described(started: Started, queued: list[Launch]) -> Unfinished:
    found = Unfinished()
    for launch, steps in started:
        held, is_awaited = _held_by(launch, queued)
        for step in steps:
            holds_up = _earliest(held + _held_by(step, steps)[0])
            waits = [dataclasses.replace(wait, holds_up=holds_up) for wait in step.waits]
            found.running += waits
            found.awaited += waits if is_awaited else []
    return found


def _held_by(first: Launch, others: list[Launch]) -> tuple[list[Wait], bool]:
    """The operations that wait for `first` to end, and whether a user's stream waits for it too."""
    held: list[Wait] = []
    since = dict.fromkeys(first.communicators, first.issued_at)
    awaited_at, holds_all = first.awaited_at, first.is_from_cpp
    for launch in others:
        if launch.issued_at > first.issued_at and (
            holds_all
            or not launch.communicators.isdisjoint(since)
            or any(launch.after.get(each, 0) >= at for each, at in since.items())
            or (launch.is_from_cpp and awaited_at < launch.issued_at)
        ):
            held += launch.waits
            since = dict.fromkeys(launch.communicators, launch.issued_at) | since
            awaited_at, holds_all = (
                min(awaited_at, launch.awaited_at),
                holds_all or launch.is_from_cpp,
            )
    return held, holds_all or awaited_at < math.inf


def _earliest(waits: list[Wait]) -> dict[Counter, int]:
    ordered = sorted(waits, key=lambda wait: -wait.goal)
    return {own_counter(wait): wait.goal for wait in ordered}
