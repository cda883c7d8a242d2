"""Lets the kernel and the ranks take turns on a GPU that both have models on.

The kernel's models wait on the host while a cell runs. If they then do not fit beside the ranks',
those wait on the host until the next request for them.
"""

import contextlib
import sys
import time
from collections.abc import Iterator
from typing import Any

from nb_ddp.base import interrupts, text
from nb_ddp.compat.accelerators import runtime
from nb_ddp.compat.parking import Parking
from nb_ddp.errors import StateError
from nb_ddp.model import protocol
from nb_ddp.model.layout import Layout
from nb_ddp.pool.exchange import Exchange

_WORTH_MOVING, _SPARE = 0.1, 0.05
"""As shares of a card: what the kernel must hold, and what stays free when it takes that back."""
_FOR_WORK = 0.25
_RELEASE_MAY_TAKE = 5.0
"""A rank that was killed frees its memory a moment later."""


class Room:
    def __init__(self) -> None:
        self._parking = Parking(keeps_usable=True)
        self._exchange: Exchange | None = None
        self._are_ranks_parked = False

    @property
    def is_made(self) -> bool:
        return bool(self._parking)

    def follow(self, exchange: Exchange) -> None:
        self._are_ranks_parked &= bool(self._exchange and self._exchange.pool is exchange.pool)
        self._exchange, exchange.before_request = exchange, self._before_request

    def _before_request(self, message: protocol.Message) -> None:
        if self._are_ranks_parked and not isinstance(message, protocol.NEED_NO_GPU):
            self._are_ranks_parked = False
            self.make()

    def require_both_to_fit(self) -> None:
        """The kernel goes on beside a run in the background, and so keeps its models."""
        if self._are_ranks_parked and self._exchange and _crowded(self._exchange.pool.layout):
            raise StateError(
                "the kernel's models and the ranks' do not fit on the GPU together, so this cell "
                "cannot run in the background. Move the kernel's with `.cpu()` and "
                "`torch.cuda.empty_cache()`, or run it in the foreground. The cell has not run."
            )

    def make(self) -> None:
        assert self._exchange
        if gpus := _crowded(self._exchange.pool.layout):
            with interrupts.delayed(), self._exchange.record.doing("making room on the GPU"):
                self._parking.park(gpus, self._exchange.redraw)

    @contextlib.contextmanager
    def lent_back(self) -> Iterator[None]:
        was_made = self.is_made
        self.take_back()
        yield
        if was_made:
            self.make()

    def could_hold(self, size: int) -> bool:
        """Whether so many bytes would leave a good part of an empty card free."""
        gpus = self._exchange.pool.layout.gpus if self._exchange else ()
        return all(size < (1 - _FOR_WORK) * each.card.memory for each in gpus if each.card)

    def for_results(self, size: int, is_for_gpu: bool) -> Any:
        """Puts the kernel's models back. Returns the GPU for new tensors, if they get one."""
        self.take_back(size)
        layout = self._exchange.pool.layout if self._exchange and is_for_gpu else None
        if layout is None or layout.hosts or not layout.gpus:
            return None
        torch = sys.modules["torch"]
        if not (runtime.is_started(torch) or any(not each.index for each in layout.gpus)):
            return None
        try:
            gpu = runtime.current_device(torch)
            self._ask_ranks(gpu.index, size)
            return gpu if runtime.memory(torch, gpu)[0] > size else None
        except RuntimeError:  # the card admits one process
            return None

    def _ask_ranks(self, index: int, size: int) -> None:
        assert self._exchange
        exchange, pool = self._exchange, self._exchange.pool
        free, total, *_ = runtime.memory(sys.modules["torch"], index)
        if free < (need := size + int(_SPARE * total)) and not pool.is_stopped:
            ranks = [it for it in pool.living if pool.layout.gpus[it].index == index]
            with exchange.counting_interrupts():
                replies = exchange.ask(ranks, protocol.MakeRoom(need), protocol.MadeRoom)
            self._are_ranks_parked |= any(each.is_parked for each in replies.values())

    def take_back(self, more: int = 0) -> None:
        """Puts the kernel's models back, and leaves room for `more` bytes of results."""
        if not (self._parking and self._exchange):
            return
        torch, pool = sys.modules["torch"], self._exchange.pool
        due = time.monotonic() + _RELEASE_MAY_TAKE
        for index, size in self._parking.sizes().items():
            self._ask_ranks(index, size + more)
            while runtime.memory(torch, index)[0] < size and time.monotonic() < due:
                time.sleep(0.05)
        try:
            with interrupts.delayed(), self._exchange.record.doing("putting your models back"):
                self._parking.bring_back(self._exchange.redraw)
        except torch.OutOfMemoryError:
            pool.retired_because = "the kernel's models found no room on the GPU"
            raise StateError(
                f"the GPU has no room for {text.size(sum(self._parking.sizes().values()))} of the "
                "kernel's models, which had made room for the cell. They are on the CPU, and go "
                "back before the next %%ddp cell. Another program may have taken the memory."
            ) from None


def _crowded(layout: Layout) -> set[int]:
    """The pool's GPUs of which the kernel holds a good part."""
    torch = sys.modules.get("torch")
    gpus = () if layout.hosts else layout.gpus
    return {
        each.index
        for each in gpus
        if (held := runtime.reserved_on(torch, each.index))
        if held >= _WORTH_MOVING * runtime.memory(torch, each.index)[1]
    }
