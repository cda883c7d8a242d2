"""Watches the ranks while they run a cell, and decides when they must stop."""

import math
import time

from nb_ddp.base import text
from nb_ddp.diagnose import hang_report, hangs
from nb_ddp.diagnose.audit.ledger import Ledger
from nb_ddp.diagnose.audit.verdicts import Verdicts
from nb_ddp.diagnose.cause import Outcome
from nb_ddp.diagnose.costs.pace import StepTimes
from nb_ddp.diagnose.costs.stragglers import Stragglers
from nb_ddp.model import protocol
from nb_ddp.model.lines import user_frame
from nb_ddp.pool.exchange import Exchange
from nb_ddp.pool.stopping import Stopper

_PROBE_EVERY = 0.2
_PROBE_WHILE_ADVANCING = 0.4
_PROBE_WHILE_STOPPING = 0.04
# After a failure, the other ranks get a moment to reach the same error or the cell's end.
_GRACE = 0.5
# The hang report waits this long for ranks that are about to join a deadlock. It is due in 2 s.
_LATECOMERS_MAY_TAKE = 0.6
_LOST_LINK = (
    "DistBackendError",
    "NCCL's connection has failed: another rank has gone, or there was a network error.",
)


class Supervisor:
    def __init__(self, exchange: Exchange, cell: protocol.Execute, timeout: float | None) -> None:
        """Starts the cell, unless there has already been an interrupt or the pool is damaged."""
        layout = exchange.pool.layout
        job = layout.hosts[0].job if layout.hosts else ""
        self.outcome = Outcome(layout.name_ranks, job, layout.offered_gpus)
        self._exchange = exchange
        self._pool = exchange.pool
        self._record = exchange.record
        ledger = Ledger(cell.selected, self._record.lines, self._pool.layout.local_size)
        self.verdicts = Verdicts(ledger, cell.checks, self._record.warnings.append)
        self._stragglers = Stragglers(self._record.lines)
        self._times = StepTimes(cell.selected, self._pool.layout, self._record.lines)
        self._timeout = timeout
        self._began = time.monotonic()
        self._running: set[int] = set()
        self._snapshots: dict[int, protocol.Snapshot] = {}
        self._unanswered: set[int] = set()
        self._advancing: set[int] = set()
        """Ranks that communicated between their last two answers."""
        self._cut_off: set[int] = set()
        """Ranks whose link has failed. What they raise when they are stopped is not the cause."""
        self._round = 0
        self._probed_at = self._began
        self._suspicion: tuple[hangs.Hang, float] | None = None
        self._stop_due = math.inf
        self._stopper = Stopper(exchange, self.outcome, self._running)
        if exchange.interrupts or self._pool.damage:
            self.outcome.deaths, self.outcome.breakage = self._pool.deaths, self._pool.breakage
            self.outcome.is_interrupted = bool(exchange.interrupts)
            self.outcome.stopped_at = time.time()
            if cell.preparation:  # the kernel already counts this request as delivered
                exchange.request(self._pool.living, cell.preparation)
            return
        self._running.update(self._pool.routers)
        exchange.request(self._pool.living, cell)
        for rank in cell.selected:
            self._pool.statuses[rank].state = "running"

    def watch(self) -> bool:
        """Waits for the cell to end. Returns False if the run goes to the background first."""
        while self._running:
            if self._record.is_leaving:
                return False
            interval = self._probe_interval()
            event = self._exchange.next_event(self._probed_at + interval - time.monotonic())
            if event:
                self._take(event[0], event[1].message)
                event[1].close()
            self._notice_deaths()
            for part in self._record.parts.values():
                if shown := part.progress():
                    self._record.activity, self._record.progress = shown
            now = time.monotonic()
            self._decide_to_stop(now)
            if now >= self._stop_due and self._running:
                self._stop(now)
            if now >= self._probed_at + interval and self._running:
                self._probe(now)
        for rank, output in enumerate(self._record.outputs):
            self.outcome.outputs[rank] = output.tail.decode(errors="replace")
        has_steps = any(each.observations.steps for each in self.outcome.finished.values())
        self.verdicts.conclude(self.outcome.failures, has_steps)
        self._record.timing = self._times.conclude()
        return True

    def _probe_interval(self) -> float:
        if self._stop_due < math.inf:
            return _PROBE_WHILE_STOPPING
        return _PROBE_WHILE_ADVANCING if self._running <= self._advancing else _PROBE_EVERY

    def _take(self, rank: int, message: object) -> None:
        status, outcome = self._pool.statuses[rank], self.outcome
        if isinstance(message, protocol.Snapshot):
            self.verdicts.take(rank, message.notes)
            if message.timings and rank in self._running:
                status.pace = self._times.take(rank, message.timings, message.stack)
                status.slows_the_steps = self._times.straggler() == rank
            if rank in self._unanswered:
                self._unanswered.remove(rank)
                status.silent_for = 0
                earlier = self._snapshots.get(rank)
                self._advancing.discard(rank)
                if earlier and earlier.traffic.counters != message.traffic.counters:
                    self._advancing.add(rank)
                self._snapshots[rank] = message
                if message.has_lost_its_link and rank in self._running - outcome.failures.keys():
                    failure = protocol.Failed(time.time(), *_LOST_LINK, message.stack, [], None, {})
                    self._take(rank, failure)
                    self._cut_off.add(rank)
                self._look_for_hang()
                self._show(rank, message)
                if not self._unanswered and (words := self._stragglers.look(self._snapshots)):
                    self._record.notices.append(words)
        elif isinstance(message, protocol.Holding | protocol.Saved):
            self._stopper.take(rank, message)
        elif isinstance(message, protocol.Failed):
            if rank not in self._cut_off:
                outcome.failures[rank] = message
            if outcome.stopped_at is None or message.time < outcome.stopped_at:
                status.state, status.detail = "failed", message.type_name
                self._blame(rank)
        elif isinstance(message, protocol.Finished):
            outcome.finished[rank] = message
            self.verdicts.take(rank, message.observations.notes)
            if timings := message.observations.timings:
                status.pace = self._times.take(rank, timings, None)
            self._running.discard(rank)
            status.stack, status.waiting_for = [], ()
            if status.state not in ("failed", "dead"):
                status.state, status.detail = "idle", ""
            if message.gpu_error and rank not in outcome.failures and outcome.stopped_at is None:
                self._take(rank, protocol.Failed(time.time(), *message.gpu_error, [], [], None, {}))
        elif isinstance(message, protocol.Trouble):
            self._take(
                rank,
                protocol.Failed(time.time(), "an internal error", message.text, [], [], None, {}),
            )
            self._pool.launcher.kill(rank)

    def _blame(self, rank: int) -> None:
        if self._record.culprit is None:
            self._record.culprit = rank
        self._stop_due = min(self._stop_due, time.monotonic() + _GRACE)

    def _notice_deaths(self) -> None:
        deaths = self._pool.deaths
        if self._pool.events.empty():
            for rank in deaths.keys() - self.outcome.deaths.keys():
                self.outcome.deaths[rank] = deaths[rank]
                self._running.discard(rank)
                self._snapshots.pop(rank, None)
                self._blame(rank)

    def _decide_to_stop(self, now: float) -> None:
        outcome = self.outcome
        is_undecided = self._stop_due == math.inf
        if self._exchange.interrupts and self._running:
            outcome.is_interrupted = outcome.is_interrupted or is_undecided
        elif self._timeout and now - self._began > self._timeout and is_undecided and self._running:
            outcome.timed_out_after = self._timeout
        elif self._pool.breakage and is_undecided:
            outcome.breakage = self._pool.breakage
        else:
            return
        self._stop_due = min(self._stop_due, now)

    def _probe(self, now: float) -> None:
        # A rank that holds the GIL cannot answer. It is asked again now and then, not flooded.
        self._round += 1
        for rank in self._unanswered & self._running:
            seen = self._snapshots.get(rank)
            self._pool.statuses[rank].silent_for = now - (seen.asked_at if seen else self._began)
        asked = [r for r in self._pool.living if r not in self._unanswered or self._round % 10 == 0]
        self._exchange.order(asked, protocol.Probe(now, is_stopping=now >= self._stop_due))
        self._unanswered.update(asked)
        self._probed_at = now

    def _look_for_hang(self) -> None:
        proof = hangs.prove(self._snapshots)
        if proof is None or not (self._suspicion and self._suspicion[0].still_holds(proof)):
            self._suspicion = (proof, time.monotonic()) if proof else None
            return
        earlier, since = self._suspicion
        may_grow = self._stop_due == math.inf and not self._running <= proof.waits.keys()
        if may_grow and time.monotonic() < since + _LATECOMERS_MAY_TAKE:
            return
        if all(self._snapshots[rank].asked_at > since for rank in earlier.witnesses):
            self._act_on(proof)

    def _act_on(self, proof: hangs.Hang) -> None:
        if self._stop_due == math.inf:
            self.outcome.hang = proof
        if self._stop_due == math.inf or self._running <= {*proof.waits, *self.outcome.failures}:
            self._stop_due = min(self._stop_due, time.monotonic())
        if time.monotonic() >= self._stop_due:
            self._stopper.free(proof.waits)

    def _stop(self, now: float) -> None:
        if self.outcome.stopped_at is None:
            self.outcome.stopped_at = time.time()
            seen = self._snapshots.items()
            self.outcome.snapshots = dict(seen)
            self.outcome.stacks = {r: each.stack for r, each in seen if r in self._running}
            for rank in self._running:
                if (status := self._pool.statuses[rank]).state != "failed":
                    status.state, status.detail = "stopping", "no reaction yet"
        self._stopper.advance(now, self._snapshots, self._unanswered)

    def _show(self, rank: int, snapshot: protocol.Snapshot) -> None:
        status = self._pool.statuses[rank]
        if rank not in self._running or status.state in ("failed", "dead"):
            return
        status.stack, status.waiting_for = snapshot.stack, ()
        if status.state == "stopping":
            if snapshot.is_handling:
                status.detail = "is running its own handler; interrupt again to kill it"
            elif snapshot.awaited_import:
                status.detail = f"is finishing its import of {snapshot.awaited_import}"
            elif rank in self._stopper.finishing:
                work = "a step" if snapshot.has_trained else "a computation"
                status.detail = f"is finishing {work}; interrupt again to kill it"
            return
        status.state, status.detail = "running", ""
        if snapshot.awaited_worker:
            status.detail = f"waits for {snapshot.awaited_worker}"
        traffic = {other: each.traffic for other, each in self._snapshots.items()}
        for wait in snapshot.waits:
            if absent := hangs.absent_peers(wait, traffic):
                name = hang_report.name_of(wait, self._pool.layout.size)
                status.state, status.waiting_for = "waiting", absent
                # only the rank's GPU is waiting
                if wait.operation.frame and not user_frame(status.stack):
                    status.stack = [wait.operation.frame]
                status.detail = f"waits for {text.ranks(absent)} in {name}"
