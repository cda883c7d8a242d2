"""Each cell as Python, with what it reads, writes and asks of the pool."""

import ast
import contextlib
import re
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from types import CodeType

from nb_ddp.export import effects, ipython
from nb_ddp.export.notebook import Entry
from nb_ddp.export.source import Source, compiled, first_line, last_line, walk_now
from nb_ddp.model import names, options
from nb_ddp.model.options import BadOption, Options, Request

_FIELD = re.compile(r"\{([^{}]*)\}|\$(\w+)")
_UNKNOWN = "\ufffd"


@dataclass(eq=False)
class Cell:
    entry: Entry
    source: Source = field(default_factory=lambda: Source(""))
    usage: names.Usage = field(default_factory=lambda: names.usage(compiled("")))
    notes: list[tuple[int, str]] = field(default_factory=list)
    """What differs from the notebook, by line."""
    options: Options | None = None
    """None for an ordinary cell."""
    request: Request = field(default_factory=Request)
    """The pool that it runs on."""
    imports: effects.Imports = field(default_factory=dict)
    functions: list[tuple[str, frozenset[str]]] = field(default_factory=list)
    """Each function and class, with the globals that it reads when it is called."""
    has_effects: bool = False
    launches: bool = False
    """Whether the cell calls `nb_ddp.run` or `notebook_launcher`."""
    file_writers: list[ast.stmt] = field(default_factory=list)
    was_run_again: bool = False
    """Whether a later run of the same cell takes its place."""
    failure: str | None = None
    """Why no part of the cell can be exported."""

    @property
    def uses_ranks(self) -> bool:
        return self.options is not None or self.launches

    @property
    def reads_later(self) -> frozenset[str]:
        return frozenset().union(*(reads for _, reads in self.functions))

    @cached_property
    def own(self) -> frozenset[str]:
        """The names that the cell assigns before reading. Unlike `usage`, it assumes that loops
        run.
        """
        first_use: dict[str, tuple[int, bool]] = {}
        nodes = list(ast.walk(self.source.tree))
        updated = {node.target for node in nodes if isinstance(node, ast.AugAssign)}
        for node in nodes:
            if isinstance(node, ast.Name):
                use = node.lineno, isinstance(node.ctx, ast.Store) and node not in updated
                first_use[node.id] = min(use, first_use.get(node.id, use))
        assigned = {name for name, (_, is_store) in first_use.items() if is_store}
        return self.usage.writes & (assigned | self.usage.writes - self.usage.direct)

    def note(self, line: int, text: str) -> None:
        if all(text != old for _, old in self.notes):
            self.notes.append((line, text))


def read(entries: list[Entry]) -> list[Cell]:
    reader = _Reader()
    with warnings.catch_warnings(action="ignore"):  # the user has seen their SyntaxWarnings
        return [reader.read(entry) for entry in entries if entry.source.strip()]


