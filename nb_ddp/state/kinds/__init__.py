"""Tells which kind an object is. torch and NumPy are imported only once their objects appear."""

import datetime
import decimal
import enum
import functools
import logging
import pathlib
import pickle
import sys
import types
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Collection, Sequence
from itertools import chain, compress, count, repeat
from operator import is_
from typing import Any

import cloudpickle

from nb_ddp.base import raw
from nb_ddp.compat import adapters
from nb_ddp.model import stored_names
from nb_ddp.model.handle import Handle
from nb_ddp.state.kinds import adapted, chunks, classes, code, containers, reduced, sealed
from nb_ddp.state.kinds.base import FEW, CannotTravel, Geometry, Kind

VALUE = containers.Value()
REDUCED = reduced.Reduced()
INSTANCE, _MODULE_GLOBAL = containers.Instance(), containers.ModuleGlobal()
_FUNCTION, _CLASS, _LOOKUP = code.Function(), classes.Class(), reduced.Lookup()
_CACHED = reduced.Cached()
_MODULE, _MADE_MODULE, _SEALED = code.Module(), code.MadeModule(), sealed.Sealed()
_EXACT: dict[type, Kind] = {
    **dict.fromkeys((tuple, frozenset), containers.Frozen()),
    **dict.fromkeys((list, set), containers.Collection()),
    **dict.fromkeys((dict, OrderedDict, defaultdict), containers.Mapping()),
    types.CellType: code.Cell(),
    types.SimpleNamespace: INSTANCE,
    pickle.PickleBuffer: _SEALED,
    Handle: reduced.Handled(),
}
_ATOMS = frozenset(
    {type(None), bool, int, float, complex, str, bytes, range, types.CodeType}
    | {types.EllipsisType, types.NotImplementedType, pathlib.PosixPath, decimal.Decimal}
    | {datetime.date, datetime.datetime, datetime.time, datetime.timedelta, Geometry}
)
_BUILT_INS = frozenset(map(id, (dict, OrderedDict, defaultdict)))
_ATOMS_IF_IMPORTED = {
    "torch": ("dtype", "device", "Size", "layout", "memory_format"),
    "fractions": ("Fraction",),
    "uuid": ("UUID",),
    "pandas": ("Timestamp", "Timedelta"),
    "pandas.api.typing": ("NaTType", "NAType"),
}
_PICKLING = ("__reduce_ex__", "__reduce__", "__getstate__")
_PICKLING_EXTRAS = ("__setstate__", "__getnewargs__", "__getnewargs_ex__")
# These packages' singletons hold per-process state, and their extension types hide no state.
_CORE_PACKAGES = sys.stdlib_module_names | {"numpy", "torch"}

_METHODS = (types.MethodType, types.BuiltinMethodType)

Rule = Kind | Callable[[Any], Kind]


