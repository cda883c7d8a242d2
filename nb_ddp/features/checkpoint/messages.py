"""What the kernel's part and the ranks' parts tell each other."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

from nb_ddp.features.checkpoint.store import Json


@dataclass
class Order:
    id: str
    every: float
    about: Json
    """What `%ddp resume` needs to run the cell again."""
    is_remote: bool
    attempt: str
    """It is new for each time that the cell runs, so that no two checkpoints have one name."""
    is_resumed: bool = False
    accepts_changes: bool = False


class Inputs(NamedTuple):
    """What the cell has read from the kernel."""

    fingerprints: dict[str, str]
    large: frozenset[str]
    """The digests of the large tensors and arrays, which a checkpoint need not hold."""
    detached_as: str = ""


Request = Literal["inputs", "replaying", "resumed"] | Json
"""A dict is a checkpoint that has become whole."""
