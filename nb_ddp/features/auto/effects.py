"""Follows the Python side of a trial: what a call reads, what it changes, and how to undo that."""

import collections
import contextlib
import dis
import functools
import operator
import re
import sys
import types
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch

from nb_ddp.base.sources import OWN_FOLDER, is_users_file
from nb_ddp.compat import generators
from nb_ddp.features.auto.trees import Tree
from nb_ddp.rank import stacks

_DEPTH, _WIDEST, _LARGEST_ARRAY = 3, 200, 1 << 20
_TABLES = ("_modules", "_parameters", "_forward_hooks", "_forward_pre_hooks", "_backward_hooks")
_TESTS = re.compile("COMPARE_OP|CONTAINS_OP|JUMP.*IF")
_SEQUENCES = (list, set, collections.deque)
_SKIPPED = (torch.Tensor, types.ModuleType, types.FunctionType, str, int, float, type(None))
_UNREPEATABLE = {
    "register_hook": "hooks a gradient",
    "retain_grad": "hooks a gradient",
    "_engine_run_backward": "runs a backward pass",
    "manual_seed": "sets a seed",
}


class Snapshot:
    """Shallow copies of the containers and objects near some roots."""

    def __init__(self, is_users_only: bool = False) -> None:
        """With `is_users_only`, it leaves out libraries' objects, which have caches."""
        self._is_users_only = is_users_only
        self.tables: list[tuple[Any, dict[Any, Any]]] = []
        """Each dict or class, with its earlier content."""
        self.sequences: list[tuple[Any, list[Any]]] = []
        self._arrays: list[tuple[Any, Any]] = []
        self._generators: list[tuple[Any, int, Callable[[], object]]] = []
        self._seen: dict[int, Any] = {}

    def add(self, value: Any, depth: int = _DEPTH) -> None:
        if isinstance(value, torch.nn.Parameter) and type(value) is not torch.nn.Parameter:
            value = vars(value)  # a quantized weight keeps its scales there, and moves them
        if isinstance(value, _SKIPPED) or id(value) in self._seen:
            return
        self._seen[id(value)], held = value, list[Any]()
        if isinstance(value, dict) or (isinstance(value, type) and value.__module__ == "__main__"):
            self.tables.append((value, content := dict(_table(value))))
            held = list(content.values())
        elif isinstance(value, (*_SEQUENCES, tuple)):
            held = list(value)
            self.sequences += [] if isinstance(value, tuple) else [(value, held)]
        elif generators.among([value]):
            self._generators.append((value, generators.fingerprint(value), generators.saved(value)))
        elif type(value).__name__ == "ndarray":
            is_small = value.nbytes <= _LARGEST_ARRAY and value.flags.writeable
            self._arrays += [(value, value.copy())] if is_small else []
        elif not isinstance(value, type) and type(getattr(value, "__dict__", None)) is dict:
            home = type(value).__module__
            is_users = is_users_file(getattr(sys.modules.get(home), "__file__", None) or "<string>")
            is_users |= home == "__main__" or home.startswith("torch.utils.data.")
            if is_users or not self._is_users_only:
                self.add(vars(value), depth)
                for each in type(value).__mro__:
                    self.add(each, depth)
        for each in held[:_WIDEST] if depth else ():
            self.add(each, depth - 1)

    def add_names(self, scope: dict[str, Any], names: frozenset[str]) -> None:
        """For a module's globals, of which only these matter."""
        if id(scope) not in self._seen:
            self._seen[id(scope)] = scope
            self.tables.append((scope, dict(scope)))
        for name in names & scope.keys():
            self.add(scope[name])

    @property
    def generators(self) -> list[Any]:
        return [each for each, _, _ in self._generators]

    def has_drawn(self) -> bool:
        return any(generators.fingerprint(each) != was for each, was, _ in self._generators)

    def changes(self) -> dict[tuple[int, Any], Any]:
        """The new values, by the place of their holder in this snapshot and their key."""
        found: dict[tuple[int, Any], Any] = {}
        for place, (holder, was) in enumerate(self.tables):
            now = _table(holder)
            if len(now) != len(was) or not all(map(operator.is_, now.values(), was.values())):
                keys = (it for it in {**was, **now} if now.get(it, self) is not was.get(it, self))
                found |= {(place, it): now.get(it) for it in keys if it != "__warningregistry__"}
        for place, (holder, items) in enumerate(self.sequences):
            if len(holder) != len(items) or not all(map(operator.is_, holder, items)):
                known = set(map(id, items))
                found[place, list] = len(holder), [it for it in holder if id(it) not in known]
        for place, (array, copied) in enumerate(self._arrays):
            if array.tobytes() != copied.tobytes():
                found[place, bytes] = array.tobytes().hex()
        return found

    def restore(self) -> None:
        for place, key in self.changes():
            if key is list:
                holder, items = self.sequences[place]
                holder.clear()
                (holder.update if isinstance(holder, set) else holder.extend)(items)
            elif key is bytes:
                self._arrays[place][0][...] = self._arrays[place][1]
            else:
                holder, was = self.tables[place]
                is_class = isinstance(holder, type)
                if key in was:
                    (setattr if is_class else operator.setitem)(holder, key, was[key])
                else:
                    (delattr if is_class else operator.delitem)(holder, key)
        for _, _, restore in self._generators:
            restore()


