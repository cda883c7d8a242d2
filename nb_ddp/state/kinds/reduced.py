"""Objects that describe themselves through pickle's `__reduce__`."""

import array
import contextlib
import copyreg
import enum
import functools
import gc
import io
import pickle
import struct
import sys
import types
import weakref
from collections import OrderedDict, defaultdict, deque
from typing import Any

import cloudpickle

from nb_ddp.model import handle
from nb_ddp.state.kinds import left_out
from nb_ddp.state.kinds.base import CannotTravel, Capture, Content, Kind
from nb_ddp.state.kinds.code import find
from nb_ddp.state.receiver import Receiver

_POINTER = struct.calcsize("P")
_REFILLABLE = (OrderedDict, defaultdict, dict, list, set, deque, bytearray, array.array, object)
_BLANK_MAKERS = ("__newobj__", "__newobj_ex__", "_reconstructor")
_VIEWS = {
    type(getattr(mapping(), kind)())
    for mapping in (dict, OrderedDict)
    for kind in ("keys", "values", "items")
}
CACHED = type(functools.cache(len))


def plain_base(cls: type) -> type | None:
    """The built-in that `cls` extends, if all that it adds is Python attributes."""
    base = next(base for base in _REFILLABLE if issubclass(cls, base))
    room = len(_slot_names(cls)) + (cls.__dictoffset__ > 0) + (cls.__weakrefoffset__ > 0)
    return base if cls.__basicsize__ <= base.__basicsize__ + room * _POINTER else None


def _slot_names(cls: type) -> list[str]:
    return [
        name
        for owner in cls.__mro__
        if "__slots__" in vars(owner)
        for name, value in vars(owner).items()
        if isinstance(value, types.MemberDescriptorType)
    ]


def reduce(obj: Any) -> tuple[Any, ...] | str:
    cls = type(obj)
    if cls in weakref.ProxyTypes:
        raise CannotTravel("it is a weak proxy")
    if isinstance(obj, io.IOBase) and obj.closed:
        return _closed_file, (str(getattr(obj, "name", "")),)
    if isinstance(obj, io.IOBase) and not isinstance(obj, io.BytesIO | io.StringIO):
        raise CannotTravel("it is a file handle")
    if cls is weakref.ref:
        return (_dead_reference, ()) if obj() is None else (weakref.ref, (obj(),))
    if cls is types.MethodType and isinstance(obj.__func__, types.FunctionType):
        return _bind, (obj.__func__, obj.__self__)
    if cls in _VIEWS:  # cloudpickle would copy it, and it would no longer follow its dict
        (mapping,) = gc.get_referents(obj)
        return _view, (mapping, cls.__name__.partition("_")[2])
    if cls is functools.cached_property:
        return cls, (obj.func,), {"attrname": obj.attrname}
    if isinstance(obj, enum.Enum):
        own = {key: value for key, value in vars(obj).items() if not key.startswith("_")}
        return (*obj.__reduce_ex__(5)[:2], own or None)
    reducer = cloudpickle.Pickler.dispatch_table.get(cls)
    return reducer(obj) if reducer else obj.__reduce_ex__(5)  # type: ignore[no-any-return]


def _bind(function: Any, owner: Any) -> Any:
    return types.MethodType(function, owner)


def _view(mapping: Any, kind: str) -> Any:
    return getattr(OrderedDict if isinstance(mapping, OrderedDict) else dict, kind)(mapping)


def _cache(function: Any, parameters: dict[str, Any]) -> Any:
    return functools.lru_cache(**parameters)(function)


def _closed_file(name: str) -> Any:
    file: Any = io.StringIO()
    file.name = name
    file.close()
    return file


def _be_own_dict(obj: Any, _: None) -> None:
    obj.__dict__ = obj


def _dead_reference() -> Any:
    return weakref.ref(set())


def _look_up(module: str, name: str) -> Any:
    __import__(module)
    return find(sys.modules[module], name)


