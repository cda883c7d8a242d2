"""Classes that cannot be imported. cloudpickle takes one apart, and its methods are nodes."""

import contextlib
import enum
import io
from collections.abc import Iterator
from typing import Any

import cloudpickle

from nb_ddp.state.kinds.base import Content, Parts
from nb_ddp.state.kinds.code import is_importable
from nb_ddp.state.kinds.reduced import Reduced
from nb_ddp.state.receiver import Receiver

_OF_ENUM = ("_name_", "_value_", "__objclass__", "_sort_order_", "_inverted_")


class Class(Reduced):
    """A class sent by value. For an Enum, `__reduce__`'s list items are its members' attributes."""

    def recipe(self, obj: Any) -> tuple[Any, ...] | str:
        recipe = cloudpickle.Pickler(io.BytesIO()).reducer_override(obj)
        if recipe is NotImplemented:
            return obj.__qualname__  # type: ignore[no-any-return]
        if len(recipe) <= 2:
            return recipe  # type: ignore[no-any-return]
        recipe[2][0].pop("__slotnames__", None)  # pickle's cache, not the user's change
        if issubclass(obj, enum.Enum):
            members = [
                (name, {k: v for k, v in vars(member).items() if k not in _OF_ENUM})
                for name, member in obj.__members__.items()
            ]
            return (*recipe[:3], members, *recipe[4:])
        skeleton = recipe[1][3]
        skeleton["__qualname__"] = obj.__qualname__
        # `typing.NamedTuple` adds its own `__slots__`, and refuses a class that defines them.
        is_plainly_made = "__orig_bases__" not in vars(obj)
        if vars(obj).get("__slots__") or ("__slots__" in vars(obj) and is_plainly_made):
            skeleton["__slots__"] = obj.__slots__
        return recipe  # type: ignore[no-any-return]

    def create(self, content: Content, receiver: Receiver) -> Any:
        arguments = content.parts[1]
        groups = (each if type(each) is tuple else (each,) for each in arguments)
        with _without_hooks([it for group in groups for it in group if isinstance(it, type)]):
            return super().create(content, receiver)

    def fill(self, obj: Any, content: Content, receiver: Receiver) -> None:
        members, content.parts[3] = content.parts[3], None
        super().fill(obj, content, receiver)
        for name, attributes in members or ():
            vars(obj[name]).update(attributes)

    def update(self, obj: Any, content: Content, receiver: Receiver) -> Any:
        for name in set(vars(obj)) - set(content.payload or vars(obj)):
            if not name.startswith("__"):
                delattr(obj, name)
        self.fill(obj, content, receiver)
        return obj

    def label(self, obj: Any, parts: Parts, index: int) -> str:
        return f" -> {obj.__name__}"


@contextlib.contextmanager
def _without_hooks(makers: list[type]) -> Iterator[None]:
    """Disables the notebook's metaclass and `__init_subclass__` hooks while a class is rebuilt.

    They ran where the class was defined, and their effects travel. A library's hooks must run here
    too, since its registries do not travel. `makers` are the metaclass and the bases.
    """
    hooks = {
        (owner, name): vars(owner)[name]
        for maker in makers
        for owner in maker.__mro__
        if not is_importable(owner)
        for name in (("__new__", "__init__") if issubclass(owner, type) else ("__init_subclass__",))
        if name in vars(owner)
    }
    for owner, name in hooks:
        type.__delattr__(owner, name)
    try:
        yield
    finally:
        for (owner, name), hook in hooks.items():
            type.__setattr__(owner, name, hook)
