"""Answers the kernel's probes from a side thread, whatever the main thread is blocked in."""

import _thread
import itertools
import linecache
import os
import re
import signal
import sys
import sysconfig
import threading
import time
from collections.abc import Callable
from types import FrameType

import torch

from nb_ddp.base import collector, system
from nb_ddp.model.protocol import Operation, Snapshot, Traffic, Wait
from nb_ddp.rank import stacks
from nb_ddp.rank.collectives import recorder
from nb_ddp.rank.collectives import tracker as tracker_module
from nb_ddp.rank.collectives.tracker import Tracker

_TORCH = os.path.dirname(torch.__file__)
_DISTRIBUTED = os.path.join(_TORCH, "distributed")
# A thread that sleeps with one of these on top is waiting for other ranks.
_WAITING_PLACES = (
    tracker_module.__file__,
    _DISTRIBUTED,
    *(os.path.join(_TORCH, part) for part in ("nn/parallel", "autograd", "futures", "_ops.py")),
    *(os.path.join(_TORCH, part) for part in ("cuda", "accelerator", "_inductor")),
)
_ASLEEP_BELOW = 0.05
_FOR_THE_WHOLE_GPU = tuple(
    os.path.join(_TORCH, package, module)
    for package in ("cuda", "accelerator")
    for module in ("__init__.py", "memory.py")
)
_STANDARD_LIBRARY = sysconfig.get_path("stdlib")
_IDLE_CALL = re.compile(r"[\w.]*\b(sleep|input|acquire|system)\(")
_PULSE = signal.SIGURG