def _table(holder: Any) -> Any:
    return vars(holder) if isinstance(holder, type) else holder


class _Reads(NamedTuple):
    globals: frozenset[str]
    others: frozenset[str]
    tested: frozenset[str]
    """The names on the lines that compare or branch."""
    rebinds: str
    """What the code assigns to that a snapshot could not put back, if anything."""


@functools.lru_cache(maxsize=1024)
def _read_by(code: types.CodeType) -> _Reads:
    steps = list(dis.get_instructions(code))
    lines = [each.positions and each.positions.lineno for each in steps]
    testing = {at for it, at in zip(steps, lines, strict=True) if _TESTS.search(it.opname)}
    tested = (it.argval for it, at in zip(steps, lines, strict=True) if at in testing)
    tested = (name for it in tested for name in (it if type(it) is tuple else [it]))
    return _Reads(
        frozenset(each.argval for each in steps if each.opname.endswith("_GLOBAL")) - {"len"},
        frozenset({*code.co_names, *(it for it in code.co_consts if type(it) is str)}),
        frozenset(each for each in tested if type(each) is str),
        next(filter(None, (_rebound_by(each, code) for each in steps)), ""),
    )


def _rebound_by(step: dis.Instruction, code: types.CodeType) -> str:
    if step.opname == "STORE_DEREF" and step.argval in code.co_freevars:
        return "a `nonlocal` variable"
    is_data = step.opname == "STORE_ATTR" and step.argval == "data"
    return "a tensor's `.data`" * (is_data and code.co_name != "__init__")


