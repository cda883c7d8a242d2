"""Moves a process's models and optimizers from its GPUs to the host for a while.

Each storage keeps its identity and is only emptied, so all that shares it is whole again later.
"""

import gc
import itertools
import sys
from collections.abc import Callable, Collection
from typing import Any, NamedTuple

from nb_ddp.base import system
from nb_ddp.compat import training
from nb_ddp.compat.accelerators import runtime
from nb_ddp.compat.internals.tensors import as_plain_tensors, has_storage, point_at
from nb_ddp.compat.slices import is_sliced, slice_of

_LEAST = 1 << 16


class _Parked(NamedTuple):
    storage: Any
    copy: Any
    tensors: list[Any]
    """Those that point at the copy meanwhile."""


class Parking:
    def __init__(self, keeps_usable: bool) -> None:
        """With `keeps_usable`, a parked tensor is one on the CPU. That would unhook DDP."""
        self._keeps_usable = keeps_usable
        self._parked: list[_Parked] = []

    def __bool__(self) -> bool:
        return bool(self._parked)

    def sizes(self) -> dict[int, int]:
        """The parked bytes, by the index of their GPU."""
        found: dict[int, int] = {}
        for storage, copy, _ in self._parked:
            found[storage.device.index] = found.get(storage.device.index, 0) + copy.nbytes()
        return found

    def park(self, gpus: Collection[int], meanwhile: Callable[[], None] = lambda: None) -> None:
        """It moves nothing if the host has no room, or a CUDA graph may hold the addresses."""
        with as_plain_tensors():
            self._park(gpus, sys.modules["torch"], meanwhile)

    def _park(self, gpus: Collection[int], torch: Any, meanwhile: Callable[[], None]) -> None:
        kinds = torch.nn.Module, torch.optim.Optimizer, torch.Tensor, runtime.graph_class(torch)
        alive = [each for each in gc.get_objects() if issubclass(type(each), kinds)]
        has_graph = any(isinstance(each, kinds[-1]) for each in alive)
        held = [] if has_graph else _on(gpus, _of_models(alive, torch), torch)
        storages = (each.untyped_storage() for each in held)
        large: dict[Any, list[Any]] = {
            it: [] for it in storages if it.nbytes() >= _LEAST and it.resizable()
        }
        for each in _on(gpus, [*held, *filter(torch.is_tensor, alive)], torch):
            large.get(each.untyped_storage(), []).append(each)
        if 1.2 * sum(each.nbytes() for each in large) <= system.free_memory():
            for storage, tensors in large.items():
                meanwhile()
                self._parked.append(it := _Parked(storage, storage.cpu(), tensors))
                self._point(it.tensors, it.copy)
                storage.resize_(0)
        runtime.release_memory(torch)

    def bring_back(self, meanwhile: Callable[[], None] = lambda: None) -> None:
        """If a GPU runs out of memory, the rest stays parked."""
        while self._parked:
            meanwhile()
            storage, copy, tensors = self._parked[-1]
            storage.resize_(copy.nbytes())
            storage.copy_(copy)
            self._point(tensors, storage)
            self._parked.pop()

    def _point(self, tensors: list[Any], storage: Any) -> None:
        torch = sys.modules["torch"]
        for each in tensors if self._keeps_usable else ():
            with as_plain_tensors(), torch.inference_mode(each.is_inference()):
                point_at(each, storage)


def _of_models(alive: list[Any], torch: Any) -> list[Any]:
    found: list[Any] = []
    for each in itertools.filterfalse(torch.is_tensor, alive):
        if "param_groups" in vars(each):
            found += [tensor for tensor, _ in training.optimizer_state(each)]
        elif "_parameters" in vars(each):
            found += [*each.parameters(False), *each.buffers(False)]
    found += [each.grad for each in found if each.is_leaf and each.grad is not None]
    return [slice_of(each).own if is_sliced(each) else each for each in found]


def _on(gpus: Collection[int], tensors: list[Any], torch: Any) -> list[Any]:
    """The plain tensors among these that are on those GPUs, each once."""
    return [
        each
        for each in {id(it): it for it in tensors}.values()
        if type(each).__torch_dispatch__ is torch.Tensor.__torch_dispatch__
        if each.layout is torch.strided and runtime.is_on_gpu(each) and each.device.index in gpus
        if has_storage(each) and not (each.is_conj() or each.is_neg())
    ]
