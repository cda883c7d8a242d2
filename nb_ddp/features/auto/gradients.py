"""Averages gradients in buckets while the backward pass goes on, each rank by its weight.

Unlike DDP it wraps no model, so a step may have any number of models, and of passes through each.
"""

import functools
import weakref
from collections.abc import Callable, Iterable
from typing import Any

import torch
import torch.distributed as dist

from nb_ddp.compat.internals.groups import cpu_backend
from nb_ddp.compat.internals.tensors import copy_all
from nb_ddp.features.auto.refusal import NotSplittable

_FIRST_BUCKET, _BUCKET = 1 << 20, 25 << 20


class _Bucket:
    def __init__(self, carrier: torch.device, count: Callable[[int], None]) -> None:
        self.members: list[weakref.ref[Any]] = []
        self.size = 0
        self.ready: set[int] = set()
        self.is_stale = False
        """A gradient grew after it had left, as under reentrant checkpointing."""
        self._carrier, self._count = carrier, count
        self._parts: list[torch.Tensor] = []
        self._sent: tuple[Any, list[Any]] | None = None

    def _allocate(self, parameters: list[Any]) -> None:
        """After the gradients, a number for each that says whether any rank has it."""
        sizes = [*(each.numel() for each in parameters), len(parameters)]
        self._flat = torch.empty(sum(sizes), dtype=parameters[0].dtype, device=self._carrier)
        *parts, self._marks = self._flat.split(sizes)
        self._parts = [it.view(p.shape) for it, p in zip(parts, parameters, strict=True)]
        # On gloo it goes past our notes of each call, as DDP's do. They cost a small model a fifth.
        self._gloo = cpu_backend(dist.group.WORLD) if self._flat.is_cpu else None

    def send(self, weight: float) -> None:
        if self._sent:
            self._sent[0].wait()
        parameters: list[Any] = [each() for each in self.members]
        if not self._parts:
            self._allocate(parameters)
        self._marks.fill_(1)
        gradients = [each.grad for each in parameters]
        for place, each in enumerate(gradients):
            if each is None:
                gradients[place], self._marks[place] = torch.zeros_like(self._parts[place]), 0
            elif each.is_sparse:
                raise NotSplittable("Sparse gradients cannot be averaged here. Use `sparse=False`.")
        copy_all(self._parts, _without_graphs(gradients))
        flat = self._flat.mul_(weight) if weight else self._flat.zero_()
        if self._gloo:
            self._count(self.size)
        work = self._gloo.allreduce([flat]) if self._gloo else dist.all_reduce(flat, async_op=True)
        self._sent, self.is_stale = (work, parameters), False

    def receive(self) -> None:
        assert self._sent
        work, parameters = self._sent
        work.wait()
        self._sent, gradients, parts = None, [], []
        for place, parameter in enumerate(parameters):
            if (gradient := parameter.grad) is None and self._marks[place]:
                gradient = parameter.grad = torch.empty_like(parameter)
            if gradient is not None:
                gradients.append(gradient)
                parts.append(self._parts[place])
        if gradients:
            copy_all(_without_graphs(gradients), parts)

    def forget(self) -> None:
        if self._sent:  # the sum may still be writing there
            self._parts = []
        self.ready, self._sent, self.is_stale = set(), None, False


def _without_graphs(gradients: list[Any]) -> list[Any]:
    return [each.data if each.requires_grad else each for each in gradients]


class _Hook(functools.partial[None]):
    def __reduce__(self) -> tuple[Any, ...]:
        """A copy of the model, as from `peek`, gets a hook that does nothing."""
        return getattr, ({}, "get")


class _Group:
    """One model's parameters. All ranks send its buckets in one order, whichever are used."""

    def __init__(self, parameters: list[Any]) -> None:
        self.members = [weakref.ref(each) for each in parameters]
        self.planned_for: object = None
        self.buckets: list[_Bucket] = []
        self.hooks: list[Any] = []
        self.sent = 0


class Gradients:
    def __init__(self, carrier: torch.device, count: Callable[[int], None]) -> None:
        """`count` gets the bytes of each sum that no other note has."""
        self._carrier, self._count = carrier, count
        self._groups: list[_Group] = []
        self._known: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        self._active: dict[_Group, None] = {}
        self._weight: float | None = None

    def knows(self, parameter: Any) -> bool:
        return self._known.get(id(parameter)) is parameter

    def whole_groups(self) -> list[list[Any]]:
        """Each group's weights, or none if some of them are gone."""
        groups: list[list[Any]] = [[each() for each in group.members] for group in self._groups]
        return [[] if any(p is None for p in it) else [p.detach() for p in it] for it in groups]

    def adopt(self, parameters: Iterable[Any]) -> bool:
        """Those that are new get rank 0's values."""
        if new := [each for each in parameters if not self.knows(each)]:
            self._known |= {id(each): each for each in new}
            self._groups.append(_Group(new))
            self.copy_from_rank_0(new)
        return bool(new)

    def copy_from_rank_0(self, tensors: Iterable[Any]) -> None:
        for tensor in tensors:
            carried = tensor.data.to(self._carrier).contiguous()
            dist.broadcast(carried, 0)
            if carried.data_ptr() != tensor.data_ptr():
                tensor.data.copy_(carried)

    def begin(self, weight: float) -> None:
        for group in self._groups:
            living = [each() for each in group.members]
            wanted = [
                each is not None and each.requires_grad and (each.dtype, each.shape)
                for each in living
            ]
            if wanted != group.planned_for:
                group.planned_for = wanted
                self._plan(group, [it for it, form in zip(living, wanted, strict=True) if form])
        self._weight = weight

    def _plan(self, group: _Group, parameters: list[Any]) -> None:
        for hook in group.hooks:
            hook.remove()
        group.buckets, group.hooks, latest = [], [], dict[object, _Bucket]()
        for parameter in reversed(parameters):  # as they will be ready
            kind = parameter.dtype, parameter.device
            limit = _FIRST_BUCKET if len(group.buckets) == 1 else _BUCKET
            if kind not in latest or latest[kind].size >= limit:
                latest[kind] = _Bucket(self._carrier, self._count)
                group.buckets.append(latest[kind])
            bucket = latest[kind]
            note = _Hook(self._note_ready, group, bucket, len(bucket.members))
            bucket.members.append(weakref.ref(parameter))
            bucket.size += parameter.nbytes
            group.hooks.append(parameter.register_post_accumulate_grad_hook(note))

    def _note_ready(self, group: _Group, bucket: _Bucket, place: int, _parameter: Any) -> None:
        if self._weight is None:
            return
        self._active[group] = None
        bucket.is_stale |= len(bucket.ready) == len(bucket.members)
        bucket.ready.add(place)
        if len(bucket.ready) < len(bucket.members):
            return
        for each in group.buckets[group.sent :]:
            if len(each.ready) < len(each.members):
                break
            each.send(self._weight)
            group.sent += 1

    def finish(self) -> None:
        assert self._weight is not None
        groups = [each for each in self._groups if each in self._active]
        for group in groups:
            for place, bucket in enumerate(group.buckets):
                if place >= group.sent or bucket.is_stale:
                    bucket.send(self._weight)
        for group in groups:
            for bucket in group.buckets:
                bucket.receive()

    def end(self) -> None:
        """After a backward pass, however it has ended."""
        for group in self._active:
            group.sent = 0
            for bucket in group.buckets:
                bucket.forget()
        self._active, self._weight = {}, None

    def close(self) -> None:
        for group in self._groups:
            self._plan(group, [])
