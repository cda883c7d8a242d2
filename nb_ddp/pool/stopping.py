"""Stops the ranks of a cell, as gently as 2 s allow.

    healthy training      all stop after the same step, where the loop turns round
    otherwise, or late    each is interrupted, but not in the middle of an update
    blocked               its collectives are aborted; on GPUs, every rank saves its weights first
    no reaction           it is killed

rank/training/boundary.py and rank/training/rollback.py are the ranks' side.
"""

import math
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field

from nb_ddp.diagnose import hangs
from nb_ddp.diagnose.cause import Outcome
from nb_ddp.model import protocol
from nb_ddp.pool.exchange import Exchange

# A rank that has not answered by then holds the GIL, and only a signal can reach it.
_ANSWER_MAY_TAKE = 0.4
_STEP_MAY_TAKE = 0.9
_CATCHING_UP_MAY_TAKE = 0.3
# Breaking off an import costs the pool, and breaking off an update the weights.
_INSIST_AFTER = 1.3


@dataclass
class _Poll:
    asked_at: float
    is_exact: bool
    answers: dict[int, protocol.Holding] = field(default_factory=dict)


class Stopper:
    def __init__(self, exchange: Exchange, outcome: Outcome, running: set[int]) -> None:
        """`running` is the caller's set, from which it takes each rank that ends."""
        self._exchange = exchange
        self._pool = exchange.pool
        self._outcome = outcome
        self._running = running
        self._began: float | None = None
        self._poll: _Poll | None = None
        self._ordered: set[int] = set()
        """Ranks that will interrupt themselves."""
        self._interrupted_at = math.inf
        self._has_insisted = False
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
        """These wait for something that can never finish."""
        self._blocked.update(ranks)

    def advance(
        self, now: float, snapshots: Mapping[int, protocol.Snapshot], silent: Collection[int]
    ) -> None:
        """`silent` ranks have not answered their latest probe."""
        if self._began is None:
            self._began = now
            self._kill_at = dict.fromkeys(self._running, now + self._exchange.kill_after)
            self._ask(now, is_exact=not self._is_troubled)
        if self._poll:
            if self._running <= self._poll.answers.keys() or now > (
                self._poll.asked_at + _ANSWER_MAY_TAKE
            ):
                self._order(self._poll, now)
        elif self._interrupted_at == math.inf and (
            self._is_troubled or now > self._began + _STEP_MAY_TAKE
        ):
            self._ask(now, is_exact=False)
        if now >= self._interrupted_at:
            self._escalate(now, now - self._began, snapshots, silent)
        for rank in self._running:
            if self._exchange.interrupts > 1 or now >= self._kill_at[rank]:
                self._pool.launcher.kill(rank)

    @property
    def _is_troubled(self) -> bool:
        """Then the ranks cannot finish another step together."""
        outcome = self._outcome
        has_failed = any(
            each.time < (outcome.stopped_at or math.inf) for each in outcome.failures.values()
        )
        return bool(has_failed or outcome.deaths or outcome.breakage or self._blocked)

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
        if not self._has_insisted and waited > self._patience():
            self._has_insisted = True
            self._exchange.order(self._running, protocol.Insist())
        traffic = {rank: each.traffic for rank, each in snapshots.items()}
        is_overdue = waited > _INSIST_AFTER
        for rank in self._running:
            snapshot = snapshots.get(rank)
            if snapshot is None or snapshot.asked_at < self._interrupted_at:
                continue
            if snapshot.is_handling or rank in self._blocked - self._aborted:
                # Saving a checkpoint can hold the GIL.
                heard = now if snapshot.is_handling and rank in silent else snapshot.asked_at
                self._kill_at[rank] = max(self._kill_at[rank], heard + self._exchange.kill_after)
            is_left_alone = any(hangs.absent_peers(wait, traffic) for wait in snapshot.waits)
            is_its_own_affair = snapshot.is_handling or snapshot.has_handler
            if (snapshot.waits and self._outcome.deaths) or (  # NCCL never notices a death
                not is_its_own_affair and (is_left_alone or is_overdue)
            ):
                self._blocked.add(rank)
        self._abort(self._blocked & self._running - self._aborted)

    def _patience(self) -> float:
        longest = self._exchange.kill_after / 2
        outcome = self._outcome
        is_urgent = self._exchange.interrupts or outcome.deaths or outcome.hang
        is_for_a_peers_error = outcome.failures and not (is_urgent or outcome.timed_out_after)
        return longest if is_for_a_peers_error else min(longest, _INSIST_AFTER)

    def _abort(self, ranks: set[int]) -> None:
        if not ranks:
            return
        # One rank's aborted kernels hand its peers data too, so all must have saved.
        if self._pool.layout.backend != "gloo":
            if self._saved is None:
                self._saved = set()
                self._exchange.order(self._running, protocol.Save())
            if not self._running <= self._saved:
                return
        self._exchange.order(ranks, protocol.Abort())
        self._aborted |= ranks
        self._outcome.was_aborted = True
