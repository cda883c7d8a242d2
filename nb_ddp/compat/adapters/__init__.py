"""What nb_ddp knows about other libraries, one module each. No adapter imports its library.

An adapter has two parts. Its tables tell `state/` which parts of the library's objects travel, and
refer to classes by name. Its hooks run in a rank once the user's code has imported the library.
"""

from collections.abc import Iterator, Mapping
from functools import cache, lru_cache
from typing import Any, TypeVar

import wrapt

from nb_ddp.compat.adapters import (
    accelerate,
    deepspeed,
    fastai,
    lightning,
    machinery,
    sharding,
    trackers,
    transformers,
)
from nb_ddp.compat.adapters.base import Adapter, ClassName, State, View, travellers

_Entry = TypeVar("_Entry")

ADAPTERS: tuple[Adapter, ...] = (
    accelerate.ADAPTER,
    deepspeed.ADAPTER,
    fastai.ADAPTER,
    lightning.ADAPTER,
    machinery.ADAPTER,
    sharding.ADAPTER,
    trackers.ADAPTER,
    transformers.ADAPTER,
)
WRAPPERS = [wrapper for adapter in ADAPTERS for wrapper in adapter.wrappers]


@cache
def hook_the_kernel() -> None:
    for adapter in ADAPTERS:
        for module, hook in adapter.in_kernel.items():
            wrapt.register_post_import_hook(hook, module)


def _entries(cls: type, table: Mapping[ClassName, _Entry]) -> Iterator[_Entry]:
    names = ((str(base.__module__).partition(".")[0], base.__name__) for base in cls.__mro__)
    return (table[name] for name in names if name in table)


def why_bound(cls: type) -> str | None:
    """Why instances of this class mean nothing in another process, if that is so."""
    return next((why for adapter in ADAPTERS for why in _entries(cls, adapter.bound)), None)


def is_for_one_device(cls: type) -> bool:
    tables = (dict.fromkeys(adapter.for_one_device, True) for adapter in ADAPTERS)
    return any(found for table in tables for found in _entries(cls, table))


def after_results() -> None:
    for adapter in ADAPTERS if travellers else ():
        adapter.after_results()


def is_loose(obj: Any) -> bool:
    return any(test(obj) for adapter in ADAPTERS for test in _entries(type(obj), adapter.loose))


def stand_in(cls: type) -> type | None:
    return next((it for adapter in ADAPTERS for it in _entries(cls, adapter.stand_ins)), None)


def has_view(cls: type) -> bool:
    """Whether the adapters' views replace all of the class's own pickling methods."""
    methods = ("__getstate__", "__setstate__", "__reduce__", "__reduce_ex__")
    owners = [base for base in cls.__mro__[:-1] if any(name in vars(base) for name in methods)]
    return bool(_views(cls)) and all(map(is_viewed, owners))


def is_viewed(cls: type) -> bool:
    name = (str(cls.__module__).partition(".")[0], cls.__name__)
    return any(name in adapter.views for adapter in ADAPTERS)


@lru_cache(maxsize=512)
def _views(cls: type) -> tuple[View, ...]:
    return tuple(view for adapter in ADAPTERS for view in _entries(cls, adapter.views))


def travelling_state(obj: Any) -> State:
    """An object's attributes, without what a library put there for this process alone."""
    state: State = vars(obj)
    for view in _views(type(obj)):  # type: ignore[arg-type]
        state = view(state)
    return state
