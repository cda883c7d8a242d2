"""How a feature takes part in a cell, in a rank."""

from collections import Counter
from collections.abc import Callable
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import torch

from nb_ddp.model.protocol import Execute
from nb_ddp.rank.collectives.neighbours import Neighbours
from nb_ddp.rank.collectives.tracker import Tracker
from nb_ddp.rank.libraries import Libraries
from nb_ddp.rank.randomness.draws import Draws
from nb_ddp.rank.rewriting.code import Rewriting
from nb_ddp.rank.training.object_gather import ObjectGather
from nb_ddp.rank.training.replicas import Replicas
from nb_ddp.rank.training.steps import Steps


class Tools(NamedTuple):
    """What the rank offers to a feature, besides the events of `rank/events.py`."""

    device: torch.device
    carrier: torch.device
    """The device on which the tensors of a collective must be."""
    folder: Path
    neighbours: Neighbours
    libraries: Libraries
    gather: ObjectGather
    replicas: Replicas
    tracker: Tracker
    steps: Steps
    draws: Draws | None
    """None for a lone rank."""
    counts: Counter[str]
    """Numbers from which a feature derives seeds. A checkpoint keeps them, and a cell does not."""
    rewriting: Rewriting
    after_a_stop: list[Callable[[bool], None]]
    """Each is called once the cell has ended, and told whether the ranks can communicate again."""
    notify: Callable[[str], None]
    give_own_noise: Callable[[Execute], None]
    """Gives each rank its own random noise for the rest of the cell, as in a plain `%%ddp` cell."""


class RankPart(Protocol):
    """A feature's part in a rank.

    It is constructed for one cell, from the `Tools` and that cell.
    """

    def running(self) -> AbstractContextManager[None]:
        """Returns the context in which the user's code runs."""

    def result(self) -> Any:
        """Returns what is sent to the feature's part in the kernel."""
