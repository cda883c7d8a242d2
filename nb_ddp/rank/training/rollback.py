"""Takes back the optimizer steps that an abort lets run on gradients that were never reduced.

A GPU collective returns at once, and the host queues the optimizer's kernels behind it. While the
collective is stuck, the GPU's memory still holds the last whole step. So before any rank aborts,
each copies that out on a stream of its own, and afterwards puts it back.

The host's side of a step (counts, learning rates, schedulers) is noted as the step begins. One note
for each optimizer is enough, since a step first waits until the GPU has finished the one before.

The copy needs host memory, and a driver that is not locked (see collectives/driver.py). If the
driver is locked, a peer's replica can replace the copy. Where host memory may be short or there is
no replica, a step waits for its own gradients instead, so there is nothing to take back. So does a
step that is followed by the update of a scaler or of a weight average.
"""

import contextlib
import threading
import time
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch

from nb_ddp.base import system
from nb_ddp.compat import training
from nb_ddp.compat.accelerators import runtime
from nb_ddp.compat.internals import modules, tensors
from nb_ddp.model.protocol import Progress
from nb_ddp.rank.collectives.driver import Driver

# torch hands out each priority's 32 streams in turn, so a stream is ours alone only at a priority
# that nothing else uses. NCCL and FSDP use 0 and -1.
_OWN_PRIORITY = -3
_COPY_MAY_TAKE = 5.0
_UPDATE_MAY_TAKE = 0.5
_STILL_FOR = 0.1
_DRIVER_MAY_TAKE = 0.5
_QUEUE_MAY_TAKE = 20.0
_FIRST_STEPS = 2
"""A cell's first steps load their kernels, which locks the driver and waits for the GPU anyway."""
_MEASURE_EVERY = 1.0
_SLOWEST_COPY = 1 << 29  # bytes a second


class Table:
    """A parameter group, or one parameter's optimizer state, as it was when a step began."""

    def __init__(self, entries: dict[str, Any]) -> None:
        self.entries = entries
        self._plain: dict[str, Any] = {}
        self._numbers: dict[str, Any] = {}
        self.tensors: dict[str, int] = {}
        """The tensors' ids.

        References would double the memory of an optimizer that makes new tensors at each step.
        """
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
    """A step that is queued on the GPU.

    It must not keep its optimizer alive: the cell may free it.
    """

    progress: Progress
    tables: list[Table]
    began: Any
    """An event recorded before the step's kernels. `ended` is recorded after them."""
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


Entry = tuple[dict[Any, Any], Any]
"""A tensor's place, as a dict and a key. A framework's teardown puts new CPU tensors there."""


@dataclass
class Saved:
    steps: dict[Any, QueuedStep] = field(default_factory=dict)
    """By optimizer: the queued steps that the GPU had not begun."""
    values: list[tuple[Entry, torch.Tensor]] = field(default_factory=list)
    damaged: list[Any] = field(default_factory=list)
    """Optimizers whose step cannot be taken back."""
    uncopied_at: float | None = None
    """When the copy was given up, which is before any rank's abort."""

    @property
    def progress(self) -> Progress | None:
        earlier = (step.progress for step in self.steps.values())
        return min(earlier, key=lambda each: each.steps, default=None)


@dataclass
class _Risk:
    """What decides whether an optimizer's step may be queued behind a collective."""

    steps: int = 0
    counters: object = None
    fits: bool = False
    measured_at: float = 0


