"""Where a rank is, and which communication it has issued or waits for."""

import math
from dataclasses import dataclass, field
from typing import Any, NamedTuple


class Frame(NamedTuple):
    file: str
    line: int
    function: str
    source: str = ""
    """The line as the rank has it. The kernel may lack that file, or have another version."""


Stack = list[Frame]
"""Outermost call first, without this package's frames."""

Counter = tuple[Any, ...]
"""Names one stream of operations, such as a group's collectives or one rank's sends to another."""


class CollectiveMismatch(RuntimeError):
    """A rank has seen, before it made a call, that a peer's call is another."""


ON_CPU = ":cpu"
"""After a group's name, for the gloo half of a group that has NCCL too. It counts by itself."""


class Operation(NamedTuple):
    group: str
    number: int
    name: str
    shape: tuple[int, ...] | None = None
    dtype: str = ""
    frame: Frame | None = None
    root: int | None = None
    is_late: bool = False
    """It comes from a thread that an earlier cell started."""

    @property
    def form(self) -> tuple[object, ...]:
        """What must be the same on all of its ranks."""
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
    """Then the peers' counters together must reach the goal."""
    is_on_gpu: bool = False
    """Then it is a kernel that runs, and the peers' kernels must start too."""
    holds_up: dict[Counter, int] = field(default_factory=dict, compare=False)
    """Of each of this rank's counters, the first operation that cannot start before it ends."""


@dataclass
class Traffic:
    """A rank's communication since its process group was formed."""

    counters: dict[Counter, int] = field(default_factory=dict)
    members: dict[str, tuple[int, ...]] = field(default_factory=dict)
    journal: list[Operation] = field(default_factory=list)
    """This cell's latest collectives that were called from Python."""
    has_talker: bool = False
    """It may communicate though its main thread stands still: by another, or after a timeout."""
    has_threads: bool = False
    group_count: int = 0
    is_counted: bool = True
    """False where torch lacks what that takes. Then nothing is known of its collectives."""
