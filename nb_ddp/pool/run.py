"""One cell on a pool, from sending its state to the error or the value that it ends with."""

import contextlib
import marshal
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

from nb_ddp import protocol, text
from nb_ddp.accelerators.runtime import names_a_gpu
from nb_ddp.cells import Cell
from nb_ddp.diagnose import cause, checks, footer
from nb_ddp.errors import DDPError, RankError
from nb_ddp.options import Options
from nb_ddp.pool import recovery
from nb_ddp.pool.record import RunRecord
from nb_ddp.pool.supervisor import Supervisor
from nb_ddp.pool.tenancy import Tenancy
from nb_ddp.pool.transfer import Transfer
from nb_ddp.state import copies, names, unpacking
from nb_ddp.state.buffers import BufferWriter
from nb_ddp.state.outgoing import Outgoing
from nb_ddp.state.results import Results, Wanted

NOTHING = names.usage(compile("", "", "exec"))


@dataclass
class Ending:
    error: BaseException | None = None
    remarks: list[str] = field(default_factory=list)
    """What the error should add about the state that it leaves."""
    has_results: bool = False
    rescued: str = ""
    """What a survivor gave in place of rank 0's results, as in `model from rank 1`."""
    shown: tuple[dict[str, Any], dict[str, Any]] | None = None
    values: list[Any] = field(default_factory=list)
    returned: list[str] = field(default_factory=list)
    agreement: dict[str, bool | None] = field(default_factory=dict)
    """Whether each changed variable is the same on every rank. None if a rank could not say."""


