"""Finds the models that a training loop can see, and says what each parameter is in them."""

import sys
import weakref
from collections.abc import Iterator
from typing import Any

import torch

from nb_ddp.base.sources import is_users_file
from nb_ddp.compat import training
from nb_ddp.model import names
from nb_ddp.model.notes import Parameter
from nb_ddp.rank import stacks
from nb_ddp.rank.stacks import locals_of
from nb_ddp.rank.training.replicas import Replicas
from nb_ddp.rank.training.weights import is_sharded


class Models:
    """The models that the loop can see at one optimizer step. They are held by weak references."""

    def __init__(self, replicas: Replicas) -> None:
        self._replicas = replicas
        self._lone: dict[int, str] = {}
        found: dict[int, tuple[str, Any]] = {}
        for variables, is_users in _scopes():
            for path, part in training.parts_of(variables).items():
                if isinstance(part, torch.nn.Module):
                    name = names.spelled(path) if is_users else type(part).__name__
                    found.setdefault(id(part), (name, part))
            for name, value in variables.items() if is_users else ():
                if issubclass(type(value), torch.Tensor) and not name.startswith("_"):
                    self._lone.setdefault(id(value), name)
        for model in replicas.trained:
            found.setdefault(id(model), (type(model).__name__, model))
        # Largest first, so that a layer with a variable of its own is named as a part of its model.
        ordered = sorted(found.values(), key=lambda pair: -sum(1 for _ in pair[1].modules()))
        self._models = [(name, weakref.ref(model)) for name, model in ordered]

    def __iter__(self) -> Iterator[tuple[str, Any]]:
        alive = [(name, reference()) for name, reference in self._models]
        return ((name, model) for name, model in alive if model is not None)

    def places(self) -> dict[int, tuple[str, str, Any]]:
        """By each parameter's id: its model's name, its name in that model, and the parameter."""
        found: dict[int, tuple[str, str, Any]] = {}
        for holder, model in self:
            for name, parameter in model.named_parameters():
                found.setdefault(id(parameter), (holder, name, parameter))
        return found

    def describe(self, tensors: list[Any], averaged: set[int]) -> list[Parameter]:
        places, roles = self.places(), self._replicas.roles()
        are_averaged = sum(each.numel() for each in tensors if each.requires_grad) in averaged
        described = []
        for index, tensor in enumerate(tensors):
            key = id(tensor)
            lone = "", self._lone.get(key, f"parameter {index}"), tensor
            model, name, _ = places.get(key, lone)
            role, members = roles.get(key, ("plain", ()))
            role = "sharded" if is_sharded(tensor) else role
            is_averaged = are_averaged or tensor.numel() in averaged
            described.append(
                Parameter(key, name, model, tuple(tensor.shape), role, members, is_averaged)
            )
        return described

    def have_fsdp_alone(self, tensors: list[Any]) -> bool:
        """Whether FSDP shards these tensors over all ranks, with no other kind of parallelism."""
        fsdp = sys.modules.get("torch.distributed.fsdp")
        kinds = tuple(getattr(fsdp, n, bool) for n in ("FSDPModule", "FullyShardedDataParallel"))
        if not (fsdp and any(isinstance(m, kinds) for _, each in self for m in each.modules())):
            return False
        size = torch.distributed.get_world_size()
        return all(
            each.device_mesh.size() == size
            and all(placement.is_replicate() for placement in each.placements[:-1])
            and each.placements[-1].is_shard(0)
            for each in tensors
            if hasattr(each, "placements")
        ) and any(map(is_sharded, tensors))


def _scopes() -> Iterator[tuple[dict[str, Any], bool]]:
    """The variables of the stack's frames, each with whether the frame is the user's.

    The user's frames come first, from the outside in, because they have the best names.
    """
    # With this frame in it, the list would be a cycle that keeps the user's variables alive.
    frames = list(stacks.outward(sys._getframe(1)))[::-1]
    yield dict(vars(sys.modules["__main__"])), True
    users = [each for each in frames if is_users_file(each.f_code.co_filename)]
    for frame in users:
        yield locals_of(frame), True
    for frame in frames[frames.index(users[0]) :] if users else ():
        if frame not in users and not frame.f_globals.get("__name__", "").startswith("nb_ddp."):
            yield locals_of(frame), False
