"""The notes of all ranks for one cell."""

from collections import defaultdict
from collections.abc import Callable, Collection, Hashable
from dataclasses import dataclass, field
from typing import Any, TypeVar

from nb_ddp.model.lines import Lines
from nb_ddp.model.protocol import Failed
from nb_ddp.model.traffic import Frame

_Note = TypeVar("_Note")
_Key = TypeVar("_Key", bound=Hashable)


@dataclass
class Ledger:
    ranks: Collection[int]
    lines: Lines
    ranks_per_host: int
    is_over: bool = False
    """Whether the cell has ended, so that no further note can change a verdict."""
    failures: dict[int, Failed] = field(default_factory=dict)
    has_steps: bool = False
    _notes: dict[type, dict[int, list[Any]]] = field(default_factory=lambda: defaultdict(dict))

    def add(self, rank: int, note: object) -> None:
        self._notes[type(note)].setdefault(rank, []).append(note)

    def of(self, kind: type[_Note]) -> dict[int, list[_Note]]:
        return dict(sorted(self._notes[kind].items()))

    def matched(
        self, kind: type[_Note], key: Callable[[_Note], _Key]
    ) -> dict[_Key, dict[int, _Note]]:
        """Each rank's latest note for each key."""
        found: dict[_Key, dict[int, _Note]] = defaultdict(dict)
        for rank, notes in self.of(kind).items():
            for note in notes:
                found[key(note)][rank] = note
        return found

    def place(self, frame: Frame | None) -> str:
        """Returns the frame's location in brackets, to follow a noun in a message."""
        return f" ({self.lines.at(frame)})" if frame else ""


def among_peers(notes: dict[int, Any]) -> list[dict[int, Any]]:
    """Groups the notes by their peers, leaving out groups in which a rank's note is missing."""
    groups = dict.fromkeys(note.peers for note in notes.values())
    whole = [peers for peers in groups if len(peers) > 1 and notes.keys() >= set(peers)]
    return [{rank: notes[rank] for rank in peers} for peers in whole]


def sides(values: dict[int, Any]) -> tuple[list[int], list[int]]:
    """The ranks that agree with the first, and the others."""
    first = next(iter(values.values()))
    return [r for r in values if values[r] == first], [r for r in values if values[r] != first]
