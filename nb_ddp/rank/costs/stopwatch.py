"""Times the waits for data and for other ranks. On a GPU it uses events, and waits for none."""

import contextlib
import functools
import itertools
import os
import threading
import time
import weakref
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import psutil
import torch
from torch.compiler import is_dynamo_compiling

from nb_ddp.base import system
from nb_ddp.compat.accelerators import runtime
from nb_ddp.compat.internals import autograd, groups, loaders
from nb_ddp.compat.internals.autograd import may_use_tensors
from nb_ddp.model.costs import Sample, Timings
from nb_ddp.rank import events
from nb_ddp.rank.events import Order

_WARM_UP = 2
# Timing a step costs some microseconds, so only about one step in this many seconds is timed.
_SAMPLE_EVERY = 0.04
_LONG_ENOUGH = 1.0
_HASH = 0x9E3779B1
_inherited: list[object] = []


@dataclass
class _TimedStep:
    number: int
    stride: int
    marks: list[Any]
    """The times of the step's beginning, of each wait's beginning and end, and of its end."""
    data_before: float
    is_data: list[bool] = field(default_factory=list)
    depth: int = 0
    sent: int = 0
    data_on_host: float = 0
    is_in_doubt: bool = False


class Stopwatch:
    def __init__(self, device: torch.device) -> None:
        self._device, self._is_on_gpu = device, device.type != "cpu"
        self._main, self._cores = threading.main_thread().ident, system.usable_cores()
        self._waits_for_buckets = self._is_on_gpu and groups.waits_at_a_future()
        self._sizes: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()
        events.STEP_ENDS.subscribe(Order.TIMING, self._end_step)
        events.NEXT_BATCH.subscribe(Order.TIMING, self._load)
        self._beginning = events.STEP_BEGINS.subscribe(Order.TIMING, self._begin_step)
        self._in_timed_steps = [
            events.DDP_FORWARD.subscribe(Order.TIMING, self._prepare_forward),
            events.BACKWARD.subscribe(Order.TIMING, self._backward),
        ]
        self.begin_cell()
        os.register_at_fork(after_in_child=self._leave_alone)

    def begin_cell(self) -> None:
        self.timed: _TimedStep | None = None
        self._next_timed, self._choose_by = _WARM_UP, 0.0
        self._steps = self._workers = 0
        self._sizes.clear()
        self._began = self._data = 0.0
        self._totals = 0, 0.0, 0.0
        self._spent_before = 0.0
        self._busy: float | None = None
        self._is_loading = False
        self._unread: deque[_TimedStep] = deque()
        self._samples: deque[Sample] = deque(maxlen=4096)

    def end_cell(self, is_sound: bool) -> None:
        """Call this only after the GPU has finished the cell's work."""
        if is_sound:
            self._read_marks()
        if self._totals[1] >= _LONG_ENOUGH:
            spent = _seconds_of_cpu(self._workers) - self._spent_before
            self._busy = spent / (time.perf_counter() - self._began)
        self._turn_off()

    def _turn_off(self) -> None:
        self.timed = None
        self._unread = deque()

    def _leave_alone(self) -> None:
        """A forked child, such as a loader's worker, would abort if it freed a GPU event."""
        _inherited.append((self.timed, self._unread))
        self._turn_off()

    def timings(self) -> Timings | None:
        """Safe to call from any thread."""
        samples = []
        with contextlib.suppress(IndexError):
            while True:
                samples.append(self._samples.popleft())
        totals = self._totals
        return (
            Timings(*totals, samples, self._workers, self._cores, self._busy) if totals[0] else None
        )

    def _end_step(self) -> None:
        now = time.perf_counter()
        steps = self._steps = self._steps + 1
        if steps > _WARM_UP:
            self._totals = steps - _WARM_UP, now - self._began, self._data
        else:
            self._began, self._data = now, 0.0
            self._spent_before = _seconds_of_cpu(has_workers=False)
        if steps >= self._next_timed or now > self._choose_by:
            self._keep_sample()
            self._beginning.turn(True)

    def _keep_sample(self) -> None:
        if (timed := self.timed) and self._mark():
            timed.is_in_doubt = timed.is_in_doubt and _has_passed(timed.marks[-3])
            timed.data_on_host = self._data - timed.data_before
            self._unread.append(timed)
            self._read_marks()
        self.timed = None

    def _begin_step(self) -> None:
        """Chooses the next step to time, and starts timing if that is this one."""
        if (steps := self._steps) < _WARM_UP:
            return
        # A power of two, so that ranks whose clocks disagree still have steps in common.
        per_sample = int(_SAMPLE_EVERY * (steps - _WARM_UP) / (self._totals[1] + 1e-9))
        stride = 1 << (per_sample >> 1).bit_length()
        # A hash picks the steps, so that they fall into no rhythm of the loop's.
        chosen = (n for n in itertools.count(steps) if not (n * _HASH & 0xFFFFFFFF) * stride >> 32)
        self._next_timed = next(chosen)
        self._choose_by = time.perf_counter() + 2 * _SAMPLE_EVERY  # in case the steps slow down
        self._beginning.turn(False)
        for each in self._in_timed_steps:
            each.turn(self._next_timed == steps)
        if self._next_timed == steps:
            self.timed = _TimedStep(steps, stride, [], self._data)
            self._mark()

    def _mark(self) -> bool:
        """Records the time. Returns False if the step can no longer be timed."""
        if (timed := self.timed) and not self._is_on_gpu:
            timed.marks.append(time.perf_counter())
        elif timed and may_use_tensors():
            timed.marks.append(runtime.timed_mark(torch, self._device))
        else:
            self.timed = None
        return self.timed is not None

    def _read_marks(self) -> None:
        with contextlib.suppress(RuntimeError):  # the GPU has failed
            while self._unread:
                marks = self._unread[0].marks
                if self._is_on_gpu and not all(each.query() for each in reversed(marks)):
                    return
                if self._is_on_gpu:
                    marks = [marks[0].elapsed_time(each) / 1000 for each in marks]
                self._note(self._unread.popleft(), marks)

    def _note(self, timed: _TimedStep, marks: list[float]) -> None:
        seconds, waits = marks[-1] - marks[0], [0.0, 0.0]
        if len(marks) == 2 * len(timed.is_data) + 2 and seconds > 0:
            for is_data, start, end in zip(timed.is_data, marks[1::2], marks[2::2], strict=False):
                waits[is_data] += end - start
            # A step that takes far longer than the others is only known to have happened once.
            weight = max(1, min(timed.stride, 4 * _SAMPLE_EVERY / seconds))
            times = seconds, waits[True], timed.data_on_host, waits[False]
            self._samples.append(
                Sample(timed.number, weight, *times, timed.sent, timed.is_in_doubt)
            )

    def _begin_wait(self, timed: _TimedStep, is_data: bool) -> None:
        timed.depth += 1
        if timed is self.timed and timed.depth == 1:
            timed.is_data.append(is_data)
            self._mark()

    def _end_wait(self, timed: _TimedStep) -> None:
        timed.depth -= 1
        if timed is self.timed and not timed.depth:
            self._mark()

    @contextlib.contextmanager
    def waiting(self) -> Iterator[None]:
        """Times a wait for other ranks. A wait on a side stream does not delay the step."""
        if not (timed := self.timed) or (self._is_on_gpu and runtime.is_aside(torch, self._device)):
            yield
            return
        self._begin_wait(timed, is_data=False)
        try:
            yield
        finally:
            self._end_wait(timed)

    def count(self, size: int) -> None:
        if self.timed:
            self.timed.sent += size

    def _load(self, call: Any, iterator: Any) -> Any:
        if is_dynamo_compiling() or self._is_loading or threading.get_ident() != self._main:
            return call(iterator)
        if timed := self.timed:
            self._workers = loaders.worker_count(iterator)
            self._begin_wait(timed, is_data=True)
            if self._is_on_gpu and self.timed and len(timed.marks) == 2:
                timed.is_in_doubt = not _has_passed(timed.marks[0])
        self._is_loading, began = True, time.perf_counter()
        try:
            return call(iterator)
        finally:
            self._is_loading = False
            self._data += time.perf_counter() - began
            if timed:
                self._end_wait(timed)

    def _prepare_forward(self, call: Any, wrapper: Any, *args: Any, **kwargs: Any) -> Any:
        if not (self.timed and torch.is_grad_enabled()):
            return call(wrapper, *args, **kwargs)
        if wrapper not in self._sizes:
            self._sizes[wrapper] = sum(it.nbytes for it in wrapper.parameters() if it.requires_grad)
        self.count(self._sizes[wrapper] if wrapper.require_backward_grad_sync else 0)
        with self.waiting() if wrapper.will_sync_module_buffers() else contextlib.nullcontext():
            return call(wrapper, *args, **kwargs)

    def _backward(self, run: Any, losses: Any, *args: Any, **kwargs: Any) -> Any:
        if not (timed := self.timed) or timed.depth or torch.compiler.is_compiling():
            return run(losses, *args, **kwargs)
        begin = functools.partial(self._begin_wait, timed, is_data=False)
        with contextlib.ExitStack() as hooks:
            is_seen = hooks.enter_context(autograd.before_waiting_for_gradients(losses, begin))
            if is_seen and self._waits_for_buckets:
                end = functools.partial(self._end_wait, timed)
                hooks.enter_context(autograd.around_each_gradient(losses[0], begin, end))
            try:
                return run(losses, *args, **kwargs)
            finally:
                if timed.depth:
                    self._end_wait(timed)


def _seconds_of_cpu(has_workers: object) -> float:
    """Those of this process, of its children that have ended, and of its living workers."""
    spent = sum(os.times()[:4])
    for each in psutil.Process().children() if has_workers else ():
        with contextlib.suppress(psutil.Error):
            spent += sum(each.cpu_times()[:2])
    return spent


def _has_passed(event: Any) -> bool:
    with contextlib.suppress(RuntimeError):
        return bool(event.query())
    return False
