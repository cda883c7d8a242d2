"""Finds models, optimizers and schedulers: in variables, or anywhere in the process."""

import gc
import sys
from collections.abc import Iterator
from typing import Any

from nb_ddp.compat import wrappers

_DEPTH = 2
_WIDTH = 64


def _types() -> tuple[type, type, type]:
    """The base classes of modules, optimizers and schedulers. The kernel may not have torch yet."""
    torch = sys.modules["torch"]
    return torch.nn.Module, torch.optim.Optimizer, torch.optim.lr_scheduler.LRScheduler


def parts_of(variables: dict[str, Any]) -> dict[str, Any]:
    """The models, optimizers and schedulers in these variables or just inside them, by path.

    Wrappers such as DDP are removed.
    """
    known, parts = wrappers.wrapper_types(), _types()
    kinds = (*parts, *known)
    found = (
        pair for name, value in list(variables.items()) for pair in _within(name, value, kinds)
    )
    plain = {path: wrappers.layers(value, known)[-1] for path, value in found}
    return {path: value for path, value in plain.items() if issubclass(type(value), parts)}


def holds_weights(value: Any) -> bool:
    return isinstance(value, sys.modules["torch"].nn.Parameter) or bool(parts_of({"value": value}))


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


def innermost_sampler(sampler: Any) -> Any:
    """The sampler inside a loader's batch sampler, and inside any framework's sharding wrapper."""
    for _ in range(8):
        held = getattr(sampler, "__dict__", {})
        inner = held.get("batch_sampler")
        if (inner := held.get("sampler") if inner is None else inner) is None:
            break
        sampler = inner
    return sampler


def shards_of(value: Any) -> int:
    """The number of shards into which a loader or sampler, even in a small container, cuts data."""
    if type(value) in (list, tuple, dict) and len(value) <= _WIDTH:
        held = value.values() if type(value) is dict else value
        return max((shards_of(it) for it in held if type(it) is not type(value)), default=1)
    data = sys.modules.get("torch.utils.data")
    if not (data and isinstance(value, data.DataLoader | data.Sampler)):
        return 1
    count = getattr(getattr(value, "batch_sampler", None), "num_processes", None)
    return int(count or getattr(innermost_sampler(value), "num_replicas", 1))


def all_steppers() -> list[tuple[Any, Any]]:
    """Every optimizer and scheduler of this process, with its optimizer. This takes a while."""
    steppers = _types()[1:]
    found = [obj for obj in gc.get_objects() if issubclass(type(obj), steppers)]
    pairs = [(it, it if isinstance(it, steppers[0]) else vars(it).get("optimizer")) for it in found]
    return [(it, optimizer) for it, optimizer in pairs if _is_plain(optimizer)]


def all_optimizers() -> list[Any]:
    return [it for it, optimizer in all_steppers() if it is optimizer]


def _is_plain(optimizer: Any) -> bool:
    """Whether the optimizer is fully constructed, and is not a wrapper around another one."""
    if not hasattr(optimizer, "param_groups"):
        return False
    return not any(isinstance(held, _types()[1]) for held in vars(optimizer).values())


def parameters_of(part: Any) -> list[Any]:
    if issubclass(type(part), _types()[0]):
        return list(part.parameters())
    optimizer = part if issubclass(type(part), _types()[1]) else part.optimizer
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def optimizer_state(optimizer: Any) -> Iterator[tuple[Any, Any]]:
    """Each tensor of state that belongs on its parameter's device, with that parameter."""
    tensor = sys.modules["torch"].Tensor
    for group in optimizer.param_groups:
        counts_on_device = group.get("capturable") or group.get("fused")
        for parameter in group["params"]:
            for key, value in optimizer.state.get(parameter, {}).items():
                if isinstance(value, tensor) and (key != "step" or counts_on_device):
                    yield value, parameter


def enable_step_hooks(cls: type) -> None:
    """An optimizer class's `step` runs hooks only once an instance has been made or unpickled."""
    optimizer: Any = _types()[1]
    optimizer.__setstate__(object.__new__(cls), {"defaults": {}})


def is_trained(value: Any) -> bool:
    """Whether a training step changes the value, though no line of the loop assigns to it."""
    torch = sys.modules["torch"]
    cls, parts = type(value), (*_types(), torch.amp.GradScaler, torch.Generator)
    return issubclass(cls, parts) or (issubclass(cls, torch.Tensor) and value.requires_grad)


def moments_in(group: dict[str, Any]) -> int:
    """How many tensors of a parameter's size an optimizer keeps, to judge by a group's settings."""
    return 2 if "betas" in group else int(bool(group.get("momentum") or "eps" in group))
