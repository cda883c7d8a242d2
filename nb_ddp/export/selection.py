"""Which cells the script needs. A cell is left out only where that is known to be safe."""

import ast

from nb_ddp.export.reading import Cell
from nb_ddp.state.reach import DYNAMIC_ACCESS

_SEEDS = frozenset({"manual_seed", "seed", "seed_everything", "set_seed"})


def left_out(cells: list[Cell]) -> dict[Cell, str]:
    """The reason for each cell that the script does without."""
    successors = _successors(cells)
    kept: set[Cell] = set()
    # A function reads its globals when it is called, so keeping a cell can call for a later one.
    while True:
        reasons = _sweep(cells, successors, kept)
        if (now := set(cells) - reasons.keys()) <= kept:
            break
        kept |= now
    for cell, successor in successors.items():
        if cell in reasons and not cell.failure and _left_traces(cell, successor, cells):
            while successor in reasons and successor in successors:
                successor = successors[successor]
            successor.note(
                1,
                f"An earlier version ran as {cell.entry.label} and is not exported. What it "
                "changed was still in the kernel, so the results may differ.",
            )
    return {cell: reasons[cell] for cell in cells if cell in reasons}


def _successors(cells: list[Cell]) -> dict[Cell, Cell]:
    """For each run of a cell, the next good run of the same cell."""
    latest: dict[str | None, Cell] = {}
    found = {}
    for cell in reversed(cells):
        if (identity := cell.entry.identity) is not None and identity in latest:
            found[cell] = latest[identity]
        if not cell.failure and (cell.options or not cell.entry.error):
            latest[identity] = cell
    return found


def _sweep(cells: list[Cell], successors: dict[Cell, Cell], kept: set[Cell]) -> dict[Cell, str]:
    reasons = {}
    wanted: set[str] = set()
    after: list[Cell] = []
    for index, cell in reversed(list(enumerate(cells))):
        reason = None
        is_read = bool(cell.usage.writes & wanted or DYNAMIC_ACCESS & wanted)
        if cell.failure:
            reason = cell.failure
        elif not after and not cell.uses_ranks:
            reason = "it comes after the last cell that runs on the ranks"
        elif not (cell.uses_ranks or cell.has_effects or is_read):
            reason = "nothing depends on it"
        if successor := successors.get(cell):
            between = [each for each in after if each in cells[index : cells.index(successor)]]
            if cell.failure or _is_replaced(cell, successor, between, wanted, cells):
                reason = f"it was run again as {successor.entry.label}"
        if reason and cell not in kept:
            reasons[cell] = reason
            continue
        after.append(cell)
        wanted -= cell.usage.certain
        wanted |= cell.usage.reads | set(cell.options.send if cell.options else ())
        if "gather" in cell.usage.words:
            wanted |= cell.usage.strings
        if cell.has_effects or cell.uses_ranks:
            wanted.update(*(each.reads_later for each in cells[: index + 1] if each in kept))
    return reasons


def _is_replaced(
    cell: Cell, successor: Cell, between: list[Cell], wanted: set[str], cells: list[Cell]
) -> bool:
    """`between` has the script's cells that ran between the two, and saw the first one's work."""
    if any(each.uses_ranks or not cell.uses_ranks for each in between):
        return False
    seen = successor.usage.direct.union(*(each.usage.reads for each in between))
    if cell.usage.writes & wanted - (successor.usage.writes - seen):
        return False
    is_repeat = cell.entry.source.strip() == successor.entry.source.strip() and not cell.entry.error
    return not (is_repeat and _left_traces(cell, successor, cells))


def _left_traces(cell: Cell, successor: Cell, cells: list[Cell]) -> bool:
    """Whether a variable or a seeded random stream may still show the first run at the second."""
    start, end = cells.index(cell), cells.index(successor)
    if not cell.has_effects:
        return False
    variables = {
        node.id
        for each in cells[:start]
        for node in ast.walk(each.source.tree)
        if isinstance(node, ast.Name) and node.id in each.usage.writes
        if isinstance(node.ctx, ast.Store)
    }
    read = set(cell.usage.reads)
    for each in reversed(cells[:start]):
        if each.usage.writes & read:
            read |= each.reads_later
    fresh = set().union(*(each.usage.certain for each in cells[start + 1 : end]))
    is_seeded = [not _SEEDS.isdisjoint(each.usage.words) for each in cells]
    has_drawn = any(is_seeded[:start]) and not any(is_seeded[start + 1 : end + 1])
    return has_drawn or bool(read & variables - fresh)
