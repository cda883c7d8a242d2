"""IPython's syntax as Python, line for line."""

import ast
import builtins
import re
import shlex
from dataclasses import dataclass, field

from IPython.core import alias, magics
from IPython.core.inputtransformer2 import TransformerManager
from IPython.utils.text import DollarFormatter

from nb_ddp.export.source import Source
from nb_ddp.model import spellings
from nb_ddp.model.cells import shell_call

# These magics only show something or set up the kernel, and do not affect a script's results.
_COSMETIC = frozenset(
    {"load_ext", "reload_ext", "unload_ext", "autoreload", "matplotlib", "config", "tensorboard"}
    | {"pinfo", "pinfo2", "who", "whos", "history", "ls", "pwd", "cat", "xmode", "pdb", "lsmagic"}
)
_CELL_MAGIC = re.compile(r"((?:[ \t]*(?:#.*)?\n)*)[ \t]*%%(\w+)[ \t]*(.*)")


@dataclass
class Translation:
    python: str = ""
    notes: list[tuple[int, str]] = field(default_factory=list)
    flags: str | None = None
    """What follows `%%ddp`. None for an ordinary cell."""
    flags_line: int = 1
    pool_flags: str | None = None
    """What follows `%ddp start` or `%ddp on`."""
    switch: str | None = None
    """The flags of the `%ddp on` that is in effect after this cell, or None if it is off."""
    has_gap: bool = False
    """Whether something that may matter is missing from `python`."""


def translate(text: str, known: set[str], switch: str | None = None) -> Translation:
    """`known` has the notebook's names so far. Raises SyntaxError."""
    text = text.replace("\r\n", "\n").replace("\r", "\n")
    text = _with_automagic(_unindented(text), known)
    result = Translation(switch=switch)
    if switch is not None:
        calls = TransformerManager().transform_cell(spellings.with_magic(text))
        result.flags = switch if spellings.follows_switch(ast.parse(calls)) else None
    while match := _CELL_MAGIC.match(text := spellings.with_magic(text, keep_above=True)):
        before, name, arguments = match.groups()
        line, rest = before.count("\n") + 1, text[match.end() :]
        if name == "ddp":
            result.flags, result.flags_line = arguments, line
        elif name in ("time", "capture"):
            result.notes.append((line, f"The cell runs without `%%{name}`."))
        elif name in ("writefile", "file") and (call := _write_file(arguments, rest[1:], known)):
            result.python = before + call
            return result
        else:
            result.notes.append((line, f"`%%{name}` is not exported. Do its work beforehand."))
            result.python = "\n".join(f"# {each}".rstrip() for each in text.split("\n"))
            result.has_gap = True
            return result
        text = f"{before}# %%{name} {arguments}".rstrip() + _unindented(rest)
    result.python = _LineMagics(text, known, result).python()
    return result


def _unindented(text: str) -> str:
    """IPython takes the first line's indent off every line, in a cell and in a magic's body."""
    first = re.search(r"^([ \t]*)\S", text, re.MULTILINE)
    return re.sub(rf"^{first[1]}", "", text, flags=re.MULTILINE) if first else text


def _with_automagic(text: str, known: set[str]) -> str:
    """A cell of one line needs no `%` before a magic's name, unless a variable has that name."""
    match = re.fullmatch(r"(\s*)(\w+)(?:[ \t]+[^=,\s].*)?\s*", text)
    if not match or match[2] in known or match[2] in vars(builtins):
        return text
    owners = (getattr(it, "magics", {}) for it in (getattr(magics, name) for name in dir(magics)))
    lines = {name for each in owners if isinstance(each, dict) for name in each.get("line", ())}
    lines |= {"ddp", *dict(alias.default_aliases())}
    return f"{match[1]}%{text[match.end(1) :]}" if match[2] in lines else text


def _with_calls(text: str) -> str:
    """Turns magics into `get_ipython()` calls. Unlike `transform_cell`, it keeps line numbers."""
    lines = [f"{line}\n" for line in text.split("\n")]
    manager = TransformerManager()
    for _ in range(len(lines) + 1):
        try:
            ast.parse("".join(lines))
            break
        except SyntaxError:
            _, new = manager.do_one_token_transform(lines)
        at = next((i for i, (a, b) in enumerate(zip(lines, new, strict=False)) if a != b), None)
        if at is None:
            break
        lines = [*new[: at + 1], *["\n"] * (len(lines) - len(new)), *new[at + 1 :]]
    return "".join(lines)[:-1]