class Prober:
    def __init__(self, tracker: Tracker) -> None:
        self._tracker = tracker
        self._streams = tracker.streams
        self._main = threading.main_thread().ident or 0
        self._cpu_time = system.main_thread_clock()
        self._last: tuple[object, float, float] = (None, 0.0, 0.0)
        self._last_counters: object = None
        self._last_running: list[Wait] = []
        self._recorded: tuple[object, list[Operation]] = (None, [])
        self._unheard: dict[int, object] = {}
        self._hear = self._unheard.pop  # a handler in C, which `torch.compile` does not look at
        if self._streams:
            signal.signal(_PULSE, self._hear)

    def traffic(self) -> Traffic:
        return self._look_at_threads(None)[0]

    def _look_at_threads(self, top: FrameType | None) -> tuple[Traffic, list[Wait | None]]:
        # The threads first: one that calls and ends in between must show in the counts.
        others, traffic = self._tracker.threads.look(top), self._tracker.traffic()
        traffic.has_threads, traffic.has_talker = others.exist, others.may_talk
        return traffic, others.calls

    def snapshot(
        self, asked_at: float, is_done: bool, own_handler: Callable[..., object], passes: int
    ) -> Snapshot:
        top = stacks.tops()[self._main]
        traffic, calls = self._look_at_threads(None if is_done else top)
        recorded: list[Operation] = []
        waits: list[Wait] = []
        running: list[Wait] = []
        if self._streams:
            recorded, waits, running = self._look_at_gpu(top, traffic, is_done)
        elif all(self._observe(top, traffic)) and _is_in_wait(top):
            recorded, waits = self._tracker.unfinished(traffic)
            waits = [current] if (current := self._tracker.current) else waits
        if calls:
            recorded, waits = self._through_threads(calls, traffic, recorded, running)
        traffic.has_talker |= self._tracker.will_time_out(waits)
        handler = signal.getsignal(signal.SIGINT)
        has_handler = callable(handler) and handler not in (own_handler, signal.default_int_handler)
        code = getattr(handler, "__code__", None) if has_handler else None
        is_handling = any(frame.f_code is code for frame in stacks.outward(top))
        return Snapshot(
            asked_at=asked_at,
            stack=stacks.of_frame(top),
            traffic=traffic,
            waits=waits,
            recorded=recorded,
            is_done=is_done,
            is_handling=not is_done and (is_handling or self._handles_interrupt()),
            has_handler=has_handler,
            backward_passes=passes,
            running=running,
        )

    def _through_threads(
        self,
        calls: list[Wait | None],
        traffic: Traffic,
        on_gpu: list[Operation],
        running: list[Wait],
    ) -> tuple[list[Operation], list[Wait]]:
        """The record, and what the threads wait for that the main thread waits for."""
        recorded, unfinished = self._tracker.unfinished(traffic)
        waits = unfinished if None in calls else []
        for call in filter(None, calls):
            # A kernel counts once it has started.
            started = [it for it in running if (it.counter, it.goal) == (call.counter, call.goal)]
            waits = waits + (started if call.is_on_gpu else [call])
        return on_gpu + recorded, waits

    def _observe(self, top: FrameType, traffic: Traffic) -> tuple[bool, bool]:
        """Whether the thread is where it was at the last probe, and whether it slept since."""
        place = (id(top), top.f_lasti, traffic.counters)
        now, cpu = time.monotonic(), self._cpu_time()
        last_place, last_time, last_cpu = self._last
        self._last = (place, now, cpu)
        return place == last_place, cpu - last_cpu < _ASLEEP_BELOW * (now - last_time)

    def _look_at_gpu(
        self, top: FrameType, traffic: Traffic, is_done: bool
    ) -> tuple[list[Operation], list[Wait], list[Wait]]:
        """The record, what the main thread waits for, and what runs on the GPU."""
        assert self._streams
        top = next((f for f in stacks.tops().values() if _is_autograds(f)), top)
        has_stayed, is_asleep = self._observe(top, traffic)
        is_in_one_call = self._ran_no_python() and has_stayed
        counters, self._last_counters = self._last_counters, traffic.counters
        if counters != traffic.counters:
            return [], [], []
        kernels = self._streams.running(traffic, is_done)
        running = [wait for wait, _ in kernels or ()]
        recorded = self._record_of_nccl(traffic, running)
        current, waits = self._tracker.current, []
        if current and not current.is_on_gpu:
            return recorded + self._tracker.unfinished(traffic)[0], [current], running
        file = top.f_code.co_filename
        if is_done or (is_in_one_call and _waits_for_whole_gpu(top)):
            waits = list(running)
        elif is_in_one_call and not _is_idle(top):
            # Any line can wait for the GPU: to read a tensor, or for room in the launch queue.
            waits = [wait for wait, is_awaited in kernels or () if is_awaited]
            if current and kernels is None:  # NCCL is connecting
                waits = [current]
            elif is_asleep and _is_in_wait(top) and "cuda" not in file.removeprefix(_TORCH):
                on_cpu, unfinished = self._tracker.unfinished(traffic)
                recorded, waits = recorded + on_cpu, waits + unfinished
        return recorded, waits, running

    def _ran_no_python(self) -> bool:
        """Since the last probe. Only running Python makes the main thread handle a signal."""
        if signal.getsignal(_PULSE) is not self._hear:
            return True
        is_unheard = _PULSE in self._unheard
        self._unheard[_PULSE] = None
        _thread.interrupt_main(_PULSE)  # no real signal, so it breaks off no system call
        return is_unheard

    def _record_of_nccl(self, traffic: Traffic, running: list[Wait]) -> list[Operation]:
        """The whole record is slow to read, so only once a kernel has run for two probes."""
        assert self._streams
        earlier, self._last_running = self._last_running, running
        moment = self._tracker.formed_at, traffic.counters  # a recovery starts the counts again
        if self._recorded[0] != moment:
            if not {(w.counter, w.goal) for w in earlier} & {(w.counter, w.goal) for w in running}:
                return []
            with self._streams.queries:
                entries = recorder.nccl(False) if self._streams.captured is None else []
            numbered = self._streams.numbered([e for e in entries if not e["is_p2p"]], traffic)
            self._recorded = (moment, [operation for _, operation in numbered])
        return self._recorded[1]

    def _handles_interrupt(self) -> bool:
        handled = collector.without(sys._current_exceptions).get(self._main)
        error = handled[1] if isinstance(handled, tuple) else handled
        for _ in range(10):
            if error is None or isinstance(error, KeyboardInterrupt):
                return error is not None
            error = error.__context__
        return False


def _is_in_wait(top: FrameType) -> bool:
    return top.f_code.co_filename.startswith(_WAITING_PLACES)


def _waits_for_whole_gpu(top: FrameType) -> bool:
    code = top.f_code
    return code.co_filename in _FOR_THE_WHOLE_GPU and code.co_name in ("synchronize", "empty_cache")


def _is_idle(top: FrameType) -> bool:
    """Whether the call is plainly no wait for the GPU, which may spin or sleep."""
    code = top.f_code
    if code.co_filename.startswith(_STANDARD_LIBRARY) and "-packages" not in code.co_filename:
        return True
    line, _, column, _ = next(itertools.islice(code.co_positions(), top.f_lasti // 2, None))
    source = linecache.getline(code.co_filename, line or 0).encode()[column:]
    return bool(_IDLE_CALL.match(source.decode(errors="replace")))


def _is_autograds(top: FrameType) -> bool:
    """Whether this is the thread that runs a GPU's backward pass, which Python did not start."""
    *_, bottom = stacks.outward(top)
    return bottom.f_code.co_name not in ("_bootstrap", "_run_module_as_main")
