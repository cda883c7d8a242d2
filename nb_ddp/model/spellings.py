"""The other ways to say `%%ddp`: a comment on the first line, and `%ddp on`."""

import ast
import re

from nb_ddp.model.cells import shell_call

# A remark like `# nb_ddp: the set-up` stays a comment. Mistyped flags match, and so get an error.
_FLAGS = r"(?:[-\u2013\u2014]{1,2}\w|[{$]|(?:[gc]pus|devices|nodes|ranks)[ =]+(?:\d|all\b)).*"
_MARKER = rf"#+[ \t]*nb[_-]ddp[ \t]*(?::[ \t]*(?:#.*)?|:?[ \t]*(?P<flags>{_FLAGS}))(?=\r?$)"
_COMMENTS = r"(?P<above>\ufeff?(?:[ \t]*(?:#.*)?\r?\n)*?)(?P<indent>[ \t]*)"
_OPENING_MARKER = re.compile(_COMMENTS + _MARKER, re.IGNORECASE | re.MULTILINE)
_ANY_MARKER = re.compile(rf"^{_MARKER}", re.IGNORECASE | re.MULTILINE)
_OPENING = re.compile(rf"{_COMMENTS}(?:%%ddp\b|{_MARKER}).*", re.IGNORECASE | re.MULTILINE)
_RUN_CODE = frozenset({"time", "timeit", "prun", "capture", "run"})


def with_magic(source: str, keep_above: bool = False) -> str:
    """Rewrites `# nb_ddp: flags` as `%%ddp flags`. IPython allows no comments above the magic."""
    if not (match := _OPENING_MARKER.match(source)):
        return source
    magic = f"{match['indent']}%%ddp {match['flags'] or ''}".rstrip()
    return match["above"] * keep_above + magic + source[match.end() :]


def header(source: str) -> range | None:
    """Returns the character range of the line that says `%%ddp`, in either spelling."""
    match = _OPENING.match(source)
    return range(match.end("indent"), match.end() + 1) if match else None


def misplaced_marker(source: str) -> int | None:
    """Returns the line of a `# nb_ddp:` marker that has no effect, since code precedes it."""
    if source.lstrip().startswith("%%") or header(source):
        return None
    match = _ANY_MARKER.search(source)
    return source.count("\n", 0, match.start()) + 1 if match else None


def lines_above(body: str, typed: str) -> int:
    """How many lines of the typed cell stand above its body. 0 if the body is not from there."""
    inner, outer = ([it.strip() for it in each.rstrip().splitlines()] for each in (body, typed))
    above = len(outer) - len(inner)
    return above if above > 0 and outer[above:] == inner else 0


def follows_switch(cell: ast.Module) -> bool:
    """Whether `%ddp on` sends this cell to the ranks. Its magics are already turned into calls.

    A cell stays in the kernel if it uses nb_ddp's own magics, or has no Python to run.
    """
    for node in ast.walk(cell):
        match shell_call(node) if isinstance(node, ast.Call) else None:
            case ["run_line_magic" | "run_cell_magic", "ddp", *_]:
                return False
            case ["run_cell_magic", _, _, body] if header(body):
                return False
    calls = [shell_call(it.value) if isinstance(it, ast.Expr) else None for it in cell.body]
    return any(not call or _RUN_CODE.intersection(call[1:2]) for call in calls)
