"""Answers the kernel's probes from a side thread, whatever the main thread is blocked in."""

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
from nb_ddp.compat.internals import autograd, recorder
from nb_ddp.model.protocol import Probe, Snapshot
from nb_ddp.model.traffic import Operation, Traffic, Wait
from nb_ddp.rank import stacks
from nb_ddp.rank.collectives import tracker as tracker_module
from nb_ddp.rank.collectives.kernels import Kernels, Unfinished
from nb_ddp.rank.collectives.tracker import Tracker

_TORCH = os.path.dirname(torch.__file__)
_WAITING_PLACES = (
    tracker_module.__file__,
    *(os.path.join(_TORCH, part) for part in autograd.WAITING_PARTS),
)
_ASLEEP_BELOW = 0.05
_FOR_THE_WHOLE_GPU = tuple(
    os.path.join(_TORCH, package, module)
    for package in ("cuda", "accelerator")
    for module in ("__init__.py", "memory.py")
)
_STANDARD_LIBRARY = sysconfig.get_path("stdlib")
_IDLE_CALL = re.compile(r"[\w.]*\b(sleep|input|acquire|system)\(")


class Prober:
    def __init__(self, tracker: Tracker) -> None:
        self._tracker = tracker
        self._kernels = Kernels(tracker.streams) if tracker.streams else None
        self._main = threading.main_thread().ident or 0
        self._cpu_time = system.main_thread_clock()
        self._last: tuple[object, float, float] = (None, 0.0, 0.0)
        self._last_counters: object = None
        stacks.accept_frames()

    def traffic(self) -> Traffic:
        return self._look_at_threads(None)[0]

    def _look_at_threads(self, top: FrameType | None) -> tuple[Traffic, list[Wait | None]]:
        # Read the threads first, so that one that makes a call and ends meanwhile shows in the
        # counts.
        others, traffic = self._tracker.threads.look(top), self._tracker.traffic()
        traffic.has_threads, traffic.has_talker = others.exist, others.may_talk
        return traffic, others.calls

    def snapshot(
        self, probe: Probe, is_done: bool, own_handler: Callable[..., object], passes: int
    ) -> Snapshot:
        top = stacks.of_main_thread()
        traffic, calls = self._look_at_threads(None if is_done else top)
        recorded: list[Operation] = []
        waits: list[Wait] = []
        on_gpu = Unfinished()
        if self._kernels:
            active = next((f for f in stacks.tops().values() if _is_autograds(f)), top)
            has_stayed, is_asleep = self._observe(active, traffic)
            is_in_one_call = stacks.has_run_no_python() and has_stayed
            is_working = is_in_one_call and traffic.is_counted and not _is_idle(active)
            counters, self._last_counters = self._last_counters, traffic.counters
            is_at_the_store = (current := self._tracker.current) and not current.is_on_gpu
            is_still = is_done or is_in_one_call or is_at_the_store
            if traffic.is_counted and counters == traffic.counters and is_still:
                on_gpu = self._kernels.look(traffic, is_done)
                recorded, waits = self._waits_on_gpu(active, traffic, on_gpu, is_done, is_asleep)
        else:
            has_stayed, is_asleep = self._observe(top, traffic)
            is_in_one_call = probe.is_stopping and stacks.has_run_no_python()
            is_working = is_in_one_call and not is_asleep
            if traffic.is_counted and has_stayed and is_asleep and _is_in_wait(top):
                recorded, waits = self._tracker.unfinished(traffic)
                waits = [current] if (current := self._tracker.current) else waits
        if calls and traffic.is_counted:
            recorded, waits = self._through_threads(calls, traffic, recorded, on_gpu.running)
        traffic.has_talker |= self._tracker.will_time_out(waits)
        handler = signal.getsignal(signal.SIGINT)
        has_handler = callable(handler) and handler not in (own_handler, signal.default_int_handler)
        code = getattr(handler, "__code__", None) if has_handler else None
        is_handling = any(frame.f_code is code for frame in stacks.outward(top))
        return Snapshot(
            asked_at=probe.asked_at,
            stack=stacks.of_frame(top),
            traffic=traffic,
            waits=waits,
            recorded=recorded,
            is_done=is_done,
            is_handling=not is_done and (is_handling or self._handles_interrupt()),
            has_handler=has_handler,
            backward_passes=passes,
            running=on_gpu.running,
            is_working=is_working and all(each.is_on_gpu for each in waits),
            seconds_in_nccl=on_gpu.seconds,
            has_lost_its_link=on_gpu.has_failed,
        )

    def _through_threads(
        self,
        calls: list[Wait | None],
        traffic: Traffic,
        on_gpu: list[Operation],
        running: list[Wait],
    ) -> tuple[list[Operation], list[Wait]]:
        """The recorded operations, and the waits of the threads that the main thread waits for."""
        recorded, unfinished = self._tracker.unfinished(traffic)
        waits = unfinished if None in calls else []
        for call in filter(None, calls):
            # A call on the GPU counts as a wait only once its kernel has started.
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

    def _waits_on_gpu(
        self, top: FrameType, traffic: Traffic, on_gpu: Unfinished, is_done: bool, is_asleep: bool
    ) -> tuple[list[Operation], list[Wait]]:
        """The recorded operations, and what the main thread waits for.

        Call this only if the main thread has finished the cell, or is inside one long call.
        """
        current, recorded = self._tracker.current, on_gpu.recorded
        if current and not current.is_on_gpu:
            return recorded + self._tracker.unfinished(traffic)[0], [current]
        if is_done or _waits_for_whole_gpu(top):
            return recorded, on_gpu.running
        if _is_idle(top):
            return recorded, []
        if current and on_gpu.is_idle:  # NCCL is connecting
            return recorded, [current]
        if current:  # the call blocks because the GPU's launch queue is full
            ahead = [it for it in on_gpu.running if it.counter == current.counter]
            return recorded, on_gpu.awaited + ahead
        # Any line can wait for the GPU: to read a tensor, or for room in the launch queue.
        file = top.f_code.co_filename.removeprefix(_TORCH)
        # Without a record of gloo's calls, the last one always looks unfinished, and would hide a
        # wait for the GPU.
        may_be_gloo = recorder.sees_gloo() or not on_gpu.awaited
        if is_asleep and _is_in_wait(top) and "cuda" not in file and may_be_gloo:
            on_cpu, unfinished = self._tracker.unfinished(traffic)
            return recorded + on_cpu, on_gpu.awaited + unfinished
        return recorded, on_gpu.awaited

    def _handles_interrupt(self) -> bool:
        handled = collector.without(sys._current_exceptions).get(self._main)
        error = handled[1] if isinstance(handled, tuple) else handled
        for _ in range(10):
            if error is None or isinstance(error, KeyboardInterrupt):
                return error is not None
            error = error.__context__
        return False


def is_in_torch(top: FrameType) -> bool:
    return _caller_of_mode(top).f_code.co_filename.startswith(_TORCH)


def _caller_of_mode(top: FrameType) -> FrameType:
    """Skips a function mode's frame, which stands between the calling line and its operator."""
    is_mode = top.f_code.co_name == "__torch_function__"
    return (is_mode and top.f_back) or top


def _is_in_wait(top: FrameType) -> bool:
    return _caller_of_mode(top).f_code.co_filename.startswith(_WAITING_PLACES)


def _waits_for_whole_gpu(top: FrameType) -> bool:
    code = top.f_code
    return code.co_filename in _FOR_THE_WHOLE_GPU and code.co_name in ("synchronize", "empty_cache")


def _is_idle(top: FrameType) -> bool:
    """Whether the call is clearly not a wait for the GPU. Such a wait may either spin or sleep."""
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
