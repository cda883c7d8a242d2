"""The trace that a rank records, and the profile that is made from all ranks' traces."""

from dataclasses import dataclass, field
from typing import NamedTuple

UNTRACED = "Python and waiting"
"""The phase in which the host runs no operator."""
MARK = "nb_ddp: the profile begins or ends"
"""An event of no length. The profiler's own start and stop lie outside the two."""


class Trace(NamedTuple):
    began: float
    """When the rank got the cell, by its host's clock."""
    steps: int
    """The number of steps recorded, or 0 if the trace has only the cell's beginning."""
    content: bytes
    """The trace in torch's JSON format, compressed."""


class Stretch(NamedTuple):
    start: float
    end: float
    kind: str


@dataclass
class Profile:
    steps: int
    file: str = ""
    phases: dict[str, dict[int, float]] = field(default_factory=dict)
    operators: dict[str, dict[int, float]] = field(default_factory=dict)
    """`phases` and `operators` have milliseconds per step by rank, the most costly first."""
    lanes: dict[tuple[int, str], list[Stretch]] = field(default_factory=dict)
    """The timeline's rows, by rank and name, in milliseconds from the first event."""
