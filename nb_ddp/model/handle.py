"""What the kernel has in place of an object that lives on the ranks."""

import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, ClassVar, NoReturn, Protocol

from nb_ddp.errors import StateError
from nb_ddp.model.delta import Held


class Unreachable(StateError, AttributeError):
    """`hasattr` takes it for a no, since tools ask every variable for all sorts of attributes."""


Unreachable.__name__ = StateError.__name__


@dataclass
class Absent:
    """A rank's answer where Python expects an error, as for a missing attribute."""

    error: Exception


@dataclass
class Place:
    """Where a handle's object is."""

    variable: str
    """The ranks' variable that holds it. That is a hidden one, unless it is `label`."""
    label: str
    """The expression by which the user got it."""
    held: Held
    modes: tuple[str, ...]
    """The features under which it was made, and so must be used."""
    owner: "Owner"
    parts: dict[str, str] = field(default_factory=dict)
    """The hidden variables of the values read from it. They carry the kernel's changes to those."""


class Owner(Protocol):
    def read(self, place: Place, template: str, *values: Any) -> Any:
        """Evaluates `template` on the ranks, with `{0}` for the object and then the values."""

    def call(self, place: Place, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any: ...

    def describe(self, place: Place) -> str: ...

    def attributes(self, place: Place) -> list[str]: ...

    def require_alive(self, place: Place) -> None: ...


class Handle:
    """It has no attribute of its own that could hide one of its object's."""

    __slots__ = ("__weakref__", "_nb_ddp_place")

    def __init__(self, place: Place) -> None:
        object.__setattr__(self, "_nb_ddp_place", place)

    def __getattr__(self, name: str) -> Any:
        if name.startswith(("__", "_ipython_", "_repr_")) or not name.isidentifier():
            raise AttributeError(name)
        return _read(self, f"{{0}}.{name}")

    def __setattr__(self, name: str, value: Any) -> None:
        _read(self, "{0}.__setattr__({1}, {2})", name, value)

    def __delattr__(self, name: str) -> None:
        _read(self, "{0}.__delattr__({1})", name)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return place_of(self).owner.call(place_of(self), args, kwargs)

    def __getitem__(self, key: Any) -> Any:
        return _read(self, f"{{0}}[{key!r}]") if type(key) is int else _read(self, "{0}[{1}]", key)

    def __setitem__(self, key: Any, value: Any) -> None:
        _read(self, "{0}.__setitem__({1}, {2})", key, value)

    def __contains__(self, item: Any) -> bool:
        return bool(_read(self, "{1} in {0}", item))

    def __len__(self) -> int:
        return int(_read(self, "len({0})"))

    def __bool__(self) -> bool:
        return bool(_read(self, "bool({0})"))

    def __iter__(self) -> Iterator[Any]:
        return _read(self, "iter({0})")  # type: ignore[no-any-return]

    def __next__(self) -> Any:
        return _read(self, "next({0})")

    def __dir__(self) -> list[str]:
        return place_of(self).owner.attributes(place_of(self))

    def __repr__(self) -> str:
        return place_of(self).owner.describe(place_of(self))

    def __reduce__(self) -> NoReturn:
        raise TypeError(f"{self!r} cannot be pickled or copied here. Do that in a %%ddp cell.")


def place_of(handle: Handle) -> Place:
    return object.__getattribute__(handle, "_nb_ddp_place")  # type: ignore[no-any-return]


def _read(handle: Handle, template: str, *values: Any) -> Any:
    return place_of(handle).owner.read(place_of(handle), template, *values)


def resolve(variable: str) -> Any:
    """What a handle arrives as in a rank."""
    return vars(sys.modules["__main__"])[variable]


@dataclass
class Outlet:
    """Stands for a queue of the kernel's in a handle's call. What rank 0 puts in arrives there."""

    number: int
    send: ClassVar[Callable[[tuple[int, Any]], None]]
    """A rank sets this."""

    def put(self, item: Any, block: bool = True, timeout: float | None = None) -> None:
        Outlet.send((self.number, item))

    put_nowait = put
