"""Stops the ranks of a cell, as gently as 2 s allow.

    healthy training      all stop after the same step, at the start of the next iteration
    otherwise, or late    each is interrupted, but not in the middle of an update
    still computing       it is waited for, and nothing is aborted meanwhile
    blocked               its collectives are aborted; on GPUs, every rank saves its weights first
    no reaction           it is killed

rank/training/boundary.py and rank/training/rollback.py are the ranks' side.
"""

import math
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field

from nb_ddp.diagnose import hangs
from nb_ddp.diagnose.cause import Outcome, is_knock_on
from nb_ddp.model import protocol
from nb_ddp.pool.exchange import Exchange

# A rank that has not answered in this time is holding the GIL, and only a signal can reach it.
_ANSWER_MAY_TAKE = 0.4
_STEP_MAY_TAKE = 0.9
_CATCHING_UP_MAY_TAKE = 0.3
# Wait this long before interrupting an import, which loses the pool, or an optimizer update, which
# damages the weights.
_INSIST_AFTER = 1.3
# A working rank may look idle for this long, as it runs Python between two waits for its GPU.
_WORK_MAY_PAUSE = 0.4
# How long a computing rank is waited for, in units of `kill_after`. An endless GPU kernel looks
# like a slow one, so the long wait is only for training, where weights are at stake.
_WORK_MAY_TAKE, _TRAINING_MAY_TAKE = 0.5, 30
# After an abort, each queued NCCL kernel still spins for some milliseconds before it gives up.
_KERNEL_MAY_SPIN, _QUEUE_MAY_TAKE = 0.2, 60.0


@dataclass
class _Poll:
    asked_at: float
    is_exact: bool
    answers: dict[int, protocol.Holding] = field(default_factory=dict)