class Follower:
    """Adds to a snapshot whatever the user's functions can reach, just before each one runs."""

    def __init__(self, snapshot: Snapshot, recorder: Any = None) -> None:
        """`recorder` gets the objections to what cannot be undone."""
        self._snapshot, self._recorder = snapshot, recorder
        self.modules: set[int] = set()
        self.makes_a_loss = False
        """The compiler puts such a loss into its graph as it is, which no collective survives."""
        self.has_own_backward = self.tests_arguments = False
        self.tested: set[str] = set()
        self.names = {"training"}
        self.globals: dict[int, set[str]] = {}

    @contextlib.contextmanager
    def following(self) -> Iterator[None]:
        earlier = sys.getprofile()
        sys.setprofile(self._see)
        try:
            yield
        finally:
            sys.setprofile(earlier if callable(earlier) else None)
            getattr(earlier, "enable", bool)()  # cProfile's is not a function

    def _see(self, frame: types.FrameType, event: str, builtin: Any) -> None:
        if event == "call":
            self._see_call(frame, frame.f_code)
        elif event == "c_call" and self._recorder:
            name, is_users = builtin.__name__, is_users_file(frame.f_code.co_filename)
            if builtin is print or (is_users and name in ("open", "write")):
                raise self._recorder.object("prints or writes")
            owner = builtin.__self__
            is_read = name in ("tolist", "numpy") and isinstance(owner, torch.Tensor)
            if is_read and self._recorder.has_rows(owner):
                raise self._recorder.object("reads a batch's values into Python")

    def _see_call(self, frame: types.FrameType, code: types.CodeType) -> None:
        is_users = is_users_file(code.co_filename)
        if self._recorder and not is_users and code.co_name in _UNREPEATABLE:
            raise self._recorder.object(_UNREPEATABLE[code.co_name])
        has_self = code.co_varnames[:1] == ("self",) and not code.co_filename.startswith(OWN_FOLDER)
        if not (is_users or has_self) or code.co_name == "<module>":
            return
        variables = stacks.variables(frame)
        if is_module := isinstance(variables.get("self"), torch.nn.Module):
            self.modules.add(id(variables["self"]))
            self.makes_a_loss |= code is torch.nn.CrossEntropyLoss.__init__.__code__
        if not (is_users or is_module):
            return
        own, others, tested, rebinds = _read_by(code)
        self.names |= others
        if is_users:
            if rebinds and self._recorder:
                raise self._recorder.object(f"assigns to {rebinds}")
            self.tested |= tested
            self.tests_arguments |= any(type(variables.get(it)) in (int, float) for it in tested)
            self.has_own_backward |= code.co_name == "forward" and isinstance(
                variables.get(next(iter(code.co_varnames), "")), torch.autograd.function.FunctionCtx
            )
            self.globals.setdefault(id(frame.f_globals), set()).update(own)
            self._snapshot.add_names(frame.f_globals, own)
            for name in variables.keys() & {"self", *code.co_freevars}:
                self._snapshot.add(variables[name])


class Conditions:
    """The attributes and globals that a trial read. Its verdict holds while they stay the same."""

    def __init__(self) -> None:
        self._entries: dict[tuple[int, Any], tuple[Any, Any, Any]] = {}
        self._tables: dict[int, Any] = {}
        self._tested: set[str] = set()
        self.tests_arguments = False
        """Whether a branch may depend on a number among the call's arguments."""

    def add(self, snapshot: Snapshot, follower: Follower, changed: Any) -> None:
        self._tested |= follower.tested
        self.tests_arguments |= follower.tests_arguments
        for place, (holder, was) in enumerate(snapshot.tables):
            for key in was.keys() & follower.globals.get(id(holder), follower.names):
                is_tensor = isinstance(was[key], torch.Tensor)
                is_data = is_tensor and not (was[key].requires_grad and was[key].is_leaf)
                is_counter = type(was[key]) is int and key in self._tested
                if is_counter or not (is_data or (place, key) in changed):
                    self._entries[id(holder), key] = _table(holder).get, key, was[key]
            tables = (was[it] for it in _TABLES if it in was and "_modules" in was)
            for table in (it for it in tables if isinstance(it, dict)):  # TorchScript's are fixed
                self._tables[id(table)] = table
                self._entries |= {
                    (id(table), key): (table.get, key, it) for key, it in table.items()
                }
        entries = self._entries.values()
        self._getters, self._keys, self._values = ([it[at] for it in entries] for at in range(3))
        self._sizes = list(map(len, self._tables.values()))

    def compare(self) -> bool | None:
        """True if they hold, None if only numbers that no branch tests have changed."""
        if not self._entries:
            return True
        if list(map(len, self._tables.values())) != self._sizes:
            return False
        now = list(map(operator.call, self._getters, self._keys))
        if all(map(operator.is_, now, self._values)):
            return True
        holds: bool | None = True
        for key, new, old in zip(self._keys, now, self._values, strict=True):
            if new is old or (
                type(new) is type(old) and type(new) in (str, int, float) and new == old
            ):
                continue
            if key in self._tested or not all(
                isinstance(it, int | float) and type(it) is not bool for it in (new, old)
            ):
                return False
            holds = None
        return holds


def summary(changes: dict[Any, Any]) -> tuple[list[Any], Any]:
    """The tensors among a call's changes, and a form of them all that can be compared."""
    tree = Tree(list(changes.values()))
    return tree.tensors, (tree.form, repr(tree.numbers), [each.shape for each in tree.tensors])
