"""Finds what holds a GPU's memory, while the frames of an out-of-memory error still exist."""

import gc
import math
import re
import sys
import traceback
import types
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel

from nb_ddp.base import raw
from nb_ddp.base.sources import is_users_file
from nb_ddp.compat import training
from nb_ddp.compat.accelerators import runtime
from nb_ddp.compat.adapters.base import mode
from nb_ddp.compat.internals import modules as module_internals
from nb_ddp.compat.internals.tensors import MODULE_TABLES, is_divided
from nb_ddp.compat.internals.tensors import local as shard_of
from nb_ddp.model.costs import GpuMemory
from nb_ddp.model.names import HOUSEKEEPING
from nb_ddp.rank.stacks import locals_of

_UNITS = {"bytes": 1, "KiB": 1 << 10, "MiB": 1 << 20, "GiB": 1 << 30}
_AMOUNT = r"([\d.]+) (bytes|[KMG]iB)"
_HALF = (torch.float16, torch.bfloat16)
_MOST_OBJECTS = 200_000
_ROUNDING = 0.05
"""The allocator rounds a request up, and the error's text rounds it again."""
_OPAQUE = (type, types.ModuleType, types.FunctionType, types.FrameType, str, int, float)


class _Storages:
    """Adds up tensors' memory. A storage counts only for the first caller that claims it."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._claimed = device, set[int]()

    def claim(self, tensors: Iterable[Any]) -> int:
        found = {}
        for each in map(shard_of, tensors):
            if each is not None and each.device == self._device and each.layout is torch.strided:
                storage = each.untyped_storage()
                found[storage.data_ptr()] = storage.nbytes()
        new = found.keys() - self._claimed
        self._claimed |= new
        return sum(found[address] for address in new)


def survey(error: BaseException) -> GpuMemory:
    device = torch.device(runtime.device_name(torch.accelerator.current_device_index()))
    free, total, reserved, allocated = runtime.memory(torch, device)
    # Unwinding the stack has freed some memory, so the figure in the error's text may be higher.
    allocated = max(allocated, _amount(error, rf"{_AMOUNT} is allocated by"))
    found = GpuMemory(total, free, reserved, allocated, _amount(error, rf"allocate {_AMOUNT}"))
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    objects, storages = gc.get_objects(), _Storages(device)
    modules = [it for it in objects if issubclass(type(it), torch.nn.Module)]
    modules = [it for it in modules if not type(it).__module__.startswith("nb_ddp.")]
    held = {
        id(it): it
        for each in modules
        for table in MODULE_TABLES
        for it in raw.attributes(each).get(table, {}).values()
        if it is not None and shard_of(it).device == device
    }
    found.weights = storages.claim(held.values())
    found.gradients = storages.claim(it.grad for it in held.values() if it.is_leaf)
    optimizers = training.all_optimizers()
    found.optimizer = storages.claim(
        it for each in optimizers for it, _ in training.optimizer_state(each)
    )
    for each in modules:
        if isinstance(each, DistributedDataParallel) and getattr(each, "reducer", None):
            # A gradient that is a view of its bucket has been counted already.
            are_views = each.gradient_as_bucket_view
            trained = (it for it in each.parameters() if it.requires_grad)
            found.buckets += _size(it for it in trained if not (are_views and it.grad is not None))
    found.variables = _variables(frames, storages)
    _project(found, frames, held, optimizers)
    found.has_one_device = mode.is_alone
    if mode.is_alone and torch.distributed.get_world_size() > 1 and not found.is_sharded:
        copied = found.all_gradients if found.optimizer else found.gradients
        found.buckets = min(copied, found.activations)
    found.weight_copies = _weight_copies(found, frames, held.values())
    return found


def _weight_copies(found: GpuMemory, frames: list[types.FrameType], weights: Iterable[Any]) -> int:
    """An optimizer's temporaries have the weights' size. So have the parts of a weight's gradient.

    A tied weight, such as a vocabulary's, has three at once: one from each use, and their sum.
    """
    temporaries = found.activations + found.asked
    if frames and frames[-1].f_globals.get("__name__", "").startswith("torch.optim."):
        return temporaries
    sizes = (it.numel() * it.element_size() for it in weights if it.requires_grad)
    is_of_a_weight = any(math.isclose(it, found.asked, rel_tol=_ROUNDING) for it in sizes)
    return min(temporaries, 3 * found.asked) * is_of_a_weight


def _amount(error: BaseException, pattern: str) -> int:
    match = re.search(pattern, str(error))
    return int(float(match[1]) * _UNITS[match[2]]) if match else 0


def _size(tensors: Iterable[Any]) -> int:
    return sum(shard_of(each).nbytes for each in tensors if each.layout is torch.strided)


def _variables(frames: list[types.FrameType], storages: _Storages) -> dict[str, int]:
    """The bytes that each variable holds.

    A tensor with a `grad_fn` counts as an activation instead, unless a container keeps it.
    """
    variables = list(vars(sys.modules["__main__"]).items())
    for frame in frames:
        if is_users_file(frame.f_code.co_filename) and frame.f_locals is not frame.f_globals:
            variables += locals_of(frame).items()
    sizes: dict[str, int] = {}
    for name, value in variables:
        is_activation = issubclass(type(value), torch.Tensor) and value.grad_fn is not None
        if name not in HOUSEKEEPING and not is_activation:
            sizes[name] = sizes.get(name, 0) + storages.claim(_tensors_in(value))
    return {name: size for name, size in sizes.items() if size}


def _tensors_in(value: Any) -> Iterator[Any]:
    todo, seen = [value], {id(vars(sys.modules["__main__"]))}
    while todo and len(seen) < _MOST_OBJECTS:
        if id(each := todo.pop()) not in seen and not issubclass(type(each), _OPAQUE):
            seen.add(id(each))
            if issubclass(type(each), torch.Tensor):
                yield each
            else:
                todo += gc.get_referents(each)


def _project(
    found: GpuMemory, frames: list[types.FrameType], held: dict[int, Any], optimizers: list[Any]
) -> None:
    """Estimates the memory that the rest of the step would have needed."""
    locals_ = [locals_of(frame) for frame in frames]
    calling, moving_name = module_internals.frame_names()
    entered = [
        own["self"]
        for frame, own in zip(frames, locals_, strict=True)
        if frame.f_code.co_name in (calling, moving_name) and "self" in own
    ]
    moving = {id(it): it for each in entered[:1] for it in each.parameters()}
    weights = list((held | moving).values())
    found.all_weights = _size(weights)
    own = held.keys() | moving.keys()
    for optimizer in optimizers:
        for group in optimizer.param_groups:
            size = _size(it for it in group["params"] if it.requires_grad and id(it) in own)
            found.all_gradients += size
            found.all_optimizer += size * training.moments_in(group)
    found.all_gradients = max(found.all_gradients, found.gradients)
    found.all_optimizer = max(found.all_optimizer, found.optimizer)
    tensors = [it for own in locals_ for it in own.values() if type(it) is torch.Tensor]
    found.is_half = any(it.dtype in _HALF for it in (*tensors, *weights))
    found.is_sharded = any(is_divided(it) or type(it).__name__ == "FlatParameter" for it in weights)
    found.is_checkpointed = any(it.f_code.co_filename.endswith("checkpoint.py") for it in frames)
    _follow_pass(found, entered, any(it.f_code.co_name == calling for it in frames))


def _follow_pass(found: GpuMemory, entered: list[Any], is_in_forward: bool) -> None:
    models = [*entered[:1], *training.parts_of(vars(sys.modules["__main__"])).values()]
    lists = [
        it
        for model in models
        if isinstance(model, torch.nn.Module)
        for it in model.modules()
        if isinstance(it, torch.nn.Sequential | torch.nn.ModuleList)
    ]
    if longest := max(lists, key=len, default=None):
        found.blocks, found.layers = len(longest), len(_leaves(longest))
    if is_in_forward and (leaves := _leaves(entered[0])):
        inside = set(map(id, entered[-1].modules()))
        place = next((n for n, it in enumerate(leaves, 1) if id(it) in inside), len(leaves))
        found.progress = place / len(leaves)


def _leaves(model: Any) -> list[Any]:
    return [each for each in model.modules() if next(each.children(), None) is None]
