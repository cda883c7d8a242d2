"""What is known about a pool's ranks and about one run. Views only read this."""

import json
import threading
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Literal, NamedTuple

from nb_ddp.diagnose.lines import Lines
from nb_ddp.pool.logs import Log
from nb_ddp.pool.metrics import Metrics
from nb_ddp.pool.terminal import Line, Terminal
from nb_ddp.protocol import Display, Stack

RankState = Literal["starting", "idle", "running", "waiting", "stopping", "failed", "dead"]
MOST_EXHIBITS = 100
MOST_EXHIBIT_BYTES = 8 << 20
_TAIL = 32 << 10
_USAGE_HISTORY = 40


@dataclass
class RankStatus:
    rank: int
    device: str
    state: RankState = "starting"
    pid: int | None = None
    host: str = ""
    stack: Stack = field(default_factory=list)
    """Where it was at the last probe. Empty unless a cell is running there."""
    waiting_for: tuple[int, ...] = ()
    detail: str = ""
    """Such as `waits for rank 0 in barrier #3`, or how it died."""
    usage: deque[dict[str, int]] = field(default_factory=lambda: deque(maxlen=_USAGE_HISTORY))


@dataclass
class Prompt:
    """A rank waits in `input()` or in the debugger."""

    text: str
    is_secret: bool
    answer: Callable[[str | None], None]
    """None is the end of the input."""
    time: float = field(default_factory=time.monotonic)


@dataclass(frozen=True)
class Exhibit:
    """A display, which stands above the line of that number."""

    number: int
    time: float
    key: int
    display: Display
    size: int
    digest: int
    """Equal for equal displays."""


class Output:
    """What one rank shows in one run. Reader threads write, and views read."""

    def __init__(self, rank: int, metrics: Metrics) -> None:
        self.rank = rank
        self.tail = b""
        self.version = 0
        self._top = 0
        self.dropped_exhibits = 0
        self.prompt: Prompt | None = None
        self.log: Log | None = None
        self._metrics = metrics
        self._lock = threading.Lock()
        self._terminal = Terminal()
        self._exhibits: list[Exhibit] = []
        self._is_clear_due = False

    def write(self, data: bytes) -> None:
        with self._lock:
            self._clear_if_due()
            self.tail = (self.tail + data)[-_TAIL:]
            self._terminal.write(data)
            self.version += 1

    def show(self, display: Display) -> None:
        content = json.dumps(display.data)
        size, digest = len(content), hash(content)
        with self._lock:
            self.version += 1
            for index, each in enumerate(self._exhibits):
                if display.display_id and each.display.display_id == display.display_id:
                    self._exhibits[index] = replace(each, display=display, size=size, digest=digest)
            if not display.is_update:
                self._clear_if_due()
                number = self._terminal.fence()
                self._exhibits.append(
                    Exhibit(number, time.monotonic(), self.version, display, size, digest)
                )
            while len(self._exhibits) > MOST_EXHIBITS or (
                sum(each.size for each in self._exhibits) > MOST_EXHIBIT_BYTES
            ):
                del self._exhibits[0]
                self.dropped_exhibits += 1

    def clear(self, wait: bool) -> None:
        with self._lock:
            self._is_clear_due = True
            if not wait:
                self._clear_if_due()
                self.version += 1

    def _clear_if_due(self) -> None:
        if self._is_clear_due:
            self._terminal.clear()
            self._exhibits, self.dropped_exhibits, self._is_clear_due = [], 0, False
            self._top = self._terminal.cursor

    def add_points(self, points: list[tuple[str, int, float]]) -> None:
        self._metrics.add(self.rank, points)

    def read(self, since: int = 0, first: int = 0, last: int | None = None) -> "Screen":
        with self._lock:
            terminal = self._terminal
            lines = terminal.lines(since, first, last)
            return Screen(
                lines,
                list(self._exhibits),
                self._top,
                terminal.cursor,
                terminal.has_moved_up,
            )


class Screen(NamedTuple):
    lines: list[Line]
    exhibits: list[Exhibit]
    top: int
    """The number of the first line that was not cleared."""
    cursor: int
    has_moved_up: bool


@dataclass
class RunRecord:
    lines: Lines
    """Spells the frames of this run's stacks."""
    pool: str = ""
    """Such as `2 CPU ranks (gloo)`."""
    ranks: list[RankStatus] = field(default_factory=list)
    outputs: list[Output] = field(default_factory=list)
    metrics: Metrics = field(default_factory=Metrics)
    selected: tuple[int, ...] = ()
    started: float = field(default_factory=time.monotonic)
    activity: str = ""
    """What takes the time when it is not the cell: starting, sending, returning, recovering."""
    progress: float | None = None
    notices: list[str] = field(default_factory=list)
    """To be seen before the output."""
    warnings: list[str] = field(default_factory=list)
    footer: list[str] = field(default_factory=list)
    culprit: int | None = None
    """The first rank to fail."""
    has_failed: bool = False
    """It ended with an error or an interrupt."""

    def close_logs(self) -> None:
        for output in self.outputs:
            if output.log:
                output.log.close()
