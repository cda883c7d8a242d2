"""What the sidebar's buttons do. A press is received at once, and acted on between cells."""

import signal
import threading
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

from nb_ddp.base import interrupts
from nb_ddp.base.threads import reporting
from nb_ddp.errors import DDPError
from nb_ddp.jupyter import hooks
from nb_ddp.model.options import Request

if TYPE_CHECKING:
    from nb_ddp.session.session import Session


class Press(NamedTuple):
    request: str
    """`stop`, `restart` or `doctor`."""
    given_up: frozenset[str] = frozenset()
    """The variables that the user has agreed to lose."""


class Buttons:
    def __init__(
        self, shell: Any, session: Callable[[], "Session"], tell: Callable[..., None]
    ) -> None:
        """`tell` sends the sidebar the buttons' state, and a report if there is one."""
        self._shell, self._session, self._tell = shell, session, tell
        self._lock = threading.Lock()
        self._pending: Press | None = None
        self._under_way: Press | None = None
        self._question: dict[str, Any] | None = None
        hooks.of(shell).around(self._act, self._act_when_idle)

    def state(self, pool_id: float | None) -> dict[str, Any]:
        press, question = self._under_way or self._pending, self._question
        return {
            "pending": press and {"request": press.request, "hasBegun": press is self._under_way},
            "question": question if question and question["pool"] == pool_id else None,
        }

    def take(self, data: dict[str, Any]) -> None:
        """Handles a press, from any thread. `labextension/src/snapshot.ts` defines `data`."""
        if data["request"] == "interrupt":
            self._cancel_in_background()
            return
        if data["request"] == "background":
            return self._session().send_to_background()
        with self._lock:
            if data["request"] == "cancel":
                self._pending = self._question = None
                return
            press = Press(data["request"], frozenset(data["givenUp"]))
            if self._pending or self._under_way or not self._accepts(press, data["pool"]):
                return
            self._pending = press
        self._act_when_idle()

    def _accepts(self, press: Press, pool_id: float | None) -> bool:
        if press.request == "doctor":
            return True
        session = self._session()
        shown, own_id = session.record().pool, session.pool and session.pool.started
        if shown and shown.started == pool_id != own_id:
            self._cancel_in_background()  # an attached run's pool ends with the run
        # Ignore a press for a pool that has already ended, such as a second click.
        if own_id is None or own_id != pool_id:
            return False
        if self._asks(press, {} if session.pools.require().damage else session.pools.at_risk()):
            return False
        if running := session.running:
            running.stopped_for = press.request
            if not self._cancel_in_background():
                signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGINT)
        return True

    def _cancel_in_background(self) -> bool:
        if background := self._session().background:
            background.cancel()
        return background is not None

    def _asks(self, press: Press, obstacles: dict[str, str]) -> bool:
        """Asks the user, and returns True, if the press would lose a variable without consent."""
        self._question = None
        if (pool := self._session().pool) and obstacles.keys() - press.given_up:
            variables = [{"name": name, "obstacle": why} for name, why in sorted(obstacles.items())]
            self._question = {"request": press.request, "pool": pool.started, "held": variables}
        return self._question is not None

    def _act_when_idle(self, _result: object = None) -> None:
        if self._pending:
            self._shell.kernel.io_loop.add_callback(self._act_unless_awaiting)

    def _act_unless_awaiting(self) -> None:
        # callbacks also run during a cell's `await`
        if self._shell.displayhook.exec_result is None:
            self._act()

    def _act(self, _info: object = None) -> None:
        with self._lock:
            press = self._under_way = self._pending
            self._pending = None
        if press:
            try:
                self._tell()
                words = self._perform(press)
            finally:
                self._under_way = None
            self._tell({"request": press.request, "text": words})

    def press_now(self, request: str) -> str:
        """Acts on a press at once, and returns the report. Call this only between cells."""
        return self._perform(Press(request))

    def _perform(self, press: Press) -> str:
        from nb_ddp.jupyter import commands  # imported late because it loads the session
        from nb_ddp.session.pool_backup import WouldLose

        session, mishaps = self._session(), [""]
        with reporting(press.request, mishaps.append):
            try:
                if press.request == "doctor":
                    with interrupts.abortable():
                        return commands.check_up(session, Request(), False)
                if session.background:  # the press has already interrupted that run
                    with interrupts.abortable():
                        session.background.has_ended.wait()
                    session.settle()
                if press.request == "stop":
                    return "\n".join(session.stop(press.given_up))
                return "\n".join(session.start(Request(), True, press.given_up))
            except WouldLose as refusal:
                self._asks(press, refusal.obstacles)
                return ""
            except DDPError as error:
                return f"{press.request.capitalize()} failed: {error}"
        return mishaps[-1]
