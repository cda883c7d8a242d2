"""Describes any object by its kind, some plain data, and its parts. The kernel may lack torch."""

import collections
import contextlib
import functools
import gc
import inspect
import io
import marshal
import operator
import pickle
import sys
import types
import warnings
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from nb_ddp.base import raw
from nb_ddp.base.sources import is_users_file, is_users_module
from nb_ddp.compat import generators, library_state
from nb_ddp.compat.adapters.sharding import plain_class
from nb_ddp.compat.internals import tensors
from nb_ddp.compat.slices import Slice, is_sliced, slice_of
from nb_ddp.features.checkpoint import hooks, memory
from nb_ddp.features.checkpoint.memory import Content

ATOMS = frozenset({type(None), bool, int, float, complex, str, bytes, range})
CLASS = ("class",)
"""The label of an object's class, if that is the user's. An attribute's label is its name."""
TABLES = frozenset({"_modules", "_parameters", "_buffers"})
_MANY, _LARGEST_EXCERPT = 64, 4 << 20
_REDUCERS = "__reduce__", "__reduce_ex__"
_SET_BY_FRAMEWORKS = frozenset(
    {"forward", "_original_forward", "_is_accelerate_prepared", "step", "_trainer"}
    | {"_has_rebuilt_buckets", tensors.COMPILED_CALL}
)
_SEQUENCES = (list, tuple, dict, set, collections.deque)


class Description(NamedTuple):
    kind: str
    data: Any = None
    parts: dict[Any, Any] = {}  # noqa: RUF012
    content: Content | None = None


KEPT = Description("kept")
_PLAIN_SIZE = type("Plain", (), {}).__basicsize__


def path_of(cls: type) -> tuple[str, str]:
    return (cls := plain_class(cls)).__module__, cls.__qualname__


def is_trained(value: Any) -> bool:
    """Whether it is a model or an optimizer."""
    torch = sys.modules.get("torch")
    return bool(torch) and issubclass(type(value), (torch.nn.Module, torch.optim.Optimizer))  # type: ignore[union-attr]


def describe(value: Any, is_running: bool, of_pass: Callable[[Any], Description | None]) -> Any:
    """`is_running` is for an iterator that a `for` holds, which cannot be replaced."""
    cls, torch, numpy = type(value), sys.modules.get("torch"), sys.modules.get("numpy")
    if is_trained(value):
        return _of_model(value)
    if torch and (found := _of_torch(value, torch)):
        return found
    if numpy and cls is numpy.ndarray and not value.dtype.hasobject and not value.dtype.names:
        dense = value if value.flags.c_contiguous else value.copy()
        content = Content(memoryview(dense.reshape(-1).view("B")))
        return Description("array", (value.dtype.str, value.shape), {}, content)
    if numpy and cls is numpy.memmap and _stays_in_its_file(value):
        return KEPT
    if issubclass(cls, _SEQUENCES):
        return _of_container(value)
    if generators.among([value]):
        return Description("generator", dumps(value))
    if found := _of_code(value) or of_pass(value):
        return found
    if cls in (io.StringIO, io.BytesIO) and not value.closed:
        return Description("stated", None, {0: value.__getstate__()})
    if issubclass(cls, io.IOBase):
        return _of_file(value)
    if cls.__module__ in ("builtins", "itertools") and issubclass(cls, Iterator):
        return _of_iterator(value, is_running)
    if held := library_state.named_in(library_state.HELD, value):
        return Description("holder", None, held)
    if library_state.has_none(cls.__module__, cls.__name__):
        return KEPT
    is_plain = cls.__basicsize__ <= _PLAIN_SIZE and cls.__dictoffset__
    is_known = is_users_module(home := cls.__module__) or home.startswith(library_state.ARE_PLAIN)
    if is_plain and (is_known or not (_pickles_itself(cls) or home in library_state.HAVE_ROWS)):
        return Description("object", None, _attributes(value))
    try:
        # Unlike a pickle, its state keeps what it shares with other variables.
        has_slots = is_users_module(home) and hasattr(cls, "__slots__")
        if (is_plain or has_slots) and not _pickles_itself(cls, _REDUCERS):
            state = value.__getstate__()
            if type(state) is dict or (has_slots and "__slots__" in vars(cls.__mro__[-2])):
                return Description("stated", None, {0: state})
        return Description("pickled", None, {}, Content(dumps(value)))
    except Exception:
        return Description("object", None, _attributes(value)) if is_plain else KEPT


def _stays_in_its_file(array: Any) -> bool:
    return array.mode in ("r+", "w+") or (array.mode == "r" and array.nbytes > _LARGEST_EXCERPT)


