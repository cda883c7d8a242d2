"""What a kernel or a terminal asks of a keeper. Each request gets one reply."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from nb_ddp.model.layout import Layout
from nb_ddp.model.lines import Origin
from nb_ddp.model.report import RunReport
from nb_ddp.output.metrics import Series
from nb_ddp.output.record import RankStatus


class Order(NamedTuple):
    """The first message, from the kernel that starts the keeper."""

    handover: bytes
    kernel_pid: int
    cells: dict[str, tuple[list[str], Origin | None]]
    folder: Path | None
    """A detached run's."""
    claim: int | None
    wanted: tuple[str, ...] | None
    is_repeat: bool


class Own(NamedTuple):
    """The reply is a `RunInfo`, or the pid of the kernel that owns the run."""

    pid: int


class RunInfo(NamedTuple):
    layout: Layout
    pool_started: float
    started: float
    filename: str
    cells: dict[str, tuple[list[str], Origin | None]]


class Look(NamedTuple):
    """What the asker has already. The reply is an `Update`."""

    versions: dict[int, int]
    points: dict[tuple[str, int], int]


@dataclass
class Update:
    report: RunReport
    ranks: list[RankStatus]
    activity: str
    is_over: bool
    progress: float | None = None
    outputs: dict[int, bytes] = field(default_factory=dict)
    points: Series = field(default_factory=list)
    prompts: dict[int, tuple[str, bool, float]] = field(default_factory=dict)
    log_sizes: dict[int, int] = field(default_factory=dict)


class Describe(NamedTuple):
    """The reply is a `Status`, or None once the results are on disk."""


class Status(NamedTuple):
    words: str
    """For `nb-ddp ls`."""
    has_ended: bool = False
    has_kernel: bool = False


class Interrupt(NamedTuple):
    pass


class Answer(NamedTuple):
    rank: int
    asked_at: float
    text: str | None


class Peek(NamedTuple):
    """Starts one. None gives the last one up."""

    expression: str | None
    known: frozenset[str] = frozenset()


class Peeked(NamedTuple):
    """The reply is a `Standalone`, a `StateError`, or what it waits for, in words."""


class HandBack(NamedTuple):
    """Once it is over, from the kernel that started it. The reply is the handover."""


class Take(NamedTuple):
    """Once it is over. The reply is an `Ending`."""


class Release(NamedTuple):
    """The results are in a kernel, or are not wanted."""
