"""Recovers from a cell that ended badly, so that no collective or optimizer step is half done."""

import time
from dataclasses import dataclass, field

from nb_ddp.base import text
from nb_ddp.diagnose import cause, hangs
from nb_ddp.model import protocol
from nb_ddp.output.record import RunRecord
from nb_ddp.pool.exchange import Exchange
from nb_ddp.settings import DDP

_CATCHING_UP = 0.05


@dataclass
class Recovery:
    progress: dict[int, protocol.Progress]
    """The current progress of each rank that has finished the cell."""
    broken: set[int]
    """Ranks whose GPU cannot be read."""
    is_cut_short: bool
    """False if each rank ended as a single process would have."""
    remarks: list[str] = field(default_factory=list)

    @property
    def damaged(self) -> set[int]:
        """Ranks whose weights are part-way through a step. If one shard is, all ranks count."""
        if not self.is_cut_short:
            return set()
        found = {rank for rank, each in self.progress.items() if each.is_damaged}
        steps = {each.sharded_steps for each in self.progress.values()}
        is_torn = any(steps) and (found or len(steps) > 1)
        return set(self.progress) if is_torn else found

    @property
    def donor(self) -> int | None:
        """The rank other than 0 with the best undamaged copy of the weights, if there is one."""
        sound = sorted(self.progress.keys() - self.damaged - self.broken - {0})
        return max(sound, key=lambda rank: self.progress[rank].merit, default=None)


def recover(exchange: Exchange, outcome: cause.Outcome, failed: bool, patience: float) -> Recovery:
    """`patience` is how many seconds it may take to form the process group again."""
    pool, record = exchange.pool, exchange.record
    finished = outcome.finished
    recovery = Recovery(
        {rank: each.progress for rank, each in finished.items()},
        {rank for rank, each in finished.items() if each.gpu_error},
        bool(outcome.stopped_at or (outcome.failures and len(record.selected) > 1)),
    )
    for rank, each in finished.items():
        if each.gpu_error:
            pool.retired_because = f"rank {rank}'s GPU cannot be used again after that error"
        elif each.broken_import:
            pool.retired_because = (
                f"rank {rank} was stopped while importing {each.broken_import}, "
                "which cannot be imported again in that process"
            )
    pool.is_at_rest = not (
        outcome.stopped_at or any(each.has_local_modules for each in finished.values())
    )
    if any(each.traffic.has_threads for each in finished.values()):
        pool.has_threads = True
        if hangs.leftovers({rank: each.traffic for rank, each in finished.items()}):
            # Ask again: a thread may have made the missing call since its rank finished.
            replies = exchange.ask(finished, protocol.Settle(None), protocol.Settled)
            for rank, now in replies.items():
                finished[rank].traffic = now.traffic
    if finished and not pool.damage and (request := _request(record, outcome, failed)):
        repaired = _repair(exchange, request, patience)
        recovery.progress |= {r: it.progress for r, it in repaired.items()}
        recovery.remarks += _describe_repair(list(repaired.values()))
    recovery.remarks[:0] = _describe_place(recovery, [finished[r].progress for r in finished])
    return recovery


def settle_old_threads(exchange: Exchange, settings: DDP) -> None:
    """Before a cell, finishes or drops the collectives that earlier cells' threads left open.

    Otherwise they would pair with the new cell's. From then on, such threads communicate only with
    each other: see rank/collectives/threads.py.
    """
    pool, record = exchange.pool, exchange.record
    if not pool.has_threads or pool.damage:
        return
    with exchange.counting_interrupts():
        while True:
            replies = exchange.ask(pool.living, protocol.Settle(False), protocol.Settled)
            traffic = {rank: each.traffic for rank, each in replies.items()}
            if not (behind := hangs.may_catch_up(traffic)) or exchange.interrupts or pool.damage:
                break
            record.activity = f"waiting for a thread of an earlier cell on {text.ranks(behind)}"
            exchange.ask(pool.living, protocol.Settle(True), protocol.Settled)
            time.sleep(_CATCHING_UP)
            exchange.redraw_if_due()
        record.activity = ""
        pool.has_threads = any(each.has_threads for each in traffic.values())
        if (leftovers := hangs.leftovers(traffic)) and not pool.damage:
            record.warnings.append(_describe_leftovers(leftovers, "after an earlier cell"))
            exchange.order(pool.living, protocol.Abort())
            progress = dict.fromkeys(traffic, protocol.Progress())
            count = max(each.group_count for each in traffic.values())
            groups = hangs.common_subgroups(traffic)
            regroup = protocol.Recover(True, groups, count, progress, False, False)
            _repair(exchange, regroup, settings.startup_timeout)
    if exchange.interrupts:
        raise KeyboardInterrupt


def _repair(
    exchange: Exchange, request: protocol.Recover, patience: float
) -> dict[int, protocol.Recovered]:
    ranks, deadline = request.progress.keys(), time.monotonic() + patience
    with exchange.record.doing("recovering"):
        exchange.request(ranks, request)
        replies = {r: it.message for r, it in exchange.replies(ranks, deadline, True).items()}
    if troubles := [it.text for it in replies.values() if isinstance(it, protocol.Trouble)]:
        reason = f"the process group could not be formed again ({troubles[0]})"
        exchange.pool.retired_because = reason
    return {rank: it for rank, it in replies.items() if isinstance(it, protocol.Recovered)}


def _describe_leftovers(leftovers: list[tuple[int, str]], when: str) -> str:
    return (
        f"{text.ranks(rank for rank, _ in leftovers).capitalize()} left {leftovers[0][1]} "
        f"unmatched {when}. It was dropped, so that it cannot pair with a later one, and its "
        "tensors may hold partial results."
    )


def _request(record: RunRecord, outcome: cause.Outcome, failed: bool) -> protocol.Recover | None:
    finished = outcome.finished
    traffic = {rank: each.traffic for rank, each in finished.items()}
    is_settled = failed or not hangs.may_catch_up(traffic)
    leftovers = hangs.leftovers(traffic) if is_settled else []
    counts = {each.group_count for each in traffic.values()}
    regroup = bool(leftovers or outcome.was_aborted or outcome.mismatch() or len(counts) > 1)
    regroup = regroup or any(cause.is_knock_on(each) for each in outcome.failures.values())
    regroup = regroup or (failed and not all(each.is_counted for each in traffic.values()))
    # NCCL's group keeps the tensors of its last collectives, such as DDP's buckets.
    regroup = regroup or any("OutOfMemory" in each.type_name for each in outcome.failures.values())
    if not regroup and not outcome.failures:
        return None
    if leftovers and not failed:
        record.warnings.append(_describe_leftovers(leftovers, "at the end of the cell"))
    progress = {rank: each.progress for rank, each in finished.items()}
    is_even = len({each.merit for each in progress.values()}) == 1
    is_at_boundary = is_even and all(each.is_at_boundary for each in progress.values())
    # If all the ranks raised by themselves, the gradients are kept for debugging.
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
        remarks.append(f"Each model and its optimizer now match {whose}'s.")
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
