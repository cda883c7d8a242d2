"""Explains why a rank has left a loop that the others are still in."""

import ast
import linecache
import re
from collections.abc import Iterator

from nb_ddp.base import text
from nb_ddp.base.sources import is_users_file
from nb_ddp.diagnose.hangs import Mismatch
from nb_ddp.model.lines import Lines
from nb_ddp.model.protocol import Snapshot
from nb_ddp.model.traffic import Frame

Loop = ast.For | ast.AsyncFor | ast.While

_UNEVEN = (
    "The ranks had different numbers of batches. Even them out (DistributedSampler does), "
    "or loop inside `with ddp.join():`."
)
_INSIDE_JOIN = (
    "Inside `join()`, a rank that has run out of batches answers only DDP's own collectives. "
    "Move the others out of the block, or pass `throw_on_early_termination=True`."
)
_TOGETHER = "Decide on all ranks together: all-reduce the condition, or broadcast rank 0's."
_JOIN = re.compile(r"\s*with\b.*\b[jJ]oin\(")
_MAGIC = re.compile(r"^(\s*)[%!].*", re.M)


def advice(snapshots: dict[int, Snapshot], clash: Mismatch | None, lines: Lines) -> str | None:
    if _is_inside_join(snapshots, clash or {}):
        return _INSIDE_JOIN
    passes: dict[int, list[int]] = {}
    for rank, each in sorted(snapshots.items()):
        passes.setdefault(each.backward_passes, []).append(rank)
    counts = "; ".join(f"{text.ranks(ranks)}: {count}" for count, ranks in passes.items())
    is_uneven = len(passes) > 1 and min(passes) > 0
    uneven = f"{_UNEVEN} Training steps begun: {counts}." if is_uneven else None
    if not (found := _left_loops(snapshots)):
        return uneven
    gone, loops = found
    inside = snapshots.keys() - gone
    is_by_data = len({each.epoch_length for each in snapshots.values()}) > 1
    exits = [(at, loop, it) for at, loop in loops for it in _exits(loop) if not is_by_data]
    exits = [each for each in exits if not isinstance(each[2], ast.Continue)] or exits
    frame, loop = exits[0][:2] if exits else loops[-1]
    words = (
        f"{text.ranks(gone).capitalize()} left a loop that {text.ranks(inside)} "
        f"{'is' if len(inside) == 1 else 'are'} still in ({_at(frame, loop, lines)})."
    )
    if not exits:
        return f"{words} {uneven or 'Every rank must run the same number of iterations.'}"
    ways = [f"`{type(it).__name__.lower()}` ({_at(at, it, lines)})" for at, _, it in exits[:3]]
    return f"{words} The likely cause is {' or '.join(ways)}. {_TOGETHER}"


def _is_inside_join(snapshots: dict[int, Snapshot], clash: Mismatch) -> bool:
    """Also checks where the call was made, as gloo may let a mismatched rank leave the block."""
    frames = [frame for each in snapshots.values() for frame in each.stack]
    return any(
        f.file.endswith("algorithms/join.py") and f.function == "__exit__" for f in frames
    ) or any(_JOIN.match(each.frame.source) for each in clash.values() if each.frame)


def _at(frame: Frame, node: ast.stmt, lines: Lines) -> str:
    return lines.at(frame._replace(line=node.lineno, source=""))


def _left_loops(snapshots: dict[int, Snapshot]) -> tuple[set[int], list[tuple[Frame, Loop]]] | None:
    """Returns the ranks that have left a loop, and those loops of the rank that is furthest on."""
    ahead = max(
        snapshots.values(), key=lambda it: (it.backward_passes, bool(it.stack)), default=None
    )
    gone: set[int] = set()
    loops = {}
    for frame in ahead.stack if ahead else ():
        for loop in _loops_around(frame):
            span = range(loop.lineno, (loop.end_lineno or 0) + 1)
            outside = {
                rank
                for rank, each in snapshots.items()
                if not any(it.file == frame.file and it.line in span for it in each.stack)
            }
            # A rank that took no part in the loop's calls has skipped the loop, not left it.
            if outside := {r for r in outside if _has_been_in(snapshots[r], frame.file, span)}:
                gone |= outside
                loops[frame.file, loop.lineno] = frame, loop
    return (gone, list(loops.values())) if loops else None


def _has_been_in(snapshot: Snapshot, file: str, span: range) -> bool:
    frames = [each.frame for each in snapshot.traffic.journal if each.frame]
    return snapshot.backward_passes > 0 or any(it.file == file and it.line in span for it in frames)


def _loops_around(frame: Frame) -> list[Loop]:
    """Returns the loops around the frame's line within its function, outermost first."""
    source = "".join(linecache.getlines(frame.file)) if is_users_file(frame.file) else ""
    loops: list[Loop] = []
    for attempt in source, _MAGIC.sub(r"\1pass", source):
        try:
            tree = ast.parse(attempt)
        except (SyntaxError, ValueError):
            continue
        for node in ast.walk(tree):
            if isinstance(node, ast.stmt) and node.lineno <= frame.line <= (node.end_lineno or 0):
                if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef):
                    loops.clear()
                elif isinstance(node, Loop):
                    loops.append(node)
        break
    return loops


def _exits(node: ast.AST, is_nested: bool = False) -> Iterator[ast.stmt]:
    for child in ast.iter_child_nodes(node):
        if isinstance(child, ast.Return) or (
            isinstance(child, ast.Break | ast.Continue) and not is_nested
        ):
            yield child
        elif not isinstance(child, ast.FunctionDef | ast.AsyncFunctionDef):
            yield from _exits(child, is_nested or isinstance(child, Loop))