class Reduced(Kind):
    """The parts are the six items of `__reduce__`. An update's payload lists attribute names."""

    head = 2
    copies_parts = True

    def capture(self, obj: Any) -> Capture:
        # Read `__dict__` first, since reading can create it, which changes `__reduce__`'s result.
        own = getattr(obj, "__dict__", None) if type(obj).__dictoffset__ else None
        recipe = self.recipe(obj)
        if isinstance(recipe, str):
            module = pickle.whichmodule(obj, recipe)  # type: ignore[attr-defined]
            if module != "__main__":
                recipe = _look_up, (module, recipe)
            else:
                recipe = object.__new__, (type(obj),), vars(obj)
        make, arguments, state, items, pairs, setter = [*recipe, None, None, None, None][:6]
        if own is obj:
            state, setter = None, _be_own_dict
        elif state is own and own is not None:
            state = dict(own)
        elif type(state) is tuple and len(state) == 2 and state[0] is own and own is not None:
            state = (dict(own), state[1])
        items, pairs = (None if part is None else list(part) for part in (items, pairs))
        return (make, arguments, state, items, pairs, setter), None

    def recipe(self, obj: Any) -> tuple[Any, ...] | str:
        return reduce(obj)

    def payload(self, obj: Any, out: Any, is_new: bool) -> Any:
        return None if is_new else list(getattr(obj, "__dict__", ()))

    def create(self, content: Content, receiver: Receiver) -> Any:
        return content.parts[0](*content.parts[1])

    def fill(self, obj: Any, content: Content, receiver: Receiver) -> None:
        state, items, pairs, setter = content.parts[2:]
        for item in items or ():
            obj.append(item)
        for key, value in pairs or ():
            obj[key] = value
        if setter is not None:
            setter(obj, state)
        elif state is not None:
            _set_state(obj, state)

    def update(self, obj: Any, content: Content, receiver: Receiver) -> Any:
        own = left_out.set_aside(obj, content.payload or ())
        successor = self._refill(obj, content, receiver)
        left_out.put_back(successor, own, content.parts[2])
        return successor

    def _refill(self, obj: Any, content: Content, receiver: Receiver) -> Any:
        make, arguments, state, items, pairs, _ = content.parts
        base = plain_base(type(obj))
        starts_blank = getattr(make, "__module__", "") == copyreg.__name__
        if base and starts_blank and make.__name__ in _BLANK_MAKERS:
            if obj.__class__ is not arguments[0]:
                object.__setattr__(obj, "__class__", arguments[0])
            _drop_attributes(obj, content.payload)
            for name in _slot_names(type(obj)):
                if not hasattr(obj, "__setstate__") and hasattr(obj, name):
                    object.__delattr__(obj, name)
            if items is not None or pairs is not None:
                _empty(obj, base)
            if make.__name__ != "_reconstructor" or base is object:
                self.fill(obj, content, receiver)
                return obj
        fresh = self.create(content, receiver)
        self.fill(fresh, content, receiver)
        if fresh is obj:
            return obj
        if base and type(fresh) is type(obj):
            _transplant(fresh, obj, base)
            return obj
        # Random generators and iterators can take a new state. Some extension types ignore it.
        if state is not None and not hasattr(obj, "__array__"):
            with contextlib.suppress(Exception):
                _set_state(obj, state)
        return obj if receiver.alike(obj, fresh) else fresh


class Lookup(Reduced):
    """An enum member or a logger: rebuilding one finds the receiver's own."""

    portable = True


class Handled(Lookup):
    """A handle arrives as its object."""

    def recipe(self, obj: Any) -> tuple[Any, ...] | str:
        place = handle.place_of(obj)
        place.owner.require_alive(place)
        return handle.resolve, (place.variable,)


class Cached(Reduced):
    """A notebook function under `functools.cache`. Each process has its own cache.

    Clearing an empty cache leaves no trace, so the function gets a `cache_clear` that counts calls.
    """

    def recipe(self, obj: Any) -> tuple[Any, ...] | str:
        return _cache, (obj.__wrapped__, obj.cache_parameters())

    def capture(self, obj: Any) -> Capture:
        clear = vars(obj).setdefault("cache_clear", _CountedClear(obj))
        return super().capture(obj)[0], clear.count

    def update(self, obj: Any, content: Content, receiver: Receiver) -> Any:
        CACHED.cache_clear(obj)
        return obj


class _CountedClear:
    def __init__(self, cached: Any) -> None:
        self._clear, self.count = functools.partial(CACHED.cache_clear, cached), 0

    def __call__(self) -> None:
        self._clear()
        self.count += 1


def shows_insides(obj: Any) -> bool:
    """Whether pickling exposes a lasting buffer or container that is not one of the attributes."""
    with contextlib.suppress(Exception):
        own = [*getattr(obj, "__dict__", {}).values()]
        own += [getattr(obj, name, None) for name in ("__dict__", *_slot_names(type(obj)))]
        first, second = (left_out.holders(reduce(obj)[1:3], own) for _ in range(2))
        return not first.keys().isdisjoint(second)
    return False


def _set_state(obj: Any, state: Any) -> None:
    if hasattr(type(obj), "__setstate__"):
        obj.__setstate__(state)
        return
    attributes, slots = state if isinstance(state, tuple) else (state, None)
    if attributes:
        vars(obj).update(attributes)
    for name, value in (slots or {}).items():
        object.__setattr__(obj, name, value)


def _drop_attributes(obj: Any, kept: list[str] | None) -> None:
    """Removes attributes that the sender lacks. `update` restores those that are never pickled."""
    if kept is None or not hasattr(obj, "__dict__"):
        return
    for name in set(vars(obj)) - set(kept):
        del vars(obj)[name]


def _empty(obj: Any, base: Any) -> None:
    if base is array.array:
        del obj[:]
    elif base is not object:
        base.clear(obj)


def _transplant(source: Any, target: Any, base: Any) -> None:
    _empty(target, base)
    if issubclass(base, dict):
        for key, value in base.items(source):
            base.__setitem__(target, key, value)
    elif base is not object:
        (base.update if base is set else base.extend)(target, source)
    if hasattr(source, "__dict__"):
        vars(target).clear()
        vars(target).update(vars(source))
    for name in _slot_names(type(source)):
        if hasattr(source, name):
            object.__setattr__(target, name, getattr(source, name))
