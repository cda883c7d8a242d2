"""The part of a run that needs no namespace, so that a keeper can take it over.

A run ends in the same way in the kernel and in a keeper: `follow` fills in the report, and `finish`
completes it.
"""

import bdb
import os
import sys
import time
from collections.abc import Callable, Collection

from nb_ddp.base import text
from nb_ddp.base.threads import reporting
from nb_ddp.compat.accelerators import runtime, vendor_of
from nb_ddp.diagnose import cause, last_value
from nb_ddp.errors import RankError
from nb_ddp.model import protocol
from nb_ddp.model.report import Failure, RunReport
from nb_ddp.pool import recovery
from nb_ddp.pool.exchange import Exchange
from nb_ddp.pool.final_checks import FinalChecks
from nb_ddp.pool.supervisor import Supervisor
from nb_ddp.settings import DDP


class Execution:
    def __init__(
        self,
        exchange: Exchange,
        cell: protocol.Execute,
        timeout: float | None,
        settings: DDP,
        kernel_names: Collection[str],
        final_checks: FinalChecks,
    ) -> None:
        """Starts the cell."""
        self.exchange, self.final_checks = exchange, final_checks
        self.supervisor = Supervisor(exchange, cell, timeout)
        self.kernel_names, self.code = kernel_names, cell.code
        self.error: BaseException | None = None
        self.recovery = recovery.Recovery({}, set(), False)
        self.is_over = False
        self._patience, self._kernel = settings.startup_timeout, os.getpid()

    @property
    def outcome(self) -> cause.Outcome:
        return self.supervisor.outcome

    def follow(self) -> None:
        """Waits until the ranks have ended the cell and recovered, or it goes to the background."""
        if self.supervisor.watch():
            record, outcome = self.exchange.record, self.outcome
            self._add_holders()
            self.error = cause.error_of(outcome, record.lines, record.selected, self.kernel_names)
            has_failed = self.error is not None
            self.recovery = recovery.recover(self.exchange, outcome, has_failed, self._patience)
            self.final_checks.run(self.exchange, self.supervisor, has_failed)
            self._conclude_features()
            if not (record.has_one_voice or has_failed):
                record.value_note = last_value.note(outcome.finished, record.selected)
            self.is_over = True

    def _add_holders(self) -> None:
        """Adds to each out-of-memory report how much of the GPU the kernel and the context use.

        The kernel's share can only be measured for ranks on the kernel's own machine.
        """
        pool = self.exchange.pool
        for rank, failure in self.outcome.failures.items():
            if (memory := failure.memory) and pool.layout.gpus and not pool.layout.hosts:
                gpu = pool.layout.gpus[rank]
                holders = vendor_of(gpu).holders(gpu.card) if gpu.card else {}
                # In a container the driver lists other process ids, so fall back on torch's count.
                reserved = runtime.reserved_on(sys.modules.get("torch"), gpu.index)
                memory.kernel = holders.get(self._kernel, reserved)
                if own := holders.get(pool.statuses[rank].pid or 0):
                    memory.own_context = max(0, own - memory.reserved)

    def _conclude_features(self) -> None:
        record, finished = self.exchange.record, self.outcome.finished
        record.summaries[:], record.displays[:] = [], []  # a keeper that died may have filled these
        record.summaries += finished[0].observations.remarks if 0 in finished else []
        failure = self.outcome.failures.get(getattr(self.error, "rank", -1))
        for name, part in record.parts.items():
            found = {rank: each.observations.features.get(name) for rank, each in finished.items()}
            results = {rank: each for rank, each in found.items() if each is not None}
            with record.doing("preparing the report"), reporting(name, record.warnings.append):
                part.conclude(results, record, self.exchange.pool.layout, self.error is not None)
            if self.error and (hint := part.hint(self.error, failure.type_name if failure else "")):
                self.error.args = (f"{self.error}\n{hint}",)

    def finish(
        self, report: RunReport, about_results: Callable[[BaseException | None], list[str]]
    ) -> BaseException | None:
        """Completes the report, and returns the run's one error, if any.

        `about_results` returns sentences that say where the caller has put the results.
        """
        error, pool = self.error, self.exchange.pool
        if error is None and self.exchange.interrupts:
            error = KeyboardInterrupt("the cell had finished, and its results are in.")
        if isinstance(error, RankError) and (quitters := self.quitters()):
            report.culprit = None
            report.summaries.insert(0, f"quit in the debugger on {text.ranks(quitters)}")
            error = bdb.BdbQuit(f"{text.ranks(quitters)} quit in the debugger.")
        if isinstance(error, RankError) and error.rank is not None:
            report.culprit = error.rank
        report.raised[:] = sorted(self.outcome.failures)
        sentences = [*self.recovery.remarks, *self._about_deaths(error)]
        remarks = " ".join([*sentences, *about_results(error)])
        report.seconds = time.monotonic() - self.exchange.record.started
        if error is None:
            report.warnings += [remarks] if remarks else []
            return None
        said = str(error)
        if pool.loss:
            is_the_cause = self._broke_with(error) == pool.loss[0]
            headline = "" if is_the_cause else f"{pool.loss[0]}. That led to:\n"
            said = f"{headline}{said}\nHint: {pool.loss[1]}"
        error.args = (f"{said}\n{remarks}".rstrip("\n"),)
        report.failure = Failure.of(error)
        return error

    def quitters(self) -> list[int]:
        """Returns the ranks on which the user typed `q` in the debugger, which is not a failure.

        A damaged pool has none, because IPython hides BdbQuit and the user must hear of the damage.
        """
        failures = {} if self.exchange.pool.damage else self.outcome.failures
        ranks = self.error.ranks if isinstance(self.error, RankError) else ()
        return [r for r in ranks if r in failures and failures[r].type_name == "BdbQuit"]

    def _broke_with(self, error: BaseException | None) -> str | None:
        """If the error was caused by losing a host or the pool, returns the words for that loss."""
        if not isinstance(error, RankError):
            return None
        if error.rank is None:
            return self.outcome.breakage
        death = self.outcome.deaths.get(error.rank)
        return death.lost if death else None

    def _about_deaths(self, error: BaseException | None) -> list[str]:
        deaths = self.exchange.pool.deaths
        hosts = {it.lost for it in deaths.values()} - {"", self._broke_with(error)} if error else ()
        remarks = [f"Meanwhile, {lost}." for lost in hosts]
        if killed := [rank for rank, death in deaths.items() if death.by_us]:
            remarks.append(f"{text.ranks(killed).capitalize()} did not stop, and had to be killed.")
        return remarks

    @property
    def was_killed(self) -> bool:
        """Whether a rank has died of something outside its own code."""
        is_from_outside = any(each.is_from_outside for each in self.outcome.deaths.values())
        return is_from_outside and not self.exchange.interrupts

    def abandon(self, reason: str) -> None:
        """Ends the run and the pool when the process that supervised them is gone.

        The pool cannot be used again, since nobody knows how far the ranks' messages were read.
        """
        self.exchange.pool.give_up(reason)
        self.error, self.is_over = RankError(f"{reason}."), True