def _pickles_itself(cls: type, names: tuple[str, ...] = (*_REDUCERS, "__getstate__")) -> bool:
    return any(getattr(cls, each) is not getattr(object, each) for each in names)


def _attributes(value: Any) -> dict[Any, Any]:
    cls = plain_class(type(value))
    return dict[Any, Any](raw.attributes(value)) | (
        {CLASS: cls} if is_users_module(cls.__module__) else {}
    )


def _of_model(model: Any) -> Description:
    if plain_class(type(model)) is not type(model) and hasattr(model, "reshard"):
        model.reshard()  # after a forward pass alone, FSDP's root holds whole parameters
    parts = _attributes(model)
    if type(model).__name__ == "FullyShardedDataParallel":  # its first call sets up the rest
        parts = {name: it for name, it in parts.items() if name in (*TABLES, "training")}
    empty = {name for name, table in hooks.tables(model).items() if not table}
    for name in [*parts]:
        # The user's own `step` may be a counter, where a scheduler puts a function.
        is_counter = name == "step" and not callable(parts[name])
        if name in empty or (name in _SET_BY_FRAMEWORKS and not is_counter):
            del parts[name]
    if "param_groups" in parts:  # so the parameters are matched by their order in the groups
        parts = {"param_groups": None} | parts
    return Description("object", None, parts)


def _of_torch(value: Any, torch: Any) -> Description | None:
    if type(value) is torch.device:
        return Description("device", value.type)
    if type(value) is torch.UntypedStorage:
        return Description("storage", value.device.type != "cpu", {}, Content(memory.flat(value)))
    if type(value) is hooks.handle_class():
        return Description("stated")  # its state is set once the hooks are back
    if type(value) is Slice:
        content = Content(value.own.contiguous().view(torch.uint8))
        form = not value.own.is_cpu, value.size, _name(value.dtype)
        return Description("slice", form, {}, content)
    if not issubclass(type(value), torch.Tensor):
        return None
    if hasattr(type(value), "own_rows"):
        own, dim = value.own_rows()
        return Description("rows", dim, {"own": own})
    is_parameter = isinstance(value, torch.nn.Parameter)
    facts: dict[str, Any] = {"shape": tuple(value.shape), "is_parameter": is_parameter}
    facts |= {"learns": value.requires_grad and value.is_leaf}
    parts: dict[Any, Any] = {"grad": value.grad} if value.is_leaf else {}
    for label, (table, key) in hooks.of_the_user(value).items() if facts["learns"] else ():
        parts[label] = table[key]
    if type(value).__name__ == "DTensor":
        place = tensors.shard_place(value)
        facts |= {"stride": value.stride(), "placements": dumps(value.placements)}
        parts |= {"local": tensors.local(value), "mesh": value.device_mesh}
        return Description("dtensor", facts | {"start": place and tuple(place[1])}, parts)
    is_special = value.is_quantized or value.is_nested or value.is_conj() or value.is_neg()
    if is_special or value.layout is not torch.strided:
        return Description("pickled", None, {}, Content(pickle.dumps(value.detach())))
    is_wrapper = type(value).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__
    if value.is_meta or (is_wrapper and not is_sliced(value)):
        return KEPT
    storage: Any = slice_of(value) if is_sliced(value) else value.untyped_storage()
    if value.numel() and not is_sliced(value) and not storage.nbytes():
        return KEPT  # FSDP has freed it
    facts |= {"stride": value.stride(), "start": value.storage_offset()}
    return Description("tensor", facts | {"dtype": _name(value.dtype)}, parts | {"data": storage})


def _name(dtype: Any) -> str:
    return str(dtype).removeprefix("torch.")


def _of_container(value: Any) -> Description:
    cls = type(value)
    base: Any = next(each for each in _SEQUENCES if issubclass(cls, each))
    if cls in (list, dict, tuple) and len(value) > _MANY:
        with contextlib.suppress(_NotPlain, ValueError, RecursionError):
            return Description("bulk", None, {}, Content(_plain_dumps(value)))
    parts = _attributes(value)
    if base is not dict:
        items = list(base.__iter__(value))
        if base is set and all(type(each) in ATOMS for each in items):
            items.sort(key=repr)
        return Description("items", getattr(value, "maxlen", None), parts | dict(enumerate(items)))
    base = collections.OrderedDict if issubclass(cls, collections.OrderedDict) else dict
    for place, (key, item) in enumerate(list(base.items(value))):
        if type(key) in ATOMS:
            parts["at", key] = item
        else:
            parts |= {("key", place): key, ("value", place): item}
    if issubclass(cls, collections.defaultdict):
        parts["factory",] = value.default_factory
    return Description("mapping", None, parts)


