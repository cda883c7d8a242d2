"""The variables of the running cell, and of the user's functions and modules that it uses."""

import ast
import dis
import sys
import time
import types
from collections.abc import Container, Iterator
from typing import Any

from nb_ddp.base import raw, sources
from nb_ddp.base.sources import OWN_FOLDER, is_users_file
from nb_ddp.compat import library_state, training
from nb_ddp.features.checkpoint import kinds, rewriting
from nb_ddp.model import names
from nb_ddp.rank import stacks
from nb_ddp.rank.rewriting.code import Rewriting

MODELS = "models"
"""The name of a root that has the models, optimizers and schedulers, by their paths."""
CLOCKS = {"time": time.time, "perf_counter": time.perf_counter, "monotonic": time.monotonic}


def _frames() -> list[types.FrameType]:
    """From the cell's own frame inwards."""
    # With this frame among them, a cycle would keep its callers' tensors on the GPU.
    found = list(stacks.outward(sys._getframe(1)))[::-1]
    first = next((at for at, it in enumerate(found) if is_users_file(it.f_code.co_filename)), 0)
    return [each for each in found[first:] if not each.f_code.co_filename.startswith(OWN_FOLDER)]


class Variables:
    """A global is called `0 name`, and a local `main 1 name`, by the places in the stack.

    A global of a module that is not in the stack is called `module utils name`.
    """

    def __init__(self, reached: Rewriting) -> None:
        self._frames = [it for it in _frames() if is_users_file(it.f_code.co_filename)]
        self._homes: dict[str, Any] = {}
        self.values: dict[str, Any] = {}
        scopes = [*{id(it.f_globals): it.f_globals for it in self._frames}.values()]
        words = reached.words.union(*(names.usage(each.f_code).words for each in self._frames))
        words |= reached.computed_names()
        for module, name in library_state.IN_GLOBALS.items():
            if module in sys.modules:
                self._add_globals(f"module {module}", vars(sys.modules[module]), {name})
        for module, scope in sorted(reached.modules.items()):
            if not any(scope is each for each in scopes):
                self._add_globals(f"module {module}", scope, words)
        for place, scope in enumerate(scopes):
            self._add_globals(str(place), scope, words)
        for place, frame in enumerate(self._frames):
            if frame.f_code.co_name != "<module>":
                self._add(f"{frame.f_code.co_name} {place}", frame, stacks.locals_of(frame))

    def _add_globals(self, prefix: str, scope: dict[str, Any], words: set[str]) -> None:
        wanted = sorted(it for it in words & scope.keys() if names.may_travel(it))
        self._add(prefix, scope, {name: scope[name] for name in wanted})

    def _add(self, prefix: str, home: Any, values: dict[str, Any]) -> None:
        self._homes[prefix] = home
        own = {name: it for name, it in values.items() if name not in (names.CALL, names.VALUE)}
        self.values |= {f"{prefix} {name}": each for name, each in own.items()}

    def models(self) -> dict[str, Any]:
        by_name = {shown(key): each for key, each in self.values.items()}
        found = training.parts_of(by_name).items()
        return dict(sorted(found, key=lambda pair: not hasattr(pair[1], "param_groups")))

    def in_libraries_objects(self) -> dict[str, Any]:
        """The models and optimizers that a trainer or an agent holds."""
        holders = {shown(k): it for k, it in self.values.items() if not kinds.is_trained(it)}
        return {
            f"{name}.{attribute}": each
            for name, holder in holders.items()
            for attribute, each in raw.attributes(holder).items()
            if kinds.is_trained(each) or hasattr(type(each), "param_groups")
        }

    def has_place_for(self, key: str) -> bool:
        return key.rpartition(" ")[0] in self._homes

    def assign(self, values: dict[str, Any]) -> None:
        for prefix, home in self._homes.items():
            own = {shown(k): v for k, v in values.items() if k.rpartition(" ")[0] == prefix}
            home.update(own) if isinstance(home, dict) else raw.set_locals(home, own)

    def delete_all_but(self, saved: Container[str]) -> None:
        """Of those that a `del` names, since a skipped step may have freed a large one."""
        doomed = {
            node.id
            for node in self._nodes()
            if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Del)
        }
        for key in [it for it in self.values if it not in saved and shown(it) in doomed]:
            if isinstance(home := self._homes[key.rpartition(" ")[0]], dict):
                del home[shown(key)]
            else:  # a local variable cannot be unbound from outside
                raw.set_locals(home, {shown(key): None})

    def _nodes(self) -> Iterator[ast.AST]:
        files = {each.f_code.co_filename for each in self._frames}
        return (node for file in files for node in ast.walk(sources.tree_of(file)))

    def readings(self) -> dict[str, str]:
        """The names that are assigned a clock's reading, such as a deadline, with that clock."""
        return dict(pair for node in self._nodes() for pair in _readings(node))


def _readings(node: ast.AST) -> Iterator[tuple[str, str]]:
    match node:
        case ast.Assign(targets, ast.Call(clock) | ast.BinOp(ast.Call(clock), ast.Add())):
            if (name := getattr(clock, "attr", None) or getattr(clock, "id", "")) in CLOCKS:
                yield from ((it.id, name) for it in targets if isinstance(it, ast.Name))


def shown(key: str) -> str:
    return key.rpartition(" ")[2]


def obstacle(training_names: frozenset[str], is_in_framework: bool) -> str:
    """Why running the cell again would not lead back to this place, if it would not."""
    frames = _frames()
    last = max(at for at, it in enumerate(frames) if is_users_file(it.f_code.co_filename))
    for frame in frames[: last + is_in_framework]:
        code = frame.f_code
        if not is_users_file(code.co_filename):
            if _is_in_a_loop(frame):
                return f"a library's loop, in `{code.co_qualname}`, calls the training"
        elif rewriting.holds_results_in_passing(frame, training_names):
            return f"line {frame.f_lineno} trains several times within one expression"
    return ""


def _is_in_a_loop(frame: types.FrameType) -> bool:
    jumps = (it for it in dis.get_instructions(frame.f_code) if "JUMP_BACKWARD" in it.opname)
    return any(each.argval <= frame.f_lasti <= each.offset for each in jumps)
