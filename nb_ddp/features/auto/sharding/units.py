"""Divides a model's sharded weights into units, and opens those when it is called."""

import functools
import gc
import threading
import weakref
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.fsdp
from torch.distributed.device_mesh import DeviceMesh

from nb_ddp.compat.internals import autograd, dispatch
from nb_ddp.compat.slices import is_sliced, slice_of
from nb_ddp.features.auto import gradients, joining
from nb_ddp.features.auto.ranks import ranks
from nb_ddp.features.auto.sharding import collectives, tensor
from nb_ddp.features.auto.sharding.unit import Pass, Unit, free_gathered

SMALLEST = 4 << 20
"""A module with fewer bytes of weights is not divided into units."""
_UNITS = 8
_torch = dispatch.require()
_jit: Any = torch.jit


class CutIntoShards(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, whole: Any) -> Any:
        return tensor.sharded(whole)

    @staticmethod
    def backward(ctx: Any, gradient: Any) -> Any:
        return gradient.clone()  # which is whole, in a backward pass


_cut: Any = CutIntoShards.apply


def _reduce(gradient: Any) -> Any:
    """For the gradient of a use outside a unit's call, such as a penalty on the weights."""
    if gradient is None or is_sliced(gradient) or gradient.is_sparse:
        return None
    gradient = gradient.read() if type(gradient) is joining.Pending else gradient
    return _cut(joining.average(gradient))


class Units:
    """One cell's units. The weights stay sharded when they are retired."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._mesh = device, None
        self._of_module: dict[int, list[Unit]] = {}
        self._of_weight: dict[int, Unit] = {}
        self._in_order: list[weakref.ref[Unit]] = []

    def are_current(self, model: Any) -> bool:
        units = self._of_module.get(id(model))
        return units is not None and not any(each.is_retired for each in units)

    def form(self, model: Any) -> None:
        """Puts those of the model's sharded weights into units that are in none yet."""
        free = {
            id(each): each
            for each in model.parameters()
            if is_sliced(each) and each.device == self._device and slice_of(each).is_all_of(each)
            if id(each) not in self._of_weight or self._of_weight[id(each)].is_retired
        }
        self._add(model, [])
        if free:
            gc.collect()  # retired units would keep the memory from which the slices now move
            with ranks.apart(), torch.inference_mode(False), torch.no_grad():
                self._form(model, free)

    def _form(self, model: Any, free: dict[int, Any]) -> None:
        mesh = self._mesh or DeviceMesh.from_group(dist.group.WORLD, self._device.type)  # type: ignore[arg-type]
        self._mesh, made, mine = mesh, [], set(free)  # type: ignore[assignment]
        total = sum(each.nbytes for each in free.values())
        chosen = list(_choose(model, free, total, is_block=False))
        for module, weights in chosen:
            alike = defaultdict(list)
            for each in weights:
                alike[each.dtype].append(each)
            for each in alike.values():
                made.append((module, unit := Unit(each, mesh)))
                for weight in each:
                    self._set(self._of_weight, weight, unit)
        root = Unit([], mesh, [unit for _, unit in made])
        self._in_order += [weakref.ref(each) for each in (root, *(unit for _, unit in made))]
        # A layer opens its unit too, as when it is called alone or shares an embedding's weight.
        for module in model.modules():
            own = [self._of_weight[id(it)] for it in module.parameters(False) if id(it) in mine]
            own += [unit for home, unit in made if home is module]
            if own or module is model:
                self._add(module, [root, *own])

    def _add(self, module: Any, units: list[Unit]) -> None:
        earlier = [each for each in self._of_module.get(id(module), ()) if not each.is_retired]
        self._set(self._of_module, module, [*dict.fromkeys(earlier + units)])

    def _set(self, table: dict[int, Any], holder: Any, value: Any) -> None:
        if id(holder) not in table:
            weakref.finalize(holder, table.pop, id(holder), None).atexit = False
        table[id(holder)] = value

    def call(self, call: Any, module: Any, *args: Any, **kwargs: Any) -> Any:
        units = None if torch.compiler.is_compiling() else self._of_module.get(id(module))
        if not units or units[-1].is_open or not _may_open():
            return call(module, *args, **kwargs)
        work = functools.partial(call, module, *args, **kwargs)
        for each in reversed(units):
            work = functools.partial(each.run, call, work)
        return work()

    def backward(self, run: Any, outputs: Any, *args: Any, **kwargs: Any) -> Any:
        if not ranks.is_cells_thread():
            collectives.other_backward_passes.add(thread := threading.get_ident())
            try:
                return run(outputs, *args, **kwargs)
            finally:
                collectives.other_backward_passes.discard(thread)
        _, _, has_graph, inputs, *_ = args
        outer, Pass.fills_grad = Pass.fills_grad, not (has_graph or inputs)
        try:
            if autograd.is_in_backward():
                return run(outputs, *args, **kwargs)
            living = list(tensor.parameters.values())
            trained = [each for each in living if is_sliced(each) and each.requires_grad]
            with gradients.as_first_hook(trained, _reduce):
                result = run(outputs, *args, **kwargs)
            free_gathered()
            with torch.no_grad():
                for each in self._units():
                    each.hand_over_gradients()
            return result
        except BaseException:
            self.retire()  # FSDP is in the middle of a pass
            raise
        finally:
            Pass.fills_grad = outer

    def _units(self) -> list[Unit]:
        """In an order that is the same on all ranks."""
        return [unit for each in self._in_order if (unit := each()) and not unit.is_retired]

    def retire(self) -> None:
        for each in self._units():
            each.retire()
        self._in_order, Pass.gathered = [], None


def _may_open() -> bool:
    """A trial or a transform gets each weight from its own operator."""
    is_watched = _torch.count_modes() or _torch.is_transforming() or _jit.is_tracing()
    return not is_watched and ranks.is_cells_thread() and autograd.may_use_tensors()


def _choose(
    module: Any, free: dict[int, Any], total: int, is_block: bool
) -> Iterator[tuple[Any, list[Any]]]:
    """Yields each unit's module and weights, and takes those out of `free`.

    A unit is a block in the model's own list of them, or else a part with at most an eighth of it.
    """
    size = sum(each.nbytes for each in module.parameters() if id(each) in free)
    is_called = type(module).forward is not torch.nn.Module.forward
    is_unit = is_called and size <= max(SMALLEST, total // (2 if is_block else _UNITS))
    for child in () if is_unit else module.children():
        yield from _choose(child, free, total, isinstance(module, torch.nn.ModuleList))
    left = [free.pop(id(it)) for it in module.parameters() if is_called and id(it) in free]
    if left:
        yield module, left
