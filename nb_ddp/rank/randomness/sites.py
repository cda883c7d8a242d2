"""Reads from the source around a call what the random numbers that it makes are used for."""

import ast
import inspect
import itertools
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from types import FrameType, FunctionType, MethodType
from typing import Any, Literal

import torch

from nb_ddp.base import sources
from nb_ddp.base.sources import is_users_file
from nb_ddp.rank.stacks import locals_of

Use = Literal["work", "set-up"] | None
_LOOPS = (ast.For, ast.While, ast.ListComp, ast.GeneratorExp, ast.DictComp)
_TRAINING = {"backward", "zero_grad"}
_WEIGHTS = {"parameters", "named_parameters", "param_groups", "modules", "named_modules"}
_DEEPEST_CALL = 3


def around(frame: FrameType) -> list[ast.AST]:
    return sources.nodes_around(frame.f_code, frame.f_lasti)


def is_compared(nodes: list[ast.AST]) -> bool:
    """Whether the draw is compared, as in `if random() < 0.5`, directly or through a variable."""
    if any(isinstance(node, ast.ListComp | ast.GeneratorExp) for node in nodes):
        return False  # a comprehension makes a mask, not a single decision
    name, uses = _later_uses(nodes)
    tests = [it for use in uses[:1] for it in ast.walk(use) if isinstance(it, ast.Compare)]
    is_at_once = any(isinstance(node, ast.Compare) for node in nodes)
    return is_at_once or any(name in _names(test) for test in tests)


def is_cut_short(nodes: list[ast.AST]) -> bool:
    """Whether only the start of the result is used, as in `randperm(n)[:size]`."""
    match nodes:
        case [_, ast.Subscript(slice=ast.Slice(None, ast.expr(), None)), *_]:
            return True
    return False


def use_of(frame: FrameType, is_from_generator: bool) -> Use:
    """What this frame uses the random numbers for, or None if its source does not show that."""
    nodes, scope = around(frame), frame.f_globals | locals_of(frame)
    loops = [
        node
        for inner, node in itertools.pairwise([None, *nodes])
        if isinstance(node, _LOOPS)
        # A loop's iterable is made before the loop, unless it is a generator that draws as it goes.
        and (is_from_generator or inner is not getattr(node, "iter", node))
    ]
    statement = next((node for node in nodes if isinstance(node, ast.stmt | ast.Lambda)), None)
    if statement and not isinstance(statement, _LOOPS) and _words(statement) & {"grad", "weight"}:
        return "set-up"
    if any(isinstance(node, ast.Call) and _is_model(node.func, scope) for node in nodes[1:]):
        return "work"
    for loop in loops:
        if isinstance(loop, ast.For) and _words(loop.iter) & _WEIGHTS:
            return "set-up"
        does = _Actions.of(ast.iter_child_nodes(loop), scope)
        if does.trains or does.calls_model or does.has_runs:
            return "work" if does.trains or not does.has_runs else "set-up"
    return "work" if _goes_into_a_model(nodes, scope) else None


def _goes_into_a_model(nodes: list[ast.AST], scope: Mapping[str, Any]) -> bool:
    """Whether the value goes into a model whole, before anything else is made from it.

    A data set does not: it is cut up, or trained on.
    """
    name, uses = _later_uses(nodes)
    if not uses or _Actions.of(uses[:1], scope).has_runs:
        return False
    for node in (each for use in uses for each in ast.walk(use)):
        is_loaded = isinstance(node, ast.Call) and re.search("Dataset|Loader", ast.dump(node.func))
        is_sharded = isinstance(node, ast.Subscript) and "rank" in _names(node.slice)
        if (is_loaded or is_sharded) and name in _names(node):
            return False
    calls = (node for node in ast.walk(uses[0]) if isinstance(node, ast.Call))
    return any(_is_model(call.func, scope) and name in _names(call) for call in calls)


def _later_uses(nodes: list[ast.AST]) -> tuple[str, list[ast.stmt]]:
    """The variable that the statement assigns, and the following statements that mention it."""
    for statement, holder in itertools.pairwise(nodes):
        match statement:
            case ast.Assign([ast.Name(name)]):
                blocks = (it for _, it in ast.iter_fields(holder) if isinstance(it, list))
                block = next((it for it in blocks if statement in it), [statement])
                later = block[block.index(statement) + 1 :]
                return name, [each for each in later if name in _names(each)]
    return "", []


def _names(node: ast.AST) -> set[str]:
    return {each.id for each in ast.walk(node) if isinstance(each, ast.Name)}


def _words(node: ast.AST) -> set[str]:
    return {each.attr for each in ast.walk(node) if isinstance(each, ast.Attribute)}


def _value(node: ast.AST, scope: Mapping[str, Any]) -> Any:
    """The value of a name or attribute, or None if unknown. This runs none of the user's code."""
    match node:
        case ast.Name(name):
            return scope.get(name)
        case ast.Attribute(inner, name) if (owner := _value(inner, scope)) is not None:
            layers = getattr(owner, "__dict__", {}).get("_modules", {})
            found = inspect.getattr_static(owner, name, None)
            if type(found) is FunctionType and name not in getattr(owner, "__dict__", ()):
                return MethodType(found, owner)
            return layers.get(name) if found is None else found
    return None


def _is_model(called: ast.AST, scope: Mapping[str, Any]) -> bool:
    """Whether this is an `nn.Module`, or a method that its class has added, such as `decode`."""
    match called:
        case ast.Attribute(owner, name) if not hasattr(torch.nn.Module, name):
            if _is_model(owner, scope):
                return True
    return issubclass(type(_value(called, scope)), torch.nn.Module)


@dataclass
class _Actions:
    """What some code does, including the user's functions that it calls."""

    trains: bool = False
    calls_model: bool = False
    has_runs: bool = False
    """Whether it makes a model or contains a training loop, as a loop over epochs or folds does."""

    @classmethod
    def of(cls, nodes: Iterable[ast.AST], scope: Mapping[str, Any]) -> "_Actions":
        found = cls()
        for node in nodes:
            found._add(node, scope, is_nested=False, depth=0)
        return found

    def _add(self, node: ast.AST, scope: Mapping[str, Any], is_nested: bool, depth: int) -> None:
        if isinstance(node, ast.Call):
            called, method = _value(node.func, scope), getattr(node.func, "attr", "")
            is_class = isinstance(called, type) and issubclass(called, torch.nn.Module)
            self.trains |= method in _TRAINING and not is_nested
            self.has_runs |= is_class or method == "fit" or (method in _TRAINING and is_nested)
            self.calls_model |= _is_model(node.func, scope)
            if depth < _DEEPEST_CALL:
                self._follow(called, [_value(it, scope) for it in node.args], is_nested, depth)
        for child in () if isinstance(node, sources.FUNCTIONS) else ast.iter_child_nodes(node):
            self._add(child, scope, is_nested or isinstance(node, _LOOPS), depth)

    def _follow(self, called: Any, arguments: list[Any], is_nested: bool, depth: int) -> None:
        if type(called) is MethodType:
            called, arguments = called.__func__, [called.__self__, *arguments]
        function = inspect.unwrap(called) if type(called) is FunctionType else None
        if type(function) is not FunctionType or not is_users_file(function.__code__.co_filename):
            return
        code = function.__code__
        own = dict.fromkeys(code.co_varnames) | dict(zip(code.co_varnames, arguments, strict=False))
        for each in sources.statements_of(code):
            self._add(each, function.__globals__ | own, is_nested, depth + 1)
