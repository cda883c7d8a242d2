"""Samples optimizer steps: the gradients, the hyper-parameters and the weights."""

import math
import weakref
from collections import Counter
from dataclasses import dataclass, field
from typing import Any

import torch
import xxhash

from nb_ddp.compat import training
from nb_ddp.compat.internals.autograd import is_in_backward, may_use_tensors
from nb_ddp.model.notes import Parameter, Schedule, Step, Stray
from nb_ddp.model.traffic import Frame
from nb_ddp.rank import stacks
from nb_ddp.rank.audit import checksums
from nb_ddp.rank.audit.context import AuditContext, is_sampled
from nb_ddp.rank.audit.models import Models
from nb_ddp.rank.training.replicas import Replicas

_ALIKE_IN_FULL = 8
"""So many optimizers with equal shapes are audited. Of more, as in an inner loop, only some are."""
_MOST_OPTIMIZERS = 64
_SEEK_HOLDERS_AT = 16


@dataclass
class _Rates:
    """Follows the learning rate of the steps that a scheduler drives."""

    last: float = 0
    highest: float = 0
    falling: int = 0
    falls: int = 0
    lowest: float = math.inf
    lowest_at: int = 0
    zero_steps: int = 0
    has_restarted: bool = False
    epochs: dict[int, tuple[int, int]] = field(default_factory=dict)
    """Each scheduler's first and latest count."""

    def add(self, rate: float, step: int) -> None:
        self.falling = self.falling + 1 if rate < self.last else 0
        self.has_restarted |= self.falls > 0 and rate > self.last + self.highest / 2
        if self.falling and rate < self.lowest:
            self.lowest, self.lowest_at, self.falls = rate, step, self.falling
        self.zero_steps = self.zero_steps + 1 if rate <= 1e-9 * self.highest > 0 else 0
        self.last, self.highest = rate, max(rate, self.highest)


@dataclass
class _History:
    """One optimizer's steps in this cell."""

    key: tuple[bytes, int]
    optimizer: weakref.ref[Any]
    is_audited: bool
    steps: int = 0
    rate_sum: float = 0
    rates: _Rates | None = None
    passes: int = 0
    unsynced: int = 0
    unwrapped: int = 0
    frame: Frame | None = None
    models: Models | None = None
    parameters: list[Parameter] = field(default_factory=list)
    opening: list[Any] | None = None
    """The checksums from before a sampled update, until it has ended."""


