"""Describes a collective, from a call's arguments or from the flight recorder's entry."""

from typing import Any

import torch

from nb_ddp.compat.internals import groups, recorder, tensors
from nb_ddp.model.traffic import Operation
from nb_ddp.rank import stacks

# In these collectives, every rank's first tensor has the same size.
_EVEN = {"all_reduce", "broadcast", "reduce", "all_gather_into_tensor", "reduce_scatter_tensor"}
_EVEN_INPUT = {"all_gather", "gather"}
_EVEN_OUTPUT = {"scatter", "reduce_scatter"}


def users_name(method: Any) -> str:
    return str(groups.USERS_NAMES.get(method.__name__, method.__name__))


def recorded_operation(entry: recorder.Entry, group: str, number: int) -> Operation:
    name = recorder.name_of(entry)
    form = recorder.first_input(entry) if name in _EVEN else None
    return Operation(group, number, name, *form) if form else Operation(group, number, name)


def bytes_in(args: tuple[Any, ...]) -> int:
    """The bytes in a collective's largest argument, which for a gather is the whole result."""
    dense = ([it for it in tensors.leaves(each) if _is_dense(it)] for each in args)
    return max((sum(it.nbytes for it in each) for each in dense), default=0)


def _is_dense(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.layout is torch.strided


def called_operation(
    group: str, number: int, name: str, args: tuple[Any, ...], is_late: bool
) -> Operation:
    first = args[0] if args and name in _EVEN else None
    if len(args) > 1 and name in _EVEN_INPUT | _EVEN_OUTPUT:
        is_even = name in ("gather", "scatter") or not is_uneven(args)
        first = args[name in _EVEN_INPUT] if is_even else None
    first = first[0] if isinstance(first, list) and first else first
    root = getattr(args[-1], "rootRank", None) if args else None
    operation = Operation(
        group, number, name, frame=stacks.calling_line(), root=root, is_late=is_late
    )
    if isinstance(first, torch.Tensor):
        shape, dtype = form_of(first)
        return operation._replace(shape=shape, dtype=dtype)
    return operation


def form_of(tensor: torch.Tensor) -> tuple[tuple[int, ...], str]:
    return tuple(tensor.shape), str(tensor.dtype).removeprefix("torch.")


def is_for_cpu(args: Any) -> bool:
    """Whether a call is for the CPU, judged by its first tensor or a barrier's device option."""
    for value in args:
        while isinstance(value, list | tuple) and value:
            value = value[0]
        device = getattr(value, "device", value)
        if isinstance(device, torch.device):
            return device.type == "cpu"
    return False


def is_uneven(args: Any) -> bool:
    """Whether this is an all_gather or reduce_scatter whose parts differ in size."""
    nested = (each[0] for each in args if isinstance(each, list) and each)
    return any(isinstance(parts, list) and len({p.shape for p in parts}) > 1 for parts in nested)
