"""Applies a background run's results between cells, and tells the user."""

import re
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from nb_ddp.base import interrupts
from nb_ddp.jupyter import hooks
from nb_ddp.views import jupyter

if TYPE_CHECKING:
    from nb_ddp.session.session import Session


_WAITS = re.compile(r"(?m)^\s*%ddp\s+wait\b")
"""Such a cell tells the news itself."""


class BetweenCells:
    def __init__(self, shell: Any, opened: Callable[[], "Session | None"]) -> None:
        self._shell, self._opened = shell, opened
        self._outermost: Any = None
        """The outermost running cell. `%%capture` runs another cell inside it."""
        self._is_watched = jupyter.has_front_end()
        hooks.of(shell).around(self._begin, self._end)

    def _begin(self, info: Any) -> None:
        if self._outermost is None or info.store_history:
            self._outermost, self._is_watched = info, jupyter.has_front_end()
            self._settle(is_seen=not _WAITS.search(info.raw_cell))

    def _end(self, result: Any) -> None:
        if result is None or self._outermost is None or result.info is self._outermost:
            self._outermost = None
            self._settle(is_seen=True)

    def when_idle(self) -> None:
        """Applies the results once the kernel is idle. Safe to call from any thread.

        It does nothing without a front end: nbclient sees a view's last update only during a cell.
        """
        if self._is_watched and (loop := getattr(jupyter.kernel(), "io_loop", None)):
            loop.add_callback(self._settle_unless_awaiting)

    def _settle_unless_awaiting(self) -> None:
        # callbacks also run during a cell's `await`
        if self._shell.displayhook.exec_result is None:
            self._settle(is_seen=False)

    def _settle(self, is_seen: bool) -> None:
        if (session := self._opened()) and session.has_news:
            with interrupts.guarded():
                session.settle()
                if is_seen:
                    session.tell_news()