class StepAudit:
    """Each cell has its own."""

    def __init__(self, context: AuditContext, replicas: Replicas) -> None:
        self._context, self._replicas = context, replicas
        self._histories: dict[int, _History] = {}
        self._latest: _History | None = None
        self._audited: list[_History] = []
        self._layouts: Counter[bytes] = Counter()
        self._stepped: set[int] = set()
        self._held: set[int] | None = None

    def before_update(self, optimizer: Any) -> bool:
        """Returns whether this update is a sampled one, and so needs `after_update`."""
        context, history = self._context, self._latest
        if history is None or history.optimizer() is not optimizer:
            history = self._histories.get(id(optimizer))
            if history is None or history.optimizer() is not optimizer:
                history = self._histories[id(optimizer)] = self._begin(optimizer)
            self._latest = history
        history.steps += 1
        total = 0.0
        for group in optimizer.param_groups:
            if type(rate := group.get("lr")) is not torch.Tensor and isinstance(rate, int | float):
                total += rate
        history.rate_sum += total
        if history.rates:
            history.rates.add(total, history.steps)
        history.unsynced += context.is_unsynced
        history.unwrapped += history.passes == context.passes
        history.passes, history.opening = context.passes, None
        if not is_sampled(history.steps):
            return False
        if history.is_audited and may_use_tensors():
            with context.guard():
                self._open_sample(history, training.parameters_of(optimizer))
        return True

    def after_update(self, optimizer: Any) -> int:
        """Returns the optimizer's steps in this cell, or 0 if it is not audited."""
        history = self._latest
        if history and history.opening is not None:
            with self._context.guard():
                self._note(history, training.parameters_of(optimizer), history.opening, optimizer)
            history.opening = None
        return history.steps if history and history.is_audited else 0

    def before_scheduling(self, scheduler: Any, optimizer: Any) -> None:
        if (history := self._histories.get(id(optimizer))) and history.optimizer() is optimizer:
            rates = history.rates = history.rates or _Rates(
                history.rate_sum / max(1, history.steps)
            )
            count = getattr(scheduler, "last_epoch", 0)
            rates.epochs[id(scheduler)] = rates.epochs.get(id(scheduler), (count,))[0], count + 1

    def note_schedules(self) -> None:
        for history in self._audited:
            if it := history.rates:
                count = max(last - first for first, last in it.epochs.values())
                shape = it.lowest_at, it.falls, it.zero_steps, it.has_restarted
                self._context.note(Schedule(history.frame, history.steps, count, *shape))

    def end_cell(self) -> None:
        """Samples the final weights, to catch a fault that began after the last sampled step."""
        for history in self._audited:
            if history.models is None:
                continue
            optimizer, places = history.optimizer(), history.models.places()
            tensors = [places[p.key][2] for p in history.parameters if p.key in places]
            if optimizer is not None:
                tensors = training.parameters_of(optimizer)
            if tensors:
                history.parameters = history.models.describe(tensors, self._context.averaged)
            self._note(history, tensors, None, optimizer)

    def _begin(self, optimizer: Any) -> _History:
        tensors = training.parameters_of(optimizer)
        self._stepped.update(map(id, tensors))
        layout = xxhash.xxh3_64_digest(repr([tuple(each.shape) for each in tensors]).encode())
        self._layouts[layout] += 1
        count = self._layouts[layout]
        is_due = count <= _ALIKE_IN_FULL or is_sampled(count)
        is_audited = is_due and len(self._audited) < _MOST_OPTIMIZERS and not is_in_backward()
        history = _History((layout, count - 1), weakref.ref(optimizer), is_audited)
        self._audited += [history] * is_audited
        return history

    def _open_sample(self, history: _History, tensors: list[Any]) -> None:
        context = self._context
        self._stepped.update(map(id, tensors))
        if history.models is None or [p.key for p in history.parameters] != list(map(id, tensors)):
            history.models, history.frame = Models(self._replicas), stacks.calling_line()
            if history.models.have_fsdp_alone(tensors):
                context.peers = tuple(range(torch.distributed.get_world_size()))
        history.parameters = history.models.describe(tensors, context.averaged)
        if context.checks & {"drift", "nan", "optimizer"}:
            before = [checksums.of_bits(each) if history.steps == 1 else None for each in tensors]
            history.opening = before + [checksums.of_bits(_gradient(each)) for each in tensors]

    def _note(
        self, history: _History, tensors: list[Any], opening: list[Any] | None, optimizer: Any
    ) -> None:
        context, size = self._context, len(history.parameters)
        assert history.models is not None
        strays = self._strays(history, opening[size:]) if opening is not None else []
        described = history.models.describe(strays, set()) if strays else []
        held = [self._is_held(each, history.steps) for each in strays]
        unused = [
            place
            for place, each in enumerate(history.parameters)
            if opening and opening[size + place] is None and not each.model
        ]
        values = [
            *(opening or [None] * 2 * size),
            *(map(checksums.of_bits, tensors) if tensors else [None] * size),
            *(map(checksums.is_finite, tensors) if tensors else [1] * size),
            *(checksums.of_bits(it) for each in strays for it in (each, each.grad)),
        ]
        step = Step(
            optimizer=history.key,
            number=history.steps,
            is_final=opening is None,
            frame=history.frame,
            parameters=history.parameters,
            before=[],
            gradients=[],
            after=[],
            not_finite=[],
            strays=[],
            unused=unused,
            settings=[_settings(group) for group in getattr(optimizer, "param_groups", ())],
            rate_sum=history.rate_sum,
            passes=history.passes,
            unsynced=history.unsynced,
            unwrapped=history.unwrapped,
            is_joining=context.is_joining,
            is_data_parallel=bool(context.peers or context.has_sharded_loader),
            exchanges=frozenset(context.exchanges),
        )

        def fill(numbers: list[Any]) -> Step:
            before, gradients, after, finite = (numbers[i * size :][:size] for i in range(4))
            weights, theirs = numbers[4 * size :: 2], numbers[4 * size + 1 :: 2]
            return step._replace(
                before=before,
                gradients=gradients,
                after=after,
                not_finite=[place for place, is_finite in enumerate(finite) if not is_finite],
                strays=list(map(Stray, described, weights, theirs, held)),
            )

        context.note_later(values, fill)

    def _strays(self, history: _History, gradients: list[Any]) -> list[Any]:
        """Finds parameters that get gradients but have no optimizer. A teacher model is exempt."""
        assert history.models is not None
        own, wrapped = {each.key for each in history.parameters}, self._replicas.trained
        is_idle = all(each is None for each in gradients)
        found: dict[int, Any] = {}
        for _, model in history.models if "optimizer" in self._context.checks else ():
            held = {id(each): each for each in model.parameters()}
            if is_idle or own & held.keys() or any(model is each for each in wrapped):
                found |= {key: each for key, each in held.items() if key not in self._stepped}
        return [each for each in found.values() if _gradient(each) is not None]

    def _is_held(self, tensor: Any, steps: int) -> bool:
        """Whether any optimizer holds the tensor. The search is slow, so a short run assumes so."""
        if self._held is None and steps >= _SEEK_HOLDERS_AT:
            optimizers = training.all_optimizers()
            self._held = {id(it) for each in optimizers for it in training.parameters_of(each)}
        return self._held is None or id(tensor) in self._held


def _gradient(tensor: Any) -> Any:
    return tensor.grad if tensor.requires_grad and tensor.is_leaf else None


def _settings(group: dict[str, Any]) -> dict[str, Any]:
    """The hyper-parameters that can be read as numbers without waiting for a GPU."""

    def plain(value: Any) -> Any:
        if isinstance(value, tuple):
            return tuple(map(plain, value))
        if type(value) is torch.Tensor and value.is_cpu and value.numel() == 1:
            return value.item()
        return float(value) if isinstance(value, int | float) else None

    return {key: found for key, value in group.items() if (found := plain(value)) is not None}
