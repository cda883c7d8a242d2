"""Finds models, optimizers and schedulers: in variables, or anywhere in the process."""

import gc
from collections.abc import Iterator
from typing import Any

import torch
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from nb_ddp.state import wrappers

_DEPTH = 2
_WIDTH = 64
_PARTS = (torch.nn.Module, Optimizer, LRScheduler)


def parts_of(variables: dict[str, Any]) -> dict[str, Any]:
    """Each one in these variables or close inside them, by its path, without its wrappers."""
    known = wrappers.wrapper_types()
    kinds = (*_PARTS, *known)
    found = (
        pair for name, value in list(variables.items()) for pair in _within(name, value, kinds)
    )
    plain = {path: wrappers.layers(value, known)[-1] for path, value in found}
    return {path: value for path, value in plain.items() if issubclass(type(value), _PARTS)}


def _within(
    path: str, value: Any, kinds: tuple[type, ...], depth: int = _DEPTH
) -> Iterator[tuple[str, Any]]:
    cls = type(value)
    if issubclass(cls, kinds):
        yield path, value
        return
    inside: dict[str, Any] = {}
    if cls in (list, tuple) and len(value) <= _WIDTH:
        inside = {f"[{index}]": item for index, item in enumerate(value)}
    elif cls is dict and len(value) <= _WIDTH:
        inside = {f"[{key!r}]": item for key, item in value.items()}
    elif cls.__module__ in ("__main__", "types"):
        inside = {f".{key}": item for key, item in getattr(value, "__dict__", {}).items()}
    for step, item in inside.items() if depth else ():
        yield from _within(path + step, item, kinds, depth - 1)


def all_steppers() -> list[tuple[Any, Any]]:
    """Every optimizer and scheduler of this process, with its optimizer. This takes a while."""
    found = [obj for obj in gc.get_objects() if issubclass(type(obj), Optimizer | LRScheduler)]
    pairs = [(it, it if isinstance(it, Optimizer) else vars(it).get("optimizer")) for it in found]
    return [(it, optimizer) for it, optimizer in pairs if _is_plain(optimizer)]


def all_optimizers() -> list[Any]:
    return [it for it, optimizer in all_steppers() if it is optimizer]


def _is_plain(optimizer: Any) -> bool:
    """It is whole, and no wrapper around another."""
    if not hasattr(optimizer, "param_groups"):
        return False
    return not any(isinstance(held, Optimizer) for held in vars(optimizer).values())


def parameters_of(part: Any) -> list[Any]:
    if isinstance(part, torch.nn.Module):
        return list(part.parameters())
    optimizer = part if isinstance(part, Optimizer) else part.optimizer
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]
