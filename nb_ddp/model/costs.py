"""The ranks' measurements of time and memory, and the summaries that the views show."""

from dataclasses import dataclass, field
from typing import NamedTuple


class Sample(NamedTuple):
    """One timed training step. Times are in seconds, measured on the GPU if the rank has one."""

    step: int
    weight: float
    """The number of steps that this sample represents."""
    seconds: float
    data: float
    data_on_host: float
    waiting: float
    sent: int
    """The bytes that the step passed to collectives."""
    is_in_doubt: bool = False
    """The wait may have cost nothing: the CPU ran ahead meanwhile, and the GPU caught up later."""


class Timings(NamedTuple):
    """A rank's totals, from the end of the cell's warm-up steps to its latest step."""

    steps: int
    seconds: float
    data_on_host: float
    samples: list[Sample]
    """The samples taken since the rank last reported."""
    workers: int
    cores: int
    busy: float | None = None
    """How many cores the rank and its workers have kept busy. Known once the cell has ended."""


class Pace(NamedTuple):
    steps_a_second: float
    data: float
    computing: float
    waiting: float
    """`data`, `computing` and `waiting` are fractions of the total time."""


@dataclass
class GpuMemory:
    """How a rank's GPU memory was used when it ran out, in bytes."""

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
    """The three `all_` fields are the sizes that a complete training step would reach."""
    weight_copies: int = 0
    """How much of the activations and of the failed request does not depend on the batch."""
    progress: float = 1
    """The fraction of the forward pass that was done."""
    blocks: int = 1
    layers: int = 1
    is_half: bool = False
    is_checkpointed: bool = False
    is_sharded: bool = False
    has_one_device: bool = False
    """Whether the ranks divide each batch, as under `--auto`."""
    kernel: int = 0
    own_context: int | None = None

    @property
    def activations(self) -> int:
        """The allocated bytes that no other field explains: activations, and anything unnamed."""
        named = self.weights + self.gradients + self.optimizer + self.buckets
        return max(0, self.allocated - named - sum(self.variables.values()))
