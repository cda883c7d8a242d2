"""The insides of tensors. The kernel imports this file before torch."""

import contextlib
import importlib
import sys
from collections.abc import Callable, Mapping
from typing import Any

from nb_ddp.compat.private import uses
from nb_ddp.compat.slices import is_sliced, slice_of

_DTENSOR = "torch.distributed.tensor"
_SLOWER = "Handling many small tensors is slower."
_ONLY_PLAIN_CONTAINERS = "Tensors are found only in lists, tuples and dicts."
HOOK_TABLES = ("_backward_hooks", "_post_accumulate_grad_hooks")
BUFFER_TABLE = "_buffers"
MODULE_TABLES = ("_parameters", BUFFER_TABLE)
COMPILED_CALL = "_compiled_call_impl"
"""BUFFER_TABLE, MODULE_TABLES and COMPILED_CALL are keys in a module's `__dict__`."""
SHARDING_MARKS = ("tensor_model_parallel", "_fsdp_flattened", "_ddp_ignored")


def _torch() -> Any:
    return sys.modules["torch"]


@uses(
    "torch._C.DisableTorchFunctionSubclass",
    "A Tensor subclass's `__torch_function__` also runs while the tensor is copied.",
    contextlib.nullcontext,
)
def as_plain_tensors() -> Any:
    """A context in which a subclass's `__torch_function__` is off."""
    return _torch()._C.DisableTorchFunctionSubclass()


@uses(
    "torch.Tensor._version",
    "An in-place write that leaves a tensor's values unchanged is not sent to the other ranks.",
    lambda _: 0,
)
def writes(tensor: Any) -> int:
    return int(tensor._version)


@uses(
    "torch.Tensor.{_backward_hooks,_post_accumulate_grad_hooks}",
    "A tensor's hooks do not travel with it.",
    lambda _: (None, None),
)
def hooks(tensor: Any) -> tuple[Any, Any]:
    """The tensor's dicts of hooks, in the order of `HOOK_TABLES`. An empty one is given as None."""
    return tensor._backward_hooks or None, tensor._post_accumulate_grad_hooks or None


def _assign_class(cls: type, tensor: Any) -> Any:
    tensor.__class__ = cls
    return tensor


@uses("torch.Tensor._make_subclass", "A subclass with slots cannot travel.", _assign_class)
def as_subclass(cls: type, tensor: Any) -> Any:
    return _torch().Tensor._make_subclass(cls, tensor)


@uses("torch._neg_view", "A negated view travels as a copy.", lambda tensor: tensor.neg())
def negated(tensor: Any) -> Any:
    return _torch()._neg_view(tensor)


@uses("torch._C._has_storage", "The ranks' tensors are not compared.", lambda _: False)
def has_storage(tensor: Any) -> bool:
    return bool(_torch()._C._has_storage(tensor))


@uses("torch.Tensor._values", _SLOWER, lambda tensor: tensor.coalesce().values())
def sparse_values(tensor: Any) -> Any:
    return tensor._values()


def is_divided(tensor: Any) -> bool:
    """Whether it is a DTensor, or `--shard` has divided it."""
    return is_sliced(tensor) or type(tensor).__name__ == "DTensor"


@uses("torch.Tensor._base", "`--shard` gathers some weights later.", lambda tensor: tensor.detach())
def base_of(tensor: Any) -> Any:
    """The tensor of which this one is a view, or else this one."""
    return tensor if tensor._base is None else tensor._base


def local(tensor: Any) -> Any:
    """A sharded tensor's own part, read without involving other ranks. Others pass through."""
    if is_sliced(tensor):
        return slice_of(tensor).own
    return _shard(tensor) if hasattr(type(tensor), "to_local") else tensor


@uses(f"{_DTENSOR}.DTensor._local_tensor", _SLOWER, lambda tensor: tensor.detach().to_local())
def _shard(tensor: Any) -> Any:
    return tensor._local_tensor


@uses(
    f"{_DTENSOR}._utils.compute_local_shape_and_global_offset",
    "A sharded tensor stays on the ranks. `full_tensor()` joins it.",
)
def shard_place(tensor: Any) -> tuple[Any, Any] | None:
    """The sizes of this rank's part of a DTensor, and where it starts."""
    find = importlib.import_module(f"{_DTENSOR}._utils").compute_local_shape_and_global_offset
    sizes, starts = find(tensor.shape, tensor.device_mesh, tensor.placements)
    return sizes, starts


@uses(
    "torch._C._nn.flatten_dense_tensors",
    _SLOWER,
    lambda tensors: _torch().cat([each.flatten() for each in tensors]),
)
def joined(tensors: list[Any]) -> Any:
    """Flattens and concatenates the tensors, without running Python code for each one."""
    return _torch()._C._nn.flatten_dense_tensors(tensors)


def _copy_each(targets: list[Any], sources: list[Any]) -> None:
    for target, source in zip(targets, sources, strict=True):
        target.copy_(source)


@uses("torch._foreach_copy_", _SLOWER, _copy_each)
def copy_all(targets: list[Any], sources: list[Any]) -> None:
    _torch()._foreach_copy_(targets, sources)


def _map_plain(kind: Any, change: Callable[[Any], Any], value: Any) -> Any:
    if isinstance(value, kind):
        return change(value)
    if isinstance(value, Mapping):
        return {key: _map_plain(kind, change, each) for key, each in value.items()}
    if type(value) in (list, tuple):
        return type(value)(_map_plain(kind, change, each) for each in value)
    return value


def _plain_leaves(value: Any) -> list[Any]:
    if not isinstance(value, list | tuple | dict):
        return [value]
    members = value.values() if isinstance(value, dict) else value
    return [leaf for each in members for leaf in _plain_leaves(each)]


@uses("torch.utils._pytree.tree_leaves", _ONLY_PLAIN_CONTAINERS, _plain_leaves)
def leaves(value: Any) -> list[Any]:
    return list(_torch().utils._pytree.tree_leaves(value))


@uses("torch.utils._pytree.tree_map_only", _ONLY_PLAIN_CONTAINERS, _map_plain)
def map_only(kind: Any, change: Callable[[Any], Any], value: Any) -> Any:
    return _torch().utils._pytree.tree_map_only(kind, change, value)


@uses("torch._GLOBAL_DEVICE_CONTEXT", "The default device does not travel.")
def default_device_type() -> str | None:
    """Reads the default device's type without `get_default_device`, which would start the GPU."""
    context = getattr(_torch()._GLOBAL_DEVICE_CONTEXT, "device_context", None)
    return str(context.device.type) if context else ""


def point_at(tensor: Any, storage: Any) -> None:
    """Makes the tensor the same view of another storage, which may be on another device."""
    blank = tensor.new_empty(0, device=storage.device)
    tensor.data = blank.set_(storage, tensor.storage_offset(), tensor.shape, tensor.stride())
