"""Finds from source alone which variables code may change in place, and which files it writes."""

import ast
import builtins
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from types import FunctionType, ModuleType
from typing import Any

_METHODS = re.compile(
    r"append(left)?|extend(left)?|insert|pop(item|left)?|remove|clear|update|add|discard|setdefault"
    r"|sort|reverse|rotate|fill|put|resize|__set\w+|[a-z]\w*_"
)
_FUNCTIONS = re.compile(
    r"shuffle|setattr|heap\w+|insort\w*|copyto|all_\w+|broadcast\w*|i?recv|[a-z]\w*_"
)
_SAVES = re.compile(r"save\w*|dump|to_(csv|parquet|json|pickle)|write_\w+|imwrite|export")
_FOLDERS = {"output_dir", "dirpath", "default_root_dir", "save_dir", "log_dir"}


def written(trees: Iterable[ast.AST], namespace: dict[str, Any]) -> set[str]:
    """Returns the variables that may change in place. It ignores scopes, so may name too many."""
    found: set[str] = set()
    sources: dict[str, set[str]] = defaultdict(set)
    for node in (each for tree in trees for each in ast.walk(tree)):
        match node:
            case (
                ast.Attribute(ctx=ast.Store() | ast.Del())
                | ast.Subscript(ctx=ast.Store() | ast.Del())
            ):
                found |= _roots(node)
            case ast.AugAssign(target):
                found |= _roots(target)
            case ast.Assign([target], value) | ast.For(target, value):
                for each in ast.walk(target):
                    sources[getattr(each, "id", "")] |= _roots(value)
            case ast.Call():
                found |= _changed_by(node, namespace, sources)
    todo = list(found)
    while todo:
        todo += (new := sources[todo.pop()] - found)
        found |= new
    return found


def _changed_by(
    call: ast.Call, namespace: dict[str, Any], sources: dict[str, set[str]]
) -> set[str]:
    name = getattr(call.func, "attr", None) or getattr(call.func, "id", "")
    keywords = {each.arg: each.value for each in call.keywords}
    found = _roots(keywords["out"]) if "out" in keywords else set()
    if isinstance(call.func, ast.Attribute) and (_METHODS.fullmatch(name) or "inplace" in keywords):
        found |= _roots(call.func.value)
    owners = [namespace.get(it) for it in _roots(call.func)]
    is_function = isinstance(call.func, ast.Name) or any(type(it) is ModuleType for it in owners)
    if _FUNCTIONS.fullmatch(name) and call.args and (is_function or not name.endswith("_")):
        found |= _roots(call.args[0])
    called = namespace.get(name) if isinstance(call.func, ast.Name) else None
    if type(called) is FunctionType and called.__module__ == "__main__":
        given = dict(zip(called.__code__.co_varnames, call.args, strict=False)) | keywords
        for parameter, value in given.items():
            sources[parameter or ""] |= _roots(value)
    elif isinstance(call.func, ast.Name) and _is_unknown(name, called):
        found = found.union(*map(_roots, (*call.args, *keywords.values())))
    return found


def _is_unknown(name: str, called: Any) -> bool:
    """Whether the callee may change its arguments without that being visible here.

    That is so if the run itself defines it, or if it is a notebook class, which may keep them.
    """
    if called is None:
        return not hasattr(builtins, name)
    return isinstance(called, type) and called.__module__ == "__main__"


def _roots(node: ast.AST) -> set[str]:
    """Returns the variables whose values, or parts of them, the expression may evaluate to."""
    match node:
        case ast.Name(name):
            return {name}
        case ast.Attribute(inner) | ast.Subscript(inner) | ast.Starred(inner):
            return _roots(inner)
        case ast.Call(ast.Attribute(inner, "values" | "items" | "get" | "setdefault")):
            return _roots(inner)
        case ast.Tuple(held) | ast.List(held) | ast.Call(ast.Name("zip" | "enumerate"), held):
            return set().union(*map(_roots, held))
    return set()


def saved(tree: ast.AST) -> Iterator[ast.AST]:
    """Expressions that may name a file or a folder which is written."""
    for call in (node for node in ast.walk(tree) if isinstance(node, ast.Call)):
        name = getattr(call.func, "attr", None) or getattr(call.func, "id", "")
        is_opened = name == "open" and any({"w", "a"} & {*it} for it in texts(*call.args[1:2]))
        yield from call.args[:1] if is_opened else call.args if _SAVES.fullmatch(name) else ()
        yield from (each.value for each in call.keywords if each.arg in _FOLDERS)


def texts(*trees: ast.AST) -> set[str]:
    constants = (
        it.value for tree in trees for it in ast.walk(tree) if isinstance(it, ast.Constant)
    )
    return {each for each in constants if isinstance(each, str) and each}


def words(tree: ast.AST) -> set[str]:
    return {getattr(it, "attr", None) or getattr(it, "id", "") for it in ast.walk(tree)}


def imported(tree: ast.AST) -> set[str]:
    aliases = (node for node in ast.walk(tree) if isinstance(node, ast.alias))
    return {each.asname or each.name.partition(".")[0] for each in aliases}
