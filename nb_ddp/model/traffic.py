"""Where a rank is, and which communication it has issued or waits for."""

import math
from dataclasses import dataclass, field
from typing import Any, NamedTuple


class Frame(NamedTuple):
    file: str
    line: int
    function: str
    source: str = ""
    """The line as the rank read it. The kernel may lack the file, or have another version."""


Stack = list[Frame]
"""Outermost call first, without this package's frames."""

Counter = tuple[Any, ...]
"""Names one stream of operations, such as a group's collectives or one rank's sends to another."""


class CollectiveMismatch(RuntimeError):
    """Raised before a collective when a rank sees that a peer has called a different one."""

    @classmethod
    def between(cls, peer: int, own: "Operation") -> "CollectiveMismatch":
        return cls(
            f"The ranks disagree on a collective: rank {peer}'s call does not match this "
            f"{own.name}."
        )


ON_CPU = ":cpu"
"""Suffix for the name of the gloo half of a group that also has NCCL. It is counted separately."""


class Operation(NamedTuple):
    group: str
    number: int
    name: str
    shape: tuple[int, ...] | None = None
    dtype: str = ""
    frame: Frame | None = None
    root: int | None = None
    is_late: bool = False
    """Whether it was called by a thread that an earlier cell started."""

    @property
    def form(self) -> tuple[object, ...]:
        """The properties that must be equal on all ranks that take part in the operation."""
        elements = None if self.shape is None else math.prod(self.shape)
        return self.name, elements, self.dtype, self.root


@dataclass(frozen=True)
class Wait:
    """An unfinished operation. It needs `counter` to reach `goal` on each of `peers`."""

    operation: Operation
    peers: tuple[int, ...]
    counter: Counter
    goal: int
    any_peer: bool = False
    """If true, the sum of the peers' counters must reach the goal."""
    is_on_gpu: bool = False
    """If true, the operation is a running GPU kernel, and the peers' kernels must start too."""
    holds_up: dict[Counter, int] = field(default_factory=dict, compare=False)
    """For each of this rank's counters, the first operation that must wait for this one to end."""


@dataclass
class Traffic:
    """A rank's communication since its process group was formed."""

    counters: dict[Counter, int] = field(default_factory=dict)
    members: dict[str, tuple[int, ...]] = field(default_factory=dict)
    journal: list[Operation] = field(default_factory=list)
    """This cell's latest collectives that were called from Python."""
    has_talker: bool = False
    """Whether the rank may still communicate while its main thread is blocked.

    Another thread may do so, or the main thread itself after a timeout.
    """
    has_threads: bool = False
    group_count: int = 0
    is_counted: bool = True
    """False if this torch lacks what counting needs. The collectives are then unknown."""