class Rollback:
    def __init__(
        self,
        driver: Driver,
        ranks_here: int,
        is_replicated: Callable[[Any], bool],
        counters: Callable[[], object],
    ) -> None:
        """The value of `counters()` changes when the rank communicates, and is None if unknown."""
        self._driver, self._device = driver, driver.device
        self._gpu = torch.get_device_module(driver.device)
        self._stream = self._gpu.Stream(driver.device, priority=_OWN_PRIORITY)
        self._ranks_here = ranks_here
        self._is_replicated, self._counters = is_replicated, counters
        self._has_captured = False
        self.begin_cell()

    def begin_cell(self) -> None:
        self._queued: weakref.WeakKeyDictionary[Any, QueuedStep] = weakref.WeakKeyDictionary()
        self._risks: weakref.WeakKeyDictionary[Any, _Risk] = weakref.WeakKeyDictionary()
        self._newest: Any = None
        self._saving: threading.Event | None = None
        """None until saving begins. The event is set when saving has ended."""
        self._saved: Saved | None = None

    def await_turn(self, optimizer: Any, has_late_updates: bool) -> None:
        """Waits before a step until the GPU has finished the previous step.

        If the new step could not be taken back, this waits for its gradients instead.
        """
        if self._gpu.is_current_stream_capturing():
            return
        is_alone = torch.distributed.get_world_size() == 1
        if is_alone or (self._may_queue(optimizer) and not has_late_updates):
            self.await_last_step(optimizer)
        else:
            self._gpu.current_stream().synchronize()

    def _may_queue(self, optimizer: Any) -> bool:
        risk = self._risks.setdefault(optimizer, _Risk())
        risk.steps += 1
        if risk.steps <= _FIRST_STEPS:
            return not _is_on_gpu(optimizer)
        if not self._is_replicated(optimizer):
            before, risk.counters = risk.counters, self._counters()
            return before is not None and before == risk.counters
        if time.monotonic() > risk.measured_at + _MEASURE_EVERY:
            size = sum(value.nbytes for _, value in _on_gpu(_places({optimizer}, [], False)))
            risk.fits, risk.measured_at = 2 * size <= self._room(), time.monotonic()
        return risk.fits

    def _room(self) -> int:
        return int(0.9 * system.free_memory() / self._ranks_here)

    def await_last_step(self, optimizer: Any) -> None:
        """Waits for the last step.

        A forward and a backward pass are queued, so the GPU stays busy.
        """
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
        if self._saving:  # saving began just now, and may have missed this step
            raise KeyboardInterrupt

    def after_step(self, optimizer: Any) -> None:
        if (step := self._queued.get(optimizer)) and step.ended is None:
            step.ended = runtime.timed_mark(torch, self._device)

    def before_scheduling(self, scheduler: Any) -> None:
        step = self._queued.get(scheduler.optimizer)
        if step and scheduler not in step.schedulers:
            attributes = vars(scheduler).items()
            step.schedulers[scheduler] = {k: v for k, v in attributes if not _is_link(v)}

    def begin_saving(self, models: list[Any], has_trained: bool, then: Callable[[], None]) -> None:
        """Called from the listener thread. `models` are the replicas that this cell has trained."""
        self._saving = has_ended = threading.Event()

        def save() -> None:
            try:
                saved = self._save(models, time.monotonic() + _QUEUE_MAY_TAKE)
                self._saved = saved or self._without_copy(has_trained)
            except RuntimeError:  # the GPU has failed
                self._saved = Saved(damaged=list(self._queued))
            finally:
                has_ended.set()
                then()

        self._driver.start(save)

    def _without_copy(self, has_trained: bool) -> Saved:
        is_blind = self._has_captured or (has_trained and self._newest is None)
        unseen = list(filter(_is_on_gpu, training.all_optimizers())) if is_blind else []
        return Saved(damaged=unseen, uncopied_at=time.monotonic())

    def _save(self, models: list[Any], deadline: float) -> Saved | None:
        """Copies what the queued steps would change to the host. None if no copy can be made."""
        if time.monotonic() > deadline or not self._driver.answers(_DRIVER_MAY_TAKE):
            return None
        queued = dict(self._queued)
        waiting = {optimizer: step for optimizer, step in queued.items() if not step.began.query()}
        # An optimizer that communicates can be stuck in the middle of its step.
        halfway = [
            optimizer
            for optimizer, step in queued.items()
            if optimizer not in waiting and step.ended and not _finishes(step.ended)
        ]
        if not waiting and self._is_idle():
            return Saved(damaged=halfway)
        # No hook sees the steps of a graph's replay or of compiled code. Their state is on the GPU.
        is_blind = self._has_captured or self._newest is None
        at_risk = {*waiting, *(filter(_is_on_gpu, training.all_optimizers()) if is_blind else ())}
        has_steps = is_blind or not self._newest.query()
        values = self._copy_out(_places(at_risk, models, has_steps))
        if any(step.began.query() for step in waiting.values()):
            return self._save(
                models, deadline
            )  # that step had good gradients, and may have torn the copy
        if is_blind and values:
            if (is_still := self._stands_still(values)) is False:
                return self._save(models, deadline)  # the GPU is still working through good steps
            values = values if is_still else None
        if values is None:
            return None
        if not all(t.can_go_back for s in waiting.values() for t in s.tables):
            return Saved(damaged=[*at_risk, *halfway])
        return Saved(waiting, values, halfway)

    def _is_idle(self) -> bool:
        """A query would block, and keep the GIL, while a thread waits for room in the queue."""

        def wait() -> None:
            with contextlib.suppress(RuntimeError):  # a GPU that has failed runs nothing more
                self._gpu.default_stream(self._device).synchronize()

        (waiting := self._driver.start(wait)).join(_STILL_FOR)
        return not waiting.is_alive()

    def _stands_still(self, values: list[tuple[Entry, torch.Tensor]]) -> bool | None:
        """Whether a second copy equals the first, or None if a second copy could not be made."""
        time.sleep(_STILL_FOR)
        for place, earlier in values:  # one at a time, since the host may have no room for two
            if not (again := self._copy_out(iter([place]))):
                return None
            if not again[0][1].isclose(earlier, rtol=0, atol=0, equal_nan=True).all():
                return False
        return True

    def _copy_out(self, places: Iterator[Entry]) -> list[tuple[Entry, torch.Tensor]] | None:
        on_gpu = _on_gpu(places)
        size = sum(value.nbytes for _, value in on_gpu)
        if size > self._room():
            return None
        copies: list[tuple[Entry, torch.Tensor]] = []

        def copy() -> None:
            with self._gpu.stream(self._stream):
                copies.extend((place, value.cpu()) for place, value in on_gpu)

        # The driver may hold up any call while another thread is blocked in it.
        self._driver.start(copy).join(_COPY_MAY_TAKE + size / _SLOWEST_COPY)
        return copies if len(copies) == len(on_gpu) else None

    def restore(self) -> Saved:
        """Puts the saved values back. Call this from the main thread, once the GPU is unblocked."""
        if self._saving:
            self._saving.wait()
        saved, self._saved = self._saved or Saved(), None
        try:
            if saved.values or saved.uncopied_at:
                self._gpu.synchronize(self._device)
            if saved.uncopied_at:
                saved.damaged += self._stepped_after(saved.uncopied_at)
            with torch.inference_mode():
                for place, value in saved.values:
                    _local(place).copy_(value)
                for optimizer, step in saved.steps.items():
                    step.go_back(optimizer)
        # The GPU has failed, or the user's own handler has changed the state.
        except (RuntimeError, AttributeError, KeyError):
            return Saved(
                damaged=[*saved.damaged, *(self._queued if saved.uncopied_at else saved.steps)]
            )
        return saved

    def _stepped_after(self, moment: float) -> list[Any]:
        """The optimizers whose last step the GPU had not finished by then."""
        (now := runtime.timed_mark(torch, self._device)).synchronize()
        since = time.monotonic() - moment
        ends = {optimizer: step.ended for optimizer, step in self._queued.items() if step.ended}
        return [each for each, ended in ends.items() if ended.elapsed_time(now) / 1000 < since]


