"""The future of a call in the background."""

import contextlib
import math
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, InvalidStateError
from typing import Any, Protocol

from nb_ddp.base import system
from nb_ddp.base.threads import in_background

_LOOK_EVERY = 0.05
_IDLE_FOR, _MOST_CPU_IF_IDLE, _KERNEL_MAY_TAKE = 1.0, 0.1, 60.0


class _Run(Protocol):
    is_settling: bool

    def cancel(self) -> None: ...


class RunFuture(Future[list[Any]]):
    """A future that is done when the ranks are. Waiting for it also applies their changes.

    A run that was killed may start again. That changes variables, so it happens only while no
    cell computes: between cells, when one asks this future, or when one lies in wait for it.
    """

    run: _Run

    def __init__(self, settle: Callable[[Any, bool], bool]) -> None:
        """`settle` applies the run's results. It returns False if this thread may not.

        Any thread may, if it passes True to say that the notebook's own is waiting.
        """
        super().__init__()
        self._settle = settle
        self._killed: _Run | None = None
        self._is_awaited_elsewhere = False
        self._is_over = threading.Event()
        super().add_done_callback(lambda _: self._is_over.set())

    @property
    def is_decided(self) -> bool:
        return super().done()

    def succeed(self, values: list[Any]) -> None:
        with contextlib.suppress(InvalidStateError):  # it was cancelled
            self.set_result(values)

    def fail(self, error: BaseException) -> None:
        with contextlib.suppress(InvalidStateError):
            self.set_exception(error)

    def fail_unless_repeated(self, error: BaseException) -> None:
        self._killed = self.run
        in_background(self._settle_if_awaited, self.run, error)

    def _settle_if_awaited(self, run: _Run, error: BaseException) -> None:
        """The notebook's thread may itself be waiting, for a callback or for another thread."""
        while not (self._is_awaited_elsewhere or self._waiters):
            if run.is_settling or self._is_over.wait(_LOOK_EVERY):
                return
        used, due = system.main_thread_clock(), time.monotonic() + _KERNEL_MAY_TAKE
        before = used()
        while not (self._is_over.wait(_IDLE_FOR) or run.is_settling):
            if used() - before < _MOST_CPU_IF_IDLE:
                self._settle(run, True)
            elif time.monotonic() > due:  # the cell may be spinning until the future is done
                self.fail(error)
            before = used()

    def add_done_callback(self, fn: Callable[[Future[list[Any]]], object]) -> None:
        self._is_awaited_elsewhere = True
        super().add_done_callback(fn)

    def done(self) -> bool:
        if (run := self.run) is self._killed and not (self.is_decided or run.is_settling):
            self._is_awaited_elsewhere |= not self._settle(run, False)
        return self.is_decided

    def running(self) -> bool:
        return not self.done()

    def cancel(self) -> bool:
        """Stops the run even though it has started, which an executor's future cannot do."""
        if self.is_decided:
            return self.cancelled()
        self.run.cancel()
        return super().cancel() and not self.set_running_or_notify_cancel()

    def result(self, timeout: float | None = None) -> list[Any]:
        self.exception(timeout)
        return super().result(0)

    def exception(self, timeout: float | None = None) -> BaseException | None:
        due = time.monotonic() + (math.inf if timeout is None else timeout)
        while not self.done() and (left := due - time.monotonic()) > 0:
            self._is_over.wait(min(left, _LOOK_EVERY))
        error = super().exception(0)
        self._settle(self.run, False)
        return error
