"""One notebook and its pool. The magics, the functions and the sidebar's buttons all come here."""

import atexit
import contextlib
import functools
import sys
import threading
from collections.abc import Callable, Collection, Container, Iterator
from concurrent.futures import Future
from dataclasses import replace
from typing import Any, NamedTuple

from nb_ddp.base import interrupts, text
from nb_ddp.errors import DDPError, PreflightError, StateError, releasing_frames, without_frames
from nb_ddp.keeper.store import Folder
from nb_ddp.model import names, protocol
from nb_ddp.model.cells import Cell
from nb_ddp.model.delta import Held
from nb_ddp.model.lines import Lines, Origin
from nb_ddp.model.options import BadOption, Options, Request
from nb_ddp.model.report import Failure
from nb_ddp.output.metrics import Metrics
from nb_ddp.output.record import RunRecord, SessionRecord, View
from nb_ddp.pool.exchange import ask_in_passing
from nb_ddp.pool.pool import Pool
from nb_ddp.session import attached, peeking, shares
from nb_ddp.session.background import Background
from nb_ddp.session.everywhere import SetUpCells
from nb_ddp.session.future import RunFuture
from nb_ddp.session.local_background import LocalBackgroundRun
from nb_ddp.session.pool_backup import PoolBackup, WouldLose
from nb_ddp.session.pools import Pools
from nb_ddp.session.run import Run, RunResult
from nb_ddp.session.transfer import Transfer
from nb_ddp.settings import DDP

_REHEARSAL = "REHEARSAL"
_NOT_RUN = " This cell has not run."
_UNNOTICED = 0.3
_BUSY = "the pool is busy with another call. Try again when that has ended."


class _News(NamedTuple):
    words: str
    is_bad: bool
    is_an_ending: bool = False