class Classifier:
    """Chooses each object's `Kind`. It lives for one scan, since classes and modules can change."""

    def __init__(self, by_name: Collection[str] = ()) -> None:
        """`by_name`: notebook classes and functions that the receiver has under the same name."""
        self._by_name = by_name
        self._rules: dict[type, Rule] = {**_EXACT, chunks.Chunk: lambda chunk: chunk.kind}
        self._atoms = set(_ATOMS)
        self._globals: dict[str, dict[int, str]] = {}
        for home, names in _ATOMS_IF_IMPORTED.items():
            if module := sys.modules.get(home):
                self._atoms.update(filter(None, map(vars(module).get, names)))
        if numpy := sys.modules.get("numpy"):
            self._atoms.update(set(numpy.sctypeDict.values()) - {numpy.void, numpy.object_})

    def is_atom(self, obj: Any) -> bool:
        """Whether the object is deeply immutable, so that its identity does not matter."""
        cls = type(obj)
        if cls is tuple or cls is frozenset:
            return self._atoms.issuperset(map(type, obj)) or all(map(self.is_atom, obj))
        return cls in self._atoms or id(obj) in _BUILT_INS

    def mutable_indices(self, parts: Sequence[Any]) -> Sequence[int]:
        atoms = self._atoms
        if len(parts) < FEW:
            return [i for i, p in enumerate(parts) if type(p) not in atoms and not self.is_atom(p)]
        classes = set(map(type, parts))
        others = classes - atoms
        if tuple in others:
            tuples = compress(parts, map(is_, map(type, parts), repeat(tuple)))
            if atoms.issuperset(map(type, chain.from_iterable(tuples))):
                others.remove(tuple)
        if not others:
            return []
        found: Sequence[int] = range(len(parts))
        if others != classes:
            found = list(compress(count(), map(others.__contains__, map(type, parts))))
        if others.isdisjoint((tuple, frozenset, type)):
            return found
        unsure = map({tuple, frozenset, type}.__contains__, map(type, parts))
        also_atoms = {i for i in compress(count(), unsure) if self.is_atom(parts[i])}
        return [i for i in found if i not in also_atoms] if also_atoms else found

    def kind_of(self, obj: Any) -> Kind:
        if self.is_atom(obj):
            return VALUE
        cls = type(obj)
        rule = self._rules.get(cls) or self._rules.setdefault(cls, self._rule_for(cls))
        return rule if isinstance(rule, Kind) else rule(obj)

    def _rule_for(self, cls: type) -> Rule:
        if cls is types.FunctionType or issubclass(cls, type):
            return self._definition
        if issubclass(cls, types.ModuleType):
            return self._module
        if issubclass(cls, enum.Enum | logging.Logger):
            return _LOOKUP
        if cls is reduced.CACHED:
            return lambda obj: _CACHED if obj.__module__ == "__main__" else REDUCED
        if why := adapters.why_bound(cls):
            return functools.partial(adapted.kind_of_bound, why)
        rule = _torch_rule(cls) or _numpy_rule(cls) or adapted.kind_for(cls)
        if rule is not None:
            return rule
        is_core = str(cls.__module__).partition(".")[0] in _CORE_PACKAGES
        kind: Kind = INSTANCE if _is_plain(cls) else REDUCED
        if kind is REDUCED and not reduced.plain_base(cls) and _is_foreign_extension(cls):
            kind = _SEALED
        elif kind is REDUCED and not is_core and cls.__module__ != "__main__":
            return self._by_its_state
        if cls in _METHODS:
            return lambda obj: _of_global_stream(obj) or self._singleton(obj, kind, is_core) or kind
        return lambda obj: self._singleton(obj, kind, is_core) or kind

    def _by_its_state(self, obj: Any) -> Kind:
        """Chooses the kind for a whole class from one instance, since the test pickles it twice."""
        kind = self._rules[type(obj)] = _SEALED if reduced.shows_insides(obj) else REDUCED
        return kind

    def _definition(self, obj: Any) -> Kind:
        if code.is_importable(obj):
            if (obj.__module__, obj.__qualname__) in stored_names.NUMBERED:
                return code.Own(obj)
            is_hooked = obj.__name__ == "step" and hasattr(obj, "hooked")
            return (code.HookedStep if is_hooked else code.Named)(obj.__module__, obj.__qualname__)
        name = obj.__qualname__
        if name in self._by_name and vars(sys.modules["__main__"]).get(name) is obj:
            return code.Named("__main__", name)
        if isinstance(obj, type) and obj.__module__ == "builtins":
            for alias, value in vars(types).items():
                if value is obj:
                    return code.Named("types", alias)
        return _CLASS if isinstance(obj, type) else _FUNCTION

    def _module(self, obj: Any) -> Kind:
        name = code.Module.name(obj)
        parent, _, leaf = str(getattr(obj, "__name__", "")).rpartition(".")
        if name is None and getattr(sys.modules.get(parent), leaf, None) is obj:
            return code.Named(parent, leaf)
        if name is None and (home := _holder_of(obj)):
            return code.Named(*home)
        has_source = vars(obj).get("__file__") or vars(obj).get("__spec__")
        made = type(obj) is types.ModuleType and not has_source and not parent
        return _MADE_MODULE if made and name != "__main__" else _MODULE

    def _singleton(self, obj: Any, kind: Kind, is_core: bool) -> Kind | None:
        for stream in ("stdout", "stderr", "stdin"):
            if obj is getattr(sys, stream):
                return code.Named("sys", stream)
        home = type(obj).__module__
        if home not in self._globals:
            scope = {} if home == "__main__" else getattr(sys.modules.get(home), "__dict__", {})
            self._globals[home] = {id(v): k for k, v in list(scope.items()) if k != "_"}
        name = self._globals[home].get(id(obj))
        if name is not None and is_core:
            return code.Named(home, name)
        return _MODULE_GLOBAL if name is not None and kind is INSTANCE else None