class Stopper:
    def __init__(self, exchange: Exchange, outcome: Outcome, running: set[int]) -> None:
        """`running` is shared with the caller, which removes each rank as it ends."""
        self._exchange = exchange
        self._pool = exchange.pool
        self._outcome = outcome
        self._running = running
        self._began: float | None = None
        self._poll: _Poll | None = None
        self._ordered: set[int] = set()
        """Ranks that will interrupt themselves."""
        self._interrupted_at = math.inf
        self._insisted: set[int] = set()
        self._steps_may_take = 0.0
        self._worked_at: dict[int, float] = {}
        self.finishing: set[int] = set()
        """Ranks that are being waited for, because their computation can still finish."""
        self._kill_at: dict[int, float] = {}
        self._blocked: set[int] = set()
        self._aborted: set[int] = set()
        self._saved: set[int] | None = None

    def take(self, rank: int, message: protocol.Holding | protocol.Saved) -> None:
        if isinstance(message, protocol.Saved):
            if self._saved is not None:
                self._saved.add(rank)
        elif self._poll and message.asked_at == self._poll.asked_at:
            self._poll.answers[rank] = message

    def free(self, ranks: Iterable[int]) -> None:
        """Marks ranks that are waiting for something that can never finish."""
        self._blocked.update(ranks)

    def advance(
        self, now: float, snapshots: Mapping[int, protocol.Snapshot], silent: Collection[int]
    ) -> None:
        """`silent` ranks have not answered their latest probe."""
        if self._began is None:
            self._began = now
            self._kill_at = dict.fromkeys(self._running, now + self._exchange.kill_after)
            self._ask(now, is_exact=not self._is_troubled)
        waited = now - self._began
        self._note_work(now, waited, snapshots)
        if self._poll:
            if self._running <= self._poll.answers.keys() or now > (
                self._poll.asked_at + _ANSWER_MAY_TAKE
            ):
                self._order(self._poll, now)
        elif self._interrupted_at == math.inf and (
            self._is_troubled
            or waited > _STEP_MAY_TAKE + self._steps_may_take * bool(self.finishing)
        ):
            self._ask(now, is_exact=False)
        if now >= self._interrupted_at:
            self._escalate(now, waited, snapshots, silent)
        for rank in self._running:
            if self._exchange.interrupts > 1 or now >= self._kill_at[rank]:
                self._pool.launcher.kill(rank)

    @property
    def _is_troubled(self) -> bool:
        """Whether a failure keeps the ranks from finishing another step together."""
        outcome = self._outcome
        has_failed = any(
            each.time < (outcome.stopped_at or math.inf) for each in outcome.failures.values()
        )
        return bool(has_failed or outcome.deaths or outcome.breakage or self._blocked)

    @property
    def _has_lost_a_peer(self) -> bool:
        """Whether a rank, its GPU or its link is gone, which NCCL itself never notices."""
        outcome = self._outcome
        has_failed_gpu = any(each.gpu_error for each in outcome.finished.values())
        has_failed_link = any(map(is_knock_on, outcome.failures.values()))
        return bool(outcome.deaths or self._aborted) or has_failed_gpu or has_failed_link

    def _is_stuck(self, rank: int, snapshots: Mapping[int, protocol.Snapshot]) -> bool:
        """Whether the rank waits for a call that a peer has not made, or for a lost peer."""
        traffic = {other: each.traffic for other, each in snapshots.items()}
        waits = snapshots[rank].waits
        is_left_alone = any(hangs.absent_peers(wait, traffic) for wait in waits)
        return rank in self._blocked or is_left_alone or bool(waits and self._has_lost_a_peer)

    def _note_work(
        self, now: float, waited: float, snapshots: Mapping[int, protocol.Snapshot]
    ) -> None:
        kill_after = self._exchange.kill_after
        seen = {rank: snapshots[rank] for rank in self._running & snapshots.keys()}
        for rank, each in seen.items():
            patience = _TRAINING_MAY_TAKE if each.has_trained else _WORK_MAY_TAKE
            if self._is_stuck(rank, snapshots) or waited > patience * kill_after:
                self._worked_at.pop(rank, None)
            elif each.is_working:
                self._worked_at[rank] = each.asked_at
        self.finishing = {
            rank
            for rank in seen.keys() & self._worked_at.keys()
            if seen[rank].asked_at < self._worked_at[rank] + _WORK_MAY_PAUSE
            and now < seen[rank].asked_at + kill_after / 2
        }
        # If all of them only wait in NCCL, the link has stalled or there is an unproven hang.
        if all(seen[rank].seconds_in_nccl > kill_after / 2 for rank in self.finishing):
            self.finishing = set()
        for rank in self._running if self.finishing else ():
            if rank in self.finishing or (rank in seen and seen[rank].waits):
                self._kill_at[rank] = max(self._kill_at[rank], now + kill_after / 2)

    def _ask(self, now: float, is_exact: bool) -> None:
        self._poll = _Poll(now, is_exact)
        self._exchange.order(self._running, protocol.Hold(now))

    def _order(self, poll: _Poll, now: float) -> None:
        self._poll = None
        answers = poll.answers.values()
        finished = [each.progress for each in self._outcome.finished.values()]
        furthest = max([0, *(each.steps for each in answers), *(each.steps for each in finished)])
        self._ordered |= poll.answers.keys()
        deaf = self._running - self._ordered
        if poll.is_exact and not deaf and any(each.is_training for each in answers):
            # Allow time for the rest of this step and for the next one.
            self._steps_may_take = 2.5 * max(each.step_seconds for each in answers)
            self._exchange.order(self._running, protocol.StopAt(furthest + 1, is_exact=True))
            return
        self._interrupted_at = now
        catch_up = protocol.StopAt(furthest, within=_CATCHING_UP_MAY_TAKE)
        self._exchange.order(self._running - deaf, catch_up)
        self._exchange.order(deaf, protocol.StopAt(None))
        for rank in deaf:
            self._pool.launcher.interrupt(rank)

    def _escalate(
        self,
        now: float,
        waited: float,
        snapshots: Mapping[int, protocol.Snapshot],
        silent: Collection[int],
    ) -> None:
        if waited > self._patience() and (late := self._running - self._insisted - self.finishing):
            self._insisted |= late
            self._exchange.order(late, protocol.Insist())
        blocked = set(self._blocked)
        for rank in self._running:
            snapshot = snapshots.get(rank)
            if snapshot is None or snapshot.asked_at < self._interrupted_at:
                continue
            is_its_own_affair = snapshot.is_handling or snapshot.has_handler
            is_overdue = waited > _INSIST_AFTER and rank not in self.finishing
            if (snapshot.waits and self._has_lost_a_peer) or (
                not is_its_own_affair and (is_overdue or self._is_stuck(rank, snapshots))
            ):
                blocked.add(rank)
            is_saving = self._saved is not None and rank in blocked - self._aborted
            if snapshot.is_handling or is_saving:
                # Saving a checkpoint can hold the GIL.
                heard = now if snapshot.is_handling and rank in silent else snapshot.asked_at
                self._kill_at[rank] = max(self._kill_at[rank], heard + self._exchange.kill_after)
        # Aborting while some ranks are finishing would break collectives that can still complete.
        if self._saved is not None or not self.finishing:
            self._blocked = blocked
            self._abort(blocked & self._running - self._aborted, snapshots)

    def _patience(self) -> float:
        longest = self._exchange.kill_after / 2
        outcome = self._outcome
        is_urgent = self._exchange.interrupts or outcome.deaths or outcome.hang
        is_for_a_peers_error = outcome.failures and not (is_urgent or outcome.timed_out_after)
        return longest if is_for_a_peers_error else min(longest, _INSIST_AFTER)

    def _abort(self, ranks: set[int], snapshots: Mapping[int, protocol.Snapshot]) -> None:
        if not ranks:
            return
        # Aborting one rank's GPU kernels also gives its peers bad data, so all must save first.
        if self._pool.layout.backend != "gloo":
            if self._saved is None:
                self._saved = set()
                self._exchange.order(self._running, protocol.Save())
            if not self._running <= self._saved:
                return
        self._exchange.order(ranks, protocol.Abort())
        self._aborted |= ranks
        for rank in ranks & snapshots.keys():
            counts, kernels = snapshots[rank].traffic.counters, snapshots[rank].running
            queued = [counts.get(each.counter, 0) - each.goal for each in kernels]
            self._kill_at[rank] += min(_QUEUE_MAY_TAKE, _KERNEL_MAY_SPIN * max([0, *queued]))
        self._outcome.was_aborted = True
