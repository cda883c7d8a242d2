"""Finds the objects reachable from some variables, without capturing or hashing anything."""

import contextlib
import gc
import sys
import types
from collections.abc import Iterable
from typing import Any

from nb_ddp.model.names import HOUSEKEEPING, usage
from nb_ddp.state.kinds.code import is_importable, reads_notebook

_LEAVES = (
    types.ModuleType,
    types.FrameType,
    types.CodeType,
    types.NoneType,
    str,
    bytes,
    int,
    float,
)
_MACHINERY = ("nb_ddp.", "IPython.", "ipykernel.", "logging")
"""The search stops at these packages' objects, since everything is reachable from them."""


def reach(
    names: Iterable[str],
    namespace: dict[str, Any],
    also: Iterable[Any] = (),
    without: tuple[type, ...] = (),
) -> tuple[set[str], dict[int, Any]]:
    """Returns the globals reachable from `names` through notebook code, and the objects by id.

    The search also starts from the objects in `also`, and skips instances of the `without` classes.
    """
    torch, numpy = sys.modules.get("torch"), sys.modules.get("numpy")
    reached: set[str] = set()
    ids = {id(namespace): namespace}
    todo, skipped = list(also), (*_LEAVES, *without)
    is_leaf: dict[type, bool] = {}

    def add(more: Iterable[str]) -> None:
        for name in sorted(set(more) - reached - HOUSEKEEPING):
            reached.add(name)
            todo.append(namespace.get(name))

    add(names)
    while todo:
        obj = todo.pop()
        cls = type(obj)
        if cls not in is_leaf:
            is_leaf[cls] = issubclass(cls, skipped) or str(cls.__module__).startswith(_MACHINERY)
        if is_leaf[cls] or id(obj) in ids:
            continue
        ids[id(obj)] = obj
        if cls is types.FunctionType:
            if reads_notebook(obj):
                add(usage(obj.__code__).reads)
            todo += (obj.__closure__, obj.__defaults__, obj.__kwdefaults__)
        elif not (issubclass(cls, type) and is_importable(obj)):
            todo += gc.get_referents(obj)
            if torch and issubclass(cls, torch.Tensor):
                with contextlib.suppress(RuntimeError, ValueError):  # not every tensor has one
                    todo.append(obj.untyped_storage())
            elif numpy and issubclass(cls, numpy.ndarray):
                todo.append(obj.base)
    del ids[id(namespace)]
    return reached, ids
