"""One notebook and its pool. The magics, the functions and the sidebar's buttons all come here."""

import atexit
import contextlib
import threading
from collections.abc import Callable, Collection, Iterator
from dataclasses import replace
from typing import Any

from nb_ddp.base import interrupts, text
from nb_ddp.errors import DDPError, PreflightError, StateError, releasing_frames
from nb_ddp.model import names, protocol
from nb_ddp.model.cells import Cell
from nb_ddp.model.delta import Held
from nb_ddp.model.lines import Lines, Origin
from nb_ddp.model.options import BadOption, Options, Request
from nb_ddp.output.metrics import Metrics
from nb_ddp.output.record import RunRecord, SessionRecord, View
from nb_ddp.pool.exchange import ask_in_passing
from nb_ddp.pool.pool import Pool
from nb_ddp.session import shares
from nb_ddp.session.everywhere import SetUpCells
from nb_ddp.session.pools import Pools
from nb_ddp.session.run import Run, RunResult
from nb_ddp.session.transfer import Transfer
from nb_ddp.settings import DDP

_REHEARSAL = "REHEARSAL"
_BUSY = "the pool is busy with another call. Try again when that has ended."


class Session:
    def __init__(
        self, namespace: dict[str, Any], settings: DDP, open_view: Callable[[RunRecord, bool], View]
    ) -> None:
        """`open_view` gets each run's record, and whether to show it as plain text."""
        self.settings = settings
        self.pools = Pools(namespace, settings)
        self.running: RunRecord | None = None
        self.last_run: RunRecord | None = None
        """The latest cell's, running or not."""
        self.metrics = Metrics()
        """Those of the latest cell that logged any."""
        self.origin: Callable[[str], Origin | None] = lambda file: None
        self._set_up = SetUpCells(self.pools, lambda *it: self._begin(*it).apply(), self._send)
        self._open_view = open_view
        self._turn = threading.RLock()
        atexit.register(self.pools.close)

    @property
    def namespace(self) -> dict[str, Any]:
        return self.pools.namespace

    @property
    def pool(self) -> Pool | None:
        return self.pools.current

    @property
    def held(self) -> dict[str, Held]:
        return self.pools.state.held

    @property
    def unclaimed(self) -> list[int]:
        last, pool = self.last_run, self.pool
        return last.unclaimed if last and pool and last.ranks is pool.statuses else []

    def record(self) -> SessionRecord:
        pool = self.pool
        return SessionRecord(
            pool.record() if pool else None, self.running, self.last_run, self.held, self.pools.news
        )

    @contextlib.contextmanager
    def turn(self) -> Iterator[None]:
        """Whatever uses or changes the pool does so inside this. It is a decorator too."""
        if not self._turn.acquire(blocking=False):
            raise PreflightError(_BUSY)
        try:
            if self.running:
                raise PreflightError(_BUSY)
            yield
        finally:
            self._turn.release()

    def submit(self, cell: Cell, options: Options) -> Run:
        """Returns when the ranks have the cell. The session is busy until the run is applied."""
        if self._set_up.cells:
            for notice in self.start(options.request, options.fresh):
                self.pools.require().notify(notice)
            options = replace(options, fresh=False)
            self._set_up.catch_up(options.request)
        return self._begin(cell, options)

    def _begin(self, cell: Cell, options: Options) -> Run:
        return Run(cell, options, self.pools, self._opening(cell, options))

    def everywhere(self, key: str, cell: Cell, options: Options, here: Callable[[], None]) -> None:
        """A set-up cell. `here` runs it in the kernel. It replaces an earlier one of that key."""
        self._set_up.cells.pop(key, None)
        if on_ranks := (self.pool is not None or options.request != Request()):
            self.execute(cell, options)
        self._set_up.add(key, cell, here, on_ranks)

    def _send(self, variables: Collection[str]) -> None:
        with self.turn(), self._showing("", plain=True) as (record, view):
            transfer = Transfer(self.pools, record, view.draw)
            with transfer.sent(transfer.plan(also=variables)):
                transfer.raise_interrupt()

    def execute(self, cell: Cell, options: Options) -> RunResult:
        """A cell in the foreground."""
        run = self.submit(cell, options)
        run.wait()
        return run.apply()

    def start(self, request: Request, fresh: bool = False) -> list[str]:
        """Make sure that a fitting pool is up or coming up. Returns what the user should know."""
        with self.turn():
            return self.pools.provide(request, fresh, self.stop)

    def stop(self) -> list[str]:
        """Fetches what was too big to return, then ends the pool. Returns what was lost."""
        with self.turn():
            if self.pool and 0 in self.pool.living and (deferred := self.pools.state.deferred):
                try:
                    self.pull(deferred)
                except StateError as error:
                    advice = "The pool is still up. To give a value up, `del` it in a %%ddp cell."
                    raise StateError(f"{error}\n{advice}") from None
            losses = self.pools.losses()
            with interrupts.postponed():
                self.pools.close()
        return losses

    @releasing_frames()
    def pull(self, wanted: Collection[str]) -> list[str]:
        """Bring rank 0's values of these into the kernel. Returns the names that came."""
        with self.turn(), self._showing("", plain=True) as (record, view):
            results = Transfer(self.pools, record, view.draw).pull(wanted)
        if results is None:
            damage = self.pool and self.pool.damage
            raise StateError(f"rank 0 cannot send anything: {damage or 'it failed'}.")
        held = self.held
        problems = [f"rank 0 has no variable `{name}`" for name in results.unknown]
        problems += [f"{name}: {held[name].reason}" for name in wanted if name in held]
        if problems:
            raise StateError("not everything could come back.\n  " + "\n  ".join(problems))
        return results.returned

    @releasing_frames()
    def gather(self, name: str) -> list[Any]:
        """A copy of every rank's variable."""
        with self.turn():
            if damage := self.pools.require().damage:
                raise StateError(f"the ranks' variables are gone: {damage}.")
            with self._showing("", plain=True) as (record, view):
                transfer = Transfer(self.pools, record, view.draw)
                with transfer.sent(transfer.plan(names.usage(compile(name, "<gather>", "exec")))):
                    values = transfer.fetch(name, self.pools.require().living)
                transfer.raise_interrupt()
                return values

    def merge(self, name: str) -> Any:
        return shares.merge(name, self.gather(name))

    def describe(self, question: protocol.Describe) -> protocol.Described | None:
        """For an editor, which cannot wait: None if no rank has the object, or answers soon."""
        with contextlib.suppress(PreflightError), self.turn():
            if self.pool and self.pool.is_ready and not self.pool.damage:
                for reply in ask_in_passing(self.pool, question):
                    if isinstance(reply, protocol.Described) and reply.text:
                        return reply
        return None

    @contextlib.contextmanager
    def _opening(self, cell: Cell, options: Options) -> Iterator[tuple[RunRecord, View]]:
        """What a run holds from its beginning to its end: the turn, a pool, a record, a view."""
        with self.turn():
            request = options.request
            if request.ranks_per_host:
                _check_ranks(options, request.ranks_per_host * request.host_count)
            if unknown := [name for name in options.send if name not in self.namespace]:
                raise BadOption(f"--in names `{unknown[0]}`, which the notebook does not have.")
            notices = self.start(request, options.fresh)
            self.pools.news = ""
            pool = self.pools.require()
            layout = pool.layout
            _check_ranks(options, layout.size)
            if layout.is_rehearsal and _REHEARSAL not in self.pools.warned:
                self.pools.warned.add(_REHEARSAL)
                notices.append(f"REHEARSAL: {layout.lack_of_gpus}, so the cell runs on {layout}.")
            with self._showing(cell.filename, options.plain) as (record, view):
                if self.last_run and self.last_run.ranks is not pool.statuses:
                    self.last_run.close_logs()
                self.last_run = record
                record.notices += notices
                record.selected = tuple(sorted(options.ranks or range(layout.size)))
                yield record, view
                record.footer += [_REHEARSAL] * layout.is_rehearsal
                self.metrics = record.metrics or self.metrics

    @contextlib.contextmanager
    def _showing(self, filename: str, plain: bool) -> Iterator[tuple[RunRecord, View]]:
        self.pools.require()
        try:
            record = self.running = RunRecord(Lines(filename, self.origin))
            view = self._open_view(record, plain or self.settings.plain)
            try:
                yield record, view
            except (DDPError, KeyboardInterrupt) as error:
                record.has_failed = True
                with interrupts.diverted(lambda: None):
                    self.pools.state.drop_unsent()
                if isinstance(error, DDPError):
                    raise
                raise interrupts.before_the_cell() from None
            finally:
                if self.pool:
                    self.pool.detach(record)
                record.activity, record.progress = "", None
                view.close()
        finally:
            self.running = None


def _check_ranks(options: Options, size: int) -> None:
    if options.ranks and max(options.ranks) >= size:
        raise BadOption(
            f"--ranks names {max(options.ranks)}, but the pool has {text.ranks(range(size))}."
        )