class Run:
    def __init__(self, tenancy: Tenancy, record: RunRecord, redraw: Callable[[], None]) -> None:
        self._tenancy = tenancy
        self._state = tenancy.state
        self._settings = tenancy.settings
        self._namespace = tenancy.state.namespace
        self._record = record
        self._exchange = tenancy.attach(record, redraw)
        self._pool = self._exchange.pool
        self._transfer = Transfer(self._exchange, record, tenancy.state, tenancy.ambient)

    def execute(self, cell: Cell, options: Options, plan: Outgoing) -> Ending:
        ending, used = Ending(), names.usage(cell.code)
        self._check_modules(cell, plan)
        with self._sent(plan):
            outcome = self._supervise(cell, options)
            ending.error = cause.error_of(
                outcome, self._record.lines, self._record.selected, self._namespace
            )
            assigned = {name for each in outcome.finished.values() for name in each.assigned}
            self._state.note_partly_assigned(
                {name for each in outcome.finished.values() for name in assigned - {*each.assigned}}
            )
            results = self._recover_and_collect(
                outcome, ending, self._wanted(cell, options, used.words), cell.in_notebook
            )
            self._state.note_local(assigned)
            ending.has_results = results is not None
            ending.returned = (
                [n for n in results.returned if n not in self._state.held] if results else []
            )
            if first := outcome.finished.get(self._record.selected[0]):
                ending.shown = first.shown
            is_sound = not ending.error and not self._tenancy.damage and bool(outcome.finished)
            reports = self._inspect(outcome, ending, plan.read | assigned if is_sound else set())
            if is_sound:
                self._check(outcome, reports, used.strings | plan.constants)
            if not cell.in_notebook and not ending.error:
                ending.values = self._transfer.fetch(names.VALUE, self._record.selected)
            if cell.in_notebook:
                own = sorted(assigned & names.RANK_NAMES & self._namespace.keys())
                self._write_footer(plan, results, own)
        self._finish(outcome, ending)
        return ending

    def pull(self, plan: Outgoing, wanted: frozenset[str]) -> Results | None:
        with self._sent(plan):
            results = self._transfer.request_results(Wanted(wanted))
        if self._exchange.interrupts:
            raise KeyboardInterrupt
        return results

    def gather(self, plan: Outgoing, name: str) -> list[Any]:
        with self._sent(plan):
            values = self._transfer.fetch(name, self._pool.living)
        if self._exchange.interrupts:
            raise KeyboardInterrupt
        return values

    def _check_modules(self, cell: Cell, plan: Outgoing) -> None:
        if requirements := self._tenancy.requirements:
            with self._exchange.counting_interrupts():
                search = self._tenancy.ambient.search_changes()
                found = requirements.check(self._exchange, plan, cell.source, search)
            self._record.warnings += found
            if self._exchange.interrupts:
                raise KeyboardInterrupt

    @contextlib.contextmanager
    def _sent(self, plan: Outgoing) -> Iterator[None]:
        """Brings the ranks up to date. From then on, an interrupt cannot leave half a change."""
        total = plan.packing.size
        with contextlib.closing(
            BufferWriter(lambda done: self._transfer.progress(done, total))
        ) as out:
            parcel = self._transfer.write(plan, out)
            with self._exchange.counting_interrupts():
                try:
                    self._transfer.deliver(plan, parcel, out)
                    yield
                except Exception as error:
                    # Replies may be under way that the next run would take for its own.
                    if not isinstance(error, DDPError):
                        self._tenancy.retired_because = f"nb_ddp failed ({text.error(error)})"
                    raise

    def _supervise(self, cell: Cell, options: Options) -> cause.Outcome:
        if self._exchange.interrupts or self._pool.damage:
            return cause.Outcome(
                self._pool.layout.name_ranks,
                deaths=self._pool.deaths,
                breakage=self._pool.breakage,
                is_interrupted=bool(self._exchange.interrupts),
                stopped_at=time.time(),
            )
        code, device = marshal.dumps(cell.code), self._namespace.get("device")
        as_text = isinstance(device, str) and names_a_gpu(device)
        for rank in self._pool.living:
            request = protocol.Execute(
                code, cell.filename, cell.source, self._settings.checks, as_text
            )
            request.in_cell, request.is_selected = cell.in_notebook, rank in self._record.selected
            self._exchange.send([rank], request)
        timeout = options.timeout or self._settings.timeout
        return Supervisor(self._exchange, self._record, timeout).watch()

    def _wanted(self, cell: Cell, options: Options, words: frozenset[str]) -> Wanted:
        if not cell.in_notebook:
            return Wanted(never=frozenset({names.VALUE}))
        if options.bring is not None:
            return Wanted(frozenset(options.bring), words=words)
        return Wanted(limit=self._settings.return_limit, words=words)

    def _recover_and_collect(
        self, outcome: cause.Outcome, ending: Ending, wanted: Wanted, in_notebook: bool
    ) -> Results | None:
        """In this order, since rank 0's replica may be one that has to be repaired."""
        tenancy, failed = self._tenancy, ending.error is not None
        state = recovery.recover(tenancy, self._exchange, self._record, outcome, failed)
        ending.remarks += state.remarks
        results = self._transfer.request_results(wanted, keeps_trained=0 in state.damaged)
        lacks_replicas = results is None or 0 in state.damaged | state.broken
        is_rescuable = tenancy.damage and lacks_replicas and wanted.only != frozenset()
        if is_rescuable and state.donor and (paths := self._transfer.rescue(state.donor)):
            shown = text.listing(path.replace(f"{names.CALL}[1]", "args") for path in paths)
            ending.rescued = f"{shown} from rank {state.donor}"
            return results
        if state.damaged:
            # A call's arguments cannot be pulled later, so the next call must start from ours.
            if not (in_notebook or tenancy.damage):
                tenancy.retired_because = "the ranks' weights were given up"
            ending.remarks.append(recovery.describe_damage(state.damaged, bool(tenancy.damage)))
        return results

    def _inspect(
        self, outcome: cause.Outcome, ending: Ending, touched: set[str]
    ) -> dict[int, protocol.Inspected]:
        """Compare what changed between the ranks, and summarize the models among `touched`."""
        record, size = self._record, self._pool.layout.size
        waiting = [
            n for n, held in self._state.held.items() if held.is_news and held.why != "stuck"
        ]
        compare = [*ending.returned, *waiting] if len(record.selected) == size > 1 else []
        holders = {name for each in outcome.finished.values() for name in each.model_holders}
        wants_weights = self._settings.checks & {"drift", "nan", "devices"}
        models = sorted(touched & holders) if wants_weights else []
        reports: dict[int, protocol.Inspected] = {}
        if (compare or models) and not self._tenancy.damage:
            record.activity = "comparing the ranks"
            self._exchange.send(record.selected, protocol.Inspect(compare, models))
            replies = self._exchange.replies(record.selected).items()
            reports = {
                r: e.message for r, e in replies if isinstance(e.message, protocol.Inspected)
            }
            record.activity = ""
        for name in compare:
            if len({each.digests[name] for each in reports.values() if name in each.digests}) > 1:
                ending.agreement[name] = False
            else:
                ending.agreement[name] = len(reports) == size or None
        return reports

    def _check(
        self,
        outcome: cause.Outcome,
        reports: dict[int, protocol.Inspected],
        strings: frozenset[str],
    ) -> None:
        record, layout, wanted = self._record, self._pool.layout, self._settings.checks
        is_whole_pool = len(record.selected) == layout.size
        notes = {rank: outcome.finished[rank].observations for rank in record.selected}
        found = list(checks.about_conduct(notes, layout.local_size))
        has_several_gpus = len(layout.uuids) > 1 or (layout.is_rehearsal and layout.size > 1)
        found += checks.about_source(strings, has_several_gpus)
        for name in dict.fromkeys(name for each in reports.values() for name in each.weights):
            weights = {rank: e.weights[name] for rank, e in reports.items() if name in e.weights}
            # The same weights are not news in the next cell that reads them.
            if (key := tuple(sorted(weights.items()))) not in self._tenancy.warned:
                label = name.replace(f"{names.CALL}[1]", "args")
                if complaints := list(checks.about_weights(label, weights, is_whole_pool)):
                    self._tenancy.warned.add(key)
                    found += complaints
        record.warnings += [f"{words} (check: {name})" for name, words in found if name in wanted]

    def _write_footer(self, plan: Outgoing, results: Results | None, own: list[str]) -> None:
        self._record.footer = footer.describe(plan, results, self._state.held, self._namespace, own)
        if results and results.unknown:
            missing = text.listing(sorted(results.unknown))
            self._record.warnings.append(f"--out names {missing}, which rank 0 does not have.")

    def _finish(self, outcome: cause.Outcome, ending: Ending) -> None:
        error = ending.error
        if error is None and self._exchange.interrupts:
            ending.error = KeyboardInterrupt("the cell had finished, and its results are in.")
        if isinstance(error, RankError) and error.rank is not None:
            self._record.culprit = error.rank
            if error.rank in outcome.failures and error.rank not in outcome.deaths:
                error.cause = self._rebuild(outcome.failures[error.rank])
        for lost in {death.lost for death in self._pool.deaths.values()} - {""}:
            if ending.error and lost not in str(ending.error):
                ending.remarks.append(f"Meanwhile, {lost}.")
        if killed := [rank for rank, death in self._pool.deaths.items() if death.by_us]:
            ending.remarks.append(
                f"{text.ranks(killed).capitalize()} did not stop, and had to be killed."
            )

    def _rebuild(self, failure: protocol.Failed) -> BaseException:
        """The rank's exception, or a stand-in of the same name where it cannot travel."""
        with contextlib.suppress(Exception):
            assert failure.exception is not None
            site = unpacking.site_for(self._namespace, [], share=False)
            return copies.unpack(failure.exception, site)["error"]  # type: ignore[no-any-return]
        stand_in: type[Exception] = type(failure.type_name, (Exception,), {})
        return stand_in(failure.message.partition(": ")[2])
