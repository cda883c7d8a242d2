"""The one engine behind the magics and the functions: it owns the pool and runs things on it."""

import atexit
import contextlib
import copy
import sys
import threading
import time
from collections.abc import Callable, Collection, Iterator
from dataclasses import replace
from typing import Any

from nb_ddp import text, views
from nb_ddp.cells import Cell
from nb_ddp.diagnose import footer, machine, preflight, rank_names
from nb_ddp.diagnose.layout import Layout
from nb_ddp.diagnose.lines import Lines
from nb_ddp.errors import DDPError, PreflightError, StateError, without_frames
from nb_ddp.hosts.host import Host
from nb_ddp.options import BadOption, Options, Request
from nb_ddp.pool import interrupts
from nb_ddp.pool.metrics import Metrics
from nb_ddp.pool.record import RunRecord
from nb_ddp.pool.run import NOTHING, Ending, Run
from nb_ddp.pool.tenancy import Tenancy
from nb_ddp.pool.uneven import Uneven
from nb_ddp.settings import DDP
from nb_ddp.state import names
from nb_ddp.state.outgoing import Outgoing
from nb_ddp.state.results import Held
from nb_ddp.views import feed


class Engine:
    def __init__(self, namespace: dict[str, Any], settings: DDP) -> None:
        self.namespace = namespace
        self.settings = settings
        self.tenancy: Tenancy | None = None
        self.record: RunRecord | None = None
        """The run in progress."""
        self.last_run: RunRecord | None = None
        """The latest cell's, running or not."""
        self.metrics = Metrics()
        """Those of the latest cell that logged any."""
        self.cell_name: Callable[[str], str | None] = lambda file: None
        self._last_layout: Layout | None = None
        self.uneven = Uneven()
        self._in_use = threading.Lock()
        atexit.register(self.shut_down)

    @property
    def held(self) -> dict[str, Held]:
        return self.tenancy.state.held if self.tenancy else {}

    def start(self, request: Request, fresh: bool = False) -> list[str]:
        """Make sure that a fitting pool is up or coming up. Returns what the user should know."""
        old = self.tenancy
        layout = self._layout_for(request, fresh)
        if old and not fresh and not old.damage and layout.has_ranks_of(old.pool.layout):
            old.pool.layout = self._last_layout = layout
            return []
        notices = []
        if old and old.pool.is_ready and not fresh:
            why = f"{old.damage} while idle" if old.damage else f"the last had {old.pool.layout}"
            notices.append(f"Starting a new pool of {layout}: {why}.")
        notices += self.stop()
        with interrupts.postponed():
            self.tenancy = Tenancy(layout, self.namespace, self.settings)
            self._last_layout = layout
        return notices

    def _layout_for(self, request: Request, fresh: bool) -> Layout:
        running = self.tenancy.pool.layout if self.tenancy else None
        hosts: tuple[Host, ...] = ()
        if request.hosts or request.nodes:
            from nb_ddp.hosts import survey

            hosts = survey.hosts_of(request, self.settings)
        if running and not self.settings.rehearse:
            running = replace(running, is_rehearsal=False)
        if running and running.serves(request, hosts):
            return replace(running, is_rehearsal=False) if request.cpus else running
        if request == Request() and fresh and self._last_layout:
            return self._last_layout
        if hosts:
            return survey.plan(request, hosts, self.settings, running)
        snapshot = machine.snapshot(with_gpus=not request.cpus)
        here = running.size if running and not running.hosts else 0
        return preflight.plan(request, snapshot, self.settings, here)

    def stop(self) -> list[str]:
        """Fetches what was too big to return, then ends the pool. Returns what was lost."""
        tenancy = self.tenancy
        if tenancy is None:
            return []
        if (deferred := self.deferred()) and 0 in tenancy.pool.living:
            try:
                self.pull(deferred)
            except StateError as error:
                advice = "The pool is still up. To give a value up, `del` it in a %%ddp cell."
                raise StateError(f"{error}\n{advice}") from None
        lost = sorted(name for name in self.held if not name.startswith("_"))
        with interrupts.postponed():
            self.shut_down()
        return [f"Lost with the ranks: the newest {text.listing(lost, 20)}."] if lost else []

    def shut_down(self) -> None:
        if self.tenancy:
            tenancy, self.tenancy = self.tenancy, None
            tenancy.pool.stop()
            tenancy.state.graph.keep_only(set())

    def deferred(self) -> list[str]:
        return [name for name, held in self.held.items() if held.why == "size"]

    def execute(self, cell: Cell, options: Options) -> Ending:
        request = options.request
        asked = request.cpus or request.gpus or len(request.devices or ())
        if isinstance(asked, int) and asked:
            _check_ranks(options, asked * (request.nodes or len(request.hosts or ()) or 1))
        for name in options.send:
            if name not in self.namespace:
                raise BadOption(f"--in names `{name}`, which the notebook does not have.")
        notices = self.start(request, options.fresh)
        tenancy = self.tenancy
        assert tenancy is not None
        layout = tenancy.pool.layout
        _check_ranks(options, layout.size)
        if layout.is_rehearsal:
            notices.append(f"REHEARSAL: {layout.lack_of_gpus}, so the cell runs on {layout}.")
        with self._showing(cell.filename, options.plain) as (record, redraw):
            if self.last_run and self.last_run.ranks is not tenancy.pool.statuses:
                self.last_run.close_logs()
            self.last_run = record
            record.notices += notices
            record.selected = tuple(sorted(options.ranks or range(layout.size)))
            plan = self._plan(names.usage(cell.code), options.send)
            record.notices += [
                *plan.notices,
                *rank_names.notices(plan.read, self.namespace, layout),
            ]
            if layout.size > 1:
                record.warnings += self.uneven.warnings(plan, self.namespace)
            ending = Run(tenancy, record, redraw).execute(cell, options, plan)
            with interrupts.diverted(lambda: None):  # the cell is over already
                label = self.cell_name(cell.filename) or "the code that made it"
                self.uneven.note(ending, names.usage(cell.code).writes, label, self.namespace)
                self._conclude(ending, record)
            record.has_failed = ending.error is not None
            self.metrics = record.metrics or self.metrics
        if ending.error:
            raise (
                ending.error if isinstance(ending.error, DDPError) else without_frames(ending.error)
            )
        return ending

    def pull(self, wanted: Collection[str]) -> list[str]:
        """Bring rank 0's values of these into the kernel. Returns the names that came."""
        tenancy = self._running_pool()
        with self._showing("", plain=True) as (record, redraw):
            results = Run(tenancy, record, redraw).pull(self._plan(NOTHING), frozenset(wanted))
        if results is None:
            raise StateError(f"rank 0 cannot send anything: {tenancy.damage or 'it failed'}.")
        self.uneven.note_arrivals(results.returned, self.namespace)
        problems = [f"rank 0 has no variable `{name}`" for name in results.unknown]
        problems += [f"{n}: {footer.reason(self.held[n])}" for n in wanted if n in self.held]
        if problems:
            raise StateError("not everything could come back.\n  " + "\n  ".join(problems))
        return results.returned

    def gather(self, name: str) -> list[Any]:
        tenancy = self._running_pool()
        if tenancy.damage:
            raise StateError(f"the ranks' variables are gone: {tenancy.damage}.")
        reads = names.usage(compile(name, "<gather>", "exec"))
        with self._showing("", plain=True) as (record, redraw):
            return Run(tenancy, record, redraw).gather(self._plan(reads), name)

    def _running_pool(self) -> Tenancy:
        if self.tenancy is None:
            raise PreflightError("no pool is running. Run a %%ddp cell first.")
        return self.tenancy

    def _plan(self, used: names.Usage, also: Collection[str] = ()) -> Outgoing:
        withheld = {"device"} if rank_names.names_a_gpu(self.namespace.get("device")) else set()
        if getattr(self.namespace.get("open"), "__wrapped__", None) is not None:
            withheld.add("open")  # IPython's guard around the built-in
        return self._running_pool().state.plan(used, also, withheld)

    @contextlib.contextmanager
    def _showing(
        self, filename: str, plain: bool
    ) -> Iterator[tuple[RunRecord, Callable[[], None]]]:
        if not self._in_use.acquire(blocking=False):
            raise PreflightError("the pool is busy with a call from another thread.")
        tenancy = self._running_pool()
        try:
            record = self.record = RunRecord(Lines(filename, self.cell_name))
            view = views.open_view(record, plain or self.settings.plain)
            try:
                yield record, view.draw
            except DDPError:
                record.has_failed = True
                raise
            except KeyboardInterrupt:
                record.has_failed = True
                raise without_frames(KeyboardInterrupt("stopped before the cell began.")) from None
            finally:
                tenancy.detach()
                record.activity, record.progress = "", None
                view.close()
        finally:
            self.record = None
            self._in_use.release()

    def _conclude(self, ending: Ending, record: RunRecord) -> None:
        """Replace a damaged pool, and tell the user what is left."""
        tenancy = self._running_pool()
        remarks = ending.remarks
        if damage := tenancy.damage:
            if tenancy.retired_because or not ending.error:
                remarks.append(f"{damage[0].upper()}{damage[1:]}.")
            remarks.append(
                "Rank 0's results are in the kernel; what only the other ranks had is lost."
                if ending.has_results
                else "This cell's results are lost. The kernel's variables are as they were."
            )
            remarks += self._replace(tenancy)
            remarks.append("A new pool is starting.")
        elif ending.error:
            remarks.append("Every variable is still there, and the pool is ready.")
        if ending.error:
            ending.error.args = (f"{ending.error}\n{' '.join(remarks)}",)
        elif remarks:
            record.warnings.append(" ".join(remarks))

    def _replace(self, tenancy: Tenancy) -> list[str]:
        """Unlike `stop`, this rescues all that it can, and does not wait for the old ranks."""
        record = self.record
        assert record is not None
        rescuable = frozenset(name for name, held in self.held.items() if held.why == "size")
        if rescuable and 0 in tenancy.pool.living:
            with contextlib.suppress(DDPError):
                Run(tenancy, RunRecord(record.lines), lambda: None).pull(
                    self._plan(NOTHING), rescuable
                )
        self.uneven.note_arrivals(rescuable - self.held.keys(), self.namespace)
        lost = sorted(name for name in self.held if not name.startswith("_"))
        record.ranks = [copy.copy(status) for status in record.ranks]
        threading.Thread(target=tenancy.pool.stop, name="nb_ddp stop", daemon=True).start()
        tenancy.state.graph.keep_only(set())
        self.tenancy = Tenancy(tenancy.pool.layout, self.namespace, self.settings)
        return [f"Also lost: the newest {text.listing(lost, 20)}."] if lost else []

    def status(self) -> str:
        if self.tenancy is None:
            return "No pool is running."
        pool = self.tenancy.pool
        state = self.tenancy.damage or ("ready" if pool.is_ready else "starting")
        rows = [f"{pool.layout}, up {time.monotonic() - pool.started:.0f} s: {state}"]
        rows += [
            f"  rank {each.rank}  {each.state:<8}  pid {each.pid or '-'}  {each.device}"
            + (f"  on {each.host}" if pool.layout.hosts else "")
            for each in pool.statuses
        ]
        held = {name: each for name, each in self.held.items() if not name.startswith("_")}
        rows += [
            f"  only on the ranks: {name} ({footer.reason(each)})" for name, each in held.items()
        ]
        return "\n".join(rows)


def _check_ranks(options: Options, size: int) -> None:
    if options.ranks and max(options.ranks) >= size:
        raise BadOption(
            f"--ranks names {max(options.ranks)}, but the pool has {text.ranks(range(size))}."
        )


_engine: Engine | None = None


def current() -> Engine:
    """This process's engine. A kernel has one notebook, and so one pool."""
    global _engine
    if _engine is None:
        _engine = Engine(vars(sys.modules["__main__"]), DDP())
        feed.start(_engine)
    return _engine
