"""What ranks have measured of their time and memory, and what the views show of that."""

from dataclasses import dataclass, field
from typing import NamedTuple


class Sample(NamedTuple):
    """One timed step, in seconds of the GPU if the rank has one."""

    step: int
    weight: float
    """For how many steps it stands."""
    seconds: float
    data: float
    data_on_host: float
    waiting: float
    sent: int
    """The bytes that it gave to collectives."""
    is_in_doubt: bool = False
    """Its host went on while its GPU waited, and the GPU caught up. The wait may have been free."""


class Timings(NamedTuple):
    """Since the cell's warm-up, and until its latest step."""

    steps: int
    seconds: float
    data_on_host: float
    samples: list[Sample]
    """Those that are new."""
    workers: int
    cores: int


class Pace(NamedTuple):
    steps_a_second: float
    data: float
    computing: float
    waiting: float
    """These are shares of the time."""


@dataclass
class GpuMemory:
    """A rank's bytes when it ran out."""

    total: int
    free: int
    reserved: int
    allocated: int
    asked: int
    weights: int = 0
    gradients: int = 0
    optimizer: int = 0
    buckets: int = 0
    variables: dict[str, int] = field(default_factory=dict)
    all_weights: int = 0
    all_gradients: int = 0
    all_optimizer: int = 0
    """These three are what a whole step would have."""
    progress: float = 1
    """How much of the forward pass it had done."""
    blocks: int = 1
    layers: int = 1
    is_half: bool = False
    is_checkpointed: bool = False
    is_sharded: bool = False
    kernel: int = 0
    own_context: int | None = None

    @property
    def activations(self) -> int:
        """And whatever else has no name."""
        named = self.weights + self.gradients + self.optimizer + self.buckets
        return max(0, self.allocated - named - sum(self.variables.values()))