def _of_code(value: Any) -> Description | None:
    cls = type(value)
    if cls is types.MethodType:
        return Description("method", None, {0: value.__func__, 1: value.__self__})
    if cls is functools.partial:
        return Description("partial", None, {0: value.func, 1: value.args, 2: value.keywords})
    if cls is types.CellType:
        with contextlib.suppress(ValueError):
            return Description("cell", None, {0: value.cell_contents})
        return Description("cell")
    if cls is types.FunctionType and _may_hold_state(value):
        own = [vars(value)] if vars(value) else []
        parts = value.__closure__, value.__defaults__, value.__kwdefaults__, *own
        facts = value.__globals__.get("__name__"), marshal.dumps(value.__code__, 2)
        return Description("function", facts, dict(enumerate(parts)))
    if issubclass(cls, type) and is_users_module(value.__module__):
        public = {name: it for name, it in vars(value).items() if not name.startswith("_")}
        data = {name: it for name, it in public.items() if not hasattr(type(it), "__get__")}
        return Description("class", path_of(value), {} if hasattr(value, "_member_map_") else data)
    if cls is types.ModuleType:
        return Description("module", value.__name__)
    return None


def _may_hold_state(function: Any) -> bool:
    """fastai's schedules are closures."""
    is_schedule = function.__module__ == "fastai.callback.schedule" and function.__closure__
    return bool(is_schedule or is_users_file(function.__code__.co_filename))


def _of_file(file: Any) -> Description:
    with contextlib.suppress(OSError, ValueError, AttributeError):
        if file.writable() and file.seekable():
            file.flush()
            return Description("file", None if "a" in file.mode else (file.name, file.tell()))
    return KEPT


def _of_iterator(iterator: Any, is_running: bool) -> Description:
    if type(iterator) is types.GeneratorType:
        if (frame := iterator.gi_frame) is None:
            return Description("ended")
        own = dict(frame.f_locals)
        held = [it for it in _iterators_in(iterator) if not any(it is v for v in own.values())]
        is_new = inspect.getgeneratorstate(iterator) == inspect.GEN_CREATED
        return Description(
            "frame",
            None if is_new else frame.f_lineno - frame.f_code.co_firstlineno + 1,
            own | dict(enumerate(held)),
        )
    if is_running:
        inner = _iterators_in(iterator)
        has_items = not inner or type(iterator).__name__ == "cycle"
        items = [it for it in gc.get_referents(iterator) if has_items and _is_sequence(it)]
        return Description("running", remaining(iterator), dict(enumerate([*inner, *items])))
    with contextlib.suppress(TypeError), warnings.catch_warnings(action="ignore"):
        return Description("reduced", None, dict(enumerate(iterator.__reduce__())))
    return KEPT


def _is_sequence(value: Any) -> bool:
    return type(value) in (list, tuple, dict) or type(value).__name__ == "ndarray"


def _iterators_in(holder: Any) -> list[Any]:
    held = gc.get_referents(holder)
    inner = (it for each in held for it in (each if type(each) is tuple else [each]))
    return [each for each in inner if issubclass(type(each), Iterator)]


def remaining(iterator: Any) -> int | None:
    """A number that falls by one with each item, if the iterator has one."""
    if type(iterator) is enumerate:
        return -int(iterator.__reduce__()[1][1])
    return operator.length_hint(iterator) if hasattr(iterator, "__length_hint__") else None


class _NotPlain(Exception):
    pass


class _PlainPickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        is_code = isinstance(value, type | types.BuiltinFunctionType)
        numpy = sys.modules.get("numpy")
        if not (is_code or (numpy and isinstance(value, numpy.generic | numpy.dtype))):
            raise _NotPlain
        return NotImplemented


def _plain_dumps(value: Any) -> bytes:
    pickler = _PlainPickler(file := io.BytesIO(), 5)
    pickler.fast = True  # so that equal values give equal bytes
    pickler.dump(value)
    return file.getvalue()


class _Pickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        torch = sys.modules.get("torch")
        if not (torch and issubclass(type(value), torch.Tensor)):
            return NotImplemented
        if type(value) not in (torch.Tensor, torch.nn.Parameter):
            raise pickle.PicklingError("pickling this tensor may need the other ranks")
        if value.dtype is torch.uint8 and value.ndim == 1 and value.is_cpu and len(value):
            read = functools.partial(torch.frombuffer, dtype=torch.uint8)  # as a generator's state
            return read, (bytearray(Content(value.contiguous()).as_bytes()),)
        return NotImplemented


def dumps(value: Any) -> bytes:
    _Pickler(file := io.BytesIO(), 5).dump(value)
    return file.getvalue()
