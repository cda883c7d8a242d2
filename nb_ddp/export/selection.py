"""Which cells the script needs. A cell is left out only where that is known to be safe."""

from nb_ddp.export import reruns
from nb_ddp.export.reading import Cell
from nb_ddp.model.names import DYNAMIC_ACCESS


def left_out(cells: list[Cell]) -> dict[Cell, str]:
    """Returns the cells that the script leaves out, each with the reason."""
    again = reruns.find(cells)
    outdated = {cell for rerun in again.values() for cell in rerun.inspections()}
    kept: set[Cell] = set()
    # A function reads its globals when it is called, so keeping a cell may require a later one too.
    while True:
        reasons = _sweep(cells, again, outdated, kept)
        if (now := set(cells) - reasons.keys()) <= kept:
            break
        kept |= now
    for cell, rerun in again.items():
        if cell in reasons and not cell.failure and rerun.has_traces:
            successor = rerun.second
            while successor in reasons and successor in again:
                successor = again[successor].second
            successor.note(
                1,
                f"An earlier run, {cell.entry.label}, is not exported. What it "
                "changed may have stayed in the kernel, so the results may differ.",
            )
    return {cell: reasons[cell] for cell in cells if cell in reasons}


def _sweep(
    cells: list[Cell], again: dict[Cell, reruns.Rerun], outdated: set[Cell], kept: set[Cell]
) -> dict[Cell, str]:
    reasons = {}
    wanted: set[str] = set()
    after: set[Cell] = set()
    for index, cell in reversed(list(enumerate(cells))):
        reason = None
        is_read = bool(cell.usage.writes & wanted or DYNAMIC_ACCESS & wanted)
        if cell.failure:
            reason = cell.failure
        elif not after and not cell.uses_ranks:
            reason = "it comes after the last cell that runs on the ranks"
        elif not (cell.uses_ranks or cell.has_effects or is_read):
            reason = "nothing depends on it"
        elif cell in outdated and not is_read:
            reason = "it only used the results of a training that was later restarted"
        rerun = again.get(cell)
        cell.was_run_again = bool(rerun and (cell.failure or rerun.replaces(after, wanted)))
        if cell.was_run_again:
            reason = f"it was run again as {again[cell].second.entry.label}"
        if reason and cell not in kept:
            reasons[cell] = reason
            continue
        after.add(cell)
        wanted -= cell.usage.certain
        wanted |= cell.usage.reads | set(cell.options.send if cell.options else ())
        if "gather" in cell.usage.words:
            wanted |= cell.usage.strings
        if cell.has_effects or cell.uses_ranks:
            wanted.update(*(each.reads_later for each in cells[: index + 1] if each in kept))
    return reasons
