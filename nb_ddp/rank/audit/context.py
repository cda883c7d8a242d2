"""What the audits of one cell share, and the notes that are on their way to the kernel."""

from collections import defaultdict, deque
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import torch

from nb_ddp.base.threads import reporting
from nb_ddp.compat.accelerators import runtime
from nb_ddp.compat.internals.autograd import is_in_backward, may_use_tensors
from nb_ddp.model.notes import Peers


def is_sampled(number: int) -> bool:
    """Steps 1, 2, 4, 8 and so on are enough to find a fault, and cost nothing in a long run."""
    return number & (number - 1) == 0


class _Waiting(NamedTuple):
    """A note whose numbers a GPU has yet to compute."""

    values: list[Any]
    copies: list[tuple[list[int], torch.Tensor]]
    events: list[Any]
    make: Callable[[list[Any]], object]


class AuditContext:
    def __init__(self, checks: frozenset[str], report: Callable[[str], object]) -> None:
        self.checks = checks
        self.passes = 0
        """Forward passes through a DDP wrapper, with gradients."""
        self.steps = 0
        self.is_unsynced = self.has_late_no_sync = False
        self.is_joining = False
        self.has_evaluated = False
        self.has_loader = False
        self.has_sharded_loader = False
        self.peers: Peers = ()
        self.exchanges: set[str] = set()
        self.averaged: set[int] = set()
        """The sizes of the tensors that were all-reduced by hand."""
        self.is_aborted = False
        self.waiting: deque[_Waiting] = deque()
        self._ready: deque[object] = deque()
        self._report = report

    def guard(self) -> AbstractContextManager[None]:
        """A fault of an audit must not end the training."""
        return reporting("audit", self._give_up)

    def _give_up(self, words: str) -> None:
        if self.checks and not self.is_aborted:
            self._report(f"{words}. The rest of this cell is not checked.")
        self.checks = frozenset()

    def note(self, note: object) -> None:
        self._ready.append(note)

    def note_later(self, values: list[Any], make: Callable[[list[Any]], object]) -> None:
        """Calls `make` with each tensor replaced by its number, once the GPU has computed them."""
        places: dict[torch.device, list[int]] = defaultdict(list)
        for place, value in enumerate(values):
            if isinstance(value, torch.Tensor):
                places[value.device].append(place)
        copies, events = [], []
        for device, where in places.items():
            numbers = torch.stack([values[place] for place in where])
            copies.append((where, numbers.to("cpu", non_blocking=True)))
            if runtime.is_on_gpu(numbers):
                events.append(runtime.mark(torch, device))
        rest = [None if isinstance(value, torch.Tensor) else value for value in values]
        self.waiting.append(_Waiting(rest, copies, events, make))
        if not is_in_backward():
            self.settle()

    def settle(self) -> None:
        """Makes the notes that are ready, on the main thread. After an abort they are dropped."""
        while self.waiting and may_use_tensors():
            if not all(event.query() for event in self.waiting[0].events):
                return
            values, copies, _, make = self.waiting.popleft()
            for places, numbers in copies:
                for place, number in zip(places, numbers.tolist(), strict=True):
                    values[place] = number
            if not self.is_aborted:
                self.note(make(values))

    def drain(self) -> list[object]:
        """Safe to call from any thread."""
        notes = []
        try:
            while True:
                notes.append(self._ready.popleft())
        except IndexError:
            return notes
