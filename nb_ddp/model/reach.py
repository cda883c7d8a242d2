"""Finds the user's functions that a cell may call."""

import functools
import types
from collections.abc import Iterable, Iterator
from typing import Any

from nb_ddp.base import raw
from nb_ddp.base.sources import is_users_file, is_users_module
from nb_ddp.model import names

_WIDTH = 8


class Reach:
    def __init__(self, code: types.CodeType, scope: dict[str, Any]) -> None:
        self.functions: dict[types.FunctionType, None] = {}
        self.words: set[str] = set()
        """Every name that the cell or those functions mention."""
        self.modules: dict[str, dict[str, Any]] = {}
        """The globals of the user's modules that they use, by the module's name."""
        seen: set[object] = set()
        todo = [(code, scope)]
        while todo:
            code, scope = todo.pop()
            self.words |= (words := names.usage(code).words)
            values = [scope[each] for each in words if each in scope]
            while values:
                is_module = type(value := values.pop()) is types.ModuleType
                key = (id(value), code) if is_module else id(value)  # each names its own part of it
                if key in seen or type(value) in (int, float, str, bytes):
                    continue
                seen.add(key)
                values += _leads_to(value, words)
                if type(value) is types.FunctionType and is_users_file(value.__code__.co_filename):
                    self.functions[value] = None
                    todo.append((value.__code__, value.__globals__))
                    self._note_module(value.__globals__)
                elif is_module:
                    self._note_module(vars(value))

    def _note_module(self, scope: dict[str, Any]) -> None:
        if (name := scope.get("__name__", "__main__")) != "__main__" and is_users_module(name):
            self.modules[name] = scope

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
        return map(vars(value).get, words) if is_users_module(value.__name__) else ()
    if issubclass(cls, type):
        own = (it for it in value.__mro__ if is_users_module(it.__module__))
        return [it for each in own for it in vars(each).values() if hasattr(type(it), "__get__")]
    held = raw.attributes(value).values() if is_users_module(cls.__module__) else ()
    return [cls, *(type(each) for each in held)]
