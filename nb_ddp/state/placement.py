"""Which device an arriving tensor ends on: one that replaces a GPU tensor stays on that GPU."""

import sys
from typing import Any

from nb_ddp.compat.accelerators.runtime import is_on_gpu
from nb_ddp.compat.internals.tensors import as_plain_tensors, point_at
from nb_ddp.compat.slices import is_sliced


class Placement:
    """Moves whole storages, so that the views of one stay together."""

    def __init__(self) -> None:
        self._new: dict[int, Any] = {}
        self._views: dict[int, list[Any]] = {}
        self._displaced: list[int] = []
        self.moved: dict[int, Any] = {}
        self.keeps_state_on_cpu = False
        """Whether a sharded model's gradients and optimizer state are too much for one GPU."""

    def note_new(self, storage: Any, is_displaced: bool = False) -> None:
        """`is_displaced` says that it was on a GPU, and has arrived on the CPU."""
        self._new[id(storage)] = storage
        self._displaced += [id(storage)] * is_displaced

    def displaced(self) -> list[Any]:
        return [each for key in self._displaced for each in self._views.get(key, ())]

    def note_view(self, tensor: Any, storage: Any) -> None:
        if (key := id(storage)) in self.moved:
            with as_plain_tensors():
                point_at(tensor, self.moved[key])
        self._views.setdefault(key, []).append(tensor)

    def follow(self, tensor: Any, leader: Any) -> None:
        """Moves a tensor that has just arrived to the GPU of `leader`, if that is on one."""
        torch = sys.modules.get("torch")
        if not (torch and isinstance(tensor, torch.Tensor) and isinstance(leader, torch.Tensor)):
            return
        # Beside sharded weights, an optimizer's state waits on the CPU until a cell shards it.
        if not is_on_gpu(leader) or not tensor.is_cpu or is_sliced(leader) or is_sliced(tensor):
            return
        if tensor.layout is not torch.strided:
            if tensor.is_sparse:  # an embedding's gradient, or its momentum
                tensor.data = tensor.data.to(leader.device)
            return
        storage = tensor.untyped_storage()
        key = id(storage)
        if key in self._new:
            if key not in self.moved:
                self.moved[key] = storage.to(device=leader.device)
            for view in (tensor, *self._views.get(key, ())):
                point_at(view, self.moved[key])


def move(tensors: list[Any], gpu: Any) -> None:
    """Moves these in place, or none of them. Views of one storage stay together."""
    with as_plain_tensors():
        due = [(each, each.untyped_storage()) for each in tensors if each.is_cpu]
        moved = {it: it.to(device=gpu) for it in {storage for _, storage in due}}
        for tensor, storage in due:
            point_at(tensor, moved[storage])