def _is_link(value: Any) -> bool:
    """Whether a scheduler's attribute refers to its optimizer, or to other schedulers."""
    first = value[0] if isinstance(value, list | tuple) and value else value
    return isinstance(first, torch.optim.Optimizer | torch.optim.lr_scheduler.LRScheduler)


def _is_on_gpu(optimizer: Any) -> bool:
    return any(not p.is_cpu for group in optimizer.param_groups for p in group["params"])


def _tables(optimizer: Any) -> list[Table]:
    return [Table(entries) for entries in (*optimizer.param_groups, *optimizer.state.values())]


def _finishes(event: Any) -> bool:
    deadline = time.monotonic() + _UPDATE_MAY_TAKE
    while not (is_done := bool(event.query())) and time.monotonic() < deadline:
        time.sleep(0.002)
    return is_done


def _places(optimizers: set[Any], models: list[Any], with_weights: bool) -> Iterator[Entry]:
    for optimizer in optimizers:
        yield from (({None: p}, None) for group in optimizer.param_groups for p in group["params"])
        for entries in (*optimizer.param_groups, *list(optimizer.state.values())):
            yield from ((entries, key) for key in list(entries))
    for model in models:
        yield from (
            ({None: p}, None) for p in model.parameters() if with_weights and p.requires_grad
        )
        tables = map(modules.buffer_table, model.modules())
        yield from ((table, key) for table in tables for key in table)


def _on_gpu(places: Iterator[Entry]) -> list[tuple[Entry, torch.Tensor]]:
    found = {id(value): place for place in places if torch.is_tensor(value := _at(place))}
    return [(place, it) for place in found.values() if not (it := _local(place)).is_cpu]


def _at(place: Entry) -> Any:
    return place[0].get(place[1])


def _local(place: Entry) -> Any:
    return tensors.local(_at(place)).detach()
