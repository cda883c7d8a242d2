"""What a rank records, and what all ranks' records come to."""

from dataclasses import dataclass, field
from typing import NamedTuple


class Trace(NamedTuple):
    began: float
    """When the rank got the cell, by its host's clock."""
    steps: int
    """0 if it has the cell's beginning, and no whole step."""
    content: bytes
    """torch's JSON, compressed."""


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
    """Both have milliseconds a step by rank, the most costly first."""
    lanes: dict[tuple[int, str], list[Stretch]] = field(default_factory=dict)
    """By rank and name, in milliseconds from the first event."""
