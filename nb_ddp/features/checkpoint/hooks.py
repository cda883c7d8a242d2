"""Hooks and their handles. Each process numbers hooks in its own way, so they go by position."""

import collections
import functools
import sys
import types
from collections.abc import Callable
from typing import Any

from nb_ddp.base import raw
from nb_ddp.base.sources import is_users_file, is_users_module
from nb_ddp.compat.internals import tensors

Table = dict[int, Any]
Label = tuple[str | int, int]
"""A table's name, or its number on a tensor, and a position in it."""


def handle_class() -> Any:
    return sys.modules["torch"].utils.hooks.RemovableHandle


def is_users(hook: Any) -> bool:
    """Pruning and the norms of weights count too, since the user's code adds and removes them."""
    if type(hook) in (functools.partial, types.MethodType):
        return is_users(hook.func if type(hook) is functools.partial else hook.__func__)
    if type(hook) is types.FunctionType:
        return is_users_file(hook.__code__.co_filename)
    return is_users_module(home := type(hook).__module__) or home.startswith("torch.nn.utils")


def tables(model: Any) -> dict[str, Table]:
    """Those of a model or an optimizer."""
    found = (it for it in raw.attributes(model).items() if type(it[1]) is collections.OrderedDict)
    return {name: it for name, it in found if name.startswith("_") and "_hooks" in name}


def of_the_user(owner: Any) -> dict[Label, tuple[Table, int]]:
    """The table and the key of each hook that the user has on a tensor, a model or an optimizer."""
    is_tensor = issubclass(type(owner), sys.modules["torch"].Tensor)
    found: dict[Label, tuple[Table, int]] = {}
    for name, table in enumerate(tensors.hooks(owner)) if is_tensor else tables(owner).items():
        keys = (key for key, hook in (table or {}).items() if is_users(hook))
        found |= {(name, at): (table, key) for at, key in enumerate(keys)}
    return found


def read_handles(objects: dict[Any, Any]) -> dict[Any, tuple[Any, Label] | bool]:
    """For each handle among the objects: its hook's owner and label, or whether it has a hook."""
    torch = sys.modules["torch"]
    handles = {at: it.__getstate__() for at, it in objects.items() if type(it) is handle_class()}
    kinds = torch.Tensor, torch.nn.Module, torch.optim.Optimizer
    places = {
        (id(table), key): (at, label)
        for at, owner in (objects.items() if handles else ())
        if issubclass(type(owner), kinds)
        for label, (table, key) in of_the_user(owner).items()
    }
    return {
        at: places.get((id(table), key), key in (table or ()))
        for at, (table, key, *_) in handles.items()
    }


def write_handles(
    saved: dict[Any, tuple[Any, Label] | bool], restored: Callable[[Any], Any]
) -> None:
    """`restored` gives the object that a reference now stands for, or None."""
    for at, place in saved.items():
        if type(handle := restored(at)) is not handle_class():
            continue
        if not vars(handle):
            handle.__setstate__((None, 0))
        if not place:
            handle.remove()
        elif place is not True and (owner := restored(place[0])) is not None:
            _point(handle, owner, place[1])


def _point(handle: Any, owner: Any, label: Label) -> None:
    if slot := of_the_user(owner).get(label):
        options = [it for name, it in tables(owner).items() if name.startswith(f"{label[0]}_")]
        handle.__setstate__((*slot, options))
