"""Runs one cell in the rank's main thread."""

import asyncio
import contextlib
import gc
import inspect
import marshal
import os
import signal
import sys
import threading
import time
import traceback
import weakref
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from types import FrameType
from typing import Any

import torch

from nb_ddp.base import collector, interrupts, sources
from nb_ddp.compat import environment, patches
from nb_ddp.model import names
from nb_ddp.model.protocol import AFTERWARDS, Execute
from nb_ddp.rank import gpu_names
from nb_ddp.rank.import_guard import ImportGuard
from nb_ddp.rank.notebook import display, frontend, helper, warning_lines

# An extra SIGWINCH is harmless, whatever handler the user's code has installed for it.
_WAKE_SIGNAL = signal.SIGWINCH
_WAKES = 25


class CellRunner:
    def __init__(
        self, namespace: dict[str, Any], device: torch.device, before_interrupt: Callable[[], None]
    ) -> None:
        self._before_interrupt = before_interrupt
        self._namespace = namespace
        self._device = device
        self._launch = {k: v for k, v in os.environ.items() if environment.is_launch_variable(k)}
        self._provided: dict[str, Any] = {}
        self._pid = os.getpid()
        self.is_running = False
        self._wakes_owed = 0
        self._interrupted_at = self._expected_at = 0.0
        self.imports = ImportGuard()
        self.shown: display.Bundle | None = None
        namespace[names.HELPER] = helper
        patches.SYSTEM.wrap(helper.os_system)
        signal.signal(_WAKE_SIGNAL, lambda *_: None)
        self._take_signals()

    def on_interrupt(self, number: int, frame: FrameType | None) -> None:
        """Only the user's code is interrupted, never an exchange with the kernel."""
        if os.getpid() != self._pid:
            raise KeyboardInterrupt
        if interrupts.hold():
            return
        if self.is_running and not self.imports.absorbs(frame):
            self._before_interrupt()
            raise KeyboardInterrupt
        self._interrupted_at = time.monotonic()

    def insist(self) -> None:
        """Call this from another thread when an interrupt has not ended the cell.

        If another thread took the signal, or it came just before a blocking call, Python only notes
        it. The main thread runs the handler once any signal has woken it.
        """
        self.imports.lose_patience()
        self._wakes_owed = _WAKES
        self.wake_if_owed()

    def wake_if_owed(self) -> None:
        """Called at each probe, since the thread that got the signal may be slow to take it."""
        if self._wakes_owed and self.is_running:
            self._wakes_owed -= 1
            signal.pthread_kill(threading.main_thread().ident or 0, _WAKE_SIGNAL)

    def expect_cell(self, since: float) -> None:
        """An interrupt that arrives after `since` is meant for the coming cell."""
        self._expected_at, self._wakes_owed = since, 0
        self.imports.expect_cell()

    def _take_signals(self) -> None:
        signal.signal(signal.SIGINT, self.on_interrupt)
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGINT])

    def run(
        self,
        cell: Execute,
        on_error: Callable[[BaseException], None],
        around: Sequence[AbstractContextManager[None]],
    ) -> list[str]:
        """Returns the names that the cell assigned."""
        namespace = self._namespace
        namespace.pop(names.VALUE, None)
        os.environ.update(self._launch.items() - environment.current().items())
        self._provide_rank_names(cell.device_as_text)
        sources.remember_cell(cell.filename, cell.source.splitlines(keepends=True))
        before = {name: id(value) for name, value in namespace.items()}
        self.shown = None
        if cell.filename != AFTERWARDS:
            helper.trained.clear()
            _release_last_error()
            collector.free_spared_garbage()
        had_grad, argv = torch.is_grad_enabled(), list(sys.argv)
        is_selected = int(self._launch["RANK"]) in cell.selected
        with self._naming_gpus(cell), warning_lines.corrected():
            error = self._interruptibly(cell, around) if is_selected else None
        # An interrupt can land between `no_grad` turning gradients off and on again.
        if isinstance(error, KeyboardInterrupt):
            torch.set_grad_enabled(had_grad)
        self._take_signals()
        sys.argv = argv
        if os.getpid() != self._pid:  # the cell forked, and the child has reached its end
            os._exit(0)
        if error is not None and not (isinstance(error, SystemExit) and error.code in (0, None)):
            sys.last_value = error
            on_error(error)
            _release_frames(error)
        del error  # its traceback holds this frame
        return [name for name, value in list(namespace.items()) if before.get(name) != id(value)]

    def _naming_gpus(self, cell: Execute) -> AbstractContextManager[None]:
        is_for_one_device = cell.is_rehearsal or (
            cell.has_one_device and self._device.type != "cpu"
        )
        return gpu_names.redirected_to(self._device) if is_for_one_device else nullcontext()

    def _interruptibly(
        self, cell: Execute, around: Sequence[AbstractContextManager[None]]
    ) -> BaseException | None:
        try:
            try:
                self.is_running = True
                if self._interrupted_at > self._expected_at:
                    raise KeyboardInterrupt
                with contextlib.ExitStack() as entered:
                    for each in around:
                        entered.enter_context(each)
                    self._evaluate(cell)
            finally:
                self.is_running = False
                self.imports.release()
                frontend.stop_debugging()
        except BaseException as error:
            return error
        return None

    def _evaluate(self, cell: Execute) -> None:
        code = marshal.loads(cell.code)
        outcome = eval(code, self._namespace)
        if code.co_flags & inspect.CO_COROUTINE:
            asyncio.run(outcome)
        if cell.in_cell and (value := self._namespace.get(names.VALUE)) is not None:
            self.shown = display.bundle(value)
        frontend.show_figures(self._namespace.get(names.VALUE) if cell.in_cell else None)

    def _provide_rank_names(self, device_as_text: bool) -> None:
        values = {name: int(self._launch[name.upper()]) for name in names.RANK_NAMES - {"device"}}
        own = {**values, "device": str(self._device) if device_as_text else self._device}
        for name, value in own.items():
            if self._namespace.get(name) is self._provided.get(name) or name not in self._namespace:
                self._namespace[name] = self._provided[name] = value


def _release_last_error() -> None:
    """Drops the last cell's exception, whose frames may hold GPU memory.

    The garbage collector is slow, so it runs only if a reference cycle keeps the exception alive.
    """
    if (error := getattr(sys, "last_value", None)) is None:
        sys.last_value = None
        return
    # A built-in exception cannot be weakly referenced, but an object that it holds can.
    is_alive = weakref.ref(vars(error).setdefault("_nb_ddp_witness", set()))
    sys.last_value = error = None
    if is_alive() is not None:
        gc.collect()


def _release_frames(error: BaseException) -> None:
    """Clears the frames of the error that would keep a DataLoader's workers running.

    The error itself is kept for debugging. After running out of GPU memory, all of its frames are
    cleared, since they hold the activations that filled the GPU.
    """
    links: list[BaseException] = []
    link: BaseException | None = error
    while link is not None and len(links) < 10:
        links.append(link)
        link = link.__context__
    is_out_of_memory = any(isinstance(each, torch.OutOfMemoryError) for each in links)
    for frame, _ in (step for each in links for step in traceback.walk_tb(each.__traceback__)):
        if is_out_of_memory or frame.f_globals.get("__name__") == "torch.utils.data.dataloader":
            with contextlib.suppress(RuntimeError):
                frame.clear()
