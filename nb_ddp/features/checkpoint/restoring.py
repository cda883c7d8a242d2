"""Gives variables the values of a checkpoint's records.

An object that is where the record's object was, and of its class, is updated in place. So whatever
cannot be saved, such as DDP's reducer, still holds the right objects. Any other is built anew.
"""

import collections
import contextlib
import functools
import importlib
import itertools
import marshal
import pickle
import pkgutil
import sys
import types
from collections.abc import Callable, Collection, Iterator
from typing import Any

from nb_ddp.base import raw
from nb_ddp.base.sources import is_users_module
from nb_ddp.compat import generators
from nb_ddp.errors import StateError
from nb_ddp.features.checkpoint import capture, hooks, kinds
from nb_ddp.features.checkpoint.capture import Record, Reference
from nb_ddp.features.checkpoint.kinds import Description
from nb_ddp.features.checkpoint.reading import Checkpoint
from nb_ddp.features.checkpoint.tensors import Tensors

ABSENT = object()
_NEVER_BUILT = frozenset({"kept", "holder", "file", "database", "frame", "running"})
_LEAVES = frozenset({"kept", "file", "database"})
_BASES = (collections.deque, list, set)


class Restoring:
    """Call `claim` for all variables, and then `value` for each."""

    def __init__(
        self,
        checkpoint: Checkpoint,
        tensors: Tensors,
        passes: Any = None,
        untouched: tuple[Any, ...] = (),
        undue: Collection[Reference] = (),
    ) -> None:
        """With no `passes` this is the kernel, which drops the parts that it cannot build.

        The cell may not have made the objects in `undue` yet, so no other must be taken for one.
        """
        self._checkpoint, self._tensors, self._passes = checkpoint, tensors, passes
        self._untouched = set(map(id, untouched))
        self.claimed: dict[Reference, Any] = {}
        self._descriptions: dict[Reference, Description] = {}
        self._taken: set[int] = set()
        self._done: dict[Reference, Any] = {}
        self._undue, self._can_build = set(undue), dict.fromkeys(undue, False)
        self._of_loaders: list[Reference] = []
        self._unsaved_by_framework: list[tuple[Any, dict[str, Any]]] = []
        self.files: list[tuple[Any, Any]] = []
        """The open files, with the name and the position that each had."""
        self.databases: list[tuple[Any, Any, Callable[[], bytes]]] = []
        """Each with its facts, and a function that gives its content."""

    def claim(self, saved: Any, existing: Any, is_running: bool = False) -> None:
        todo = collections.deque([(saved, existing, is_running)])
        of_pass = self._passes.describe if self._passes else lambda _: None
        while todo:
            reference, value, is_running = todo.popleft()
            if (
                type(reference) is not tuple
                or reference in self.claimed
                or reference in self._undue
            ):
                continue
            record = self._checkpoint.record(reference)
            is_alike = record.cls == kinds.path_of(type(value))
            if record.kind in _LEAVES and (is_alike or type(value) not in kinds.ATOMS):
                self.claimed[reference] = value
            elif id(value) in self._untouched and is_alike:
                self.claimed[reference] = self._done[reference] = value
                for module, parts in self._beside_weights(record, value):
                    self._unsaved_by_framework.append((module, parts))
                    todo += [(it, vars(module).get(name), False) for name, it in parts.items()]
            elif id(value) not in self._taken and (is_alike or self._tensors.match(record, value)):
                if self._tensors.is_final:
                    _catch_up(record, value, self._passes)
                found = kinds.describe(value, is_running, of_pass)
                if not self._fits(record, value, found):
                    continue
                self.claimed[reference], self._descriptions[reference] = value, found
                self._taken.add(id(value))
                for label, each in record.parts.items():
                    if label in found.parts and (record.kind != "pass" or label == "loader"):
                        todo.append((each, found.parts[label], capture.holds_running(record.kind)))

    def _beside_weights(self, record: Record, module: Any) -> Iterator[tuple[Any, dict[str, Any]]]:
        """A trainer's checkpoint lacks the lists and counters of a model, and its metrics."""
        if is_users_module(home := record.cls[0]) or home.startswith("torchmetrics."):
            public = (it for it in record.parts if type(it) is str and not it.startswith("_"))
            yield module, {it: record.parts[it] for it in public}
        inner = self._checkpoint.record(record.parts["_modules"]).parts
        for name, each in vars(module)["_modules"].items():
            found = self._checkpoint.record(at) if (at := inner.get(("at", name))) else None
            if found and found.cls == kinds.path_of(type(each)):
                yield from self._beside_weights(found, each)

    def _fits(self, record: Record, value: Any, found: Description) -> bool:
        if record.kind in Tensors.KINDS:
            return self._tensors.can_update(record, value, found)
        if record.kind == "class":
            return bool(record.data == found.data)
        return record.kind == found.kind or {record.kind, found.kind} <= {
            "bulk",
            "items",
            "mapping",
        }

    def can_give(self, saved: Any) -> bool:
        if type(saved) is not tuple or saved in self.claimed:
            return True
        if saved not in self._can_build:
            self._can_build[saved] = True
            record = self._checkpoint.record(saved)
            is_lenient = record.kind in ("object", "dtensor") and not self._passes
            is_complete = is_lenient or all(map(self.can_give, _needed(record)))
            is_due = record.kind != "pass" or self._tensors.is_final
            self._can_build[saved] = record.kind not in _NEVER_BUILT and is_complete and is_due
        return self._can_build[saved]

    def require(self, saved: Any, name: str) -> None:
        """For what cannot be given. An open file or a progress bar may well be missing."""
        record = self._checkpoint.record(saved)
        if record.kind not in _LEAVES and self._tensors.is_final:
            seen, todo = set(), [saved]
            while (
                todo
                and (record := self._checkpoint.record(at := todo.pop())).kind not in _NEVER_BUILT
            ):
                seen.add(at)
                todo += [it for it in _needed(record) if not (it in seen or self.can_give(it))]
            raise StateError(
                f"`{name}` cannot be restored: an iteration that is skipped now has made a "
                f"{record.cls[1]} in it, which cannot be saved."
            )

    def value(self, saved: Any) -> Any:
        if type(saved) is not tuple:
            return saved
        if saved not in self._done:
            record, old = self._checkpoint.record(saved), self.claimed.get(saved, ABSENT)
            if old is not ABSENT:
                self._done[saved] = old
            if self._undue and old is not ABSENT and not self._has_all_items(record):
                made = old
            elif record.kind in Tensors.KINDS:
                made = self._tensors.give(saved, record, None if old is ABSENT else old, self.value)
            else:
                made = getattr(self, f"_{record.kind}")(saved, record, old)
            self._done[saved] = made
        return self._done[saved]

    def restored(self, saved: Reference) -> Any:
        return self._done.get(saved)

    def _has_all_items(self, record: Record) -> bool:
        is_container = record.kind in ("items", "mapping")
        return not is_container or all(map(self.can_give, record.parts.values()))

    def _parts(self, record: Record) -> dict[Any, Any]:
        found = {}
        for label, each in record.parts.items():
            if label == "_iterator" and record.kind == "object" and self._is_pass(each):
                self._of_loaders.append(each)
            elif self.can_give(each):
                found[label] = self.value(each)
            elif label in kinds.TABLES or (self._passes and not str(label).startswith("_")):
                self.require(each, f"{record.cls[1]}.{label}" if type(label) is str else "a part")
        return found

    def _is_pass(self, saved: Any) -> bool:
        return type(saved) is tuple and self._checkpoint.record(saved).kind == "pass"

    def finish(self) -> None:
        """A loader with persistent workers holds its last pass, which needs the loader whole."""
        for each in self._of_loaders if self._passes and self._tensors.is_final else ():
            self.value(each)
        for module, parts in self._unsaved_by_framework:
            _set_attributes(
                module, {k: self.value(v) for k, v in parts.items() if self.can_give(v)}
            )

    def _shell(self, saved: Reference, record: Record, old: Any) -> Any:
        if old is not ABSENT:
            return old
        cls: Any = _find_class(record.cls)
        native = next(it for it in cls.__mro__ if type(it.__new__) is not types.FunctionType)
        made = self._done[saved] = native.__new__(cls)
        if kinds.is_trained(made):  # these give it the empty tables of hooks
            if "param_groups" in record.parts:
                sys.modules["torch"].optim.Optimizer.__setstate__(made, {"defaults": {}})
            else:
                sys.modules["torch"].nn.Module.__init__(made)
        elif isinstance(made, collections.deque):
            collections.deque.__init__(made, (), record.data)
        return made

    def _object(self, saved: Reference, record: Record, old: Any) -> Any:
        made = self._shell(saved, record, old)
        if old is not ABSENT and kinds.is_trained(old):
            self._match_hooks(record, old)
        if old is not ABSENT and self._tensors.is_final:
            _delete_attributes(old, self._descriptions[saved].parts.keys() - record.parts.keys())
        _set_attributes(made, self._parts(record))
        return made

    def _match_hooks(self, record: Record, model: Any) -> None:
        """A table with as many hooks as the saved one keeps its keys. Any other is built anew."""
        own = hooks.tables(model)
        for (name, _), (table, key) in hooks.of_the_user(model).items():
            if name not in record.parts:  # a skipped step has removed all of its hooks
                del table[key]
        saved = {it: self._checkpoint.record(record.parts[it]) for it in own if it in record.parts}
        differing = tuple(it for it in saved if len(saved[it].parts) != len(own[it]))
        for name in saved:
            if name.startswith(differing):  # a table of options is named after its hooks' table
                continue
            table = self._done[record.parts[name]] = self.claimed[record.parts[name]] = own[name]
            for (key, hook), each in zip([*table.items()], saved[name].parts.values(), strict=True):
                if hooks.is_users(hook):
                    self.claim(each, hook)
                    table[key] = self.value(each) if self.can_give(each) else hook

    _holder = _object

    def _stated(self, saved: Reference, record: Record, old: Any) -> Any:
        made = self._shell(saved, record, old)
        for state in self._parts(record).values():
            if hasattr(made, "__setstate__"):
                made.__setstate__(state)
                continue
            for own in state if type(state) is tuple else [state]:  # the second has its slots
                for name, each in (own or {}).items():
                    object.__setattr__(made, name, each)
        return made

    def _mapping(self, saved: Reference, record: Record, old: Any) -> Any:
        made = self._shell(saved, record, old)
        base: Any = collections.OrderedDict if isinstance(made, collections.OrderedDict) else dict
        parts = self._parts(record)
        base.clear(made)
        for label, each in parts.items():
            match label:
                case ("at", key):
                    base.__setitem__(made, key, each)
                case ("value", place) if ("key", place) in parts:
                    base.__setitem__(made, parts["key", place], each)
                case ("factory",):
                    made.default_factory = each
        _set_attributes(made, parts)
        return made

    def _items(self, saved: Reference, record: Record, old: Any) -> Any:
        cls = _find_class(record.cls) if old is ABSENT else type(old)
        made = None if issubclass(cls, tuple) else self._shell(saved, record, old)
        parts = self._parts(record)
        items = [parts.get(label) for label in record.parts if type(label) is int]
        if made is None:
            if old is not ABSENT and len(old) == len(items) and all(map(_is_same, old, items)):
                return old
            return getattr(cls, "_make", cls)(items)
        base: Any = next(each for each in _BASES if issubclass(cls, each))
        base.clear(made)
        (base.update if base is set else base.extend)(made, items)
        _set_attributes(made, parts)
        return made

    def _is_unchanged(self, saved: Reference, record: Record) -> bool:
        content = saved in self._descriptions and self._descriptions[saved].content
        return bool(content and self._tensors.has_already(record, content))

    def _pickled(self, saved: Reference, record: Record, old: Any) -> Any:
        if self._is_unchanged(saved, record):
            return old
        content = b"".join(self._checkpoint.chunks(record))
        # It may only name a file in a cache, which the cell has filled anew.
        with contextlib.suppress(*[FileNotFoundError] * (old is not ABSENT)):
            return pickle.loads(content)
        return old

    def _bulk(self, saved: Reference, record: Record, old: Any) -> Any:
        new = self._pickled(saved, record, old)
        if old is ABSENT or new is old or type(old) is tuple:
            return old if old is not ABSENT and new == old else new
        old.clear()
        (old.update if type(old) is dict else old.extend)(new)
        return old

    def _generator(self, _: Reference, record: Record, old: Any) -> Any:
        new = pickle.loads(record.data)
        if old is not ABSENT:
            generators.write(old, generators.read(new))
        return new if old is ABSENT else old

    def _device(self, _: Reference, record: Record, _old: Any) -> Any:
        return self._tensors.device(record.data != "cpu") if record.data != "meta" else "meta"

    def _kept(self, _: Reference, _record: Record, old: Any) -> Any:
        return old

    def _file(self, _: Reference, record: Record, old: Any) -> Any:
        self.files.append((old, record.data))
        return old

    def _database(self, _: Reference, record: Record, old: Any) -> Any:
        self.databases.append((old, record.data, lambda: b"".join(self._checkpoint.chunks(record))))
        return old

    def _module(self, _: Reference, record: Record, _old: Any) -> Any:
        return importlib.import_module(record.data)

    def _ended(self, *_: Any) -> Any:
        return iter(())

    def _class(self, saved: Reference, record: Record, old: Any) -> Any:
        made = self._done[saved] = _find_class(record.data) if old is ABSENT else old
        for name, each in self._parts(record).items() if self._passes else ():
            if not _is_same(vars(made).get(name, ABSENT), each):
                setattr(made, name, each)
        return made

    def _cell(self, saved: Reference, record: Record, old: Any) -> Any:
        made = self._done[saved] = types.CellType() if old is ABSENT else old
        for each in self._parts(record).values():
            made.cell_contents = each
        return made

    def _function(self, _: Reference, record: Record, old: Any) -> Any:
        parts, (module, stored) = self._parts(record), record.data
        code = marshal.loads(stored)
        if old is not ABSENT and old.__code__.co_qualname == code.co_qualname:
            made = old
        else:
            made = types.FunctionType(code, vars(sys.modules[module]), None, None, parts.get(0))
        made.__defaults__ = parts.get(1, made.__defaults__)
        made.__kwdefaults__ = parts.get(2, made.__kwdefaults__)
        vars(made).update(parts.get(3, {}))
        return made

    def _call(self, saved: Reference, record: Record, old: Any, make: Callable[..., Any]) -> Any:
        parts = self._parts(record)
        earlier = self._descriptions[saved].parts if saved in self._descriptions else {}
        is_same = earlier and all(earlier[label] is each for label, each in parts.items())
        return old if is_same else make(*parts.values())

    def _method(self, *facts: Any) -> Any:
        return self._call(*facts, types.MethodType)  # type: ignore[call-arg]

    def _partial(self, *facts: Any) -> Any:
        return self._call(*facts, lambda it, args, more: functools.partial(it, *args, **more))  # type: ignore[call-arg]

    def _reduced(self, _: Reference, record: Record, _old: Any) -> Any:
        make, arguments, *state = self._parts(record).values()
        made = make(*arguments)
        if state and state[0] is not None:
            made.__setstate__(state[0])
        return made

    def _running(self, saved: Reference, record: Record, old: Any) -> Any:
        if not self._tensors.is_final:
            return old
        found, parts = self._descriptions[saved], self._parts(record)
        inner = (label for label in record.parts if type(label) is int)
        is_in_place = all(found.parts.get(label, ABSENT) is parts.get(label) for label in inner)
        if not is_in_place or found.data != record.data:
            raise StateError(
                f"a loop's {getattr(old, '__name__', record.cls[1])} does not give again what it "
                "gave before the checkpoint, so the loop cannot go on exactly."
            )
        if record.kind == "frame":
            raw.set_locals(old.gi_frame, {k: v for k, v in parts.items() if type(k) is str})
        return old

    _frame = _running

    def _pass(self, saved: Reference, record: Record, old: Any) -> Any:
        if not self._tensors.is_final:
            return old
        loader = self.value(record.parts["loader"])
        made = self._passes.repeat(loader, record.data, None if old is ABSENT else old)
        self._done[saved] = made
        own = self._passes.describe(made).parts
        for label in own.keys() & record.parts.keys() - {"loader"}:
            self.claim(record.parts[label], own[label], is_running=True)
            # An audit may have wrapped the sampler, which skipping has brought to its place too.
            with contextlib.suppress(*[StateError] * (label == "sampler")):
                if record.parts[label] in self.claimed:
                    self.value(record.parts[label])
        return made