def _of_global_stream(method: Any) -> Kind | None:
    """Sends a function like `random.choice` by name, so that a rank uses its own generator."""
    name = getattr(method, "__name__", "")
    for home in ("random", "numpy.random"):
        if getattr(sys.modules.get(home), name, None) is method:
            return code.Named(home, name)
    return None


def _holder_of(module: Any) -> tuple[str, str] | None:
    """Finds the C extension that holds this submodule, which may exist only as its attribute."""
    for name, holder in list(sys.modules.items()):
        scope = raw.attributes(holder)
        if str(scope.get("__file__")).endswith(".so"):
            for key, value in scope.items():
                if value is module:
                    return name, key
    return None


def pickles_as_usual(cls: type) -> bool:
    is_own = any(getattr(cls, name) is not getattr(object, name) for name in _PICKLING)
    return not is_own and cls not in cloudpickle.Pickler.dispatch_table


def _is_plain(cls: type) -> bool:
    return (
        pickles_as_usual(cls)
        and not any(name in vars(base) for base in cls.__mro__ for name in _PICKLING_EXTRAS)
        and not any(vars(base).get("__slots__") for base in cls.__mro__)
        and cls.__dictoffset__ != 0
        and cls.__name__ != "cached_property"
        and reduced.plain_base(cls) is object
    )


def has_plain_slots(cls: type) -> bool:
    """Whether the slots are the class's whole state. A frozen dataclass's pickling just copies
    them.
    """
    own = (
        vars(base).get(name) for base in cls.__mro__[:-1] for name in _PICKLING + _PICKLING_EXTRAS
    )
    return (
        "__slots__" in vars(cls)
        and not cls.__dictoffset__
        and all(getattr(it, "__module__", None) == "dataclasses" for it in own if it)
        and cls not in cloudpickle.Pickler.dispatch_table
        and reduced.plain_base(cls) is object
    )


def _is_foreign_extension(cls: type) -> bool:
    native = next(base for base in reversed(cls.__mro__) if not reduced.plain_base(base))
    package = str(native.__module__).partition(".")[0]
    return package not in _CORE_PACKAGES and package != "__main__"


def _torch_rule(cls: type) -> Rule | None:
    torch = sys.modules.get("torch")
    if cls.__module__ == f"{__name__}.shards":
        return sys.modules[cls.__module__].JOINED  # type: ignore[no-any-return]
    if torch is None or not any(str(b.__module__).startswith("torch") for b in cls.__mro__):
        return None
    from nb_ddp.state.kinds import tensors

    if cls.__name__ == "DTensor":
        from nb_ddp.state.kinds import shards

        return shards.SHARDED
    if issubclass(cls, torch.Tensor):
        return lambda obj: tensors.kind_of(obj) or REDUCED
    if cls is torch.UntypedStorage:
        return tensors.STORAGE
    if issubclass(cls, torch.nn.Module) and tensors.is_plain_module(cls):
        return tensors.MODULE
    if issubclass(cls, torch.optim.Optimizer) and tensors.is_plain_module(cls):
        return tensors.OPTIMIZER
    if cls.__name__ in ("ProcessGroup", "DeviceMesh", "Work"):
        return _bound_to_ranks
    return None


def _bound_to_ranks(obj: Any) -> Kind:
    raise CannotTravel("it belongs to the ranks' process group")


def _numpy_rule(cls: type) -> Rule | None:
    numpy = sys.modules.get("numpy")
    if numpy is None or not issubclass(cls, numpy.ndarray | numpy.dtype):
        return None
    from nb_ddp.state.kinds import arrays

    if issubclass(cls, numpy.dtype):
        return VALUE
    return lambda obj: arrays.kind_of(obj) or (_SEALED if type(obj) is numpy.ndarray else REDUCED)
