"""Copies one group's best replica to its other ranks.

It copies tensor by tensor and in place, since the GPU may have just run out of memory.
"""

import sys
from collections import defaultdict
from collections.abc import Container
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist

from nb_ddp.compat import training
from nb_ddp.compat.internals import groups, tensors
from nb_ddp.model.protocol import Progress
from nb_ddp.rank.training import late_updates

Key = tuple[Any, ...]
"""Identifies an optimizer or scheduler on every rank, by its class and its parameters' indices."""


@dataclass
class Slot:
    """Stands in an optimizer's pickled outline for a tensor that is broadcast afterwards."""

    shape: tuple[int, ...]
    dtype: torch.dtype


@dataclass
class _Small:
    """A tensor inside an outline, held on the CPU.

    Unpickling a GPU tensor would initialize that GPU in every receiver.
    """

    value: torch.Tensor
    was_on_cpu: bool

    def on(self, device: torch.device) -> torch.Tensor:
        return self.value if self.was_on_cpu else self.value.to(device)


class Copier:
    def __init__(
        self,
        group: Any,
        progress: dict[int, Progress],
        parameters: list[Any],
        steppers: list[tuple[Any, Any]],
        stepped: Container[Any],
    ) -> None:
        self.members = groups.members(group)
        self.source = max(self.members, key=lambda rank: progress[rank].merit)
        self._group = group
        self._is_source = dist.get_rank() == self.source
        self._parameters = list({id(each): each for each in parameters}.values())
        self._places = {id(each): index for index, each in enumerate(self._parameters)}
        alike: dict[Key, list[tuple[Any, Any]]] = defaultdict(list)
        for stepper, optimizer in steppers:
            owned = [self._places.get(id(p), -1) for p in training.parameters_of(optimizer)]
            if max(owned, default=-1) >= 0:
                alike[type(stepper).__name__, *owned].append((stepper, optimizer))
        # If several have the same key, only one that has stepped in this cell can be identified.
        chosen = {
            key: [it for it, optimizer in pairs if len(pairs) == 1 or optimizer in stepped]
            for key, pairs in alike.items()
        }
        self._steppers = {key: found[0] for key, found in chosen.items() if len(found) == 1}
        is_even = len({progress[rank].steps for rank in self.members}) == 1
        held = {} if is_even else late_updates.find(vars(sys.modules["__main__"]), self._parameters)
        self._late_updates = {(path, *_shapes(each)): each for path, each in held.items()}

    def offer(self) -> dict[Key, Any]:
        """Lists this rank's optimizers and schedulers. The source rank adds an outline of each."""
        counts = {key: _counts(each) for key, each in self._late_updates.items()}
        return counts | {
            k: self._outline(it) if self._is_source else None for k, it in self._steppers.items()
        }

    def _outline(self, stepper: Any) -> Any:
        if not isinstance(stepper, torch.optim.Optimizer):
            return _on_cpu(stepper.state_dict())
        settings = [
            {k: v for k, v in each.items() if k != "params"} for each in stepper.param_groups
        ]
        states = {
            self._places[id(parameter)]: {
                key: Slot(tuple(value.shape), value.dtype) if _is_bulk(value) else value
                for key, value in state.items()
            }
            for parameter, state in stepper.state.items()
            if id(parameter) in self._places
        }
        return _on_cpu((settings, states))

    def copy(self, offers: dict[int, dict[Key, Any]], device: torch.device) -> None:
        for parameter in self._parameters:
            self._broadcast(parameter.data, device)
        # A sharded optimizer owns other parameters on each rank, so its key is not common.
        for key in sorted(set.intersection(*map(set, offers.values())), key=repr):
            if (follower := self._late_updates.get(key)) is not None:
                getattr(follower, "__dict__", {}).update(offers[self.source][key])
                for tensor in late_updates.tensors_of(follower):
                    self._broadcast(tensor.data, device)
                continue
            stepper, outline = self._steppers[key], offers[self.source][key]
            if isinstance(stepper, torch.optim.Optimizer):
                self._copy_optimizer(stepper, outline, device)
            elif not self._is_source:
                stepper.load_state_dict(_placed(outline, device))

    def _copy_optimizer(self, optimizer: Any, outline: Any, device: torch.device) -> None:
        settings, states = outline
        if not self._is_source:
            for group, values in zip(optimizer.param_groups, settings, strict=True):
                _assign(group, values, device)
        for place, parameter in enumerate(self._parameters):
            if place not in states:
                optimizer.state.pop(parameter, None)
                continue
            state = optimizer.state[parameter]
            if not self._is_source:
                for key in state.keys() - states[place].keys():
                    del state[key]
                _assign(state, states[place], parameter.device)
            for key, value in states[place].items():
                if isinstance(value, Slot):
                    self._broadcast(state[key], device)

    def _broadcast(self, tensor: torch.Tensor, device: torch.device) -> None:
        """Goes through `device`, since a framework's teardown may have moved tensors to the CPU."""
        carrier = tensor.to(device).contiguous()
        dist.broadcast(carrier, self.source, self._group)
        if carrier is not tensor:
            tensor.copy_(carrier)


def _shapes(follower: Any) -> list[tuple[int, ...]]:
    return [tuple(each.shape) for each in late_updates.tensors_of(follower)]


def _counts(follower: Any) -> dict[str, float]:
    held = getattr(follower, "__dict__", {})
    return {name: value for name, value in held.items() if type(value) in (int, float)}


def _is_bulk(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.ndim > 0 and value.layout is torch.strided


def _on_cpu(outline: Any) -> Any:
    return tensors.map_only(torch.Tensor, lambda it: _Small(it.cpu(), it.is_cpu), outline)


def _assign(entries: dict[str, Any], values: dict[str, Any], device: torch.device) -> None:
    for key, value in values.items():
        old: Any = entries.get(key)
        if not isinstance(value, Slot):
            new = _placed(value, device)
            if _is_like(old, new):  # copy in place, since a captured CUDA graph holds its address
                old.copy_(new)
            else:
                entries[key] = new
        elif not _is_like(old, value):
            entries[key] = torch.empty(value.shape, dtype=value.dtype, device=device)


def _is_like(old: Any, new: Any) -> bool:
    is_tensor = isinstance(old, torch.Tensor) and isinstance(new, torch.Tensor | Slot)
    return is_tensor and (tuple(old.shape), old.dtype) == (tuple(new.shape), new.dtype)


def _placed(outline: Any, device: torch.device) -> Any:
    return tensors.map_only(_Small, lambda it: it.on(device), outline)
