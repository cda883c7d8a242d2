"""Manages a notebook's successive pools: which one serves a request, and when it is replaced."""

import os
import time
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from nb_ddp.base import interrupts, text
from nb_ddp.base.threads import in_background
from nb_ddp.compat import environment, machine
from nb_ddp.compat.releases import Releases
from nb_ddp.diagnose import hints, preflight
from nb_ddp.diagnose.differences import RankDifferences
from nb_ddp.errors import PreflightError
from nb_ddp.model import names
from nb_ddp.model.cells import Cell
from nb_ddp.model.layout import Layout
from nb_ddp.model.options import Request
from nb_ddp.model.parts import Typed
from nb_ddp.model.set_up import SetUp
from nb_ddp.output.record import RunRecord
from nb_ddp.pool.exchange import Exchange
from nb_ddp.pool.local import forking
from nb_ddp.pool.pool import Pool
from nb_ddp.pool.remote import planning
from nb_ddp.pool.remote.allocation import Allocation
from nb_ddp.session.displaced import Displaced
from nb_ddp.session.handles import Handles, Requests
from nb_ddp.session.kept import Kept
from nb_ddp.session.requirements import Requirements
from nb_ddp.session.room import Room
from nb_ddp.settings import DDP
from nb_ddp.state import KernelState


