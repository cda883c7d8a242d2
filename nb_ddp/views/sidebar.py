"""Feeds the sidebar, and passes on what its buttons ask for.

A busy kernel hears nothing from a page, so a page that was just reloaded could not subscribe.
Therefore a thread broadcasts whole snapshots as comm messages, which any page may pick up. The
comm is registered but never announced: a front end without the sidebar would report an error.
While the kernel is idle and no sidebar is open, only changes are sent, so that a server still
sees an idle kernel as idle.
"""

import sys
import threading
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from nb_ddp.base.threads import in_background, reporting
from nb_ddp.views import jupyter

if TYPE_CHECKING:
    from nb_ddp.output.record import SessionRecord

Read = Callable[[], "SessionRecord | None"]
_NO_SESSION: Any = (None,) * 4
TARGET = "nb_ddp"
_TICK = 0.3
_SAMPLE_EVERY = 1.0
_WATCH_LASTS = 40.0


class Feed:
    def __init__(self, read: Read, press: Callable[[str], str], shell: Any) -> None:
        import comm

        self._read, self._press = read, press
        self._sent: object = None
        self._mishaps: set[str] = set()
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
            self._thread = in_background(self._follow)

    def _end_cell(self, result: Any) -> None:
        self._is_busy = False

    def _follow(self) -> None:
        while True:
            with reporting("sidebar", self._report_mishap):
                self._send_if_due()
            time.sleep(_TICK)

    def _send_if_due(self) -> None:
        (pool, running, last_run, _), now = self._read() or _NO_SESSION, time.monotonic()
        states = pool and [(each.state, each.pid, each.waiting_for) for each in pool.ranks]
        outline = (states, pool and pool.damage, running is None, id(last_run))
        is_wanted = running or self._is_busy or now < self._watched_until
        is_due = pool and is_wanted and now - self._sampled_at >= _SAMPLE_EVERY
        if pool and is_due:
            self._sampled_at = now
            with reporting("sidebar", self._report_mishap):  # the states are worth showing anyway
                for rank, sample in pool.measure().items():
                    pool.ranks[rank].usage.append(sample)
        if is_due or outline != self._sent:
            self._send()
            self._sent = outline

    def _report_mishap(self, words: str) -> None:
        if words not in self._mishaps:
            self._mishaps.add(words)
            print(f"[ddp] {words}. The sidebar may be out of date.", file=sys.stderr)

    def _send(self, report: dict[str, str] | None = None) -> None:
        # Under the lock, so that an older snapshot cannot overtake a newer one.
        with self._lock:
            pool, running, last_run, _ = self._read() or _NO_SESSION
            if pool:
                from nb_ddp.views import snapshot
            state = {
                "pool": pool and snapshot.of_pool(pool, last_run),
                "run": pool and running and snapshot.of_run(running, self._cell_id),
                "report": report,
            }
            # With no parent, the message belongs to no cell.
            content = {"comm_id": self._comm.comm_id, "data": {TARGET: state}}
            self._kernel.session.send(self._kernel.iopub_socket, "comm_msg", content)

    def _serve(self, message: dict[str, Any]) -> None:
        """The kernel calls this between cells."""
        request = message["content"]["data"].get("request")
        answers: list[str] = []
        if request == "watch":
            self._watched_until = time.monotonic() + _WATCH_LASTS
        elif request in ("stop", "restart", "doctor"):
            with reporting(request, answers.append):
                answers.append(self._press(request))
        with reporting("sidebar", self._report_mishap):
            self._send({"request": request, "text": answers[0]} if answers else None)


def start(read: Read, press: Callable[[str], str]) -> None:
    """Does nothing outside a Jupyter kernel. `press` takes a button's name, and gives a report."""
    if hasattr(kernel := jupyter.kernel(), "iopub_socket"):
        Feed(read, press, kernel.shell)