class _LineMagics:
    def __init__(self, text: str, known: set[str], result: Translation) -> None:
        self._source = Source(_with_calls(text))
        self._result = result
        self._known = known | {
            node.arg if isinstance(node, ast.arg) else node.id
            for node in ast.walk(self._source.tree)
            if isinstance(node, ast.arg)
            or (isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store))
        }
        self._written = text.split("\n")

    def python(self) -> str:
        for node in ast.walk(self._source.tree):
            if not isinstance(node, ast.Expr | ast.Assign):
                continue
            is_magic = self._source.lines[node.lineno - 1] != self._written[node.lineno - 1]
            if is_magic and (call := shell_call(node.value)):
                new = self._replacement(call, node.lineno, isinstance(node, ast.Expr))
                if new is not None:
                    self._source.replace(node.value, new)
                else:
                    old = self._written[node.lineno - 1].strip()
                    self._source.replace(node, f"{'pass  ' if node.col_offset else ''}# {old}")
        return self._source.render()

    def _replacement(self, call: list[str], line: int, is_statement: bool) -> str | None:
        result, note = self._result, None
        match call:
            case ["system", command] if result.flags is not None:
                return f"os.system({expanded(command, self._known)})"
            case ["getoutput", command]:
                result.notes.append((line, "Every rank runs this command, and gets a plain list."))
                return f"os.popen({expanded(command, self._known)}).read().splitlines()"
            case ["system", command]:
                note = f"`!{command}` is not exported. If the job needs it, run it once beforehand."
                result.has_gap = True
            case [_, "time", code] if code.strip() and not code.startswith("-"):
                inner = translate(code, self._known)
                result.notes += [(line, text) for _, text in inner.notes]
                result.notes.append((line, "The line runs without `%time`."))
                result.has_gap |= inner.has_gap
                return inner.python if ast.parse(inner.python).body else None
            case [_, "cd", path] if is_statement and (folder := _one_word(path, "-q")):
                return f"os.chdir({_path(folder, self._known)})"
            case [_, "env" | "set_env", text] if m := re.fullmatch(r"(\w+)(?:\s*=|\s)(.*)", text):
                return f"os.environ[{m[1]!r}] = {expanded(m[2].strip(), self._known)}"
            case [_, "pwd", _] if not is_statement:
                return "os.getcwd()"
            case [_, "ddp", text] if m := re.fullmatch(r"on\b\s*(.*)|off\b.*", text):
                result.switch = m[1] and m[1].replace("--fresh", "")
                result.pool_flags = m[1] or result.pool_flags
            case [_, "ddp", text] if text.startswith("run "):
                note, result.has_gap = (
                    "`%ddp run` is not exported: give torchrun that script.",
                    True,
                )
            case [_, "ddp", text]:
                if m := re.fullmatch(r"(?:re)?start\s+(.+)", text):
                    result.pool_flags = m[1]
                note = "`%ddp` is not exported: the script has no pool to manage."
            case [_, "load_ext" | "reload_ext", "nb_ddp"]:
                pass
            case [_, name, *_]:
                note = f"`%{name}` is not exported."
                result.has_gap |= name not in _COSMETIC or not is_statement
        if note:
            result.notes.append((line, note))
        return None


def _one_word(arguments: str, *flags: str) -> str | None:
    try:
        words = [word for word in shlex.split(arguments) if word not in flags]
    except ValueError:
        return None
    return " ".join(words) if words and not words[0].startswith("-") else None


def _path(text: str, known: set[str]) -> str:
    path = expanded(text, known)
    return f"os.path.expanduser({path})" if text.startswith("~") else path


def _write_file(arguments: str, body: str, known: set[str]) -> str | None:
    path = _one_word(arguments, "-a", "--append")
    if path is None:
        return None
    body += "" if body.endswith("\n") else "\n"
    append = ", append=True" if {"-a", "--append"} & set(arguments.split()) else ""
    quoted = body.replace("\\", "\\\\").replace('"""', '\\"\\"\\"')
    return f'write_file({_path(path, known)}, """\\\n{quoted}"""{append})'


def expanded(text: str, known: set[str]) -> str:
    """Returns an expression for `text`. As in IPython, any unknown `{x}` or `$x` stops all
    expansion.
    """
    parts: list[ast.expr] = []
    try:
        for literal, code, spec, conversion in DollarFormatter().parse(text):
            parts.append(ast.Constant(literal))
            if code is not None:
                value = ast.parse(code.strip(), mode="eval").body
                read = {node.id for node in ast.walk(value) if isinstance(node, ast.Name)}
                if not read <= known | vars(builtins).keys():
                    return repr(text)
                style = ast.JoinedStr([ast.Constant(spec)]) if spec else None
                parts.append(
                    ast.FormattedValue(value, ord(conversion) if conversion else -1, style)
                )
        if all(isinstance(part, ast.Constant) for part in parts):
            return repr(DollarFormatter().format(text))
        return ast.unparse(ast.JoinedStr(parts))
    except (SyntaxError, ValueError):
        return repr(text)
