"""What is known about a session, its pool and one run. Views only read this."""

import contextlib
import json
import pickle
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import Literal, NamedTuple, Protocol

import xxhash

from nb_ddp.base import text
from nb_ddp.model.costs import Pace
from nb_ddp.model.delta import Held
from nb_ddp.model.layout import Layout
from nb_ddp.model.lines import Lines
from nb_ddp.model.parts import RunPart
from nb_ddp.model.protocol import Display
from nb_ddp.model.report import Printed, RunReport
from nb_ddp.model.traffic import Stack
from nb_ddp.output.logs import Log
from nb_ddp.output.metrics import Metrics, source_of
from nb_ddp.output.terminal import Line, Terminal

RankState = Literal["starting", "idle", "running", "waiting", "stopping", "failed", "dead"]
MOST_RICH_OUTPUTS = 100
MOST_RICH_OUTPUT_BYTES = 8 << 20
_TAIL = 32 << 10
_USAGE_HISTORY = 40
_SHOWN = ("version", "_top", "dropped_rich_outputs", "_terminal", "_rich_outputs")


@dataclass
class RankStatus:
    rank: int
    device: str
    state: RankState = "starting"
    pid: int | None = None
    host: str = ""
    stack: Stack = field(default_factory=list)
    """The rank's stack at the last probe. Empty unless a cell is running on the rank."""
    waiting_for: tuple[int, ...] = ()
    detail: str = ""
    """Such as `waits for rank 0 in barrier #3`, or how it died."""
    usage: deque[dict[str, int]] = field(default_factory=lambda: deque(maxlen=_USAGE_HISTORY))
    pace: Pace | None = None
    """The training speed in the rank's running cell, or else in its last one."""
    slows_the_steps: bool = False
    was_stopped: bool = False
    """Whether it is dead because its pool was stopped."""
    silent_for: float = 0
    """The age of `stack` in seconds, if the rank has stopped answering."""


@dataclass
class Prompt:
    """A rank waits in `input()` or in the debugger."""

    text: str
    is_secret: bool
    answer: Callable[[str | None], None]
    """Sends the user's answer to the rank. None means the end of the input."""
    time: float = field(default_factory=time.monotonic)


@dataclass(frozen=True)
class RichOutput:
    """A display, which is shown above the line with the same `number`."""

    number: int
    time: float
    key: int
    display: Display
    size: int
    digest: int
    """A hash of the content, so equal displays have equal digests."""


class Output:
    """What one rank shows in one run. Reader threads write, and views read."""

    def __init__(self, rank: int, metrics: Metrics) -> None:
        self.rank = rank
        self.tail = b""
        self.version = 0
        self._top = 0
        self.dropped_rich_outputs = 0
        self.prompt: Prompt | None = None
        self.log: Log | None = None
        self.parts: dict[str, RunPart] = {}
        self._metrics = metrics
        self._lock = threading.Lock()
        self._terminal = Terminal()
        self._rich_outputs: list[RichOutput] = []
        self._is_clear_due = False

    def write(self, data: bytes) -> None:
        with self._lock:
            self.tail = (self.tail + data)[-_TAIL:]
            if not self.is_muted:
                self._clear_if_due()
                self._terminal.write(data)
                self.version += 1

    @property
    def is_muted(self) -> bool:
        return any(each.mutes(self.rank) for each in self.parts.values())

    def show(self, display: Display) -> None:
        if self.is_muted:
            return
        content = json.dumps(display.data).encode()
        size, digest = len(content), xxhash.xxh3_64_intdigest(content)
        if size > MOST_RICH_OUTPUT_BYTES:  # replace it, or it would push out the other displays
            limit = text.size(MOST_RICH_OUTPUT_BYTES)
            words = f"(A display of {text.size(size)} is not shown: the limit is {limit}.)"
            display, size = replace(display, data={"text/plain": words}), len(words)
        with self._lock:
            self.version += 1
            for index, each in enumerate(self._rich_outputs):
                if display.display_id and each.display.display_id == display.display_id:
                    self._rich_outputs[index] = replace(
                        each, display=display, size=size, digest=digest
                    )
            if not display.is_update:
                self._clear_if_due()
                number = self._terminal.fence()
                self._rich_outputs.append(
                    RichOutput(number, time.monotonic(), self.version, display, size, digest)
                )
            while len(self._rich_outputs) > MOST_RICH_OUTPUTS or (
                sum(each.size for each in self._rich_outputs) > MOST_RICH_OUTPUT_BYTES
            ):
                del self._rich_outputs[0]
                self.dropped_rich_outputs += 1

    def clear(self, wait: bool) -> None:
        with self._lock:
            self._is_clear_due = True
            if not wait:
                self._clear_if_due()
                self.version += 1

    def _clear_if_due(self) -> None:
        if self._is_clear_due:
            self._terminal.clear()
            self._rich_outputs, self.dropped_rich_outputs, self._is_clear_due = [], 0, False
            self._top = self._terminal.cursor

    def copy_out(self) -> bytes:
        """Serializes everything that the rank shows, for `copy_in` in another process."""
        with self._lock:
            return pickle.dumps({name: vars(self)[name] for name in _SHOWN})

    def copy_in(self, data: bytes) -> None:
        with self._lock:
            vars(self).update(pickle.loads(data))

    def as_items(self) -> list[Printed]:
        """Returns the rank's lines and displays, for a report."""
        screen, items = self.read(), list[Printed]()
        shown: list[Line | RichOutput] = [*screen.rich_outputs, *screen.lines]
        expected = screen.top
        for each in sorted(shown, key=lambda each: each.number):
            if each.number > expected:
                items.append(each.number - expected)
            expected = each.number + isinstance(each, Line)
            if isinstance(each, Line):
                items.append(each.text)
            else:
                items.append({"data": each.display.data, "metadata": each.display.metadata})
        return items

    def add_items(self, items: list[Printed]) -> None:
        for item in items:
            if isinstance(item, str):
                self.write(f"{item}\n".encode(errors="replace"))
            elif isinstance(item, int):
                with self._lock:
                    self._terminal.skip(item)
            else:
                self.show(Display(item["data"], item["metadata"]))

    def add_points(self, points: list[tuple[str, int, float]], item: int | None) -> None:
        if not self.is_muted:
            self._metrics.add(source_of(self.rank, item), points)

    def read(self, since: int = 0, first: int = 0, last: int | None = None) -> "Screen":
        with self._lock:
            terminal = self._terminal
            lines = terminal.lines(since, first, last)
            return Screen(
                lines,
                list(self._rich_outputs),
                self._top,
                terminal.cursor,
                terminal.has_moved_up,
            )


