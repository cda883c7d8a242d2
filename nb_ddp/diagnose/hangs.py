"""Proves that ranks can never finish, from the calls that each has issued and not from timeouts."""

import math
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field

from nb_ddp.model.protocol import Snapshot
from nb_ddp.model.traffic import ON_CPU, Counter, Operation, Traffic, Wait

Mismatch = dict[int, Operation]
"""Different ranks' versions of one collective."""


@dataclass
class Hang:
    waits: dict[int, Wait]
    absent: dict[int, tuple[int, ...]]
    """For each waiting rank, the ranks that will never join it."""
    mismatch: Mismatch | None
    snapshots: dict[int, Snapshot]
    kernels: dict[int, list[Wait]] = field(default_factory=dict)
    """NCCL kernels that can never end, by rank, whether or not the rank waits for them yet."""

    @property
    def witnesses(self) -> set[int]:
        """The ranks whose snapshots the proof rests on."""
        return {
            *self.waits,
            *self.kernels,
            *(self.mismatch or ()),
            *(r for rs in self.absent.values() for r in rs),
        }

    def still_holds(self, later: "Hang") -> bool:
        """Whether a later proof shows that nothing moved. Snapshots are not simultaneous."""
        return self._stuck() <= later._stuck() and all(
            later.snapshots[rank].traffic.counters == self.snapshots[rank].traffic.counters
            for rank in self.witnesses - set(self.mismatch or ())
        )

    def _stuck(self) -> set[tuple[bool, int, Counter, int]]:
        hosts = {(True, rank, wait.counter, wait.goal) for rank, wait in self.waits.items()}
        return hosts | {(False, r, w.counter, w.goal) for r, ws in self.kernels.items() for w in ws}


def absent_peers(wait: Wait, traffic: Mapping[int, Traffic]) -> tuple[int, ...]:
    """The ranks that have not yet done their part of an operation."""
    counts = {peer: _count(wait, traffic.get(peer)) for peer in wait.peers}
    if wait.any_peer:
        return () if sum(counts.values()) >= wait.goal else wait.peers
    return tuple(peer for peer, count in counts.items() if count < wait.goal)


def _count(wait: Wait, traffic: Traffic | None) -> float:
    if traffic is None:
        return 0
    kind, group, *rest = wait.counter
    counters = traffic.counters
    if kind == "recv":
        return counters.get(wait.counter, 0) + counters.get(("recv any", group, rest[0]), 0)
    if kind == "collectives" and wait.counter not in counters:
        has_destroyed_it = ("new_group", group.removesuffix(ON_CPU), wait.peers) in counters
        return math.inf if has_destroyed_it and group not in traffic.members else 0
    return counters.get(wait.counter, 0)


