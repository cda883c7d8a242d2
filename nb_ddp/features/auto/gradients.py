"""Averages gradients in buckets while the backward pass goes on.

Unlike DDP it wraps no model, so a step may have any number of models, and of passes through each.
"""

import contextlib
import functools
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch.nn.parameter import is_lazy

from nb_ddp.compat.internals.autograd import apart_from_the_users_hooks
from nb_ddp.compat.internals.groups import cpu_backend
from nb_ddp.compat.internals.tensors import copy_all, hooks
from nb_ddp.compat.slices import is_sliced
from nb_ddp.features.auto import joining
from nb_ddp.features.auto.ranks import as_bytes, ranks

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
        self._sent: tuple[Any, list[Any], list[Any]] | None = None

    def _allocate(self, parameters: list[Any]) -> None:
        sizes = [each.numel() for each in parameters]
        self._flat = torch.zeros(sum(sizes), dtype=parameters[0].dtype, device=self._carrier)
        parts = zip(self._flat.split(sizes), parameters, strict=True)
        self._parts = [part.view(each.shape) for part, each in parts]
        # On gloo it goes past our notes of each call, as DDP's do. They cost a small model a fifth.
        self._gloo = cpu_backend(dist.group.WORLD) if self._flat.is_cpu else None

    def send(self) -> None:
        """The ranks run the same graph, so a gradient that one of them lacks, all do."""
        if self._sent and self._sent[0]:
            self._sent[0].wait()
        parameters: list[Any] = [each() for each in self.members]
        alone: Any = parameters[0].grad if len(parameters) == 1 else None
        is_dense = alone is not None and not alone.is_sparse and alone.is_contiguous()
        if is_dense and ranks.is_for_neighbours(alone):
            ranks.add_up(alone.div_(ranks.count))
            self.is_stale = False
            return
        if not self._parts:
            self._allocate(parameters)
        gradients = [parameters[place].grad for place in sorted(self.ready)]
        pairs = zip(gradients, map(self._parts.__getitem__, sorted(self.ready)), strict=True)
        used = [(it, part) for it, part in pairs if it is not None and not it.is_sparse]
        self._sent, self.is_stale = None, False
        if not used:
            return
        gradients, parts = map(list, zip(*used, strict=True))
        copy_all(parts, gradients)
        flat = self._flat.div_(ranks.count)
        if ranks.is_for_neighbours(flat):
            ranks.add_up(flat)
            self._sent = None, gradients, parts
            return
        ranks.let_others_go()
        if self._gloo:
            self._count(self.size)
        work = self._gloo.allreduce([flat]) if self._gloo else dist.all_reduce(flat, async_op=True)
        self._sent = work, gradients, parts

    def receive(self) -> None:
        if self._sent:
            (work, gradients, parts), self._sent = self._sent, None
            if work:
                work.wait()
            copy_all(gradients, parts)

    def forget(self) -> None:
        if self._sent:  # the sum may still be writing there
            self._parts = []
        self.ready, self._sent, self.is_stale = set(), None, False


class OwnHook(functools.partial[Any]):
    def __reduce__(self) -> tuple[Any, ...]:
        """A copy of the model, as from `peek`, gets a hook that does nothing."""
        return getattr, ({}, "get")


def is_hooked(tables: tuple[Any, Any]) -> bool:
    """Whether one of a tensor's hooks is the user's."""
    return any(type(each) is not OwnHook for table in tables if table for each in table.values())


@contextlib.contextmanager
def as_first_hook(leaves: Iterable[Any], change: Callable[[Any], Any]) -> Iterator[None]:
    """So that the user's hooks on these get the whole batch's gradient."""
    with contextlib.ExitStack() as handles:
        with apart_from_the_users_hooks():
            for each in leaves:
                earlier = dict(hooks(each)[0] or {})
                handles.enter_context(each.register_hook(OwnHook(change)))
                table = hooks(each)[0]
                for key in earlier:  # torch ignores `move_to_end`
                    table[key] = table.pop(key)
        yield


def _average(gradient: Any) -> Any:
    return None if gradient is None or gradient.is_sparse else joining.average(gradient)


