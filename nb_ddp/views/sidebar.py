"""Feeds the sidebar, and passes on what its buttons ask for.

A thread broadcasts whole snapshots as comm messages, which any page may pick up. The comm is
registered but never announced: a front end without the sidebar would report an error. While the
kernel is idle and no sidebar is open, only changes are sent, so that a server still sees an idle
kernel as idle. The messages are numbered, and keep coming while anything runs, so that a page can
tell that it has missed some.

A comm message to the kernel would wait behind every queued cell. So a request rides on a
`comm_info_request` on the control channel, which a busy kernel hears too, and which neither the
server nor a kernel without nb_ddp takes for activity.
"""

import sys
import threading
import time
import uuid
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Protocol

from nb_ddp.base.threads import in_background, reporting
from nb_ddp.views import jupyter
from nb_ddp.views.transcripts import transcripts

if TYPE_CHECKING:
    from nb_ddp.output.record import SessionRecord

Read = Callable[[], "SessionRecord | None"]
_NO_SESSION: Any = (None,) * 5
TARGET = "nb_ddp"
_TICK = 0.3
_SAMPLE_EVERY = 1.0
_WATCH_LASTS = 40.0
_LONGEST_SILENCE = 2.0
_BUTTONS = ("stop", "restart", "doctor")


class Buttons(Protocol):
    def state(self, pool_id: float | None) -> dict[str, Any]: ...

    def take(self, data: dict[str, Any]) -> None: ...

    def press_now(self, request: str) -> str: ...


class Feed:
    """Sends the sidebar its updates. It also acts as the comm for the kernel's comm manager."""

    target_name = TARGET

    def __init__(
        self,
        shell: Any,
        read: Read,
        buttons: Callable[[Callable[..., None]], Buttons],
        uncollected: Callable[[], list[str]],
    ) -> None:
        self._list_uncollected, self._uncollected = uncollected, list[str]()
        self.comm_id = uuid.uuid4().hex
        self._read, self._kernel = read, shell.kernel
        self._buttons = buttons(self._tell)
        self._sent: tuple[object, ...] | None = None
        self._mishaps: set[str] = set()
        self._thread: threading.Thread | None = None
        self._lock = threading.Lock()
        self._sampled_at = self._watched_until = self._broadcast_at = 0.0
        self._broadcasts = 0
        self._is_busy = False
        self._kernel.comm_manager.register_comm(self)
        self._list_comms = self._kernel.control_handlers["comm_info_request"]
        self._kernel.control_handlers["comm_info_request"] = self._hear
        transcripts.listen(self._kernel)
        self.begin_cell(None)

    def begin_cell(self, info: Any) -> None:
        self._is_busy = True
        if self._thread is None and jupyter.has_front_end():
            self._thread = in_background(self._follow)

    def end_cell(self, result: Any) -> None:
        self._is_busy = False

    def _follow(self) -> None:
        while True:
            with reporting("sidebar", self._report_mishap):
                self._send_if_due()
                self._send_transcripts()
            time.sleep(_TICK)

    def _send_if_due(self) -> None:
        (pool, running, last_run, _, news), now = self._read() or _NO_SESSION, time.monotonic()
        states = pool and [(each.state, each.pid, each.waiting_for) for each in pool.ranks]
        outline = (states, pool and pool.damage, running is None, id(last_run), news)
        is_wanted = running or self._is_busy or now < self._watched_until
        is_due = pool and is_wanted and now - self._sampled_at >= _SAMPLE_EVERY
        if pool and is_due:
            self._sampled_at = now
            with reporting("sidebar", self._report_mishap):  # show the states even if this fails
                for rank, sample in pool.measure().items():
                    pool.ranks[rank].usage.append(sample)
        if self._sent is None or outline[2:] != self._sent[2:]:
            self._uncollected = self._list_uncollected()
        if is_due or outline != self._sent:
            self._send()
            self._sent = outline
        is_active = running or self._is_busy or transcripts.changed > self._broadcast_at
        if is_active and time.time() - self._broadcast_at > _LONGEST_SILENCE:
            with self._lock:
                self._broadcast({})

    def _report_mishap(self, words: str) -> None:
        if words not in self._mishaps:
            self._mishaps.add(words)
            print(f"[ddp] {words}. The sidebar may be out of date.", file=sys.stderr)

    def _tell(self, report: dict[str, str] | None = None) -> None:
        with reporting("sidebar", self._report_mishap):
            self._send(report)

    def _send(self, report: dict[str, str] | None = None) -> None:
        # Under the lock, so that an older snapshot cannot overtake a newer one.
        with self._lock:
            pool, running, last_run, _, news = self._read() or _NO_SESSION
            if pool:
                from nb_ddp.views import snapshot
            state = {
                "pool": pool and snapshot.of_pool(pool, last_run),
                "run": pool and running and snapshot.of_run(running),
                "news": news or "",
                "report": report,
                "uncollected": self._uncollected,
                **self._buttons.state(pool and pool.started),
            }
            self._broadcast({TARGET: state})

    def _send_transcripts(self) -> None:
        with self._lock:
            for each in transcripts.news():
                self._broadcast({f"{TARGET}_transcript": each})

    def _broadcast(self, data: dict[str, Any]) -> None:
        """Sends the message with no parent header, so that it belongs to no cell."""
        self._broadcasts, self._broadcast_at = self._broadcasts + 1, time.time()
        content = {"comm_id": self.comm_id, "data": data | {f"{TARGET}_number": self._broadcasts}}
        self._kernel.session.send(self._kernel.iopub_socket, "comm_msg", content)

    def _hear(self, stream: Any, identity: Any, message: dict[str, Any]) -> Any:
        """Handles a request from the sidebar. It runs in the control channel's thread."""
        if data := message["content"].get(TARGET):
            with reporting("sidebar", self._report_mishap):
                if data["request"] == "watch":
                    self._uncollected = self._list_uncollected()
                    self._watched_until = time.monotonic() + _WATCH_LASTS
                elif data["request"] == "recall":
                    since, includes_own = data.get("since", 0), data.get("includesOwn", False)
                    transcripts.recall(data["client"], since, includes_own)
                    self._send_transcripts()
                elif data["request"] in (*_BUTTONS, "cancel", "background", "interrupt"):
                    self._buttons.take(data)
            self._tell()
        return self._list_comms(stream, identity, message)

    def handle_msg(self, message: dict[str, Any]) -> None:
        """Handles comm messages, which the sidebar of another nb_ddp release may send."""
        request = message["content"]["data"].get("request")
        if request in _BUTTONS:
            self._tell({"request": request, "text": self._buttons.press_now(request)})
        else:
            self._watched_until = time.monotonic() + _WATCH_LASTS
            self._tell()

    def handle_close(self, message: dict[str, Any]) -> None:
        """Does nothing, since other pages may still be listening."""
