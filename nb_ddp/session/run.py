"""Runs one cell on a pool. `Run._phases` has every step, from top to bottom."""

import ast
import marshal
import signal
import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from typing import Any

from nb_ddp.base import interrupts, text
from nb_ddp.compat import random_streams
from nb_ddp.compat.accelerators.runtime import names_a_gpu
from nb_ddp.diagnose import cause, footer, rank_names
from nb_ddp.errors import DDPError, releasing_frames, without_frames
from nb_ddp.model import features, names, protocol
from nb_ddp.model.cells import SCRIPT, Cell
from nb_ddp.model.delta import Results, Wanted
from nb_ddp.model.options import Options
from nb_ddp.model.parts import Ending, Facts, RunPart
from nb_ddp.model.report import DifferenceRules
from nb_ddp.output.record import RunRecord, View
from nb_ddp.pool import recovery
from nb_ddp.pool.exchange import Exchange
from nb_ddp.pool.execution import Execution
from nb_ddp.pool.final_checks import FinalChecks
from nb_ddp.session import comparison, rounding, shares
from nb_ddp.session.conclusion import Conclusion
from nb_ddp.session.kernel_edits import KernelEdits
from nb_ddp.session.pools import Pools
from nb_ddp.session.transfer import Transfer
from nb_ddp.state import Outgoing


@dataclass
class RunResult:
    shown: tuple[dict[str, Any], dict[str, Any]] | None = None
    """The last expression's display data and metadata."""
    values: list[Any] = field(default_factory=list)
    """For `nb_ddp.run`: what each rank returned."""


