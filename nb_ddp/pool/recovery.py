"""After a cell that ended badly: no collective half done, and no replica half a step ahead."""

import time
from dataclasses import dataclass, field

from nb_ddp import protocol, text
from nb_ddp.diagnose import cause, hangs
from nb_ddp.pool.exchange import Exchange
from nb_ddp.pool.record import RunRecord
from nb_ddp.pool.tenancy import Tenancy


@dataclass
class Recovery:
    progress: dict[int, protocol.Progress]
    """Each rank's that has finished the cell, as it is now."""
    broken: set[int]
    """Ranks whose GPU cannot be read."""
    is_cut_short: bool
    """False if each rank ended as a single process would have."""
    remarks: list[str] = field(default_factory=list)

    @property
    def damaged(self) -> set[int]:
        """Ranks whose weights are those of no whole step. Shards are whole only together."""
        if not self.is_cut_short:
            return set()
        found = {rank for rank, each in self.progress.items() if each.is_damaged}
        steps = {each.sharded_steps for each in self.progress.values()}
        is_torn = any(steps) and (found or len(steps) > 1)
        return set(self.progress) if is_torn else found

    @property
    def donor(self) -> int | None:
        """The rank other than 0 with the best replicas, if any has whole ones."""
        sound = sorted(self.progress.keys() - self.damaged - self.broken - {0})
        return max(sound, key=lambda rank: self.progress[rank].merit, default=None)


def recover(
    tenancy: Tenancy, exchange: Exchange, record: RunRecord, outcome: cause.Outcome, failed: bool
) -> Recovery:
    finished = outcome.finished
    recovery = Recovery(
        {rank: each.progress for rank, each in finished.items()},
        {rank for rank, each in finished.items() if each.gpu_error},
        bool(outcome.stopped_at or (outcome.failures and len(record.selected) > 1)),
    )
    for rank, each in finished.items():
        if each.gpu_error:
            tenancy.retired_because = f"rank {rank}'s GPU cannot be used again after that error"
        elif each.broken_import:
            tenancy.retired_because = (
                f"rank {rank} was stopped while importing {each.broken_import}, "
                "which cannot be imported again in that process"
            )
    if finished and not tenancy.damage and (request := _request(record, outcome, failed)):
        record.activity = "recovering"
        exchange.send(finished, request)
        deadline = time.monotonic() + tenancy.settings.startup_timeout
        replies = {r: e.message for r, e in exchange.replies(finished, deadline, True).items()}
        record.activity = ""
        if troubles := [it.text for it in replies.values() if isinstance(it, protocol.Trouble)]:
            tenancy.retired_because = f"the process group could not be formed again ({troubles[0]})"
        repaired = {r: it for r, it in replies.items() if isinstance(it, protocol.Recovered)}
        recovery.progress |= {r: it.progress for r, it in repaired.items()}
        recovery.remarks += _describe_repair(list(repaired.values()))
    recovery.remarks[:0] = _describe_place(recovery, [finished[r].progress for r in finished])
    return recovery


def _request(record: RunRecord, outcome: cause.Outcome, failed: bool) -> protocol.Recover | None:
    finished = outcome.finished
    traffic = {rank: each.traffic for rank, each in finished.items()}
    is_settled = failed or not any(each.has_talker for each in traffic.values())
    leftovers = hangs.leftovers(traffic) if is_settled else []
    counts = {each.group_count for each in finished.values()}
    regroup = bool(leftovers or outcome.was_aborted or outcome.mismatch() or len(counts) > 1)
    regroup = regroup or any(cause.is_knock_on(each) for each in outcome.failures.values())
    # NCCL's group keeps the tensors of its last collectives, such as DDP's buckets.
    regroup = regroup or any("OutOfMemory" in each.type_name for each in outcome.failures.values())
    if not regroup and not outcome.failures:
        return None
    if leftovers and not failed:
        record.warnings.append(
            f"{text.ranks(rank for rank, _ in leftovers).capitalize()} left {leftovers[0][1]} "
            "unmatched at the end of the cell. It was dropped, so that it cannot pair with a "
            "later one, and its tensors may hold partial results."
        )
    progress = {rank: each.progress for rank, each in finished.items()}
    is_even = len({each.merit for each in progress.values()}) == 1
    is_at_boundary = is_even and all(each.is_at_boundary for each in progress.values())
    # After an error of all the ranks, the gradients stay, for debugging.
    is_mid_step = bool(outcome.stopped_at) and len(progress) > 1 and not is_at_boundary
    return protocol.Recover(
        regroup,
        hangs.common_subgroups(traffic),
        max(counts),
        progress,
        drop_gradients=failed and (regroup or not is_even or is_mid_step),
        resync=regroup or not is_at_boundary,
    )


def _describe_place(recovery: Recovery, at_the_end: list[protocol.Progress]) -> list[str]:
    trained = [each for each in at_the_end if each.steps]
    if trained and all(each.is_at_boundary and each == trained[0] for each in trained):
        steps = text.count(trained[0].steps, "optimizer step")
        return [f"Training stopped between two steps, after {steps} on every rank."]
    first = recovery.progress.get(0) if recovery.is_cut_short else None
    if first and first.owes_scheduler and not first.is_damaged:
        return ["The optimizer has taken its last step, and the scheduler has not."]
    return []


def _describe_repair(replies: list[protocol.Recovered]) -> list[str]:
    remarks = []
    if sources := {rank for each in replies for rank in each.sources}:
        whose = "their first rank" if 0 in sources else text.ranks(sources)
        remarks.append(f"Each DDP model and its optimizer now match {whose}'s.")
    if any(each.dropped_gradients for each in replies):
        remarks.append("The gradients of the unfinished step were dropped.")
    return remarks


def describe_damage(ranks: set[int], is_pool_lost: bool) -> str:
    words = (
        f"The stop caught {text.ranks(ranks)} in the middle of an optimizer step, and no rank has "
        "a clean copy of those weights."
    )
    if 0 in ranks:
        words += " The kernel keeps its earlier model and optimizer."
    if is_pool_lost:
        return words
    pull = ", and `%ddp pull` takes the ranks'" if 0 in ranks else ""
    return (
        f"{words} The next %%ddp cell goes on from the ranks' weights as they are. "
        f"`%ddp restart` goes back to the kernel's{pull}."
    )
