"""Finds from a cell's source which objects it writes to. Some writes leave no other trace."""

import ast
import contextlib
import dis
import inspect
from collections.abc import Iterable, Iterator
from types import CodeType
from typing import Any, NamedTuple

from nb_ddp.model.names import usage

Step = tuple[str, Any]
"""`(".", "lr")` or `("[]", 0)`."""
_SETTERS = (".", "[]", "clear", "update", "fill")
_SCOPES = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda, ast.ClassDef)


class Write(NamedTuple):
    name: str
    steps: tuple[Step, ...]
    """The steps from the variable `name` to the object that is written."""
    keys: tuple[Any, ...] | None
    """The keys or attributes that are written. None means the whole object."""
    how: str
    """`.`, `[]`, or the name of a method."""

    def holder(self, namespace: dict[str, Any]) -> Any:
        """Returns the written object, or raises LookupError. It runs none of the user's code."""
        found = namespace[self.name]
        for kind, key in self.steps:
            try:
                if kind == ".":
                    found = inspect.getattr_static(found, key)
                else:
                    found = dict(found)[key] if isinstance(found, dict) else [*_items(found)][key]
            except (AttributeError, TypeError):
                raise LookupError(key) from None
        return found


def _items(found: Any) -> Any:
    return found if type(found) in (list, tuple) else ()


def statements(tree: ast.AST) -> Iterator[ast.AST]:
    """Yields the statements that run with the cell, in order, skipping functions and classes."""
    for node in ast.iter_child_nodes(tree):
        if not isinstance(node, (*_SCOPES, ast.expr)):
            yield node
            yield from statements(node)


def writes(nodes: Iterable[ast.AST]) -> Iterator[Write]:
    for node in nodes:
        match node:
            case ast.Assign(targets):
                for target in targets:
                    yield from _stores(target)
            case ast.AugAssign(target) | ast.AnnAssign(target, _, ast.expr()):
                yield from _stores(target)
            case ast.Expr(ast.Call(ast.Name("setattr"), [inner, ast.Constant(str(name)), _])):
                yield from _stores(ast.Attribute(inner, name))
            case ast.Expr(ast.Call(ast.Attribute(inner, method), arguments, named)):
                keys = _updated(arguments, named) if method == "update" else None
                if path := _path(inner):
                    yield Write(*path, keys, method)


def _stores(target: ast.expr) -> Iterator[Write]:
    match target:
        case ast.Tuple(elements) | ast.List(elements):
            for each in elements:
                yield from _stores(each)
        case ast.Attribute(inner, name) if path := _path(inner):
            yield Write(*path, (name,), ".")
        case ast.Subscript(inner, key) if path := _path(inner):
            is_known = isinstance(key, ast.Constant)
            yield Write(*path, (ast.literal_eval(key),) if is_known else (), "[]")


def _updated(arguments: list[ast.expr], named: list[ast.keyword]) -> tuple[Any, ...]:
    keys = [key for each in arguments if isinstance(each, ast.Dict) for key in each.keys]
    return (*(k.value for k in keys if isinstance(k, ast.Constant)), *(it.arg for it in named))


def _path(node: ast.expr) -> tuple[str, tuple[Step, ...]] | None:
    match node:
        case ast.Name(name):
            return name, ()
        case ast.Attribute(inner, name) if path := _path(inner):
            return path[0], (*path[1], (".", name))
        case ast.Subscript(inner, ast.Constant(key)) if path := _path(inner):
            return path[0], (*path[1], ("[]", key))
    return None


def possible(tree: ast.Module, namespace: dict[str, Any]) -> set[str]:
    """The variables that the cell may have written: in a loop, or through notebook code."""
    found = {it.name for it in writes(statements(tree)) if it.how in _SETTERS}
    for call in (node for node in ast.walk(tree) if isinstance(node, ast.Call)):
        with contextlib.suppress(LookupError):
            function = Write(*(_path(call.func) or ("", ())), None, "").holder(namespace)
            is_ours = inspect.isfunction(function) and function.__globals__ is namespace
            if is_ours and _sets(function.__code__):
                found |= {node.id for node in ast.walk(call) if isinstance(node, ast.Name)}
                found |= usage(function.__code__).reads
    return found


def _sets(code: CodeType) -> bool:
    stores = any(it.opname in ("STORE_ATTR", "STORE_SUBSCR") for it in dis.get_instructions(code))
    return stores or not usage(code).words.isdisjoint(_SETTERS)
