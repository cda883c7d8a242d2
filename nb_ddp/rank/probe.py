"""Answers the kernel's probes from a side thread, whatever the main thread is blocked in."""

import os
import signal
import sys
import threading
import time
from collections.abc import Callable
from types import FrameType

import torch
import torch.distributed as dist

from nb_ddp import system
from nb_ddp.protocol import Operation, Snapshot, Traffic, Wait
from nb_ddp.rank import ledger as ledger_module
from nb_ddp.rank import stacks
from nb_ddp.rank.ledger import Ledger
from nb_ddp.state.local_modules import is_users_file

_TORCH = os.path.dirname(torch.__file__)
_DISTRIBUTED = os.path.join(_TORCH, "distributed")
# A thread that sleeps with one of these on top is waiting for other ranks.
_WAITING_PLACES = (
    ledger_module.__file__,
    _DISTRIBUTED,
    *(os.path.join(_TORCH, part) for part in ("nn/parallel", "autograd", "futures", "_ops.py")),
    *(os.path.join(_TORCH, part) for part in ("cuda", "accelerator", "_inductor")),
)
_COMMUNICATING_WORDS = frozenset(
    {"barrier", "broadcast", "all_reduce", "all_gather", "all_gather_object", "reduce", "gather"}
    | {"scatter", "all_to_all", "send", "recv", "isend", "irecv", "backward"}
    | {name for name in dir(dist) if name.endswith(("_tensor", "_single", "_object_list"))}
)
_ASLEEP_BELOW = 0.05


class Prober:
    def __init__(self, ledger: Ledger, uses_nccl: bool) -> None:
        self._ledger = ledger
        self._uses_nccl = uses_nccl
        self._main = threading.main_thread().ident or 0
        self._cpu_time = system.main_thread_clock()
        self._last: tuple[object, float, float] = (None, 0.0, 0.0)

    def traffic(self) -> Traffic:
        traffic = self._ledger.traffic()
        # Holding our own frame would make a cycle, and keep the cell's local variables alive.
        own = (self._main, threading.get_ident())
        others = [frame for ident, frame in sys._current_frames().items() if ident not in own]
        traffic.has_talker = any(
            _may_talk(frame) for top in others for frame in stacks.outward(top)
        )
        return traffic

    def snapshot(
        self, asked_at: float, is_done: bool, own_handler: Callable[..., object], passes: int
    ) -> Snapshot:
        top = sys._current_frames()[self._main]
        traffic = self.traffic()
        recorded: list[Operation] = []
        waits: list[Wait] = []
        if self._is_blocked(top, traffic):
            current = self._ledger.current
            recorded, waits = self._ledger.unfinished(traffic)
            # NCCL runs calls in order, so an older one may be what holds up the current one.
            if current and not (self._uses_nccl and waits):
                waits = [current]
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
        )

    def _is_blocked(self, top: FrameType, traffic: Traffic) -> bool:
        """Whether the main thread has sat in one waiting call since the last probe."""
        place = (id(top), top.f_lasti, traffic.counters)
        now, cpu = time.monotonic(), self._cpu_time()
        last_place, last_time, last_cpu = self._last
        self._last = (place, now, cpu)
        if place != last_place:
            return False
        is_asleep = cpu - last_cpu < _ASLEEP_BELOW * (now - last_time)
        is_in_wait = top.f_code.co_filename.startswith(_WAITING_PLACES)
        if self._uses_nccl:
            # Waiting for the GPU is a busy loop, and any line that reads a tensor can do it.
            return is_in_wait or not is_asleep
        return is_in_wait and is_asleep

    def _handles_interrupt(self) -> bool:
        handled = sys._current_exceptions().get(self._main)
        error = handled[1] if isinstance(handled, tuple) else handled
        for _ in range(10):
            if error is None or isinstance(error, KeyboardInterrupt):
                return error is not None
            error = error.__context__
        return False


def _may_talk(frame: FrameType) -> bool:
    code = frame.f_code
    if is_users_file(code.co_filename):
        return not _COMMUNICATING_WORDS.isdisjoint(code.co_names)
    return code.co_filename.startswith(os.path.join(_DISTRIBUTED, "checkpoint"))
