"""Cells that a kernel ran twice: does the second run replace the first, or build on it?"""

from nb_ddp.export import effects
from nb_ddp.export.reading import Cell

_SEEDS = frozenset({"manual_seed", "seed", "seed_everything", "set_seed"})


def find(cells: list[Cell]) -> dict[Cell, "Rerun"]:
    """Pairs each run of a cell with the next good run of the same cell."""
    latest: dict[str | None, int] = {}
    found = {}
    for index, cell in reversed(list(enumerate(cells))):
        identity = cell.entry.identity
        if identity is not None and identity in latest:
            found[cell] = Rerun(cells, index, latest[identity])
        if not cell.failure and (cell.options or not cell.entry.error):
            latest[identity] = index
    return found


class Rerun:
    def __init__(self, cells: list[Cell], start: int, end: int) -> None:
        self._first, self.second = cells[start], cells[end]
        earlier, self._between = cells[:start], cells[start + 1 : end]
        # Cells that first ran before this one did are above it in the notebook.
        identities = [each.entry.identity for each in cells]
        self._above = set(identities[: identities.index(identities[start])])

        read = set(self._first.usage.reads - self._first.own)
        for cell in reversed(earlier):
            for name, reads in reversed(cell.functions):
                read |= reads if name in read else set()
        read &= set().union(*map(_variables, earlier))
        stale = read.difference(*(each.own for each in self._between))
        is_seeded = any(_SEEDS & each.usage.words for each in earlier)
        is_seeded_again = any(_SEEDS & each.usage.words for each in cells[start + 1 : end + 1])
        self.has_traces = self._first.has_effects and (
            bool(stale) or (is_seeded and not is_seeded_again)
        )
        """Whether the first run may have left changes in a variable or a random stream for the
        second.
        """
        self._is_restart = any(each.has_effects and each.own & read for each in self._between)
        """Whether what the cell works on, such as the model, was created anew between the runs."""

    def inspections(self) -> list[Cell]:
        """Returns the cells that only used a training run's results before it was started over."""
        found = []
        for index, cell in enumerate(self._between if self._first.uses_ranks else ()):
            later = [each for each in self._between[index + 1 :] if each.has_effects]
            remade = set().union(*(each.own for each in later)) & self._first.usage.reads
            results = remade | self._first.own
            if not remade or cell.uses_ranks or cell.file_writers or _SEEDS & cell.usage.words:
                continue
            changed = effects.receivers(cell.source.tree, cell.imports)
            if cell.usage.reads & results and changed <= results | cell.own:
                found.append(cell)
        return found

    def replaces(self, exported: set[Cell], wanted: set[str]) -> bool:
        """Whether the second run makes the first unnecessary.

        `wanted` has the names that the exported cells after the first run need.
        """
        first, second = self._first, self.second
        between = [each for each in self._between if each in exported]
        for cell in between:
            is_above = cell.entry.identity in self._above
            starts_over = is_above and (self._is_restart or not cell.uses_ranks)
            if not starts_over and (cell.uses_ranks or not first.uses_ranks):
                return False
        seen = set(second.usage.direct - second.own - first.usage.direct)
        seen = seen.union(*(each.usage.reads - each.own for each in between))
        remade = second.usage.writes.union(*(each.own for each in between))
        if first.usage.writes & wanted - (remade - seen):
            return False
        is_same = first.entry.source.strip() == second.entry.source.strip()
        adds_up = is_same and self.has_traces and not (self._is_restart or first.entry.error)
        return not adds_up


def _variables(cell: Cell) -> frozenset[str]:
    """Returns the names that the cell assigns, other than modules, functions and classes."""
    return cell.usage.writes - cell.imports.keys() - {name for name, _ in cell.functions}