def _has_units(leaf: Any) -> bool:
    """A sharded parameter's gradient is reduced in sharding/units.py."""
    return is_sliced(leaf) and isinstance(leaf, torch.nn.Parameter)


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
        self._is_listening = self._has_graph = False

    def knows(self, parameter: Any) -> bool:
        return self._known.get(id(parameter)) is parameter and not _has_units(parameter)

    def equalize(self, model: Any) -> None:
        """An earlier cell may have left each rank its own statistics, as DDP does."""
        sparse = [it.weight for it in model.modules() if getattr(it, "sparse", None) is True]
        self.adopt(it for it in model.parameters() if not any(it is each for each in sparse))
        self._copy_from_rank_0(model.buffers())

    def adopt(self, parameters: Iterable[Any]) -> None:
        """Those that are new get rank 0's values."""
        ready = (it for it in parameters if not (self.knows(it) or is_lazy(it) or _has_units(it)))
        if new := [each for each in ready if each.grad is None or not each.grad.is_sparse]:
            self._known |= {id(each): each for each in new}
            self._groups.append(_Group(new))
            self._copy_from_rank_0(each for each in new if each.requires_grad)

    def _copy_from_rank_0(self, tensors: Iterable[Any]) -> None:
        for each in tensors:
            is_plain = (
                type(each) in (torch.Tensor, torch.nn.Parameter) and each.layout == torch.strided
            )
            if is_plain and each.numel() and not each.is_meta and 0 not in each.stride():
                own = each.data
                carried = own.to(own.device if own.is_cpu else self._carrier).contiguous()
                dist.broadcast(as_bytes(carried), 0)
                if carried.data_ptr() != own.data_ptr():
                    own.copy_(carried)

    def before_hooks(self) -> contextlib.AbstractContextManager[None]:
        """Wraps any backward pass. A hooked gradient is averaged at once, and later again."""
        hooked = [each for each in list(self._known.values()) if is_hooked(hooks(each))]
        hooked = [each for each in hooked if each.requires_grad and not _has_units(each)]
        return as_first_hook(hooked, _average) if hooked else contextlib.nullcontext()

    @contextlib.contextmanager
    def averaging(self, has_graph: bool) -> Iterator[None]:
        """Wraps a backward pass. With `has_graph`, the gradients stay differentiable."""
        for group in self._groups:
            living = [each() for each in group.members]
            wanted = [
                each is not None
                and each.requires_grad
                and not _has_units(each)
                and (each.dtype, each.shape, each.device)
                for each in living
            ]
            if wanted != group.planned_for:
                group.planned_for = wanted
                self._plan(group, [it for it, form in zip(living, wanted, strict=True) if form])
        try:
            self._is_listening, self._has_graph = True, has_graph
            yield
            with torch.set_grad_enabled(has_graph):
                self._finish()
        finally:
            for group in self._active:
                group.sent = 0
                for bucket in group.buckets:
                    bucket.forget()
            self._active, self._is_listening = {}, False

    def _plan(self, group: _Group, parameters: list[Any]) -> None:
        for hook in group.hooks:
            hook.remove()
        group.buckets, group.hooks, latest = [], [], dict[object, _Bucket]()
        for parameter in reversed(parameters):  # as they will be ready
            kind: tuple[Any, ...] = parameter.dtype, parameter.device
            limit = _FIRST_BUCKET if len(group.buckets) == 1 else _BUCKET
            is_large = parameter.nbytes >= _FIRST_BUCKET and ranks.is_for_neighbours(parameter)
            kind = (*kind, id(parameter)) if is_large else kind  # it is summed where it is
            if kind not in latest or latest[kind].size >= limit:
                latest[kind] = _Bucket(self._carrier, self._count)
                group.buckets.append(latest[kind])
            bucket = latest[kind]
            note = OwnHook(self._note_ready, group, bucket, len(bucket.members))
            bucket.members.append(weakref.ref(parameter))
            bucket.size += parameter.nbytes
            with apart_from_the_users_hooks():
                group.hooks.append(parameter.register_post_accumulate_grad_hook(note))

    def _note_ready(self, group: _Group, bucket: _Bucket, place: int, _parameter: Any) -> None:
        if not self._is_listening:
            return
        self._active[group] = None
        bucket.is_stale |= len(bucket.ready) == len(bucket.members)
        bucket.ready.add(place)
        if len(bucket.ready) < len(bucket.members) or self._has_graph:
            return
        for each in group.buckets[group.sent :]:
            if len(each.ready) < len(each.members):
                break
            each.send()
            group.sent += 1

    def _finish(self) -> None:
        groups = [each for each in self._groups if each in self._active]
        for group in groups:
            for place, bucket in enumerate(group.buckets):
                if self._has_graph:
                    parameters: list[Any] = [bucket.members[at]() for at in sorted(bucket.ready)]
                    for each in parameters:
                        each.grad = each.grad if each.grad.is_sparse else joining.average(each.grad)
                elif bucket.ready and (place >= group.sent or bucket.is_stale):
                    bucket.send()
        for group in groups:
            for bucket in group.buckets:
                bucket.receive()

    def close(self) -> None:
        for group in self._groups:
            self._plan(group, [])