class Pools:
    def __init__(self, namespace: dict[str, Any], settings: DDP, session: Requests) -> None:
        self.namespace, self._session = namespace, session
        self.settings = settings
        self.differences = RankDifferences()
        self.kept = Kept(namespace)
        self.room, self.displaced = Room(), Displaced()
        self.is_for_one_gpu = False
        """Whether the last cell was written for one device, as the ordinary ones then are."""
        self._last: tuple[Layout | None, Request] = (None, Request())
        """The last pool's layout, and the request that it was started for."""
        self._is_providing = False
        self.news = ""
        """A sentence on how the last pool ended. It is cleared when another cell runs."""
        self.read_set_up: Callable[[], SetUp] = SetUp
        self.set_up_cells: dict[str, Cell] = {}
        self.typed: Callable[[], Typed] = Typed
        self.own: dict[str, Any] = {}
        """Values that set-up cells have made and that cannot be sent. Each process has its own."""
        self._limits = preflight.missing_proofs(machine.torch_build())
        self._begin(None)

    def _begin(self, pool: Pool | None) -> None:
        """Makes `pool` the current pool, and resets all state that belongs to one pool."""
        is_remote = bool(pool and pool.layout.hosts)
        if earlier := getattr(self, "handles", None):
            earlier.close()
        self.state = KernelState(self.namespace, os.getcwd() if is_remote else None)
        self.handles = Handles(self.state, str(pool.layout) if pool else "", self._session)
        self.requirements = Requirements() if is_remote else None
        self.warned: set[object] = set()
        self.releases = Releases()
        self.maybe_reset: set[str] = set()
        """Variables that ordinary cells may have written into."""
        self.once_safe: list[Callable[[], None]] = []
        """What to call when the kernel has all that the ranks have made."""
        self.has_run: set[Cell] = set()
        self.has_variables = self.has_unclaimed = False
        """Whether the ranks have run anything, and whether a trained model is in no variable."""
        self.lost: list[str] = []
        """The variables that could not be kept. This is set when the pool is about to end."""
        self.differences.begin_pool()
        self._read_once = environment.read_once()
        self.current = pool

    def require(self) -> Pool:
        if self.current is None:
            raise PreflightError("no pool is running. Run a %%ddp cell first.")
        return self.current

    def provide(
        self, request: Request, fresh: bool, stop: Callable[[bool], list[str]]
    ) -> list[str]:
        """Keeps the running pool, or calls `stop` and starts another. Returns notices."""
        with Allocation.only_for(lambda: self.current.layout.hosts if self.current else ()):
            try:
                self._is_providing = True
                return self._provide(request, fresh, stop)
            finally:
                self._is_providing = False

    def _provide(
        self, request: Request, fresh: bool, stop: Callable[[bool], list[str]]
    ) -> list[str]:
        old = self.current
        before = old.layout if old else None
        is_lasting = old and not fresh and not old.damage
        layout = self._known_layout(request, fresh)
        if layout and request == Request():
            request = self._last[1]
        # A GPU may be gone, or busy by now, and an allocation may have ended.
        is_proven = is_lasting and (not request.nodes or (old and old.is_ready))
        if layout is None or ((layout.gpus or request.nodes) and not is_proven):
            layout = self._plan(request, before)
        if old and is_lasting and layout.has_ranks_of(old.layout):
            old.layout = _like(old.layout, layout)
            self._last = old.layout, self._last[1]
            return []
        notices = []
        if old and old.is_ready and not fresh:
            why = f"{old.damage} while idle" if old.damage else f"the last had {old.layout}"
            notices.append(f"Starting a new pool of {layout}: {old.loss[0] if old.loss else why}.")
        interrupts.check()
        notices += stop(not layout.hosts)
        if before and before.gpus and layout.gpus:
            # With the old ranks gone, all GPU memory in use belongs to others, so plan again. In a
            # container, the pids cannot tell whose it is.
            layout = _like(before, self._plan(request, None))
        with interrupts.postponed():
            self._begin(Pool(layout, self.settings))
            self._last = layout, request
        if old:
            self.news = self.news.replace("was stopped", "was restarted", 1)
        if self._limits and self.current:
            self.current.notify(self._limits)
            self._limits = None
        return notices

    def _known_layout(self, request: Request, fresh: bool) -> Layout | None:
        """Returns the layout of the running or the last pool, if that is what the request means."""
        running = self.current.layout if self.current else None
        if running and not self.settings.rehearse:
            running = replace(running, is_rehearsal=False)
        if running and running.serves(request, planning.hosts_of(request, self.settings)):
            return replace(running, is_rehearsal=False) if request.cpus else running
        return self._last[0] if request == Request() and fresh else None

    def _plan(self, request: Request, running: Layout | None) -> Layout:
        if hosts := planning.hosts_of(request, self.settings, is_for_a_new_pool=True):
            with interrupts.abortable():
                return planning.plan(request, hosts, self.settings, running)
        snapshot = machine.snapshot(with_gpus=not request.cpus)
        here = running.size if running and not running.hosts else 0
        return preflight.plan(request, snapshot, self.settings, here)

    def connect(self, record: RunRecord, redraw: Callable[[], None]) -> Exchange:
        """Waits until the ranks are up, and sends their output to this record."""
        record.activity = f"starting {self.require().layout}"
        exchange = Exchange(self.require(), record, redraw, self.settings.kill_after)
        while not exchange.pool.is_ready:
            interrupts.check()
            if self._is_retried(exchange.pool):
                return self.connect(record, redraw)
            exchange.next_event()
        record.activity = ""
        exchange.pool.attach(record)
        self.room.follow(exchange)
        return exchange

    def _is_retried(self, pool: Pool) -> bool:
        """Restarts a stalled pool without P2P, and says if it did. Raises if the start failed."""
        layout, settings, now = pool.layout, self.settings, time.monotonic()
        if pool.start_failure:
            hint = hints.hint_for(hints.Evidence(pool.start_failure))
            advice = f"\nHint: {hint}" if hint else ""
            raise PreflightError(f"the pool did not start: {pool.start_failure.rstrip()}{advice}")
        can_retry = layout.backend == "nccl" and not layout.without_p2p
        if can_retry and pool.trial_began and now - pool.trial_began > settings.trial_timeout:
            with interrupts.postponed():
                pool.stop()
                self.current = Pool(replace(layout, without_p2p=True), settings)
            self.current.notify(
                f"{layout.library.upper()}'s first all-reduce stalled for "
                f"{settings.trial_timeout:g} s, so the pool was started again without "
                "peer-to-peer (NCCL_P2P_DISABLE=1), which is slower. "
                "An IOMMU or PCI ACS setting is the usual cause."
            )
            return True
        if now - pool.started > settings.startup_timeout:
            reason = (
                f"the pool did not start in {settings.startup_timeout:g} s "
                f"(`%config DDP.startup_timeout`): {pool.startup_stage()}."
            )
            pool.start_failure = pool.with_log(reason, 0 if 0 in pool.routers else None)
            pool.stop()
            raise PreflightError(pool.start_failure)
        return False

    def own_names(self) -> frozenset[str]:
        self.own = {name: it for name, it in self.own.items() if self.namespace.get(name) is it}
        return frozenset(self.own)

    def late_variables(self) -> list[str]:
        """Returns a notice about environment variables that changed after the ranks read them."""
        before, self._read_once = self._read_once, environment.read_once()
        changed = text.listing(
            sorted({name for name, _ in before.items() ^ self._read_once.items()})
        )
        words = f"The ranks have already read {changed}: a change needs `%ddp restart`."
        return [words] if changed else []

    def at_risk(self, with_unfetched: bool = False) -> dict[str, str]:
        """Returns rank 0's variables that cannot be fetched, and why. Safe in any thread."""
        kinds = ("stuck", "size", "asked") if with_unfetched else ("stuck",)
        return {
            name: it.detail or "rank 0 did not send it"
            for name, it in self.state.held.items()
            if it.why in kinds and it.is_work and name not in ("_", names.VALUE, names.CALL)
            if not name.startswith(names.PART)
        }

    def note_safety(self) -> None:
        while self.once_safe:
            self.once_safe.pop()()

    def losses(self) -> list[str]:
        """Returns a sentence that names the variables lost with the pool, if there are any."""
        lost = self.lost
        return [f"Lost with the ranks: the newest {text.listing(lost, 20)}."] if lost else []

    def replace_damaged(self) -> None:
        """Starts a new pool without waiting for the old ranks, unless `loss` forbids a new one."""
        old = self.require()
        fate = "has ended" if old.loss else "was replaced"
        self.news = " ".join([f"The pool of {old.layout} {fate}: {old.damage}.", *self.losses()])
        in_background(old.stop)
        self.state.release_all()
        if not old.loss:
            self._begin(Pool(old.layout, self.settings, replaces=old))

    def close(self, keeps_server: bool = False) -> None:
        """Stops the pool. Set `keeps_server` if another pool will follow on this machine."""
        pool, state = self.current, self.state
        if pool:
            self.news = " ".join([f"The pool of {pool.layout} was stopped.", *self.losses()])
        self._begin(None)
        if pool:
            pool.stop()
            state.release_all()
        if not self._is_providing:
            Allocation.release()
        if not keeps_server:
            forking.end_server()


def _like(old: Layout, new: Layout) -> Layout:
    """Keeps P2P disabled in the new layout if it did not work between the same GPUs before."""
    return replace(new, without_p2p=True) if old.without_p2p and new.has_ranks_of(old) else new