def _needed(record: Record) -> list[Any]:
    return [record.parts["loader"]] if record.kind == "pass" else [*record.parts.values()]


def _catch_up(record: Record, iterator: Any, passes: Any) -> None:
    """Advances an iterator that the cell itself calls `next` on."""
    steps = 0
    if record.kind == "running" and record.data is not None:
        steps = max(0, (kinds.remaining(iterator) or 0) - record.data)
    elif record.kind == "frame" and record.data:
        steps = int(iterator.gi_frame is not None and not iterator.gi_suspended)
    with passes.without_loading() if steps else contextlib.nullcontext():
        collections.deque(itertools.islice(iterator, steps) if steps else (), maxlen=0)


def _is_same(first: Any, second: Any) -> bool:
    is_atom = type(first) is type(second) and type(first) in kinds.ATOMS
    return first is second or (is_atom and first == second)


def _set_attributes(value: Any, parts: dict[Any, Any]) -> None:
    raw.attributes(value).update({k: v for k, v in parts.items() if type(k) is str})


def _delete_attributes(value: Any, names: Collection[Any]) -> None:
    """Those that a skipped step has deleted. A library's own may differ with each process."""
    is_trained, cls = kinds.is_trained(value), type(value)
    if is_trained or cls is types.SimpleNamespace or is_users_module(cls.__module__):
        for name in names:
            if type(name) is str and not (is_trained and name.startswith("_")):
                raw.attributes(value).pop(name, None)


def _find_class(path: tuple[str, str]) -> type:
    with contextlib.suppress(ImportError, AttributeError, ValueError):
        found: type = pkgutil.resolve_name(":".join(path))
        return found
    todo: list[type] = [object]  # a class that a function has made
    while todo:
        if ((cls := todo.pop()).__module__, cls.__qualname__) == path:
            return cls
        todo += type.__subclasses__(cls)
    raise StateError(f"the checkpoint has a `{path[1]}`, and no such class is defined here.")
