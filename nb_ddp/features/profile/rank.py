"""`--profile`: records a few steps, or else the beginning of a cell that has none."""

import _thread
import contextlib
import os
import signal
import tempfile
import threading
import time
import warnings
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch.profiler import ProfilerActivity

from nb_ddp.base.threads import in_background, reporting
from nb_ddp.compat import patches
from nb_ddp.compat.internals.autograd import may_use_tensors
from nb_ddp.features.profile.data import MARK, Trace
from nb_ddp.model.protocol import Execute
from nb_ddp.rank import events
from nb_ddp.rank.events import Order
from nb_ddp.rank.parts import RankPart, Tools

_SKIPPED, _RECORDED = 4, 5
_LONGEST_OPENING = 2.0
_LOG_LEVEL = "KINETO_LOG_LEVEL"


class Part(RankPart):
    def __init__(self, tools: Tools, cell: Execute) -> None:
        is_on_gpu = tools.device.type != "cpu"
        self._activities = [ProfilerActivity.CPU, *[ProfilerActivity.CUDA] * is_on_gpu]
        self._folder, self._report = tools.folder, tools.notify
        self._is_loading, self._pid = False, os.getpid()
        self._began = time.time()
        self._running: Any = None
        self.trace: Trace | None = None
        self._turns = self._started_at = 0
        self._is_training = self._is_starting = False

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        is_over = threading.Event()

        def end_opening_soon() -> None:
            if not is_over.wait(_LONGEST_OPENING):
                # The profiler must be stopped by the thread that started it.
                _thread.interrupt_main(signal.SIGPROF)

        signal.signal(signal.SIGPROF, self._end_opening)
        self._start()
        timer = in_background(end_opening_soon)
        try:
            with (
                patches.OTHER_PROFILER.wrapped(self._refuse_another),
                events.STEP_ENDS.subscribed(Order.FEATURE, lambda: self._count(is_step=True)),
                events.NEXT_BATCH.subscribed(Order.FEATURE, self._load),
            ):
                yield
        finally:
            is_over.set()
            timer.join()
            self._stop()

    def _end_opening(self, *_: object) -> None:
        if not self._started_at:
            self._stop()

    def result(self) -> Trace | None:
        return self.trace

    def _load(self, call: Any, iterator: Any) -> Any:
        if torch.compiler.is_compiling() or torch.is_grad_enabled() or self._is_loading:
            return call(iterator)
        if os.getpid() == self._pid and threading.current_thread() is threading.main_thread():
            self._count(is_step=False)
        self._is_loading = True  # a data set may have a loader inside
        try:
            return call(iterator)
        finally:
            self._is_loading = False

    def _count(self, is_step: bool) -> None:
        """Counts a step. Until the cell trains, a batch counts as a step."""
        if (self._is_training and not is_step) or not may_use_tensors():
            return
        if is_step and not self._is_training:
            self._stop()
            self._is_training, self._turns = True, 0
        self._turns += 1
        if self._turns in (_SKIPPED, _SKIPPED + _RECORDED):
            self._stop()
        if self._turns == _SKIPPED:
            self._start()

    def _start(self) -> None:
        with reporting("profiler", self._report), warnings.catch_warnings(action="ignore"):
            profiler = torch.profiler.profile(activities=self._activities)
            if _LOG_LEVEL not in os.environ:
                os.putenv(_LOG_LEVEL, "6")  # otherwise each start and stop prints a line
            self._is_starting = True
            profiler.start()
            self._running, self._started_at = profiler, self._turns
            _mark()
        self._is_starting = False

    def _stop(self) -> None:
        profiler, self._running = self._running, None
        if profiler:
            with reporting("profiler", self._report):
                _mark()
                profiler.stop()
                steps = self._turns - self._started_at if self._started_at else 0
                if steps or self.trace is None:
                    self.trace = Trace(self._began, steps, self._export(profiler))

    def _export(self, profiler: Any) -> bytes:
        with tempfile.TemporaryDirectory(dir=self._folder) as folder:
            profiler.export_chrome_trace(str(file := Path(folder, "trace.json")))
            return zlib.compress(file.read_bytes(), 1)

    def _refuse_another(self, prepare: Any, *args: Any, **kwargs: Any) -> Any:
        if not self._is_starting:
            raise RuntimeError("This cell has a profiler of its own, so it cannot have --profile.")
        return prepare(*args, **kwargs)


def _mark() -> None:
    with torch.profiler.record_function(MARK):
        pass
