"""How a feature takes part in a cell, in a rank."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import torch

from nb_ddp.model.protocol import Execute
from nb_ddp.rank.collectives.tracker import Tracker
from nb_ddp.rank.training.object_gather import ObjectGather
from nb_ddp.rank.training.replicas import Replicas


class Tools(NamedTuple):
    """What the rank offers to a feature, besides the events of `rank/events.py`."""

    device: torch.device
    carrier: torch.device
    """Where the tensors of a collective must be."""
    folder: Path
    gather: ObjectGather
    replicas: Replicas
    tracker: Tracker
    notify: Callable[[str], None]
    give_own_noise: Callable[[Execute], None]
    """Hands the random numbers back to the core, for the rest of that cell."""


class RankPart(Protocol):
    """It is made for one cell, from the tools and that cell."""

    def running(self) -> AbstractContextManager[None]:
        """Around the user's code."""

    def result(self) -> Any:
        """For its part in the kernel."""
