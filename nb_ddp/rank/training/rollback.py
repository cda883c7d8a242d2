"""Takes back the optimizer steps that an abort lets run on gradients that were never reduced.

A GPU collective returns at once, and the host queues the optimizer's kernels behind it. While the
collective is stuck, the GPU's memory still holds the last whole step. So before any rank aborts,
each copies that out on a stream of its own, and afterwards puts it back.

The host's side of a step (counts, learning rates, schedulers) is noted as the step begins. One note
for each optimizer is enough, since a step first waits until the GPU has finished the one before.
"""

import threading
import time
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch

from nb_ddp.base import system
from nb_ddp.base.threads import in_background
from nb_ddp.compat import training
from nb_ddp.model.protocol import Progress

# torch deals out each priority's 32 streams in turn, and NCCL and FSDP use priorities 0 and -1.
_OWN_PRIORITY = -3
_COPY_MAY_TAKE = 5.0
_UPDATE_MAY_TAKE = 0.5
_STILL_FOR = 0.1
_SLOWEST_COPY = 1 << 29  # bytes a second


class Table:
    """A parameter group, or one parameter's optimizer state, as a step found it."""

    def __init__(self, entries: dict[str, Any]) -> None:
        self.entries = entries
        self._plain: dict[str, Any] = {}
        self._numbers: dict[str, Any] = {}
        self.tensors: dict[str, int] = {}
        """By id, since a reference would double the state of an optimizer that makes new ones."""
        for key, value in entries.items():
            if not isinstance(value, torch.Tensor):
                self._plain[key] = value
            elif value.is_cpu and value.ndim == 0:
                self._numbers[key] = value.item()
            else:
                self.tensors[key] = id(value)

    @property
    def can_go_back(self) -> bool:
        now = self.entries
        return all(id(now.get(k)) == was and not now[k].is_cpu for k, was in self.tensors.items())

    def go_back(self) -> None:
        for key in self.entries.keys() - {*self._plain, *self._numbers, *self.tensors}:
            del self.entries[key]
        self.entries.update(self._plain)
        for key, number in self._numbers.items():
            self.entries[key].fill_(number)


@dataclass
class QueuedStep:
    """It must not lead to its optimizer, which the cell may want to free."""

    progress: Progress
    tables: list[Table]
    began: Any
    """An event ahead of the step's kernels. `ended` is behind them."""
    ended: Any = None
    schedulers: weakref.WeakKeyDictionary[Any, dict[str, Any]] = field(
        default_factory=weakref.WeakKeyDictionary
    )

    def go_back(self, optimizer: Any) -> None:
        known = {id(table.entries) for table in self.tables}
        for parameter in [p for p, entries in optimizer.state.items() if id(entries) not in known]:
            del optimizer.state[parameter]
        for table in self.tables:
            table.go_back()
        for scheduler, attributes in self.schedulers.items():
            vars(scheduler).update(attributes)


Place = tuple[dict[Any, Any], Any]
"""A dict and a key. A framework that tears down puts other tensors there, on the CPU."""


@dataclass
class Saved:
    steps: dict[Any, QueuedStep] = field(default_factory=dict)
    """By optimizer: those that had not begun."""
    values: list[tuple[Place, torch.Tensor]] = field(default_factory=list)
    damaged: list[Any] = field(default_factory=list)
    """Optimizers whose step cannot be taken back."""

    @property
    def progress(self) -> Progress | None:
        earlier = (step.progress for step in self.steps.values())
        return min(earlier, key=lambda each: each.steps, default=None)


