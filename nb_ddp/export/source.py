"""Edits Python text by its syntax tree, so that comments and layout stay as they are."""

import ast
import re
import textwrap
from collections import Counter, defaultdict
from collections.abc import Iterator
from types import CodeType
from typing import cast

Located = ast.stmt | ast.expr
_Position = tuple[int, int]


def compiled(code: str | ast.Module) -> CodeType:
    flags = ast.PyCF_ALLOW_TOP_LEVEL_AWAIT
    return cast(CodeType, compile(code, "<cell>", "exec", flags, dont_inherit=True))


def walk_now(node: ast.AST) -> Iterator[ast.AST]:
    """As `ast.walk`, without the bodies of functions, which run later."""
    yield node
    is_function = isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda)
    for name, value in ast.iter_fields(node):
        if not (is_function and name == "body"):
            for child in value if isinstance(value, list) else [value]:
                if isinstance(child, ast.AST):
                    yield from walk_now(child)


def comment(text: str, margin: str = "") -> list[str]:
    lines = textwrap.wrap(text, max(40, 96 - len(margin)), break_long_words=False)
    return [f"{margin}# {line}" for line in lines]


def first_line(node: Located) -> int:
    return min(each.lineno for each in [node, *getattr(node, "decorator_list", ())])


def last_line(node: Located) -> int:
    return node.end_lineno or node.lineno


def _start(node: Located) -> _Position:
    return node.lineno, node.col_offset


def _end(node: Located) -> _Position:
    return last_line(node), node.end_col_offset or 0


class Source:
    """Source text with pending edits. All positions refer to the original text."""

    def __init__(self, text: str) -> None:
        self.tree = ast.parse(text)
        self.lines = text.split("\n")
        self._edits: list[tuple[_Position, _Position, str]] = []
        self._above: dict[int, list[str]] = defaultdict(list)
        self._below: dict[int, list[str]] = defaultdict(list)
        self._depth: Counter[int] = Counter()
        self._dropped: set[int] = set()

    def replace(self, node: Located, text: str) -> None:
        self._edits.append((_start(node), _end(node), text))

    def replace_around(self, node: Located, inner: Located, before: str, after: str) -> None:
        self._edits += [(_start(node), _start(inner), before), (_end(inner), _end(node), after)]

    def insert(self, line: int, column: int, text: str) -> None:
        self._edits.append(((line, column), (line, column), text))

    def remove(self, node: ast.stmt) -> None:
        """Deletes a top-level statement that has its lines to itself. Any other becomes `pass`."""
        if self.block(node) == [node]:
            self._dropped.update(range(node.lineno, last_line(node) + 1))
        else:
            self.replace(node, "pass")

    def block(self, statement: ast.stmt) -> list[ast.stmt]:
        """A top-level statement, and those that semicolons join to it."""
        blocks: list[list[ast.stmt]] = []
        for each in self.tree.body:
            if blocks and each.col_offset:
                blocks[-1].append(each)
            else:
                blocks.append([each])
        return next((block for block in blocks if statement in block), [])

    def add_below(self, statement: ast.stmt, line: str) -> None:
        self._below[last_line(self.block(statement)[-1])].append(line)

    def nest(self, statement: ast.stmt, header: str) -> None:
        """Put a top-level statement under a `with` or an `if`."""
        block = self.block(statement)
        start = first_line(block[0])
        if not self._depth[start]:
            self._above[start].append(header)
            self._depth.update(range(start, last_line(block[-1]) + 1))

    def comment_out(self, statement: ast.stmt) -> None:
        block = self.block(statement)
        for number in range(first_line(block[0]), last_line(block[-1]) + 1):
            self._dropped.add(number)
            self._above[number].append(f"# {self.lines[number - 1]}".rstrip())

    def remark(self, line: int, text: str) -> None:
        """Adds a comment above the line's statement, since the line may be inside a string."""
        starts = [
            node.lineno
            for node in ast.walk(self.tree)
            if isinstance(node, ast.stmt) and node.lineno <= line <= last_line(node)
            if self._starts_its_line(node)
        ]
        holders = [s for s in self.tree.body if first_line(s) <= line <= last_line(s)]
        line = max(starts) if starts else first_line(self.block(holders[0])[0]) if holders else line
        line = min(line, len(self.lines))
        margin = re.split(r"[^ \t]", self.lines[line - 1], maxsplit=1)[0]
        margin = "    " * self._depth[line] * bool(margin) + margin
        above = self._above[line]
        at = next((i for i, each in enumerate(above) if not each.lstrip().startswith("#")), None)
        at = 0 if line in self._dropped else len(above) if at is None else at
        above[at:at] = comment(text, margin)

    def _starts_its_line(self, node: ast.stmt) -> bool:
        is_continued = node.lineno > 1 and self.lines[node.lineno - 2].endswith("\\")
        before = self.lines[node.lineno - 1].encode()[: node.col_offset]
        return not is_continued and not before.strip()

    def render(self) -> str:
        lines = [line.encode() for line in self.lines]
        joined: set[int] = set()
        for (top, start), (bottom, end), text in sorted(self._edits, reverse=True):
            lines[top - 1] = lines[top - 1][:start] + text.encode() + lines[bottom - 1][end:]
            joined.update(range(top + 1, bottom + 1))
        quoted = inside_strings(self.tree)
        out = []
        for number, line in enumerate(lines, 1):
            out += self._above[number]
            if number not in self._dropped and number not in joined:
                depth = self._depth[number] if line and number not in quoted else 0
                out.append("    " * depth + line.decode())
            out += self._below[number]
        return "\n".join(out)


def indent(text: str) -> str:
    quoted = inside_strings(ast.parse(text))
    return "\n".join(
        f"    {line}" if line and number not in quoted else line
        for number, line in enumerate(text.split("\n"), 1)
    )


def inside_strings(tree: ast.AST) -> set[int]:
    return {
        number
        for node in ast.walk(tree)
        if isinstance(node, ast.Constant | ast.JoinedStr)
        for number in range(node.lineno + 1, last_line(node) + 1)
    }
