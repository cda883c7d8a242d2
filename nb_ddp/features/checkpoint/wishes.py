"""How `%ddp resume` tells the run that it starts."""

from dataclasses import dataclass, field

from nb_ddp.features.checkpoint.store import Folder, Json


@dataclass
class Wish:
    """That the next run of a cell goes on from a checkpoint."""

    folder: Folder
    latest: Json
    accepts_changes: bool = False
    restarts: int = 0
    notices: list[str] = field(default_factory=list)
    has_copied_inputs: bool = False
    """Whether the variables are copies of the run's own, which may have other fingerprints."""
    is_repeat: bool = False
    """Whether the next run is the one, without the notebook's cell that had started it."""


wishes: list[Wish] = []
