"""Finds the rank that the others wait for at every step, though never for long."""

from collections import Counter, deque

from nb_ddp.model.lines import Lines, user_frame
from nb_ddp.model.protocol import Snapshot
from nb_ddp.model.traffic import Frame

_LOOKS = 15
_MOSTLY = 12


class Stragglers:
    def __init__(self, lines: Lines) -> None:
        self._lines = lines
        self._looks: deque[tuple[int, Frame] | None] = deque(maxlen=_LOOKS)
        self._issued = 0
        self._has_spoken = False

    def look(self, snapshots: dict[int, Snapshot]) -> str | None:
        """Takes all ranks' answers to one probe. Returns a notice at most once per run."""
        issued = {rank: _collectives(each) for rank, each in snapshots.items()}
        if self._has_spoken or len(issued) < 2 or min(issued.values()) == self._issued:
            return None  # one long wait is shown elsewhere
        self._issued = min(issued.values())
        places = {rank: user_frame(each.stack) for rank, each in snapshots.items()}
        rank, *more = (rank for rank, count in issued.items() if count == self._issued)
        place = places.pop(rank)
        # The ranks answer at slightly different times, so a lower count alone proves nothing.
        self._looks.append(None if more or not place or place in places.values() else (rank, place))
        behind = [each for each in self._looks if each and each[0] == rank]
        if len(behind) < _MOSTLY:
            return None
        self._has_spoken = True
        ((_, frame), _), *_ = Counter(behind).most_common(1)
        return f"Rank {rank} keeps the others waiting, mostly at {self._lines.at(frame)}"


def _collectives(snapshot: Snapshot) -> int:
    """Counts the rank's collectives in the default group, which is listed first."""
    counters = snapshot.traffic.counters
    return counters.get(("collectives", next(iter(snapshot.traffic.members), "")), 0)