class Screen(NamedTuple):
    lines: list[Line]
    rich_outputs: list[RichOutput]
    top: int
    """The number of the first line that was not cleared."""
    cursor: int
    has_moved_up: bool


@dataclass(kw_only=True)
class RunRecord(RunReport):
    """A run's report while it is being filled in, with the live parts that a view needs."""

    lines: Lines
    """Formats the frames of this run's stacks."""
    ranks: list[RankStatus] = field(default_factory=list)
    outputs: list[Output] = field(default_factory=list)
    metrics: Metrics = field(default_factory=Metrics)
    started: float = field(default_factory=time.monotonic)
    activity: str = ""
    """What takes the time when it is not the cell: starting, sending, returning, recovering."""
    progress: float | None = None
    unclaimed: list[int] = field(default_factory=list)
    """The indices, in rank 0's list, of the trained models that only `%ddp pull` can fetch."""
    stopped_for: str = ""
    """`stop` or `restart`, if that button in the sidebar has interrupted the run."""
    can_leave: bool = False
    """Whether the run may be sent to the background now."""
    is_leaving: bool = False
    """Whether the run has been sent to the background, but no keeper has it yet."""
    is_background: bool = False
    is_awaited_in_view: bool = False
    """Whether the cell that shows a background run waits for it, and so will raise its error."""
    detached_as: str = ""
    """The run's ID, if it is detached."""
    parts: dict[str, RunPart] = field(default_factory=dict)
    """Each feature's part of the run, by the feature's name."""

    def report(self) -> RunReport:
        """Returns a self-contained copy of the report, with the output and the metrics."""
        report = self.copy()
        report.seconds = self.seconds or time.monotonic() - self.started
        report.paces = [each.pace for each in self.ranks]
        report.printed = [each.as_items() for each in self.outputs]
        report.points = self.metrics.since({})
        return report

    def restore(self, report: RunReport) -> None:
        """Fills this record from the report of a run that has ended elsewhere."""
        self.update(replace(report, printed=[], points=[]))
        self.started, self.metrics = time.monotonic() - report.seconds, Metrics()
        self.metrics.extend(report.points)
        self.ranks = [RankStatus(rank, "", "idle") for rank in range(len(report.printed))]
        self.outputs = [Output(each.rank, self.metrics) for each in self.ranks]
        for output, items in zip(self.outputs, report.printed, strict=True):
            output.add_items(items)
        for status, pace in zip(self.ranks, report.paces, strict=False):
            status.pace = pace and Pace(*pace)

    @property
    def offers_to_leave(self) -> bool:
        return self.can_leave and not (self.is_leaving or self.is_background)

    @contextlib.contextmanager
    def doing(self, activity: str) -> Iterator[None]:
        self.activity = activity
        yield
        self.activity = ""

    def close_logs(self) -> None:
        for output in self.outputs:
            if output.log:
                output.log.close()


class PoolRecord(NamedTuple):
    layout: Layout
    started: float
    ranks: list[RankStatus]
    is_ready: bool
    damage: str | None
    missing: dict[str, str]
    measure: Callable[[], dict[int, dict[str, int]]]
    """Returns each rank's use of CPU, memory and GPU since the last call."""


class SessionRecord(NamedTuple):
    pool: PoolRecord | None
    running: RunRecord | None
    last_run: RunRecord | None
    held: dict[str, Held]
    news: str
    """How the last pool ended."""


class View(Protocol):
    """Shows a run's record. It is called from the thread that runs the cell."""

    def draw(self) -> None:
        """Called about ten times a second while the run lasts."""

    def leave(self) -> None:
        """Called when the run goes to the background. Later calls may come from any one thread."""

    def ask(self) -> None:
        """Shows a rank's prompt to the user. Called by a cell that waits for a background run."""

    def close(self) -> None:
        """Called once, when the record is final."""
