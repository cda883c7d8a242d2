"""Picks the one error that a failed cell raises."""

import re
import signal
from collections.abc import Callable, Collection
from dataclasses import dataclass, field, replace

from nb_ddp.base import text
from nb_ddp.base.threads import reporting
from nb_ddp.diagnose import hang_report, hangs, loops
from nb_ddp.diagnose.costs import memory
from nb_ddp.diagnose.hints import Evidence, hint_for
from nb_ddp.errors import HangError, RankError
from nb_ddp.model.lines import Lines, user_frame
from nb_ddp.model.protocol import Failed, Finished, Snapshot
from nb_ddp.model.traffic import CollectiveMismatch, Operation, Stack

_KNOCK_ON = re.compile(
    r"Connection (closed|reset) by|Broken pipe|Socket (unexpectedly )?closed|Read error \["
    r"|communicator was aborted|ncclRemoteError|Failed to recv, got 0 bytes|gloo/transport"
    r"|there was a network error"
)


@dataclass
class Death:
    time: float
    status: int | None
    """As in subprocess: negative for a signal. None if nobody saw the process end."""
    stack: Stack = field(default_factory=list)
    by_oom_killer: bool = False
    by_us: bool = False
    last_collective: Operation | None = None
    lost: str = ""
    """What happened to the rank's host, if nothing more is known about the death."""

    @property
    def is_from_outside(self) -> bool:
        signals = None, -signal.SIGKILL, -signal.SIGTERM, -signal.SIGHUP
        return bool(self.lost) or (self.status in signals and not self.by_us)

    def __str__(self) -> str:
        if self.lost:
            return "was lost with its host"
        if self.by_oom_killer:
            return "was killed by the out-of-memory killer (SIGKILL)"
        if self.status is None:
            return "disappeared"
        if self.status >= 0:
            return f"exited with status {self.status}"
        names = {each.value: each.name for each in signal.Signals}
        name = names.get(-self.status, f"signal {-self.status}")
        crashes = ("SIGSEGV", "SIGABRT", "SIGBUS", "SIGILL", "SIGFPE")
        return f"crashed with {name}" if name in crashes else f"was killed by {name}"


@dataclass
class Outcome:
    """How the ranks' part of a run ended."""

    name_ranks: Callable[[Collection[int]], str] = text.ranks
    slurm_job: str = ""
    offered_gpus: int = 0
    failures: dict[int, Failed] = field(default_factory=dict)
    finished: dict[int, Finished] = field(default_factory=dict)
    deaths: dict[int, Death] = field(default_factory=dict)
    hang: hangs.Hang | None = None
    timed_out_after: float | None = None
    is_interrupted: bool = False
    breakage: str | None = None
    stopped_at: float | None = None
    """When the supervisor began to stop the ranks. Later errors are caused by the stop."""
    was_aborted: bool = False
    stacks: dict[int, Stack] = field(default_factory=dict)
    """Where each unfinished rank was last seen before the stop."""
    snapshots: dict[int, Snapshot] = field(default_factory=dict)
    """Each rank's last snapshot before the stop."""
    outputs: dict[int, str] = field(default_factory=dict)

    @property
    def assigned(self) -> set[str]:
        return {name for each in self.finished.values() for name in each.assigned}

    def mismatch(self) -> hangs.Mismatch | None:
        journals = {r: [*it.history, *it.traffic.journal] for r, it in self.finished.items()}
        last = {r: [d.last_collective] for r, d in self.deaths.items() if d.last_collective}
        return hangs.earliest(hangs.mismatches(journals | last))


def is_knock_on(failure: Failed) -> bool:
    """Whether the error only says that a connection to another rank broke."""
    is_backends = failure.type_name == "RuntimeError" or failure.type_name.startswith("Dist")
    is_mismatch = failure.type_name == CollectiveMismatch.__name__
    return is_mismatch or (is_backends and bool(_KNOCK_ON.search(failure.message)))


