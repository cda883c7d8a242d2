"""Applies the features' rewrites to a cell, its script and the functions that it may call."""

import __future__

import ast
import contextlib
import linecache
import marshal
import weakref
from collections.abc import Iterable, Iterator
from pathlib import Path
from types import CodeType, FunctionType
from typing import Any, Protocol

from nb_ddp.base import rewritten, sources
from nb_ddp.model import names, scratch
from nb_ddp.model.protocol import Execute
from nb_ddp.model.reach import Reach
from nb_ddp.rank.notebook import scripts
from nb_ddp.rank.rewriting import nodes
from nb_ddp.rank.rewriting.paths import PathCalls

_ANNOTATIONS = __future__.annotations.compiler_flag
_BINDERS = "globals", "locals", "exec"  # not all of DYNAMIC_ACCESS, since `model.eval()` is common
_Place = tuple[str, str, int]


class Rewrite(Protocol):
    def learn(self, uses: Iterable[tuple[str, Iterable[str]]]) -> None:
        """`uses` has each of the user's functions by its name, with the names that it mentions."""

    def applies_to(self, code: CodeType) -> bool: ...

    def change(self, tree: ast.Module) -> None:
        """It marks what it adds with `nodes.ours`."""


class Rewriting:
    """A feature's part adds to `rewrites` or `watchers` as it starts to run."""

    def __init__(self, namespace: dict[str, Any]) -> None:
        self._namespace = namespace
        self._changed: weakref.WeakKeyDictionary[Any, CodeType] = weakref.WeakKeyDictionary()
        self.begin_cell()

    def begin_cell(self) -> None:
        self.rewrites: list[Rewrite] = []
        self.watchers = rewritten.watchers = []
        self.words: set[str] = set()
        """Every name that the cell or its functions mention."""
        self.modules: dict[str, dict[str, Any]] = {}
        """The globals of the user's modules that they use."""
        self._plain: dict[_Place, CodeType] = {}
        self._bound_before: dict[str, int] = {}

    def computed_names(self) -> set[str]:
        """The variables that the cell may have bound without a mention, as through `globals()`."""
        bound = () if self.words.isdisjoint(_BINDERS) else [*self._namespace.items()]
        return {name for name, it in bound if self._bound_before.get(name) != id(it)}

    @contextlib.contextmanager
    def applied(self, cell: Execute) -> Iterator[None]:
        def for_script(code: CodeType, scope: dict[str, Any]) -> CodeType:
            return self._module(code, ast.parse(Path(code.co_filename).read_bytes()), scope)

        self._bound_before = {name: id(it) for name, it in self._namespace.items()}
        if self.watchers:
            is_thorough = any(each.is_thorough for each in self.watchers)
            self.rewrites.append(PathCalls(is_thorough, self._namespace))
        try:
            rewritten.begin(self._note, self._follow_functions)
            made = self._module(marshal.loads(cell.code), cell.tree, self._namespace)
            cell.code = marshal.dumps(made)
            with scripts.rewritten_by(for_script):
                yield
        finally:
            rewritten.stop()
            for function, code in list(self._changed.items()):
                function.__code__ = code
            self._changed.clear()

    def _module(self, code: CodeType, tree: Any, scope: dict[str, Any]) -> CodeType:
        """Returns the code to run for a cell or a script. It changes `tree`."""
        self._code = code
        defined = (it for it in ast.walk(tree) if isinstance(it, ast.FunctionDef))
        self._defined = [(each.name, scratch.calls(each)) for each in defined]
        self._follow_functions(scope)
        with contextlib.suppress(SyntaxError):  # Python allows only twenty nested blocks
            return self._compiled(code, tree)
        return code

    def _follow_functions(self, scope: dict[str, Any]) -> None:
        """For the functions that other cells and the user's modules have defined."""
        found = Reach(self._code, scope)
        self.words |= found.words
        self.modules |= found.modules
        for each in self.rewrites:
            each.learn([*found.uses(), *self._defined])
        compiled: dict[str, dict[_Place, CodeType]] = {}
        for function in found.functions:
            code = self._changed.get(function, function.__code__)
            if not any(each.applies_to(code) for each in self.rewrites):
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

    def _compiled(self, plain: CodeType, tree: Any) -> CodeType:
        self._plain |= _codes_in(plain)
        for each in self.rewrites:
            each.change(tree)
        tree = ast.fix_missing_locations(_Following().visit(tree))
        flags = plain.co_flags & _ANNOTATIONS | ast.PyCF_ALLOW_TOP_LEVEL_AWAIT
        made: CodeType = compile(tree, plain.co_filename, "exec", flags, dont_inherit=True)
        return made

    def _note(self, function: FunctionType) -> None:
        if plain := self._plain.get(_place(function.__code__)):
            self._changed[function] = plain


def _place(code: CodeType) -> _Place:
    return code.co_filename, code.co_qualname, code.co_firstlineno


def _codes_in(code: CodeType) -> Iterator[tuple[_Place, CodeType]]:
    yield _place(code), code
    for each in code.co_consts:
        if isinstance(each, CodeType):
            yield from _codes_in(each)


def _is_version_of(new: CodeType, old: CodeType) -> bool:
    """False if nothing in it is rewritten, or its file has been edited since it was imported."""
    own, plain = names.usage(new), names.usage(old)
    gained = (own.words | own.strings) - plain.words - plain.strings
    has_same_variables = (new.co_varnames, new.co_freevars) == (old.co_varnames, old.co_freevars)
    constants = {repr(it) for it in new.co_consts}
    has_constants = all(repr(it) in constants for it in old.co_consts if type(it) in (int, float))
    is_rewritten = any("nb_ddp" in each for each in gained)
    return is_rewritten and plain.words <= own.words and has_same_variables and has_constants


class _Following(ast.NodeTransformer):
    """Makes the code tell of the changed functions that it defines, and of the user's modules."""

    def visit_FunctionDef(self, node: ast.FunctionDef) -> ast.AST:
        inner = [it for it in ast.walk(node) if isinstance(it, ast.FunctionDef)]
        for each in filter(nodes.has_ours, inner):
            each.decorator_list.append(nodes.at(each, nodes.hook("note")))
        return node

    def visit_AsyncFunctionDef(self, node: ast.AsyncFunctionDef) -> ast.AST:
        return node

    def _imported(self, node: ast.Import | ast.ImportFrom) -> Any:
        homes = [getattr(node, "module", None) or each.name for each in node.names]
        if not any(sources.fingerprint(it.partition(".")[0]) for it in homes):
            return node
        return [node, nodes.at(node, ast.Expr(ast.Call(nodes.hook("imported"), [], [])))]

    visit_Import = visit_ImportFrom = _imported
