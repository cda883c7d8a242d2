"""Interrupts a cell between two training steps, after the same step on every rank.

    Hold    the rank says how many optimizer steps it has begun, and begins no other
    StopAt  the kernel names the last step, which no rank has passed

An exact stop comes at the start of the iteration after that step, so the scheduler and the
rest of the loop's body have run. Otherwise it comes as soon as no optimizer is updating weights.
"""

import contextlib
import os
import signal
import threading
import time
from collections.abc import Callable
from types import FrameType

from nb_ddp.base.threads import in_background
from nb_ddp.model.protocol import Progress, StopAt

_LOOK_EVERY = 0.005


class StepBoundary:
    """Each cell has its own boundary, which sends that cell at most one SIGINT."""

    def __init__(
        self,
        progress: Progress,
        is_updating: Callable[[], bool],
        may_owe_updates: Callable[[], bool],
    ) -> None:
        self.stopped_after: int | None = None
        """The step after which an exact stop came."""
        self._progress = progress
        self._is_updating = is_updating
        self._may_owe_updates = may_owe_updates
        self.order: StopAt | None = None
        self._is_held = False
        self._is_free = threading.Event()
        self._is_free.set()
        self._unsent = [signal.SIGINT]  # whichever thread pops it, sends it
        self._timer: threading.Thread | None = None

    # The listener's thread calls these.

    def hold(self) -> int:
        self._is_free.clear()
        self._is_held = True
        return self._progress.steps

    def release(self) -> None:
        self._is_held = False
        self._is_free.set()

    def stop_at(self, order: StopAt) -> None:
        self.order = order
        if order.steps is None:
            self._unsent.clear()
        elif not order.is_exact:
            self._timer = in_background(self._await_safe_moment, order)
        self._is_free.set()

    def insist(self) -> None:
        with contextlib.suppress(IndexError):
            if self.order:
                os.kill(os.getpid(), self._unsent.pop())

    def _await_safe_moment(self, order: StopAt) -> None:
        deadline = time.monotonic() + order.within
        while self._unsent:
            has_arrived = self.is_due and not self._may_owe_updates()
            if (has_arrived or time.monotonic() > deadline) and not self._is_updating():
                self.insist()
            else:
                time.sleep(_LOOK_EVERY)

    # The main thread calls these.

    @property
    def is_due(self) -> bool:
        order = self.order
        return bool(order and order.steps is not None and self._progress.steps >= order.steps)

    def admit_step(self) -> None:
        # Counted first: either `hold` sees this step, or this step sees the hold.
        self._progress.steps += 1
        if self.order or self._is_held:
            try:
                self._is_free.wait()
                order = self.order
                is_last = order and not order.is_exact and not self._is_updating()
                if order and is_last and self._progress.steps > (order.steps or 0):
                    self._interrupt()
            except BaseException:
                self._progress.steps -= 1
                raise

    def stop_here(self, _frame: FrameType) -> None:
        """Runs at the start of the loop's next iteration."""
        if self._unsent:
            self.stopped_after = self._progress.steps
            self._interrupt()

    def _interrupt(self) -> None:
        """Raises a real signal, so that the user's own handler runs."""
        try:
            number = self._unsent.pop()
        except IndexError:
            return
        signal.raise_signal(number)

    def close(self) -> None:
        self._unsent.clear()
        if self._timer and self._timer.is_alive():
            self._timer.join()