def error_of(
    outcome: Outcome, lines: Lines, selected: Collection[int], kernel_names: Collection[str]
) -> BaseException | None:
    mishaps: list[str] = []
    with reporting("search for the cause", mishaps.append):
        return _error_of(outcome, lines, selected, kernel_names)
    rows = [f"rank {rank}: {each.message}" for rank, each in sorted(outcome.failures.items())]
    rows += [f"rank {rank} {death}" for rank, death in sorted(outcome.deaths.items())]
    first = min(outcome.failures, key=lambda rank: outcome.failures[rank].time, default=None)
    return RankError("\n".join([*(rows or ["the cell was stopped."]), f"{mishaps[0]}."]), first)


def _error_of(
    outcome: Outcome, lines: Lines, selected: Collection[int], kernel_names: Collection[str]
) -> BaseException | None:
    deadline = outcome.stopped_at or float("inf")
    failures = {rank: each for rank, each in outcome.failures.items() if each.time < deadline}
    own = {rank: each for rank, each in failures.items() if not is_knock_on(each)}
    deaths = {rank: each for rank, each in outcome.deaths.items() if not each.by_us}
    troubles: list[tuple[int, Failed | Death]] = [*own.items(), *deaths.items()]
    first = min(troubles, key=lambda pair: pair[1].time, default=None)
    if outcome.is_interrupted and not (first and first[1].time < deadline):
        return KeyboardInterrupt("\n".join(["the cell was stopped.", *_places(outcome, lines)]))
    if outcome.hang:
        hang = outcome.hang
        found = [each for each in (hang.mismatch, _first_disagreement(outcome)) if each]
        first_clash = min(found, key=lambda it: next(iter(it.values())).number, default=None)
        return HangError(hang_report.hang(replace(hang, mismatch=first_clash), lines, selected))
    # A mismatch makes gloo abort a rank or raise. Any other failure is its own cause.
    by_backend = first is None or (
        first[0] in deaths and deaths[first[0]].status == -signal.SIGABRT
    )
    if (
        by_backend
        and (outcome.stopped_at is None or deaths or failures)
        and (clash := outcome.mismatch())
    ):
        stacks = outcome.stacks | {rank: each.stack for rank, each in failures.items()}
        seen = {r: replace(it, stack=stacks.get(r, [])) for r, it in outcome.snapshots.items()}
        advice = loops.advice(seen, clash, lines)
        return HangError("\n".join(filter(None, [hang_report.mismatch(clash, lines), advice])))
    if outcome.timed_out_after and not (first and first[1].time < deadline):
        headline = f"the cell ran past its timeout of {outcome.timed_out_after:g} s."
        return HangError("\n".join([headline, *_places(outcome, lines)]))
    if first and isinstance(first[1], Death):
        return _died(first[0], deaths, outcome, lines)
    if outcome.breakage and not own:
        return RankError("\n".join([f"{outcome.breakage}.", *_places(outcome, lines)]), None)
    candidates = own or failures
    if not candidates:
        return None
    rank = min(candidates, key=lambda rank: candidates[rank].time)
    return _raised(rank, candidates, outcome, lines, kernel_names)


def _places(outcome: Outcome, lines: Lines) -> list[str]:
    stacks = {rank: each.stack for rank, each in outcome.deaths.items()} | outcome.stacks
    # A rank that holds the GIL answers no probe, so only its end shows where it was.
    killed = {rank: each for rank, each in outcome.deaths.items() if each.by_us}
    ends: dict[int, Death | Failed] = {**killed, **outcome.failures}
    stacks |= {rank: each.stack for rank, each in ends.items() if user_frame(each.stack)}
    rows = {rank: lines.innermost(stack) for rank, stack in stacks.items() if user_frame(stack)}
    for rank, snapshot in outcome.snapshots.items():
        if rank in rows and snapshot.awaited_worker:
            rows[rank] += f"   (waits for {snapshot.awaited_worker})"
    return hang_report.table(rows)