class Rollback:
    def __init__(self, device: torch.device, ranks_here: int) -> None:
        self._device = device
        self._gpu = torch.get_device_module(device)
        self._stream = self._gpu.Stream(device, priority=_OWN_PRIORITY)
        self._ranks_here = ranks_here
        self._has_captured = False
        self.begin_cell()

    def begin_cell(self) -> None:
        self._queued: weakref.WeakKeyDictionary[Any, QueuedStep] = weakref.WeakKeyDictionary()
        self._newest: Any = None
        self._saving: threading.Event | None = None
        """There once saving has begun, and set when it has ended."""
        self._saved: Saved | None = None

    def await_last_step(self, optimizer: Any) -> None:
        """A forward and a backward pass are queued behind that step, so the GPU stays busy."""
        last = self._queued.get(optimizer)
        if last and last.ended and not self._gpu.is_current_stream_capturing():
            last.ended.synchronize()

    def before_step(self, optimizer: Any, progress: Progress) -> None:
        if self._saving:  # gradients cannot be trusted from here on
            raise KeyboardInterrupt
        if self._gpu.is_current_stream_capturing():
            self._has_captured = True
        elif _is_on_gpu(optimizer):
            self._newest = self._gpu.current_stream().record_event()
            self._queued[optimizer] = QueuedStep(progress, _tables(optimizer), self._newest)
        if self._saving:  # it began just now, and may have missed this step
            raise KeyboardInterrupt

    def after_step(self, optimizer: Any) -> None:
        if (step := self._queued.get(optimizer)) and step.ended is None:
            step.ended = self._gpu.current_stream().record_event()

    def before_scheduling(self, scheduler: Any) -> None:
        step = self._queued.get(scheduler.optimizer)
        if step and scheduler not in step.schedulers:
            links = ("optimizer", "_schedulers")
            step.schedulers[scheduler] = {
                k: v for k, v in vars(scheduler).items() if k not in links
            }

    def begin_saving(self, models: list[Any], then: Callable[[], None]) -> None:
        """From the listener's thread. `models` are the replicas that this cell has trained."""
        self._saving = has_ended = threading.Event()

        def save() -> None:
            try:
                self._gpu.set_device(self._device)
                self._saved = self._save(models)
            except RuntimeError:  # the GPU has failed
                self._saved = Saved(damaged=list(self._queued))
            finally:
                has_ended.set()
                then()

        in_background(save)

    def _save(self, models: list[Any]) -> Saved:
        queued = dict(self._queued)
        waiting = {optimizer: step for optimizer, step in queued.items() if not step.began.query()}
        # An optimizer that communicates can be stuck in the middle of its step.
        halfway = [
            optimizer
            for optimizer, step in queued.items()
            if optimizer not in waiting and step.ended and not _finishes(step.ended)
        ]
        if not waiting and self._gpu.default_stream(self._device).query():
            return Saved(damaged=halfway)
        # No hook sees the steps of a graph's replay or of compiled code. Their state is on the GPU.
        is_blind = self._has_captured or self._newest is None
        at_risk = {*waiting, *(filter(_is_on_gpu, training.all_optimizers()) if is_blind else ())}
        has_steps = is_blind or not self._newest.query()
        values = self._copy_out(_places(at_risk, models, has_steps))
        if any(step.began.query() for step in waiting.values()):
            return self._save(models)  # that step had good gradients, and may have torn the copy
        if is_blind and values:
            if (is_still := self._stands_still(values)) is False:
                return self._save(models)  # the GPU is still working through good steps
            values = values if is_still else None
        if values is None or not all(t.can_go_back for s in waiting.values() for t in s.tables):
            return Saved(damaged=[*at_risk, *halfway])
        return Saved(waiting, values, halfway)

    def _stands_still(self, values: list[tuple[Place, torch.Tensor]]) -> bool | None:
        """None if a second copy could not be made."""
        time.sleep(_STILL_FOR)
        for place, earlier in values:  # one at a time, since the host may have no room for two
            if not (again := self._copy_out(iter([place]))):
                return None
            if not again[0][1].isclose(earlier, rtol=0, atol=0, equal_nan=True).all():
                return False
        return True

    def _copy_out(self, places: Iterator[Place]) -> list[tuple[Place, torch.Tensor]] | None:
        found = {id(value): place for place in places if torch.is_tensor(value := _at(place))}
        on_gpu = [(place, it) for place in found.values() if not (it := _local(place)).is_cpu]
        size = sum(value.nbytes for _, value in on_gpu)
        if size > system.free_memory() // (2 * self._ranks_here):
            return None
        copies: list[tuple[Place, torch.Tensor]] = []

        def copy() -> None:
            with self._gpu.stream(self._stream):
                copies.extend((place, value.cpu()) for place, value in on_gpu)

        # The driver may hold up any call while another thread is blocked in it.
        in_background(copy).join(_COPY_MAY_TAKE + size / _SLOWEST_COPY)
        return copies if len(copies) == len(on_gpu) else None

    def restore(self) -> Saved:
        """From the main thread, once nothing holds the GPU up any more."""
        if self._saving:
            self._saving.wait()
        saved, self._saved = self._saved or Saved(), None
        try:
            if saved.values:
                self._gpu.synchronize(self._device)
            with torch.inference_mode():
                for place, value in saved.values:
                    _local(place).copy_(value)
                for optimizer, step in saved.steps.items():
                    step.go_back(optimizer)
        except (RuntimeError, AttributeError, KeyError):  # the GPU, or the user's own handler
            return Saved(damaged=[*saved.damaged, *saved.steps])
        return saved


def _is_on_gpu(optimizer: Any) -> bool:
    return any(not p.is_cpu for group in optimizer.param_groups for p in group["params"])


def _tables(optimizer: Any) -> list[Table]:
    return [Table(entries) for entries in (*optimizer.param_groups, *optimizer.state.values())]


def _finishes(event: Any) -> bool:
    deadline = time.monotonic() + _UPDATE_MAY_TAKE
    while not (is_done := bool(event.query())) and time.monotonic() < deadline:
        time.sleep(0.002)
    return is_done


def _places(optimizers: set[Any], models: list[Any], with_weights: bool) -> Iterator[Place]:
    for optimizer in optimizers:
        yield from (({None: p}, None) for group in optimizer.param_groups for p in group["params"])
        for entries in (*optimizer.param_groups, *list(optimizer.state.values())):
            yield from ((entries, key) for key in list(entries))
    for model in models:
        yield from (
            ({None: p}, None) for p in model.parameters() if with_weights and p.requires_grad
        )
        yield from ((each._buffers, key) for each in model.modules() for key in each._buffers)


def _at(place: Place) -> Any:
    return place[0].get(place[1])


def _local(place: Place) -> Any:
    """A DTensor's shard, without the operations that would look at the other ranks."""
    tensor = _at(place)
    return getattr(tensor, "_local_tensor", tensor).detach()
