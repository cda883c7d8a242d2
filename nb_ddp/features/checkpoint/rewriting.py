"""Makes the user's training loops report where they are, for as long as one cell runs.

with HOOK.enter(key):
    for x in HOOK.over(HOOK.iter(loader)):
        if HOOK.tick(): break
        ...

On a resumed cell's way back, calls also tell of their arguments, which may name files:

HOOK.end_call(HOOK.begin_call(), save(HOOK.argument(path)))
"""

import __future__

import ast
import builtins
import contextlib
import linecache
import re
import types
import weakref
from collections.abc import Iterator
from typing import Any

from nb_ddp.base import sources
from nb_ddp.features.checkpoint import reach
from nb_ddp.features.checkpoint.reach import Reach
from nb_ddp.model import names, scratch

HOOK = "__nb_ddp_loops__"
_SOUNDS_LIKE_TRAINING = re.compile(r"train|fit|epoch|step|learn|fine_tune")
"""For a loop at the top level, which may call what the cell has yet to import."""
_ANNOTATIONS = __future__.annotations.compiler_flag
_OWN_SCOPES = (ast.Lambda, ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)
_NO_TEXT = (*_OWN_SCOPES, ast.Starred, ast.Dict, ast.List, ast.Tuple, ast.UnaryOp, ast.Compare)
_WRITE_IN_PYTHON = frozenset({"torch", "nn", "F", "shutil", "Path", "join", "makedirs", "format"})
"""Calls that are common, and need no watching."""
_Place = tuple[str, str, int]


class Rewriting:
    def __init__(self, watches_calls: bool) -> None:
        self._watches_calls = watches_calls
        self._own_names: set[str] = set()
        self._plain: dict[_Place, types.CodeType] = {}
        self._changed: weakref.WeakKeyDictionary[Any, types.CodeType] = weakref.WeakKeyDictionary()
        self.training = frozenset[str]()
        self.words: set[str] = set()

    def module(self, code: types.CodeType, tree: Any, scope: dict[str, Any]) -> types.CodeType:
        """Returns the code to run for a cell or a script. It changes `tree`."""
        self._code = code
        defined = (it for it in ast.walk(tree) if isinstance(it, ast.FunctionDef))
        self._defined = [(each.name, scratch.calls(each)) for each in defined]
        self.follow_functions(scope)
        with contextlib.suppress(SyntaxError):  # Python allows only twenty nested blocks
            return self._compiled(code, tree)
        return code

    def follow_functions(self, scope: dict[str, Any]) -> None:
        """For the functions that other cells and the user's modules have defined."""
        found = Reach(self._code, scope)
        self.words |= found.words
        self.training = reach.training_names([*found.uses(), *self._defined])
        self._own_names = {name for name, _ in (*found.uses(), *self._defined)}
        compiled: dict[str, dict[_Place, types.CodeType]] = {}
        for function in found.functions:
            code = self._changed.get(function, function.__code__)
            trains = not self.training.isdisjoint(names.usage(code).words)
            if _has_loops(function.__code__) or not (trains or self._watches_calls):
                continue
            if (file := code.co_filename) not in compiled:
                tree = sources.parse.__wrapped__("".join(linecache.getlines(file)))
                compiled[file] = {}
                with contextlib.suppress(SyntaxError):
                    compiled[file] = dict(_codes_in(self._compiled(code, tree)))
            self._plain |= _codes_in(code)
            new = compiled[file].get(_place(code))
            if new and _is_version_of(new, code):
                self._changed[function], function.__code__ = code, new

    def _compiled(self, plain: types.CodeType, tree: Any) -> types.CodeType:
        self._plain |= _codes_in(plain)
        unwatched = {*self._own_names, *vars(builtins)} if self._watches_calls else None
        tree = ast.fix_missing_locations(_Rewriter(self.training, unwatched, tree).visit(tree))
        flags = plain.co_flags & _ANNOTATIONS | ast.PyCF_ALLOW_TOP_LEVEL_AWAIT
        made: types.CodeType = compile(tree, plain.co_filename, "exec", flags, dont_inherit=True)
        return made

    def note(self, function: types.FunctionType) -> types.FunctionType:
        """Decorates each function that rewritten code defines."""
        self._changed[function] = self._plain[_place(function.__code__)]
        if not (self._watches_calls or _has_loops(function.__code__)):
            function.__code__ = self._changed.pop(function)
        return function

    def stop_watching_calls(self) -> None:
        self._watches_calls = False
        for function in [it for it in self._changed if not _has_loops(it.__code__)]:
            function.__code__ = self._changed.pop(function)

    def undo(self) -> None:
        for function, code in list(self._changed.items()):
            function.__code__ = code


def _place(code: types.CodeType) -> _Place:
    return code.co_filename, code.co_qualname, code.co_firstlineno


def _codes_in(code: types.CodeType) -> Iterator[tuple[_Place, types.CodeType]]:
    yield _place(code), code
    for each in code.co_consts:
        if isinstance(each, types.CodeType):
            yield from _codes_in(each)


def _has_loops(code: types.CodeType) -> bool:
    """Whether it is rewritten code with a training loop."""
    return {HOOK, "tick"} <= names.usage(code).words


def _is_version_of(new: types.CodeType, old: types.CodeType) -> bool:
    """False if nothing in it is rewritten, or its file has been edited since it was imported."""
    own, plain = names.usage(new), names.usage(old)
    has_same_variables = (new.co_varnames, new.co_freevars) == (old.co_varnames, old.co_freevars)
    constants = {repr(it) for it in new.co_consts}
    has_constants = all(repr(it) in constants for it in old.co_consts if type(it) in (int, float))
    return HOOK in own.words and plain.words <= own.words and has_same_variables and has_constants


