"""Makes calls that may name a file tell of themselves, since no hook sees native code open one.

`save(path, data)` becomes `end(prepare(save, path, data)())`: see base/rewritten.py.
"""

import ast
import builtins
import re
from collections.abc import Iterable
from pathlib import PurePath
from types import CodeType
from typing import Any

from nb_ddp.base.rewritten import WRITES, Call
from nb_ddp.model import names
from nb_ddp.rank.rewriting import nodes

PATH = re.compile(r"[^\n]*(/[^\n]*|\.[A-Za-z]\w{0,9})")
"""Text with a slash or with a file's ending."""
QUOTED_PATH = re.compile(r"""(?<=['"])[^'"\n]*(?:/[^'"\n]*|\.[A-Za-z]\w{0,9})(?=['"])""")
"""As in a statement of SQL."""
_READS = re.compile(r"(?i)read|load|^(from|scan)_")
_PLAINLY_WRITES = re.compile(f"{WRITES.pattern}|^(open|connect)$|(?-i:File)$")
_OPENS = re.compile(r"open|connect|system|run|call|check_call|check_output|execute|sql")
_NAME_OF_A_PATH = re.compile(r"(?i)(path|file|(?<![a-z])f_?name|filename|dir|folder)s?(?![a-z])")
_SEEN_OTHERWISE = frozenset({"torch", "nn", "F", "shutil", "Path", "logging", "re"})


class Trials:
    """Remembers the calls that need no more watching."""

    def __init__(self) -> None:
        self._ended: set[object] = set()

    def is_due(self, call: Call) -> bool:
        return (call.may_write or not _READS.search(call.name)) and call.kind not in self._ended

    def end(self, call: Call) -> None:
        self._ended.add(call.kind)


class PathCalls(ast.NodeTransformer):
    def __init__(self, is_thorough: bool, namespace: dict[str, Any]) -> None:
        """A thorough one may also change a model's own code, which then compiles anew."""
        self._is_thorough = is_thorough
        self._holders = {name for name, it in [*namespace.items()] if _is_a_path(it)}
        """The variables that hold a path, or are assigned one."""

    def learn(self, uses: Iterable[tuple[str, Iterable[str]]]) -> None:
        pass

    def applies_to(self, code: CodeType) -> bool:
        used = names.usage(code)
        if not self._is_thorough:
            return any(map(_PLAINLY_WRITES.search, used.words))
        words = *used.words, *code.co_varnames, *code.co_freevars
        has_path = any(map(_NAME_OF_A_PATH.search, words)) or any(map(_is_a_path, used.strings))
        return has_path or any(map(_may_write, words)) or not self._holders.isdisjoint(used.reads)

    def change(self, tree: ast.Module) -> None:
        self.visit(tree)

    def visit_FunctionDef(self, node: ast.FunctionDef) -> ast.AST:
        may_be_traced = node.name in ("forward", "backward") or nodes.is_compiled(node)
        return node if may_be_traced else self.generic_visit(node)

    def visit_Assign(self, node: ast.Assign) -> ast.AST:
        is_text = isinstance(node.value, ast.Constant | ast.JoinedStr | ast.BinOp)
        is_joined = _name(getattr(node.value, "func", node)) in ("Path", "join")
        if (is_text or is_joined) and _has_a_path([node.value], self._holders):
            self._holders.update(filter(None, map(_name, node.targets)))
        return self.generic_visit(node)

    def _leave_alone(self, node: ast.AST) -> ast.AST:
        """Such code may outlive the cell, and cannot be changed back."""
        return node

    visit_AsyncFunctionDef = visit_Lambda = _leave_alone

    def visit_Call(self, node: ast.Call) -> ast.AST:
        is_wanted = not nodes.has_ours(node.func) and _may_name_a_file(node, self._holders)
        is_wanted &= self._is_thorough or bool(_PLAINLY_WRITES.search(_name(node.func)))
        self.generic_visit(node)
        if not is_wanted:
            return node
        prepared = ast.Call(nodes.hook("prepare"), [node.func, *node.args], node.keywords)
        made = ast.copy_location(ast.Call(prepared, [], []), node)
        return ast.copy_location(ast.Call(nodes.hook("end"), [made], []), node)


def _is_a_path(value: object) -> bool:
    if type(value) is not str:
        return issubclass(type(value), PurePath)
    return len(value) < 4096 and bool(PATH.fullmatch(value) or QUOTED_PATH.search(value))


def _has_a_path(expressions: Iterable[ast.AST], holders: set[str]) -> bool:
    parts = [it for each in expressions for it in ast.walk(each)]
    has_name = any(it in holders or _NAME_OF_A_PATH.search(it) for it in map(_name, parts))
    return has_name or any(_is_a_path(it.value) for it in parts if isinstance(it, ast.Constant))


def _may_write(name: str) -> bool:
    return bool(WRITES.search(name) or _OPENS.fullmatch(name))


def _may_name_a_file(call: ast.Call, holders: set[str]) -> bool:
    first, last = call.func, _name(call.func)
    while isinstance(first, ast.Attribute):
        first = first.value
    is_builtin = isinstance(call.func, ast.Name) and hasattr(builtins, last)
    if is_builtin or _name(first) in _SEEN_OTHERWISE or (_name(first) == "os" and last != "system"):
        return False
    has_path = _has_a_path(given := [*call.args, *call.keywords], holders)
    return has_path or bool(_may_write(last) if given else WRITES.search(last))


def _name(node: ast.AST) -> str:
    return (
        getattr(node, "attr", None) or getattr(node, "id", None) or getattr(node, "arg", "") or ""
    )
