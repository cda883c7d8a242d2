"""What `--auto` has done in a rank."""

from dataclasses import dataclass, field


@dataclass
class Outcome:
    is_left_alone: bool = False
    split: int = 0
    untrained: int = 0
    losses: set[str] = field(default_factory=set)
    """What the trials have found them to be."""
    unchecked: str = ""