class _Reader:
    """Reads cells in order, remembering what the earlier ones defined."""

    def __init__(self) -> None:
        self._known = set(names.RANK_NAMES)
        self._imports: effects.Imports = {}
        self._constants: dict[str, object] = {}
        self._plain: set[str] = set()
        self._definitions: dict[str, ast.AST] = {}
        self._request = Request()
        self._switch: str | None = None

    def read(self, entry: Entry) -> Cell:
        cell = Cell(entry)
        try:
            self._read(cell)
        except SyntaxError as error:
            cell.failure = f"it is not valid Python: {error.msg} (line {error.lineno})"
        except ValueError as error:
            cell.failure = f"it cannot run: {str(error).rstrip('.')}"
        return cell

    def _read(self, cell: Cell) -> None:
        entry = cell.entry
        translation = ipython.translate(entry.source, self._known, self._switch)
        cell.source, cell.notes = Source(translation.python), translation.notes
        # A cell that fails on the ranks has still sized the pool.
        if entry.error not in ("PreflightError", "UsageError"):
            self._read_flags(cell, translation)
            self._switch = translation.switch
        is_ddp = translation.flags is not None
        if entry.error == "KeyboardInterrupt" and is_ddp:
            cell.note(1, "This cell was interrupted. The script runs it to its end.")
        elif entry.error and (is_ddp or not _cut_at_error(cell)):
            cell.failure = f"it ended with {entry.error}, and what it did until then is missing"
            return
        elif entry.saved_error:
            cell.note(1, f"The saved output of this cell ends with {entry.saved_error}.")
        tree = cell.source.tree
        code = compiled(tree)
        cell.usage = names.usage(code)
        inner = [each for each in code.co_consts if isinstance(each, CodeType)]
        cell.functions = [(each.co_name, names.usage(each).reads) for each in inner]
        self._learn(tree, cell.usage)
        cell.imports = self._imports
        own = set(self._definitions)
        has_gap = translation.has_gap or bool(entry.error)
        cell.has_effects = has_gap or effects.has_effects(tree, self._imports, self._plain, own)
        launchers = [each for each in tree.body if self._reaches(each, effects.launches)]
        writers = [each for each in tree.body if self._reaches(each, effects.writes_files)]
        cell.launches = bool(launchers)
        cell.file_writers = [each for each in writers if each not in launchers]
        for node in ast.walk(tree):
            if isinstance(node, ast.Call) and effects.launches(node, self._imports):
                self._ask_as_call(node, cell)
        cell.request = self._request

    def _read_flags(self, cell: Cell, translation: ipython.Translation) -> None:
        if translation.flags is not None:
            flags = translation.flags if cell.entry.flags is None else cell.entry.flags
            cell.options = options.parse_options(self._expand(flags, cell, translation.flags_line))
            self._ask(cell.options.request)
        elif translation.pool_flags:
            with contextlib.suppress(BadOption):
                flags = self._expand(translation.pool_flags, cell, 1)
                self._ask(options.parse_options(flags).request)

    def _ask(self, request: Request) -> None:
        if request != Request():
            self._request = request

    def _ask_as_call(self, call: ast.Call, cell: Cell) -> None:
        given = {each.arg: each.value for each in call.keywords}
        if effects.dotted(call.func, self._imports) != "nb_ddp.run":
            count = given.get("num_processes") or next(iter(call.args[2:]), None)
            given = {"gpus": count} if count else {}
        try:
            fields = given.keys() & vars(Request()).keys()
            values = {str(name): self._value(given[name]) for name in fields}
            as_tuples = {k: tuple(v) if isinstance(v, list) else v for k, v in values.items()}
            self._ask(Request(**as_tuples))  # type: ignore[arg-type]
        except (ValueError, TypeError):
            cell.note(call.lineno, "The number of ranks is not known here: check the command.")

    def _value(self, node: ast.expr) -> object:
        if isinstance(node, ast.Name) and node.id in self._constants:
            return self._constants[node.id]
        return ast.literal_eval(node)

    def _expand(self, flags: str, cell: Cell, line: int) -> str:
        """Fills constants into the flags, and drops flags whose values are computed at run time."""

        def fill(match: re.Match[str]) -> str:
            return str(self._constants.get((match[1] or match[2] or "").strip(), _UNKNOWN))

        kept = []
        for flag in re.split(r"(?:^|\s)(?=--)", _FIELD.sub(fill, flags.partition(" #")[0])):
            if _UNKNOWN not in flag:
                kept.append(flag)
                continue
            name = re.split(r"[\s=]", flag.replace(_UNKNOWN, "{...}"))[0]
            outcome = "every rank runs this cell" if name == "--ranks" else "check the command"
            cell.note(line, f"`{name}` is not exported, since its value is computed: {outcome}.")
        return " ".join(kept)

    def _learn(self, tree: ast.Module, usage: names.Usage) -> None:
        stale = usage.writes | effects.changed_in_place(tree)
        self._known |= usage.writes
        self._plain -= stale
        self._constants = {k: v for k, v in self._constants.items() if k not in stale}
        kept = {k: v for k, v in self._imports.items() if k not in usage.writes}
        self._imports = kept | effects.imported(tree)
        stores = [n.id for n in ast.walk(tree) if isinstance(n, ast.Name) and _is_store(n)]
        for target, value in _assignments(tree):
            if isinstance(target, ast.Name) and stores.count(target.id) == 1:
                if effects.is_plain(value, self._plain):
                    self._plain.add(target.id)
                with contextlib.suppress(ValueError, TypeError):
                    self._constants[target.id] = self._value(value)
        for name in effects.changed_in_place(tree):
            self._constants.pop(name, None)
        for node in ast.walk(tree):
            if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
                self._definitions[node.name] = node

    def _reaches(
        self, statement: ast.stmt, test: Callable[[ast.AST, effects.Imports], bool]
    ) -> bool:
        """Whether a node of the statement, or of a notebook function it calls, passes `test`."""
        todo, seen = list(walk_now(statement)), set()
        while todo:
            node = todo.pop()
            if test(node, self._imports):
                return True
            match node:
                case ast.Call(ast.Name(name)) if name in self._definitions and name not in seen:
                    seen.add(name)
                    todo += ast.walk(self._definitions[name])
        return False


def _assignments(tree: ast.Module) -> Iterator[tuple[ast.expr, ast.expr]]:
    for statement in tree.body:
        match statement:
            case ast.Assign([ast.Tuple(targets)], ast.Tuple(values)) if len(targets) == len(values):
                yield from zip(targets, values, strict=True)
            case ast.Assign([target], value) | ast.AnnAssign(target, _, ast.expr() as value):
                yield target, value


def _is_store(node: ast.Name) -> bool:
    return isinstance(node.ctx, ast.Store)


def _cut_at_error(cell: Cell) -> bool:
    """Keeps the statements that ran before the error. False if none is known to have."""
    entry, source = cell.entry, cell.source
    failed = next((s for s in source.tree.body if last_line(s) >= (entry.error_line or 0)), None)
    if failed is None or (start := source.block(failed)[0]) is source.tree.body[0]:
        return False
    line = first_line(start)
    rest = [f"# {each}".rstrip() for each in source.lines[line - 1 :]]
    cell.source = Source("\n".join(source.lines[: line - 1] + rest))
    cell.notes = [note for note in cell.notes if note[0] < line]
    cell.note(line, f"This ended with {entry.error}, so the rest of the cell is not exported.")
    return True
