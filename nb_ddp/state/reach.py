"""What some variables lead to, without capturing or hashing anything."""

import contextlib
import gc
import sys
import types
from collections.abc import Iterable
from typing import Any

from nb_ddp.model.names import HOUSEKEEPING, usage
from nb_ddp.state.kinds.code import is_importable, reads_notebook

_LEAVES = (types.ModuleType, types.FrameType, str, int, float)


def reach(names: Iterable[str], namespace: dict[str, Any]) -> tuple[set[str], dict[int, Any]]:
    """The names that these lead to through notebook code, and the objects inside by id."""
    torch, numpy = sys.modules.get("torch"), sys.modules.get("numpy")
    reached: set[str] = set()
    ids = {id(namespace): namespace}
    todo: list[Any] = []

    def add(more: Iterable[str]) -> None:
        for name in set(more) - reached - HOUSEKEEPING:
            reached.add(name)
            todo.append(namespace.get(name))

    add(names)
    while todo:
        obj = todo.pop()
        cls = type(obj)
        if id(obj) in ids or issubclass(cls, _LEAVES):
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
    return reached, ids