def prove(snapshots: dict[int, Snapshot]) -> Hang | None:
    """Finds the largest set of ranks that wait only for each other or for ranks that are done.

    On a GPU, a peer joins a collective only when its kernel starts, and that kernel may be queued
    forever behind one that cannot end. So kernels, like ranks, are first all assumed to be stuck,
    and then ruled out one by one.
    """
    quiet = {rank: each for rank, each in snapshots.items() if not each.traffic.has_talker}
    stuck = {rank for rank, each in quiet.items() if each.waits}
    if not stuck:
        return None
    done = {rank for rank, each in quiet.items() if each.is_done}
    traffic = {rank: each.traffic for rank, each in snapshots.items()}
    clashes = mismatches({rank: each.recorded for rank, each in snapshots.items()})
    clashes |= mismatches({rank: each.journal for rank, each in traffic.items()})

    kernels = {rank: each.running for rank, each in snapshots.items()}

    def never_joining(wait: Wait) -> tuple[int, ...]:
        absent = absent_peers(wait, traffic)
        frozen = tuple(peer for peer in absent if peer in stuck or peer in done)
        if wait.any_peer:
            return frozen if frozen == absent else ()
        return tuple(peer for peer in wait.peers if peer in frozen or is_held_up(wait, peer))

    def is_held_up(wait: Wait, peer: int) -> bool:
        return wait.is_on_gpu and any(
            kernel.holds_up.get(wait.counter, math.inf) <= wait.goal
            for kernel in kernels.get(peer, ())
        )

    def is_hopeless(wait: Wait) -> bool:
        is_clash = wait.counter[0] == "collectives" and (wait.operation.group, wait.goal) in clashes
        return is_clash or bool(never_joining(wait))

    def is_stuck(waits: list[Wait]) -> bool:
        # We cannot tell which gloo operation a rank waits for, so all must be hopeless. It waits
        # for all of its GPU operations, so one of those is enough.
        on_gpu = [is_hopeless(wait) for wait in waits if wait.is_on_gpu]
        others = [is_hopeless(wait) for wait in waits if not wait.is_on_gpu]
        return all(others) and (any(on_gpu) or not on_gpu)

    suspects = None
    while stuck and suspects != (suspects := len(stuck) + sum(map(len, kernels.values()))):
        kernels = {rank: list(filter(is_hopeless, each)) for rank, each in kernels.items()}
        stuck = {rank for rank in stuck if is_stuck(quiet[rank].waits)}
    if not stuck:
        return None
    waits = {rank: next(filter(is_hopeless, quiet[rank].waits)) for rank in sorted(stuck)}
    absent = {rank: never_joining(wait) for rank, wait in waits.items()}
    endless = {rank: each for rank, each in kernels.items() if each}
    return Hang(waits, absent, earliest(clashes), dict(snapshots), endless)


def mismatches(operations: Mapping[int, Iterable[Operation]]) -> dict[tuple[str, int], Mismatch]:
    versions: dict[tuple[str, int], Mismatch] = defaultdict(dict)
    for rank, issued in operations.items():
        for operation in issued:
            versions[operation.group, operation.number][rank] = operation
    return {key: each for key, each in versions.items() if len(set(map(_form, each.values()))) > 1}


def earliest(clashes: dict[tuple[str, int], Mismatch]) -> Mismatch | None:
    return clashes[min(clashes, key=lambda key: key[1])] if clashes else None


def _form(operation: Operation) -> tuple[object, ...]:
    return *operation.form, operation.is_late


def leftovers(traffic: Mapping[int, Traffic]) -> list[tuple[int, str]]:
    """Returns the ranks that have issued a call which a peer has not, with the kind of call."""
    found = []
    for rank, own in traffic.items():
        for counter, count in own.counters.items():
            kind, group, *rest = counter
            members = own.members.get(group, ())
            peers: Collection[int] = [peer for peer in members if peer in traffic]
            if kind == "collectives":
                if any(traffic[peer].counters.get(counter, count) < count for peer in peers):
                    issued = {each.number: each.name for each in own.journal if each.group == group}
                    found.append((rank, issued.get(count, "a collective")))
            elif kind == "late":
                if any(
                    traffic[p].counters.get(counter, 0) < count for p in rest[0] if p in traffic
                ):
                    found.append((rank, "a call from an earlier cell's thread"))
            elif kind == "recv all":
                sent = ("send", group, rest[0], rank)
                if count > sum(traffic[peer].counters.get(sent, 0) for peer in peers):
                    found.append((rank, "recv"))
            elif kind == "send" and rest[1] in peers:
                sent_there = sum(traffic[peer].counters.get(counter, 0) for peer in peers)
                if sent_there > traffic[rest[1]].counters.get(("recv all", group, rest[0]), 0):
                    found.append((rank, "send"))
    return found


def may_catch_up(traffic: Mapping[int, Traffic]) -> set[int]:
    """Returns the ranks that are behind, and have a thread that could still make the calls."""
    ahead = {rank for rank, _ in leftovers(traffic)}
    talkers = {rank for rank, each in traffic.items() if each.has_talker}
    return (talkers if ahead == traffic.keys() else talkers - ahead) if ahead else set()


def common_subgroups(traffic: Mapping[int, Traffic]) -> list[str]:
    """Returns the process groups that exist on every one of their members."""
    return sorted(
        {
            group
            for own in traffic.values()
            for group, members in own.members.items()
            if all(traffic[peer].members.get(group) == members for peer in members)
        }
    )
