"""Calls the GPU's driver from a side thread, which can be abandoned if the call blocks.

A kernel's first launch waits for the whole GPU, and holds the context's lock meanwhile. Behind a
collective that cannot end, that lasts until the abort. Every other call then blocks too, and some
of torch's calls keep the GIL while they are blocked.
"""

import contextlib
import threading
import time
from collections.abc import Callable
from typing import TypeVar

import torch

from nb_ddp.base import collector
from nb_ddp.base.threads import in_background

_Result = TypeVar("_Result")
_JOB_MAY_TAKE = 2.0


class Driver:
    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.is_capturing = False
        self.outside_captures = threading.Lock()
        """Held while querying events, since a query from any thread would break a graph capture."""
        self._passed = torch.cuda.current_stream(device).record_event()
        self._answered = threading.Event()
        self._answered.set()
        self._asked_at = 0.0
        collector.free_nothing_in_our_threads()  # freeing a DDP wrapper calls the driver

    def start(self, job: Callable[[], object]) -> threading.Thread:
        def on_device() -> None:
            with contextlib.suppress(RuntimeError):  # the GPU has failed
                torch.cuda.set_device(self.device)  # or a new thread would open GPU 0
            job()

        return in_background(on_device)

    def answers(self, within: float) -> bool:
        """Whether the driver responds in that time, counted from the oldest unanswered query."""
        if self._answered.is_set():
            self._answered, self._asked_at = (answered := threading.Event()), time.monotonic()

            def ask() -> None:
                with self.outside_captures, contextlib.suppress(RuntimeError):
                    if not self.is_capturing:
                        self._passed.synchronize()  # this call releases the GIL
                answered.set()

            self.start(ask)
        return self._answered.wait(self._asked_at + within - time.monotonic())

    def run(self, job: Callable[[], _Result], within: float) -> _Result | None:
        """Runs `job` in a side thread.

        Returns None if the driver is blocked, or during a capture.
        """
        results: list[_Result] = []
        errors: list[Exception] = []

        def guarded() -> None:
            try:
                with self.outside_captures:
                    results.extend(() if self.is_capturing else [job()])
            except Exception as error:
                errors.append(error)

        if self.answers(within):
            self.start(guarded).join(_JOB_MAY_TAKE)
        if errors:
            raise errors[0]
        return results[0] if results else None
