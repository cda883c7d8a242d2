"""Wrappers that exist only on the ranks. The kernel gets what is inside them."""

import sys
from typing import Any

from nb_ddp.compat import adapters
from nb_ddp.compat.adapters.sharding import plain_class
from nb_ddp.compat.internals.tensors import is_divided

# (module, class, the attribute that holds the wrapped object)
WRAPPERS = [
    ("torch.nn.parallel.distributed", "DistributedDataParallel", "module"),
    ("torch._dynamo.eval_frame", "OptimizedModule", "_orig_mod"),
    *adapters.WRAPPERS,
]


def wrapper_types() -> dict[type, str]:
    found = ((getattr(sys.modules.get(home), name, None), held) for home, name, held in WRAPPERS)
    return {cls: attribute for cls, attribute in found if cls is not None}


def unwrap_once(obj: Any, wrappers: dict[type, str]) -> Any:
    """What `obj` wraps, or `obj` itself."""
    for cls, attribute in wrappers.items():
        if issubclass(type(obj), cls):
            return getattr(obj, attribute, obj)
    if type(obj).__name__ == "function" and "_torchdynamo_orig_callable" in vars(obj):
        return obj._torchdynamo_orig_callable
    return obj


def type_name(obj: Any) -> str:
    """The name of the object's class as the kernel sees it, where nothing is sharded."""
    name = plain_class(type(obj)).__name__
    if is_divided(obj):
        return "Parameter" if getattr(obj, "_is_param", False) else "Tensor"
    return "UntypedStorage" if name == "Whole" else name


def layers(obj: Any, wrappers: dict[type, str] | None = None) -> list[Any]:
    """`obj`, then each object inside it."""
    wrappers = wrapper_types() if wrappers is None else wrappers
    found = [obj]
    while (inner := unwrap_once(found[-1], wrappers)) is not found[-1]:
        found.append(inner)
    return found
