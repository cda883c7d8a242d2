"""The kernel's view of a run that a keeper supervises. A thread follows the run and draws it."""

import contextlib
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

from nb_ddp.base import interrupts, text
from nb_ddp.base.channel import Delivery
from nb_ddp.base.threads import in_background, reporting
from nb_ddp.errors import StateError
from nb_ddp.keeper import listing, messages
from nb_ddp.keeper.connection import Connection, Gone
from nb_ddp.keeper.mirror import Mirror
from nb_ddp.keeper.store import Folder
from nb_ddp.output.record import PoolRecord, RunRecord, View
from nb_ddp.session.changes import Changes
from nb_ddp.session.future import RunFuture
from nb_ddp.session.kernel_edits import KernelEdits

_ASK_EVERY = 0.03
_SAY_AFTER = 2.0
_RELEASE_MAY_TAKE = 5.0


class Background(ABC):
    def __init__(
        self,
        record: RunRecord,
        view: View,
        connection: Connection | None,
        folder: Folder | None,
        kernel_edits: KernelEdits,
        changes: Changes,
    ) -> None:
        self.record, self.view, self.kernel_edits = record, view, kernel_edits
        self._connection, self._folder = connection, folder
        self.has_ended = threading.Event()
        self.thread = threading.current_thread()
        self.label = f"run {record.detached_as}" if folder else "the run"
        self.changes = changes
        self.is_cancelled = self.is_settling = False
        self.redefined: frozenset[str] = frozenset()
        self.future: RunFuture | None = None
        self.repeat: Callable[[], Any] = lambda: None
        """Runs the same code again, in the background."""
        self._is_mirrored = False
        self._peeking = threading.Lock()

    def start(self, on_end: Callable[[], None]) -> None:
        mirror = self._connection and Mirror(self._connection, self.record)
        with contextlib.suppress(Gone):
            if mirror and not self.record.ranks:
                mirror.refresh()
        self.view.leave()
        in_background(self._follow, mirror, on_end)

    def _follow(self, mirror: Mirror | None, on_end: Callable[[], None]) -> None:
        mishaps: list[str] = []
        with reporting("follower", mishaps.append):
            while mirror and not self._is_mirrored:
                try:
                    self._is_mirrored = mirror.refresh()
                    self._draw()
                except Gone:
                    self._connection = self._replace_keeper()
                    mirror = Mirror(self._connection, self.record) if self._connection else None
        with self._peeking, reporting("follower", mishaps.append):
            self._conclude()
        self.record.warnings += mishaps
        self.record.activity = "ended: the results come in when the kernel is between cells"
        self._draw()
        self.has_ended.set()
        on_end()

    def _replace_keeper(self) -> Connection | None:
        return None

    def _draw(self) -> None:
        with reporting("view", self.record.warnings.append):
            self.view.draw()

    def cancel(self) -> None:
        """Stops the run as an interrupt would. Safe to call from any thread."""
        self.is_cancelled = True
        if self._connection:
            self._connection.send(messages.Interrupt())

    def peek(self, expression: str, known: frozenset[str], say: Callable[[str], None]) -> Delivery:
        """Returns a copy of `expression`, as a `Standalone`. Raises `Gone` if the run has ended."""
        if self._connection is None or self._is_mirrored:
            raise Gone
        connection, said, due = self._connection, "", time.monotonic() + _SAY_AFTER
        with self._peeking:
            try:
                connection.ask(messages.Peek(expression, known))
                while isinstance(
                    words := (reply := connection.exchange(messages.Peeked())).message, str
                ):
                    if not said and time.monotonic() > due:
                        say(said := f"peek waits for {words}. An interrupt leaves the run alone.")
                    time.sleep(_ASK_EVERY)
                    interrupts.check()
            except KeyboardInterrupt:
                connection.send(messages.Peek(None))
                raise
        if isinstance(words, StateError):
            raise words
        return reply

    def _release(self, kept_runs: int | None) -> None:
        """Tells the keeper that the results are in the kernel, and marks the run as collected."""
        if self._connection:
            with contextlib.suppress(Gone, TimeoutError):
                self._connection.ask(messages.Release(), _RELEASE_MAY_TAKE)
            self._connection.close()
        if folder := self._folder:
            folder.mark_collected() if folder.has_ended else folder.delete()
            if kept_runs is not None:
                listing.prune(kept_runs)

    def summary(self, error: BaseException | None) -> str:
        label = self.label[0].upper() + self.label[1:]
        if error is None:
            return " · ".join([f"{label} has finished", *self.record.footer[:1]]) + "."
        if isinstance(error, KeyboardInterrupt):
            return f"{label} was stopped."
        return f"{label} has failed with {text.error(error).splitlines()[0]}"

    def pool(self, own: PoolRecord | None) -> PoolRecord | None:
        """Returns the pool's record for the sidebar. It measures no usage, as the keeper does."""
        return own and own._replace(measure=dict)

    @abstractmethod
    def _conclude(self) -> None:
        """Runs in the follower thread once the run or its keeper has ended. Touches no variable."""

    @abstractmethod
    def apply(self, kept_runs: int | None) -> None:
        """Brings the results in, closes the view, and then raises the run's error if any."""

    def stored(self, namespace: dict[str, Any]) -> dict[str, Any] | None:
        """Returns copies of the results if they are no longer on the ranks, and otherwise None."""
        return None