class Run:
    """Call `wait` and `apply` in the thread that submitted the run. Any thread may call `cancel`.

    From submit to apply, an interrupt of the kernel means `cancel`, unless the run has gone to the
    background. There a keeper supervises it: see local_background.py.
    """

    record: RunRecord
    view: View
    execution: Execution
    read: set[str]
    _transfer: Transfer
    _exchange: Exchange

    def __init__(
        self,
        cell: Cell,
        options: Options,
        pools: Pools,
        opening: AbstractContextManager[tuple[RunRecord, View]],
    ) -> None:
        self.cell, self.options, self._pools = cell, options, pools
        self._result = RunResult()
        self._is_a_cell = cell.in_notebook and cell.filename != protocol.AFTERWARDS
        self._handler = signal.getsignal(signal.SIGINT)
        self._kernel_edits: KernelEdits | None = None
        self._error: BaseException | None = None
        self._has_waited = False
        self._steps = self._phases(opening)
        self._advance()

    def wait(self) -> None:
        """Waits until the ranks have ended the cell and recovered. The namespace is not touched.

        It returns sooner if the run is sent to the background.
        """
        if not self._has_waited:
            self._has_waited = True
            self._advance()

    def leave(self) -> None:
        """Restores the kernel's own interrupt handler, as the run goes to the background."""
        if threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGINT, self._handler)

    def values(self) -> list[Any]:
        """Returns each rank's result of a call that has ended, or raises the call's error."""
        if self.execution.error:
            raise self._explained(self.execution.error)
        if self.cell.results:
            self._result.values = self.cell.results.values(self.record.parts)
        elif not self._result.values:
            self._result.values = self._transfer.fetch(names.VALUE, self.record.selected)
        return self._result.values

    def _explained(self, error: BaseException) -> BaseException:
        return self.cell.results.explain(error, self.record.parts) if self.cell.results else error

    def cancel(self) -> None:
        """Acts as an interrupt: `wait` stops the ranks, and kills them after a second one."""
        self._exchange.interrupt()

    def apply(self, kernel_edits: KernelEdits | None = None) -> RunResult:
        """Brings rank 0's changes into the namespace, and then raises the cell's error if any."""
        self.wait()
        self._kernel_edits = kernel_edits
        if kernel_edits and self.execution.error:  # the next interrupt counts as a first one
            self._exchange.interrupts = 0
        with interrupts.diverted(self.cancel) if kernel_edits else nullcontext():
            self._advance()
        if self._error is not None:
            raise self._error if isinstance(self._error, DDPError) else without_frames(self._error)
        return self._result

    @releasing_frames()
    def _advance(self) -> None:
        next(self._steps, None)

    def _phases(self, opening: AbstractContextManager[tuple[RunRecord, View]]) -> Iterator[None]:
        cell, pools, used = self.cell, self._pools, names.usage(self.cell.code)
        with opening as (self.record, self.view):
            # Send the variables to the ranks.
            transfer = self._transfer = Transfer(pools, self.record, self.view.draw)
            plan = transfer.plan(used, self.options.send)
            self._announce(plan)
            exchange = self._exchange = transfer.exchange
            recovery.settle_old_threads(exchange, pools.settings)
            transfer.require_modules(plan, cell.source)
            request = self._request(plan)  # first, since a feature may mute what imports print
            if self.record.is_leaving:
                pools.room.require_both_to_fit()
            makes_room = not (self.record.is_leaving or cell.is_a_glance)
            with transfer.sent(plan, True, makes_room) as request.preparation:
                self.record.notices += comparison.unseen_resets(pools, exchange, plan)
                execution = self.execution = self._start_cell(request, plan)
                pools.has_variables = True
                yield  # submit returns

                # The cell runs, and the ranks recover from whatever ended it.
                execution.follow()
                self.record.can_leave = False
                yield  # wait returns

                # Bring the results back, and compare the ranks.
                outcome, end = execution.outcome, Conclusion(pools, execution)
                pools.is_for_one_gpu = request.has_one_device and self.record.has_one_voice
                pools.warned |= execution.final_checks.warned
                results = self._collect(transfer, outcome, execution.recovery, end, used.words)
                label = str(self.record.lines.origin(cell.filename) or "the code that made it")
                agreement = comparison.compare(pools, exchange, outcome, end.returned, label)
                self._keep_value(outcome, end, plan, results)
                if results:
                    self._name_differences(transfer, agreement, end.returned, results.delta.size)
            with interrupts.diverted(lambda: None):  # the cell is over already
                pools.differences.note(agreement, used.writes, label, pools.namespace)
                pools.differences.note_arrivals(end.returned, pools.namespace)
                if (error := end.finish()) is not None:
                    self._error = self._explained(error)
                self._settle(end, is_whole=results is not None and not exchange.pool.damage)

    def _announce(self, plan: Outgoing) -> None:
        layout, namespace = self._pools.require().layout, self._pools.namespace
        self.read = plan.read
        self.record.notices += [*plan.notices, *rank_names.notices(plan.read, namespace, layout)]
        self.record.notices += self._pools.late_variables()
        if layout.size > 1:
            self.record.warnings += self._pools.differences.warnings(plan, namespace)

    def _request(self, plan: Outgoing) -> protocol.Execute:
        cell, pools, record = self.cell, self._pools, self.record
        settings = pools.settings
        device, is_rehearsal = pools.namespace.get("device"), pools.require().layout.is_rehearsal
        request = protocol.Execute(
            marshal.dumps(cell.code),
            cell.filename,
            cell.source,
            settings.checks,
            device_as_text=isinstance(device, str) and names_a_gpu(device),
            in_cell=cell.in_notebook,
            selected=record.selected,
            is_rehearsal=is_rehearsal,
            switches=self.options.switches,
        )
        is_wanted = self._is_a_cell and "differs" in settings.checks
        record.difference_rules = DifferenceRules(is_wanted, sorted(cell.scratch))
        record.parts = {it: features.module(it, "kernel").Part() for it in self.options.features}
        record.parts |= cell.parts
        if not (self.options.everywhere or cell.is_a_glance):
            record.parts |= self._joining_parts(plan)
        for part in record.parts.values():
            part.prepare(request, record)
        if request.is_rewritten:
            request.tree = cell.tree or ast.parse(cell.source)
        pools.handles.modes = tuple(name for name, it in record.parts.items() if it.is_a_mode)
        for output in record.outputs:
            output.parts = record.parts
        return request

    def _joining_parts(self, plan: Outgoing) -> dict[str, RunPart]:
        cell, pools, record = self.cell, self._pools, self.record
        facts = Facts(
            *(
                cell.code,
                cell.tree,
                cell.source,
                cell.script or cell.source * (cell.filename == SCRIPT),
                pools.typed(),
            ),
            *(pools.namespace, plan.read, pools.settings, pools.require().layout),
            *(len(record.selected), record.parts, pools.read_set_up),
            *({it.source: it.code for it in pools.set_up_cells.values()}, pools.own_names()),
        )
        wanted = (name for name, it in features.declared().items() if it.joins_any_run)
        parts = {name: features.module(name, "kernel").part_for(facts) for name in wanted}
        return {name: part for name, part in parts.items() if part}

    def _settle(self, end: Conclusion, is_whole: bool) -> None:
        pools, was_killed = self._pools, self.execution.was_killed
        when_safe = pools.once_safe.append if is_whole else None
        for part in self.record.parts.values():
            part.settle(Ending(self._error, pools.namespace, end.returned, was_killed, when_safe))
        is_behind = any(it.why != "stuck" for it in pools.state.held.values())
        if not (is_behind or pools.has_unclaimed):
            pools.note_safety()

    def _start_cell(self, request: protocol.Execute, plan: Outgoing) -> Execution:
        pools, used = self._pools, names.usage(self.cell.code)
        settings = pools.settings
        self.record.can_leave = self._is_a_cell and not (
            self.options.everywhere or pools.room.is_made
        )
        checks = FinalChecks(
            request.checks,
            plan.read,
            {name for name in plan.read if name not in pools.differences},
            used.certain,
            frozenset() if request.has_one_device else used.strings | plan.constants,
            pools.warned,
        )
        timeout = self.options.timeout or settings.timeout
        return Execution(self._exchange, request, timeout, settings, set(pools.namespace), checks)

    def _wanted(self, words: frozenset[str]) -> Wanted:
        if not self.cell.in_notebook:
            return Wanted(never=frozenset({names.VALUE}))
        if self.options.bring is not None:
            return Wanted(frozenset(self.options.bring), words=words)
        return Wanted(
            limit=self._pools.settings.return_limit, words=words, never=self._pools.own_names()
        )

    def _collect(
        self,
        transfer: Transfer,
        outcome: cause.Outcome,
        recovered: recovery.Recovery,
        end: Conclusion,
        words: frozenset[str],
    ) -> Results | None:
        """Brings back rank 0's changes or, failing that, a surviving rank's copy of the weights."""
        pool, state, wanted = self._exchange.pool, self._pools.state, self._wanted(words)
        assigned, damaged = outcome.assigned, recovered.damaged
        state.note_partly_assigned(
            {name for each in outcome.finished.values() for name in assigned - {*each.assigned}}
        )
        if self.options.everywhere and not end.has_failed:
            return None  # the kernel makes the same changes itself
        results = transfer.request_results(wanted, 0 in damaged, self._kernel_edits)
        self.record.warnings += self._kernel_edits.remarks if self._kernel_edits else []
        if results and wanted.only != frozenset():
            random_streams.advance(
                {it for each in outcome.finished.values() for it in each.own_noise}
            )
        if first := outcome.finished.get(0):
            self.record.warnings += self._pools.releases.compare(first.versions)
        lacks_replicas = results is None or 0 in damaged | recovered.broken
        is_rescuable = pool.damage and lacks_replicas and wanted.only != frozenset()
        if is_rescuable and recovered.donor and (paths := transfer.rescue(recovered.donor)):
            end.rescued = f"{text.listing(map(names.spelled, paths))} from rank {recovered.donor}"
        elif damaged:
            # A call's arguments cannot be pulled later, so the next call must start from the
            # kernel's copies.
            if not (self.cell.in_notebook or pool.damage):
                pool.retired_because = "the ranks' weights may be partly updated"
            end.remarks.append(recovery.describe_damage(damaged, bool(pool.damage)))
        state.note_local(assigned)
        self._pools.kept.drop(assigned)
        self._pools.has_unclaimed = bool(results and results.unclaimed)
        held = state.held
        end.has_results = results is not None
        end.returned = [name for name in results.returned if name not in held] if results else []
        return results

    def _name_differences(
        self, transfer: Transfer, agreement: dict[str, bool | None], returned: list[str], size: int
    ) -> None:
        pool, namespace = self._exchange.pool, self._pools.namespace
        rules, fetch = self.record.difference_rules, lambda name: transfer.fetch(name, pool.living)
        unequal = {
            name: namespace[name]
            for name in returned
            if agreement.get(name) is False and name in namespace
        }
        differing = rounding.beyond(rules, unequal, fetch)
        agreement |= dict.fromkeys(unequal.keys() - differing.keys(), True)
        self.record.differences = shares.describe(rules, differing, pool.layout.size, size, fetch)

    def _keep_value(
        self,
        outcome: cause.Outcome,
        end: Conclusion,
        plan: Outgoing,
        results: Results | None,
    ) -> None:
        """Keeps a call's return values, or a cell's last expression and its footer."""
        record, namespace = self.record, self._pools.namespace
        if not self.cell.in_notebook:
            if not end.has_failed:
                self.values()
            return
        if first := outcome.finished.get(record.selected[0]):
            self._result.shown = first.shown
        own = sorted(outcome.assigned & names.RANK_NAMES & namespace.keys())
        record.transfer = footer.describe(plan, results, self._pools.state.held, namespace, own)
        record.notices += self._pools.late_variables()
        if self.cell.filename == protocol.AFTERWARDS:
            record.transfer = []
        elif results and results.unclaimed:
            record.unclaimed = list(results.unclaimed)
            record.transfer.append(
                f"the trained {text.listing(results.unclaimed.values())} is not in any variable "
                "that came back: `%ddp pull` fetches it, until the next %%ddp cell"
            )
        if results and results.unknown:
            missing = text.listing(sorted(results.unknown))
            record.warnings.append(f"--out names {missing}, which rank 0 does not have.")
