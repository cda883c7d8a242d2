"""Traces an ordinary cell that succeeded, to find the writes that it must have made.

Writing a value that was already there leaves no trace, yet a rank may hold a different value. The
tracing follows loops and calls to the user's functions, but runs none of the user's code.
"""

import ast
import inspect
import itertools
from collections import ChainMap
from collections.abc import Iterable, MutableMapping
from types import FunctionType, MethodType
from typing import Any

from nb_ddp.base import sources

Keys = set[Any] | None
"""The keys or attributes that were written. None for all."""
Scope = MutableMapping[str, Any]

_UNKNOWN: Any = object()
_PLAIN = (type(None), bool, int, float, str)
_MOST_STEPS = 10_000
_DEEPEST_CALL = 8
_VIEWS = ("keys", "values", "items")


def certain_writes(cell: ast.Module, namespace: dict[str, Any]) -> list[tuple[Any, Keys]]:
    """Returns each object that the cell certainly wrote to, once, with the keys that it wrote."""
    replay = _Replay(_assigned(cell))
    replay.run(cell.body, ChainMap({}, namespace), depth=0)
    return list(replay.found.values())


def _assigned(tree: ast.AST) -> set[str]:
    names = (it for it in ast.walk(tree) if isinstance(it, ast.Name))
    return {it.id for it in names if isinstance(it.ctx, ast.Store)}


def _may_leave(node: ast.AST) -> bool:
    if isinstance(node, ast.Return | ast.Break | ast.Continue):
        return True
    is_scope = isinstance(node, (*sources.FUNCTIONS, ast.expr))
    return not is_scope and any(map(_may_leave, ast.iter_child_nodes(node)))


class _Replay:
    def __init__(self, changing: set[str]) -> None:
        """`changing` has the names that the cell assigns, which may have had other values."""
        self.found: dict[int, tuple[Any, Keys]] = {}
        self._changing = changing
        self._steps = 0
        self._bodies: dict[Any, list[ast.AST]] = {}

    def run(self, statements: Iterable[ast.AST], scope: ChainMap[str, Any], depth: int) -> bool:
        """Traces the statements. Returns False if the code after them may not have run."""
        for node in statements:
            self._steps += 1
            is_followed = True
            match node:
                case ast.For(target, source, body) if not _may_leave(node):
                    self._loop(target, source, body, scope, depth)
                case ast.If(test, yes, no) if (truth := self._truth(test, scope)) is not None:
                    is_followed = self.run(yes if truth else no, scope, depth)
                case ast.With(body=body):
                    is_followed = self.run(body, scope, depth)
                case ast.Assign(_, value) | ast.AnnAssign(_, _, ast.expr() as value):
                    self._call(value, scope, depth)
                    for target in node.targets if isinstance(node, ast.Assign) else [node.target]:
                        self._store(target, _value(value, scope), scope, binds=depth > 0)
                case ast.Expr(value):
                    self._call(value, scope, depth)
                case _:
                    is_followed = not _may_leave(node)
                    scope.update(dict.fromkeys(_assigned(node) if depth else (), _UNKNOWN))
            if not is_followed:
                return False
        return True

    def _loop(
        self,
        target: ast.expr,
        source: ast.expr,
        body: list[ast.stmt],
        scope: ChainMap[str, Any],
        depth: int,
    ) -> None:
        own = set().union(*map(_assigned, [target, *body]))
        inner = scope.new_child(dict.fromkeys(own, _UNKNOWN))
        for item in _items(source, scope):
            if self._steps > _MOST_STEPS:
                break
            self._store(target, item, inner, binds=True)
            self.run(body, inner, depth + 1)
        scope.update(dict.fromkeys(own if depth else (), _UNKNOWN))

    def _truth(self, test: ast.expr, scope: ChainMap[str, Any]) -> bool | None:
        """Returns a condition's truth value, or None if it is unknown or may have changed."""
        match test:
            case ast.UnaryOp(ast.Not(), inner):
                truth = self._truth(inner, scope)
                return None if truth is None else not truth
            case ast.Name(name):
                is_local = any(name in each for each in scope.maps[:-1])
                is_steady = is_local or name not in self._changing
                if is_steady and type(value := _value(test, scope)) in _PLAIN:
                    return bool(value)
            case ast.Call(ast.Name("isinstance"), [inner, kind]):
                value, cls = _value(inner, scope), _value(kind, scope)
                if value is not _UNKNOWN and type(cls) is type:
                    return issubclass(type(value), cls)
        return None

    def _store(self, target: ast.expr, value: Any, scope: Scope, binds: bool) -> None:
        match target:
            case ast.Name(name) if binds:
                scope[name] = value
            case ast.Tuple(targets) | ast.List(targets):
                fits = type(value) in (tuple, list) and len(value) == len(targets)
                for each, part in zip(targets, value if fits else itertools.repeat(_UNKNOWN)):  # noqa: B905
                    self._store(each, part, scope, binds)
            case ast.Attribute(inner, name):
                self._note(_value(inner, scope), [name])
            case ast.Subscript(inner, key):
                self._note(_value(inner, scope), [_value(key, scope)])

    def _call(self, node: ast.expr, scope: Scope, depth: int) -> None:
        match node:
            case ast.Call(function) if _is_users(called := _value(function, scope)):
                self._enter(called, node, scope, depth)
            case ast.Call(ast.Name("setattr"), [inner, name, _]):
                self._note(_value(inner, scope), [_value(name, scope)])
            case ast.Call(ast.Attribute(inner, "clear" | "fill")):
                self._note(_value(inner, scope), None)
            case ast.Call(ast.Attribute(inner, "update"), arguments, named):
                keys = [key for each in arguments for key in _items(each, scope)]
                self._note(_value(inner, scope), [*keys, *(it.arg for it in named if it.arg)])

    def _enter(self, called: Any, call: ast.Call, scope: Scope, depth: int) -> None:
        function = getattr(called, "__func__", called)
        code = function.__code__
        is_lazy = inspect.isgeneratorfunction(function) or inspect.iscoroutinefunction(function)
        is_spread = any(isinstance(it, ast.Starred) for it in call.args)
        if is_lazy or is_spread or depth > _DEEPEST_CALL or self._steps > _MOST_STEPS:
            return
        named = {it.arg or "**": _value(it.value, scope) for it in call.keywords}
        try:
            signature = inspect.signature(called, follow_wrapped=False)
            given = signature.bind(*(_value(it, scope) for it in call.args), **named)
        except TypeError:
            return
        given.apply_defaults()
        own = dict.fromkeys((*code.co_varnames, *code.co_cellvars, *code.co_freevars), _UNKNOWN)
        own |= given.arguments | (
            {} if called is function else {code.co_varnames[0]: called.__self__}
        )
        if code not in self._bodies:
            self._bodies[code] = [
                it for it in sources.statements_of(code) if isinstance(it, ast.stmt)
            ]
        self.run(self._bodies[code], ChainMap(own, function.__globals__), depth + 1)

    def _note(self, holder: Any, keys: list[Any] | None) -> None:
        if holder is _UNKNOWN:
            return
        _, known = self.found.setdefault(id(holder), (holder, set()))
        if keys is None:
            self.found[id(holder)] = holder, None
        elif known is not None:
            known.update(key for key in keys if type(key) in _PLAIN)