def _first_disagreement(outcome: Outcome) -> hangs.Mismatch | None:
    return hangs.earliest(hangs.mismatches({r: it.history for r, it in outcome.finished.items()}))


def _others(outcome: Outcome, lines: Lines, shown: Collection[int]) -> dict[int, str]:
    others = {rank: f"The process {death}." for rank, death in outcome.deaths.items()}
    for rank, failure in outcome.failures.items():
        others[rank] = "\n".join([*lines.traceback(failure.stack), failure.message])
    return {rank: words for rank, words in sorted(others.items()) if rank not in shown}


def _died(rank: int, deaths: dict[int, Death], outcome: Outcome, lines: Lines) -> RankError:
    death = deaths[rank]
    alike = sorted(other for other, each in deaths.items() if str(each) == str(death))
    also = f" (so did {text.ranks(set(alike) - {rank})})" if len(alike) > 1 else ""
    rows = [f"{outcome.name_ranks([rank])} {death}{also}."]
    if death.lost:
        gone = [other for other in alike if deaths[other].lost == death.lost]
        rows = [f"{death.lost}. It had {text.ranks(gone)}."]
    if death.stack:
        heading = f"Rank {rank} was last seen at:" if death.lost else "Its last Python stack:"
        rows += [heading, *lines.traceback(death.stack)]
    output = outcome.outputs.get(rank, "")
    if death.by_oom_killer:
        rows.append(
            "Every rank has its own copy of what the cell makes. Use less memory, or fewer ranks."
        )
    elif outcome.slurm_job and death.is_from_outside and not death.lost:
        rows.append(
            f"It ran under srun, whose processes Slurm ends if job {outcome.slurm_job} is "
            f"cancelled, preempted or out of time. `sacct -j {outcome.slurm_job}` shows its state."
        )
    elif hint := hint_for(Evidence(output[-2000:], output)):
        rows.append(f"Hint: {hint}")
    return RankError("\n".join(rows), rank, None, tuple(alike), _others(outcome, lines, alike))


def _raised(
    rank: int,
    failures: dict[int, Failed],
    outcome: Outcome,
    lines: Lines,
    kernel_names: Collection[str],
) -> RankError:
    failure = failures[rank]
    alike = sorted(other for other, each in failures.items() if _gist(each) == _gist(failure))
    first = f" (first on rank {rank})" if len({failures[r].message for r in alike}) > 1 else ""
    rows = [f"{outcome.name_ranks(alike)} raised {failure.type_name}{first}."]
    for message, stack in failure.causes:
        rows += [*lines.traceback(stack), message, "That led to:"]
    rows += [*lines.traceback(failure.stack), failure.message]
    story = "\n".join([*(message for message, _ in failure.causes), failure.message])
    facts = failure.facts | {"kernel_names": kernel_names}
    sizes = len(outcome.outputs), outcome.offered_gpus
    remedies = memory.remedies(failure.memory, *sizes) if failure.memory else []
    rows += [*memory.holders(failure.memory), *remedies] if failure.memory else []
    if not remedies and (hint := hint_for(Evidence(story, outcome.outputs.get(rank, ""), facts))):
        rows.append(f"Hint: {hint}")
    if clash := _first_disagreement(outcome):
        rows.append(f"Before that, {hang_report.mismatch(clash, lines)}")
    others = _others(outcome, lines, alike)
    if different := sorted(failures.keys() - set(alike)):
        kinds = text.listing(dict.fromkeys(failures[other].type_name for other in different))
        where = "`import sys; sys.last_value.others`"
        rows.append(f"Later, {text.ranks(different)} raised {kinds}: see {where}.")
    return RankError("\n".join(rows), rank, None, tuple(alike), others)


def _gist(failure: Failed) -> tuple[object, ...]:
    """Errors that differ only in numbers, such as the rank's own, are the same error."""
    return re.sub(r"\d+", "", failure.message), user_frame(failure.stack)
