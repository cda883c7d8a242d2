"""What `--auto` has done in a rank, and what a rank asks of the kernel."""

from dataclasses import dataclass, field
from typing import Literal

Request = Literal["wandb run", "leave alone"]


@dataclass
class Outcome:
    is_left_alone: bool = False
    split: int = 0
    """The number of calls of a model that were split, in whole or in part."""
    loaded: int = 0
    """The number of batches of which each rank loaded a part."""
    whole: list[str] = field(default_factory=list)
    """The names of the modules that ran whole, and of which the user was told."""
    sharded: int = 0
    """The bytes of the weights that were sharded."""
