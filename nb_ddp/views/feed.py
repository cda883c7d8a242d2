"""Feeds the sidebar, and carries out its requests.

A busy kernel hears nothing from a page, so a page that was just reloaded could not subscribe.
Therefore a thread broadcasts whole snapshots as comm messages, which any page may pick up. The
comm is registered but never announced: a front end without the sidebar would report an error.
While the kernel is idle and no sidebar is open, only changes are sent, so that a server still
sees an idle kernel as idle.
"""

from __future__ import annotations

import threading
import time
from typing import TYPE_CHECKING, Any

from nb_ddp.errors import DDPError
from nb_ddp.options import Request
from nb_ddp.views import jupyter

if TYPE_CHECKING:
    from nb_ddp.engine import Engine
    from nb_ddp.pool.pool import Pool

TARGET = "nb_ddp"
_TICK = 0.3
_SAMPLE_EVERY = 1.0
_WATCH_LASTS = 40.0


class Feed:
    def __init__(self, engine: Engine, shell: Any) -> None:
        import comm

        self._engine = engine
        self._kernel = shell.kernel
        self._comm = comm.create_comm(target_name=TARGET, primary=False)
        self._comm.on_msg(self._serve)
        comm.get_comm_manager().register_comm(self._comm)
        self._thread: threading.Thread | None = None
        self._lock = threading.Lock()
        self._sampled_at = self._watched_until = 0.0
        self._is_busy = False
        self._cell_id: str | None = None
        shell.events.register("pre_run_cell", self._begin_cell)
        shell.events.register("post_run_cell", self._end_cell)
        self._begin_cell(None)

    def _begin_cell(self, info: Any) -> None:
        self._is_busy, self._cell_id = True, getattr(info, "cell_id", None)
        if self._thread is None and jupyter.has_front_end():
            self._thread = threading.Thread(target=self._follow, name="nb_ddp feed", daemon=True)
            self._thread.start()

    def _end_cell(self, result: Any) -> None:
        self._is_busy = False

    def _pool(self) -> Pool | None:
        tenancy = self._engine.tenancy
        return tenancy.pool if tenancy else None

    def _follow(self) -> None:
        sent = None
        while True:
            pool, now = self._pool(), time.monotonic()
            is_running = self._engine.record is not None
            states = pool and [(each.state, each.pid, each.waiting_for) for each in pool.statuses]
            outline = (states, pool and pool.damage, is_running, id(self._engine.last_run))
            is_wanted = is_running or self._is_busy or now < self._watched_until
            is_due = pool is not None and is_wanted and now - self._sampled_at >= _SAMPLE_EVERY
            if pool and is_due:
                self._sample(pool)
            if is_due or outline != sent:
                self._send()
                sent = outline
            time.sleep(_TICK)

    def _sample(self, pool: Pool) -> None:
        for rank, sample in pool.crew.usage().items():
            pool.statuses[rank].usage.append(sample)
        self._sampled_at = time.monotonic()

    def _send(self, report: dict[str, str] | None = None) -> None:
        # Under the lock, so that an older snapshot cannot overtake a newer one.
        with self._lock:
            engine, pool, record = self._engine, self._pool(), self._engine.record
            state: dict[str, Any] = {"pool": None, "run": None, "report": report}
            if pool:
                from nb_ddp.views import snapshot

                state["pool"] = snapshot.of_pool(pool, engine.last_run)
                state["run"] = record and snapshot.of_run(record, self._cell_id)
            # With no parent, the message belongs to no cell.
            content = {"comm_id": self._comm.comm_id, "data": {TARGET: state}}
            self._kernel.session.send(self._kernel.iopub_socket, "comm_msg", content)

    def _serve(self, message: dict[str, Any]) -> None:
        """The kernel calls this between cells."""
        request, engine = message["content"]["data"].get("request"), self._engine
        report = None
        try:
            if request == "watch":
                self._watched_until = time.monotonic() + _WATCH_LASTS
            elif request == "stop":
                report = "\n".join(engine.stop())
            elif request == "restart":
                report = "\n".join(engine.start(Request(), fresh=True))
            elif request == "doctor":
                from nb_ddp.diagnose import doctor, machine

                report = doctor.report(machine.snapshot())
        except DDPError as error:
            report = str(error)
        self._send(None if report is None else {"request": request, "text": report})


def start(engine: Engine) -> None:
    """Does nothing outside a Jupyter kernel."""
    if hasattr(kernel := jupyter.kernel(), "iopub_socket"):
        Feed(engine, kernel.shell)