class Session:
    def __init__(
        self, namespace: dict[str, Any], settings: DDP, open_view: Callable[[RunRecord, bool], View]
    ) -> None:
        """`open_view` gets each run's record, and whether to show it as plain text."""
        self.settings = settings
        self.pools = Pools(namespace, settings, self)
        self.running: RunRecord | None = None
        self.last_run: RunRecord | None = None
        """The record of the latest cell, whether or not it is still running."""
        self._metrics = Metrics()
        self.background: Background | None = None
        self.on_background_end: Callable[[], None] = lambda: None
        """Called from the background run's thread when the run ends. `settle` should follow."""
        self.on_late_error: Callable[[str, BaseException], None] = lambda file, error: None
        self._news: list[_News] = []
        self._unraised: BaseException | None = None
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
    def metrics(self) -> Metrics:
        """The metrics of the latest cell that logged any, whether or not it is still running."""
        running = self.running
        return (running and running.metrics) or self._metrics

    @property
    def held(self) -> dict[str, Held]:
        return self.pools.state.held

    @property
    def unclaimed(self) -> list[int]:
        last, pool = self.last_run, self.pool
        return last.unclaimed if last and pool and last.ranks is pool.statuses else []

    def record(self) -> SessionRecord:
        pool, background = self.pool, self.background
        shown = pool.record() if pool else None
        shown = background.pool(shown) if background else shown
        return SessionRecord(shown, self.running, self.last_run, self.held, self.pools.news)

    @contextlib.contextmanager
    def turn(self, waits: bool = True) -> Iterator[None]:
        """Gives the caller sole use of the pool. It works as a context manager or as a decorator.

        With `waits`, it first waits for a run in the background, and raises that run's error.
        """
        if not self._turn.acquire(blocking=False):
            raise PreflightError(_BUSY)
        try:
            if waits and self.background and _may_settle(self.background):
                self.wait(is_queued=True)
            if self.running:
                raise PreflightError(_BUSY)
            yield
        finally:
            self._turn.release()

    def submit(self, cell: Cell, options: Options) -> Run:
        """Returns when the ranks have the cell. The session is busy until the run is applied."""
        if self._set_up.cells:
            for notice in self.start(options.request, options.fresh, options.discard):
                self.pools.require().notify(notice)
            options = replace(options, fresh=False)
            self._set_up.catch_up(options.request)
        return self._begin(cell, options)

    def _begin(self, cell: Cell, options: Options) -> Run:
        with self.turn():
            self._unraised = None
            return Run(cell, options, self.pools, self._opening(cell, options))

    @interrupts.guarded()
    def everywhere(self, key: str, cell: Cell, options: Options, here: Callable[[], None]) -> None:
        """Runs a set-up cell, replacing any with the same `key`. `here` runs it in the kernel."""
        self._set_up.cells.pop(key, None)
        if on_ranks := (self.pool is not None or options.request != Request()):
            self.execute(cell, options)
        self._set_up.add(key, cell, here, on_ranks)

    def _send(self, variables: Collection[str]) -> None:
        with self.turn(), self._showing("", plain=True) as (record, view):
            transfer = Transfer(self.pools, record, view.draw)
            with transfer.sent(transfer.plan(also=variables)):
                transfer.raise_interrupt()

    @interrupts.guarded()
    def execute(self, cell: Cell, options: Options) -> RunResult:
        """Runs the cell, and returns when it has ended or has gone to the background."""
        run = self._execute(cell, options)
        if isinstance(run, RunResult):
            return run
        run.repeat = lambda: self.execute(cell, replace(options, background=True))
        self._follow(run)
        return RunResult()

    def execute_aside(self, cell: Cell, options: Options) -> None:
        """Runs a cell of our own, which leaves the user's last cell the last."""
        with self.turn():
            last = self.last_run
            try:
                self.execute(cell, options)
            finally:
                self.last_run = last

    def _follow(self, run: LocalBackgroundRun) -> None:
        run.start(self.on_background_end)
        if interrupts.take() or run.is_cancelled:  # interrupted while going to the background
            ending = self.cancel()
            self._news.clear()
            late = KeyboardInterrupt("the interrupt came after the cell had finished.")
            raise ending or without_frames(late)

    @contextlib.contextmanager
    def calling_with(self, arguments: object) -> Iterator[None]:
        self.namespace[names.CALL] = arguments
        try:
            yield
        finally:
            if not self.background:
                self.namespace.pop(names.CALL, None)

    @interrupts.guarded()
    def call_in_background(
        self, make_cell: Callable[[], Cell], arguments: object, options: Options
    ) -> "Future[list[Any]]":
        future, caller = RunFuture(self._settle_if_allowed), threading.current_thread()

        def begin() -> None:
            with self.calling_with(arguments):
                run = self._execute(make_cell(), replace(options, background=True))
                assert isinstance(run, LocalBackgroundRun), "a cell that never began has raised"
                run.future, run.repeat, run.thread, future.run = future, begin, caller, run
                self._follow(run)

        begin()
        return future

    def send_to_background(self) -> None:
        """Sends the running cell to the background, if it can go. Safe to call from any thread."""
        if (record := self.running) and record.can_leave and not self.background:
            record.is_leaving = True

    def _execute(self, cell: Cell, options: Options) -> RunResult | LocalBackgroundRun:
        folder = Folder.create(cell.source) if options.detach else None
        try:
            run = self.submit(cell, options)
            run.wait()
            if not run.execution.is_over and (background := self._start_keeper(run, folder)):
                return background
            return run.apply()
        finally:
            if folder and not self.background:
                folder.delete()

    def _start_keeper(self, run: Run, folder: Folder | None) -> LocalBackgroundRun | None:
        run.leave()
        try:
            background = self.background = LocalBackgroundRun(run, self.pools, folder)
        except Exception as error:
            run.execution.abandon(f"the cell could not go to the background ({text.error(error)})")
            return None
        return background

    @interrupts.guarded()
    def attach(self, name: str | None) -> bool:
        """Makes a detached run this session's run in the background. False if it is already."""
        own = self.background and self.background.record.detached_as
        if own and own.startswith(name or ""):
            return False
        folder = attached.choose(name)
        with self.turn():
            run = attached.AttachedRun(folder, self.pools, self._view_of)
            self.background, self.running, self.last_run = run, run.record, run.record
            self._unraised = None
            run.start(self.on_background_end)
        return True

    @interrupts.guarded()
    def wait(self, is_queued: bool = False, reason: str = "", has_view: bool = False) -> None:
        """Waits for the background run, and raises its error unless that was raised before.

        With `has_view`, the run's view is in the cell that waits.
        """
        run = None
        while self.background:  # a run that was killed may start again
            run = self.background
            who = "This cell waits for" if is_queued else "Waiting for"
            why = f"{who} {run.label}, which runs in the background. {reason}"
            if not _await_end(run, f"{why}Interrupt to stop waiting." * (not has_view)):
                words = f"only the wait was stopped: {run.label} goes on. `%ddp cancel` stops it."
                raise without_frames(KeyboardInterrupt(words + _NOT_RUN * is_queued))
            run.record.is_awaited_in_view = has_view
            self.settle()
        error, self._unraised = self._unraised, None
        if is_queued and run and run.future:  # a future reports its own error
            error = None
        if error or has_view:  # the error or the view says how the run has ended
            self._news[:] = [each for each in self._news if not each.is_an_ending]
        self.tell_news()
        if error:
            if is_queued and run:
                error.args = (f"{error}\nThat was in {run.label}.{_NOT_RUN}",)
            raise error if isinstance(error, DDPError) else without_frames(error)

    @interrupts.guarded()
    def cancel(self) -> BaseException | None:
        """Stops the run in the background. A second interrupt kills it. Returns how it ended."""
        if (run := self.background) and not run.is_cancelled:
            run.cancel()
        is_warned = False
        while run := self.background:
            if _await_end(run):
                self.settle()
            elif is_warned:
                run.cancel()
            else:
                is_warned = True
                _warn("The run is stopping. Interrupt again to kill it, and lose its results.")
        error, self._unraised = self._unraised, None
        return error

    @interrupts.guarded()
    def settle(self) -> None:
        """Applies the background run's results if it has ended. Never call during user code."""
        run = self.background
        if not (run and run.has_ended.is_set()):
            return
        with self._turn:
            if run is not self.background:
                return
            run.is_settling = True
            try:
                run.apply(self.settings.kept_runs)
            except (Exception, KeyboardInterrupt) as failure:
                self._unraised = failure
                self.on_late_error(run.record.lines.cell_file, failure)
            finally:
                self.background = self.running = None
            self._metrics = run.record.metrics or self._metrics
            has_failed = isinstance(self._unraised, Exception)
            self._news.append(_News(run.summary(self._unraised), has_failed, is_an_ending=True))
            self._news += _remarks_of(run)
            if error := self._unraised:
                if not (run.is_cancelled or (run.future and run.future.is_decided)):
                    self._start_again(run, error)
                if run.future and not self.background:
                    run.future.fail(error)

    def _start_again(self, run: Background, error: BaseException) -> None:
        ways = (each.again(error, run.repeat) for each in run.record.parts.values())
        for again in filter(None, ways):
            try:
                again()
            except (Exception, KeyboardInterrupt) as failure:
                error.args = (f"{error}\nIt could not start again: {text.message(failure)}",)
                self._unraised = error
            else:
                self._news[:] = [
                    _News(f"{run.label.capitalize()} was killed, and has started again.", True)
                ]

    def _settle_if_allowed(self, run: Background, is_notebook_waiting: bool) -> bool:
        if is_allowed := run is self.background and (is_notebook_waiting or _may_settle(run)):
            run.has_ended.wait()
            self.settle()
            if not self.background:
                self._news[:], self._unraised = _remarks_of(run), None
            self.tell_news()
        return is_allowed

    @property
    def has_news(self) -> bool:
        return bool(self.background or self._news)

    def tell_news(self) -> None:
        while self._news:
            news = self._news.pop(0)
            (_warn if news.is_bad else _say_progress)(news.words)

    @interrupts.guarded()
    def peek(self, expression: str) -> Any:
        peeking.require_path(expression)
        with contextlib.nullcontext() if self.background else self.turn(), interrupts.abortable():
            return peeking.peek(expression, self.pools, self.background, _say_progress)

    @interrupts.guarded()
    def start(
        self, request: Request, fresh: bool = False, discard: Container[str] | bool = False
    ) -> list[str]:
        """Make sure that a fitting pool is up or coming up. Returns what the user should know."""
        with self.turn():
            return self.pools.provide(request, fresh, functools.partial(self.stop, discard))

    @interrupts.guarded()
    def stop(self, discard: Container[str] | bool = False, keeps_server: bool = False) -> list[str]:
        """Keeps what only the ranks have, then ends the pool. Returns what the user should know.

        `discard` names the variables that may be lost, or is True if any may.
        """
        with self.turn():
            pool, notices = self.pool, []
            if pool and self.pools.has_variables:
                is_usable = not pool.damage
                with self._showing("", plain=True) as (record, view):
                    transfer = Transfer(self.pools, record, view.draw)
                    (backup := PoolBackup(self.pools, transfer)).save()
                    transfer.raise_interrupt()
                is_given_up = discard is True or all(
                    it in (discard or ()) for it in backup.obstacles
                )
                if is_usable and not is_given_up:
                    raise WouldLose(backup.obstacles)
                notices = backup.conclude() + self.pools.losses()
                if is_usable:
                    self.pools.note_safety()
            self.pools.close(keeps_server)
        return notices

    @releasing_frames()
    @interrupts.guarded()
    def pull(self, wanted: Collection[str]) -> list[str]:
        """Bring rank 0's values of these into the kernel. Returns the names that came."""
        with self.turn():
            came = self.pools.kept.pull(wanted)
            rest = [name for name in wanted if name not in came]
            # These variables were already fetched when the pool ended.
            if self.pools.kept.size and not self.pools.has_variables:
                rest = [name for name in rest if name not in self.namespace]
            is_answered = not rest and (came or self.pools.kept.size)
            return came if is_answered else came + self._pull(rest)

    def _pull(self, wanted: Collection[str]) -> list[str]:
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
    @interrupts.guarded()
    def gather(self, name: str) -> list[Any]:
        """Returns a copy of every rank's value of the variable."""
        with self.turn():
            if (kept := self.pools.kept.gather(name, self.pools.has_variables)) is not None:
                return kept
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
        """Asks the ranks about an object for the editor. None if no rank describes it in time."""
        with contextlib.suppress(PreflightError), self.turn(waits=False):
            if self.pool and self.pool.is_ready and not self.pool.damage:
                for reply in ask_in_passing(self.pool, question):
                    if isinstance(reply, protocol.Described) and reply.text:
                        return reply
        return None

    @contextlib.contextmanager
    def _opening(self, cell: Cell, options: Options) -> Iterator[tuple[RunRecord, View]]:
        """Provides what a run holds from its beginning to its end: a pool, a record and a view."""
        request, is_leaving = options.request, options.background or options.detach
        if request.ranks_per_host:
            _check_ranks(options, request.ranks_per_host * request.host_count)
        if unknown := [name for name in options.send if name not in self.namespace]:
            raise BadOption(f"--in names `{unknown[0]}`, which the notebook does not have.")
        notices = self.start(request, options.fresh, options.discard)
        self.pools.news = ""
        pool = self.pools.require()
        layout = pool.layout
        _check_ranks(options, layout.size)
        with self._showing(cell.filename, options.plain, is_leaving) as (record, view):
            if self.last_run and self.last_run.ranks is not pool.statuses:
                self.last_run.close_logs()
            self.last_run = record
            record.notices += notices
            record.is_rehearsal = layout.is_rehearsal
            if layout.is_rehearsal and _REHEARSAL not in self.pools.warned:
                self.pools.warned.add(_REHEARSAL)
                record.alert = f"REHEARSAL: {layout.lack_of_gpus}, so the cell runs on {layout}."
            record.selected = tuple(sorted(options.ranks or range(layout.size)))
            yield record, view
            self._metrics = record.metrics or self._metrics

    def _view_of(self, record: RunRecord, plain: bool = False) -> View:
        return self._open_view(record, plain or self.settings.plain)

    @contextlib.contextmanager
    def _showing(
        self, filename: str, plain: bool, is_leaving: bool = False
    ) -> Iterator[tuple[RunRecord, View]]:
        self.pools.require()
        try:
            record = self.running = RunRecord(
                lines=Lines(filename, self.origin), is_leaving=is_leaving
            )
            view = self._view_of(record, plain)
            try:
                try:
                    yield record, view
                finally:
                    self.pools.room.take_back()
            except (DDPError, KeyboardInterrupt) as error:
                record.failure = Failure.of(error)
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


def _remarks_of(run: Background) -> list[_News]:
    return [_News(each, is_bad=True) for each in run.kernel_edits.remarks]


def _warn(words: str) -> None:
    print(f"[ddp] {words}", file=sys.stderr, flush=True)


def _say_progress(words: str) -> None:
    """On stderr, a notebook would show it in red."""
    print(f"[ddp] {words}", flush=True)


def _may_settle(run: Background) -> bool:
    """Whether this thread may apply the results. Any other could do so while user code runs."""
    return threading.current_thread() in (run.thread, threading.main_thread())


def _await_end(run: Background, announcement: str = "") -> bool:
    """Waits for the run, showing the ranks' input prompts. Returns False if interrupted."""
    arrived: list[None] = []
    with interrupts.diverted(lambda: arrived.append(None)):
        if announcement and not run.has_ended.wait(_UNNOTICED):
            _say_progress(announcement)
        while not arrived and not run.has_ended.wait(0.05):
            run.view.ask()
    return not arrived


def _check_ranks(options: Options, size: int) -> None:
    if options.ranks and max(options.ranks) >= size:
        raise BadOption(
            f"--ranks names {max(options.ranks)}, but the pool has {text.ranks(range(size))}."
        )
