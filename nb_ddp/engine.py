"""The one engine behind the magics and the functions. It owns the pool.

`%load_ext` imports this module, so what only a pool needs is imported when the first one starts.
"""

from __future__ import annotations

import atexit
import sys
import threading
import time
from collections.abc import Callable, Collection
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from nb_ddp import text
from nb_ddp.diagnose import footer
from nb_ddp.errors import StateError
from nb_ddp.options import Options, Request
from nb_ddp.pool import interrupts
from nb_ddp.pool.metrics import Metrics
from nb_ddp.pool.uneven import Uneven
from nb_ddp.settings import DDP
from nb_ddp.views import feed

if TYPE_CHECKING:
    from nb_ddp.cells import Cell
    from nb_ddp.diagnose.layout import Layout
    from nb_ddp.hosts.host import Host
    from nb_ddp.pool.record import RunRecord
    from nb_ddp.pool.run import Ending
    from nb_ddp.pool.tenancy import Tenancy
    from nb_ddp.state.results import Held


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
        self._last_request = Request()
        """The one that the last pool was started for."""
        self.uneven = Uneven()
        self.in_use = threading.Lock()
        atexit.register(self.shut_down)

    @property
    def held(self) -> dict[str, Held]:
        return self.tenancy.state.held if self.tenancy else {}

    def start(self, request: Request, fresh: bool = False) -> list[str]:
        """Make sure that a fitting pool is up or coming up. Returns what the user should know."""
        with interrupts.postponed():  # half an import cannot be taken up again
            from nb_ddp.pool.tenancy import Tenancy

        old = self.tenancy
        before = old.pool.layout if old else None
        is_lasting = old and not fresh and not old.damage
        layout = self._known_layout(request, fresh)
        if layout and request == Request():
            request = self._last_request
        if layout is None or (layout.gpus and not is_lasting):  # a GPU may be gone, or busy by now
            layout = self._plan(request, before)
        if old and is_lasting and layout.has_ranks_of(old.pool.layout):
            old.pool.layout = self._last_layout = _like(old.pool.layout, layout)
            return []
        notices = []
        if old and old.pool.is_ready and not fresh:
            why = f"{old.damage} while idle" if old.damage else f"the last had {old.pool.layout}"
            why = old.pool.loss[0] if old.pool.loss else why
            notices.append(f"Starting a new pool of {layout}: {why}.")
        notices += self.stop()
        if before and before.gpus and layout.gpus:
            # Only now is all the memory in use somebody else's. A container cannot tell by pid.
            layout = _like(before, self._plan(request, None))
        with interrupts.postponed():
            self.tenancy = Tenancy(layout, self.namespace, self.settings)
            self._last_layout, self._last_request = layout, request
        return notices

    def _known_layout(self, request: Request, fresh: bool) -> Layout | None:
        """That of the running or the last pool, if the request means it."""
        running = self.tenancy.pool.layout if self.tenancy else None
        if running and not self.settings.rehearse:
            running = replace(running, is_rehearsal=False)
        if running and running.serves(request, self._hosts_of(request)):
            return replace(running, is_rehearsal=False) if request.cpus else running
        return self._last_layout if request == Request() and fresh else None

    def _hosts_of(self, request: Request) -> tuple[Host, ...]:
        if not (request.hosts or request.nodes):
            return ()
        from nb_ddp.hosts import survey

        return survey.hosts_of(request, self.settings)

    def _plan(self, request: Request, running: Layout | None) -> Layout:
        from nb_ddp.diagnose import machine, preflight

        if hosts := self._hosts_of(request):
            from nb_ddp.hosts import survey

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
        lost = self.only_on_ranks()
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

    def only_on_ranks(self) -> list[str]:
        return sorted(name for name in self.held if not name.startswith("_"))

    def execute(self, cell: Cell, options: Options) -> Ending:
        with interrupts.postponed():
            from nb_ddp import execution

        return execution.execute(self, cell, options)

    def pull(self, wanted: Collection[str]) -> list[str]:
        """Bring rank 0's values of these into the kernel. Returns the names that came."""
        from nb_ddp import execution

        return execution.pull(self, wanted)

    def gather(self, name: str) -> list[Any]:
        from nb_ddp import execution

        return execution.gather(self, name)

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
        rows += [
            f"  only on the ranks: {name} ({footer.reason(self.held[name])})"
            for name in self.only_on_ranks()
        ]
        return "\n".join(rows)


def _like(old: Layout, new: Layout) -> Layout:
    """Links that did not work between the same GPUs are not tried again."""
    return replace(new, without_p2p=True) if old.without_p2p and new.has_ranks_of(old) else new


_engine: Engine | None = None


def current() -> Engine:
    """This process's engine. A kernel has one notebook, and so one pool."""
    global _engine
    if _engine is None:
        _engine = Engine(vars(sys.modules["__main__"]), DDP())
        feed.start(_engine)
    return _engine