def _is_users(called: Any) -> bool:
    function = called.__func__ if type(called) is MethodType else called
    return type(function) is FunctionType and sources.is_users_file(function.__code__.co_filename)


def _value(node: ast.expr, scope: Scope) -> Any:
    match node:
        case ast.Constant(value):
            return value
        case ast.Name(name):
            return scope.get(name, _UNKNOWN)
        case ast.Tuple(items) | ast.List(items):
            return tuple(_value(each, scope) for each in items)
        case ast.Attribute(inner, name) if (owner := _value(inner, scope)) is not _UNKNOWN:
            found = inspect.getattr_static(owner, name, _UNKNOWN)
            if type(found) is FunctionType and found is inspect.getattr_static(
                type(owner), name, 0
            ):
                return MethodType(found, owner)
            return found
        case ast.Subscript(inner, index):
            holder, key = _value(inner, scope), _value(index, scope)
            if isinstance(holder, dict) and type(key) in _PLAIN:
                return dict.get(holder, key, _UNKNOWN)
            if type(holder) in (list, tuple) and type(key) is int and 0 <= key < len(holder):
                return holder[key]
    return _UNKNOWN


def _items(node: ast.expr, scope: Scope) -> Iterable[Any]:
    """Returns the items that a loop over the expression gets, or none if they are unknown."""
    match node:
        case ast.Dict(keys):
            return [_value(each, scope) for each in keys if each]
        case ast.Call(ast.Name("list" | "tuple" | "sorted"), [inner]):
            return _items(inner, scope)
        case ast.Call(ast.Name("enumerate"), [inner], []):
            return enumerate(_items(inner, scope))
        case ast.Call(ast.Name("range"), [ast.Call(ast.Name("len"), [inner])]):
            return (index for index, _ in enumerate(_items(inner, scope)))
        case ast.Call(ast.Name("range"), [count]) if type(size := _value(count, scope)) is int:
            return range(size)
        case ast.Call(ast.Attribute(inner, view), []) if view in _VIEWS:
            holder = _value(inner, scope)
            return getattr(dict, view)(holder) if isinstance(holder, dict) else ()
    holder = _value(node, scope)
    if isinstance(holder, dict):
        return dict.keys(holder)
    return holder if type(holder) in (list, tuple, set) else ()
