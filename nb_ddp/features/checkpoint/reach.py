"""Finds the user's functions that a cell may call, and which of them train."""

import ast
import contextlib
import functools
import importlib.util
import types
from collections.abc import Iterable, Iterator
from typing import Any

from nb_ddp.base import raw
from nb_ddp.base.sources import is_users_file
from nb_ddp.features.checkpoint import kinds
from nb_ddp.model import names

SIGNS_OF_TRAINING = frozenset(
    {"backward", "zero_grad", "step", "train", "fit", "fit_one_cycle", "fine_tune", "learn"}
)
_WIDTH = 8


class Reach:
    def __init__(self, code: types.CodeType, scope: dict[str, Any]) -> None:
        self.functions: dict[types.FunctionType, None] = {}
        self.words: set[str] = set()
        """Every name that the cell or those functions mention."""
        seen: set[int] = set()
        todo = [(code, scope)]
        while todo:
            code, scope = todo.pop()
            self.words |= (words := names.usage(code).words)
            values = [scope[each] for each in words if each in scope]
            while values:
                if id(value := values.pop()) in seen or type(value) in kinds.ATOMS:
                    continue
                seen.add(id(value))
                values += _leads_to(value, words)
                if type(value) is types.FunctionType and is_users_file(value.__code__.co_filename):
                    self.functions[value] = None
                    todo.append((value.__code__, value.__globals__))

    def uses(self) -> Iterator[tuple[str, frozenset[str]]]:
        return ((it.__name__, names.usage(it.__code__).words) for it in self.functions)


def _leads_to(value: Any, words: Iterable[str]) -> Iterable[Any]:
    cls = type(value)
    if cls is types.FunctionType:
        return [vars(value).get("__wrapped__")]
    if cls is types.MethodType:
        return value.__func__, value.__self__
    if cls in (staticmethod, classmethod, functools.partial):
        return [value.func if cls is functools.partial else value.__func__]
    if cls is tuple:
        return list(value[:_WIDTH])
    if cls is types.ModuleType:
        return map(vars(value).get, words) if kinds.is_users(value.__name__) else ()
    if issubclass(cls, type):
        own = (it for it in value.__mro__ if kinds.is_users(it.__module__))
        return [it for each in own for it in vars(each).values() if hasattr(type(it), "__get__")]
    held = raw.attributes(value).values() if kinds.is_users(cls.__module__) else ()
    return [cls, *(type(each) for each in held)]


def training_names(uses: Iterable[tuple[str, Iterable[str]]]) -> frozenset[str]:
    """`uses` has each function's name, and the names that it mentions."""
    found, uses = {"backward", "zero_grad", "fit", "train"}, list(uses)
    while more := {name for name, it in uses if name not in found and found.intersection(it)}:
        found |= more
    return frozenset(found - {"__init__", "__call__", "forward"})


def users_imports(tree: ast.Module | None) -> set[str]:
    """The user's own packages that the code imports at its top level."""
    imports = [
        it for it in (tree.body if tree else ()) if isinstance(it, ast.Import | ast.ImportFrom)
    ]
    homes = {getattr(it, "module", None) or each.name for it in imports for each in it.names}
    return set(filter(_is_users_package, {each.partition(".")[0] for each in homes}))


def _is_users_package(name: str) -> bool:
    with contextlib.suppress(ValueError):
        spec = importlib.util.find_spec(name)
        return bool(spec and spec.has_location and is_users_file(spec.origin or ""))
    return False