def _hook(method: str, *arguments: ast.expr) -> ast.Call:
    return ast.Call(ast.Attribute(ast.Name(HOOK, ast.Load()), method, ast.Load()), [*arguments], [])


def _at(place: Any, node: Any) -> Any:
    """Puts the node on the first line of `place`."""
    node.lineno = node.end_lineno = place.lineno
    node.col_offset = node.end_col_offset = place.col_offset
    return node


class _Rewriter(ast.NodeTransformer):
    def __init__(
        self, training: frozenset[str], unwatched: set[str] | None, tree: ast.Module
    ) -> None:
        """With `unwatched`, the calls of all functions but those tell of their arguments."""
        self._training, self._unwatched, self._count = training, unwatched, 0
        self._name, self._first_line = "", tree.body[0].lineno if tree.body else 0

    def visit_FunctionDef(self, node: ast.FunctionDef) -> ast.AST:
        is_generator = any(isinstance(it, ast.Yield | ast.YieldFrom) for it in ast.walk(node))
        if is_generator or re.search("compile|jit", "".join(map(ast.dump, node.decorator_list))):
            return node
        outer, count = (self._name, self._first_line, self._unwatched), self._count
        self._name, self._first_line = node.name, node.lineno
        self._unwatched = None if node.name == "forward" else self._unwatched
        self.generic_visit(node)
        self._name, self._first_line, self._unwatched = outer
        if self._count > count:
            node.decorator_list.append(_at(node, _hook("note").func))
        return node

    def _leave_alone(self, node: ast.AST) -> ast.AST:
        """Such code may outlive the cell, and cannot be changed back."""
        return node

    visit_AsyncFunctionDef = visit_Lambda = visit_GeneratorExp = _leave_alone

    def visit_Call(self, node: ast.Call) -> ast.AST:
        words = ast.unparse(node.func).split(".")
        self.generic_visit(node)
        given = [*node.args, *(it.value for it in node.keywords if it.arg)]
        is_plain = self._unwatched is None or (len(words) == 1 and words[0] in self._unwatched)
        if is_plain or {words[0], words[-1]} & _WRITE_IN_PYTHON or words == ["trange"]:
            return node
        if not any(map(_may_be_text, given)):
            return node
        self._count += 1
        node.args = [*map(_told, node.args)]
        for each in node.keywords:
            each.value = _told(each.value) if each.arg else each.value
        return ast.copy_location(_hook("end_call", _hook("begin_call"), node), node)

    def _imported(self, node: ast.Import | ast.ImportFrom) -> Any:
        homes = [getattr(node, "module", None) or each.name for each in node.names]
        if self._name or not any(sources.fingerprint(it.partition(".")[0]) for it in homes):
            return node
        return [node, _at(node, ast.Expr(_hook("imported")))]

    visit_Import = visit_ImportFrom = _imported

    def _loop(self, node: ast.For | ast.While) -> ast.AST:
        called = scratch.calls(node)
        may_train = not self._name and any(map(_SOUNDS_LIKE_TRAINING.search, called))
        self.generic_visit(node)
        if not may_train and self._training.isdisjoint(called):
            return node
        self._count += 1
        node.body.insert(0, _at(node, ast.If(_hook("tick"), [ast.Break()], [])))
        if isinstance(node, ast.While):
            either = ast.BoolOp(ast.Or(), [_hook("is_resuming"), node.test])
            node.test = ast.copy_location(either, node.test)
        else:
            _note_bounds(node.iter)
            node.iter = ast.copy_location(_hook("over", _hook("iter", node.iter)), node)
        key = ast.Constant(f"{self._name}:{node.lineno - self._first_line}")
        return _at(node, ast.With([ast.withitem(_hook("enter", key))], [node]))  # type: ignore[no-any-return]

    visit_For = visit_While = _loop


def _may_be_text(node: ast.expr) -> bool:
    if isinstance(node, ast.Constant):
        return isinstance(node.value, str)
    return not isinstance(node, _NO_TEXT)


def _told(node: ast.expr) -> ast.expr:
    return ast.copy_location(_hook("argument", node), node) if _may_be_text(node) else node


def _note_bounds(node: ast.AST) -> None:
    """In `range(step, total)`, the loop itself may have changed `step` by the checkpoint."""
    for child in () if isinstance(node, _OWN_SCOPES) else ast.iter_child_nodes(node):
        _note_bounds(child)
    if isinstance(node, ast.Call) and getattr(node.func, "id", "") in ("range", "trange"):
        node.args = [ast.Starred(_hook("bounds", *node.args), ast.Load())]


def holds_results_in_passing(frame: types.FrameType, training: frozenset[str]) -> bool:
    """Whether the frame's statement may hold an earlier training's result, in no variable."""
    for node in sources.nodes_around(frame.f_code, frame.f_lasti):
        if isinstance(node, _OWN_SCOPES[1:]):
            return True
        if isinstance(node, ast.stmt):
            inner = () if hasattr(node, "body") else ast.walk(node)
            calls = (it.func for it in inner if isinstance(it, ast.Call))
            own = [getattr(each, "attr", None) or getattr(each, "id", "") for each in calls]
            return sum(each in training for each in own) > 1
    return False
