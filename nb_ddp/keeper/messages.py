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
    """The run's folder, if the run is detached."""
    claim: int | None
    wanted: tuple[str, ...] | None
    is_repeat: bool


class Own(NamedTuple):
    """Takes over the run. The reply is a `RunInfo`, or the pid of the kernel that still owns it."""

    pid: int


class RunInfo(NamedTuple):
    layout: Layout
    pool_started: float
    started: float
    filename: str
    cells: dict[str, tuple[list[str], Origin | None]]


class Look(NamedTuple):
    """Asks for news, and says what the asker already has. The reply is an `Update`."""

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
    """The run's state, as `nb-ddp ls` shows it."""
    has_ended: bool = False
    has_kernel: bool = False


class Interrupt(NamedTuple):
    pass


class Answer(NamedTuple):
    rank: int
    asked_at: float
    text: str | None


class Peek(NamedTuple):
    """Starts a peek. If `expression` is None, it cancels the last peek instead."""

    expression: str | None
    known: frozenset[str] = frozenset()


class Peeked(NamedTuple):
    """Polls a peek. The reply is a `Standalone`, a `StateError`, or words on what it waits for."""


class HandBack(NamedTuple):
    """Sent by the kernel that started the run, once it has ended. The reply is the handover."""


class Take(NamedTuple):
    """Asks for the results once the run has ended. The reply is an `Ending`."""


class Release(NamedTuple):
    """Tells the keeper that the results are in a kernel, or are not wanted."""
