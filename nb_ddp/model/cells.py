"""Compiles a cell in the kernel, so that a syntax error is reported before any process starts."""

import ast
import contextlib
import importlib.util
import re
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path
from types import CodeType

from nb_ddp.base import sources
from nb_ddp.model import names, scratch
from nb_ddp.model.options import BadOption
from nb_ddp.model.parts import Results, RunPart

Transform = Callable[[str], str]
SCRIPT = "<nb_ddp.script>"
_SHELL_FIELDS = re.compile(r"\{([^{}]*)\}|\$(\w+)")


@dataclass(frozen=True)
class Cell:
    code: CodeType
    source: str
    filename: str
    in_notebook: bool = True
    """False for the cell that `nb_ddp.run` generates to call a function."""
    scratch: frozenset[str] = frozenset()
    """Temporary variables that are not results of the cell, such as its loop variables."""
    script: str = ""
    """The source of the script that the cell runs, if it runs one."""
    parts: dict[str, RunPart] = field(default_factory=dict, compare=False)
    """The `RunPart` of each feature that is used without a flag, such as `map`."""
    results: Results | None = None
    tree: ast.Module | None = field(default=None, compare=False)
    """What `code` was compiled from, if that is not just `source`."""
    is_a_glance: bool = False
    """True for a cell that only reads a handle's attribute, and needs no room on the GPUs."""


def compile_cell(source: str, filename: str, transform: Transform, flags: int = 0) -> Cell:
    """`transform` turns IPython's syntax into Python."""
    flags |= ast.PyCF_ALLOW_TOP_LEVEL_AWAIT
    rewriter = _Rewriter(transform, filename)
    tree = ast.Module(rewriter.parse(source, first_line=1), [])
    if not _ends_with_semicolon(source):
        _keep_last_value(tree.body)
    code = compile(ast.fix_missing_locations(tree), filename, "exec", flags, dont_inherit=True)
    sources.remember_cell(filename, source.splitlines(keepends=True))
    return Cell(code, source, filename, scratch=scratch.of(tree), tree=tree)


def own_cell(source: str, filename: str) -> Cell:
    return Cell(compile(source, filename, "exec"), source, filename)


def script_cell(words: list[str]) -> Cell:
    """`words` are the script and its arguments."""
    cell = own_cell(f"{names.HELPER}.run_script({words!r})", SCRIPT)
    with contextlib.suppress(OSError, SyntaxError, ValueError):  # the ranks report the error
        script = importlib.util.decode_source(Path(words[0]).read_bytes())
        return replace(cell, scratch=scratch.of(ast.parse(script)), script=script)
    return cell


def call_cell() -> Cell:
    source = f"{names.VALUE} = {names.CALL}[0](*{names.CALL}[1])"
    return Cell(compile(source, "<nb_ddp.run>", "exec"), source, "<nb_ddp.run>", in_notebook=False)


def _ends_with_semicolon(source: str) -> bool:
    return bool(re.search(r";\s*(#[^\n'\"]*\s*)*\Z", source[-2000:]))


def _keep_last_value(body: list[ast.stmt]) -> None:
    last = body[-1] if body else None
    if isinstance(last, ast.Expr):
        target = ast.Name(names.VALUE, ast.Store())
        body[-1] = ast.copy_location(ast.Assign([target], last.value), last)
    elif isinstance(last, ast.With) and names.HELPER in ast.dump(last.items[0]):
        _keep_last_value(last.body)


def _helper(function: str, *arguments: ast.expr) -> ast.Call:
    return ast.Call(
        ast.Attribute(ast.Name(names.HELPER, ast.Load()), function, ast.Load()), list(arguments), []
    )


class _Rewriter(ast.NodeTransformer):
    """Rewrites magics as plain Python, whose names can be analysed. A rank has no IPython shell."""

    def __init__(self, transform: Transform, filename: str) -> None:
        self._transform = transform
        self._filename = filename

    def parse(self, source: str, first_line: int) -> list[ast.stmt]:
        # IPython drops blank lines at the top, which would shift every line number.
        blank = len(source) - len(source.lstrip())
        padding = "\n" * (first_line - 1 + source[:blank].count("\n"))
        try:
            tree = ast.parse("\n" * (first_line - 1) + source, self._filename)
        except SyntaxError:
            tree = ast.parse(padding + self._transform(source), self._filename)
        return list(self.visit(tree).body)

    def visit_Expr(self, node: ast.Expr) -> ast.AST:
        match shell_call(node.value):
            case ["run_line_magic", "time", statement]:
                body = self.parse(statement, node.lineno)
            case ["run_cell_magic", "time", "", cell]:
                body = self.parse(cell, node.lineno + 1)
            case _:
                return self.generic_visit(node)
        timed = ast.With([ast.withitem(_helper("timed"))], body or [ast.Pass()])
        return ast.copy_location(timed, node)

    def visit_Call(self, node: ast.Call) -> ast.AST:
        match shell_call(node):
            case ["system" | "getoutput" as function, command]:
                call = _helper(function, ast.Constant(command), _mentions(command))
            case ["run_line_magic", "run", line] if re.match(r"\s*(-m\s+)?[^-\s]", line):
                call = _helper("run_line", ast.Constant(line), _mentions(line))
            case ["run_line_magic", "run", _]:
                raise BadOption(
                    "`%run` on the ranks takes a script or `-m module`, and no other flag."
                )
            case ["run_line_magic", "time", expression]:
                body = ast.parse("\n" * (node.lineno - 1) + expression, self._filename, "eval").body
                nothing = ast.arguments([], [], None, [], [], None, [])
                call = _helper("timed_value", ast.Lambda(nothing, body))
            case ["run_line_magic" | "run_cell_magic" as kind, name, *_]:
                magic = ("%" if kind == "run_line_magic" else "%%") + name
                raise BadOption(
                    f"`{magic}` (line {node.lineno}) cannot run on the ranks. Put it in an "
                    "ordinary cell (after `%ddp on`, one with only magics). "
                    "A %%ddp cell takes `%time`, `%%time`, `%run` and `!command`."
                )
            case _:
                return self.generic_visit(node)
        return ast.copy_location(call, node)


def _mentions(command: str) -> ast.expr:
    """Builds a lambda that is never called, so that a shell command's variables count as read."""
    fields = " ".join("".join(match) for match in _SHELL_FIELDS.findall(command))
    words = set(re.findall(r"[^\W\d]\w*", fields)) - {"None", "True", "False"}
    loads: list[ast.expr] = [ast.Name(word, ast.Load()) for word in sorted(words)]
    return ast.Lambda(ast.arguments([], [], None, [], [], None, []), ast.Tuple(loads, ast.Load()))


def shell_call(node: ast.expr) -> list[str] | None:
    """The method and the arguments of `get_ipython().method("...")`."""
    match node:
        case ast.Call(ast.Attribute(ast.Call(ast.Name("get_ipython")), method), arguments):
            texts = [str(each.value) for each in arguments if isinstance(each, ast.Constant)]
            return [method, *texts] if len(texts) == len(arguments) else None
    return None
