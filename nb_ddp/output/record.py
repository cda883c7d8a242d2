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
from nb_ddp.model.report import Bundle, RunReport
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
    """Where it was at the last probe. Empty unless a cell is running there."""
    waiting_for: tuple[int, ...] = ()
    detail: str = ""
    """Such as `waits for rank 0 in barrier #3`, or how it died."""
    usage: deque[dict[str, int]] = field(default_factory=lambda: deque(maxlen=_USAGE_HISTORY))
    pace: Pace | None = None
    """Of the training in its running cell, or its last."""


@dataclass
class Prompt:
    """A rank waits in `input()` or in the debugger."""

    text: str
    is_secret: bool
    answer: Callable[[str | None], None]
    """None is the end of the input."""
    time: float = field(default_factory=time.monotonic)


@dataclass(frozen=True)
class RichOutput:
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
            self._clear_if_due()
            self.tail = (self.tail + data)[-_TAIL:]
            self._terminal.write(data)
            self.version += 1

    def show(self, display: Display) -> None:
        content = json.dumps(display.data).encode()
        size, digest = len(content), xxhash.xxh3_64_intdigest(content)
        if size > MOST_RICH_OUTPUT_BYTES:  # it must not push the others out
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
        """All that it shows, for `copy_in` in another process."""
        with self._lock:
            return pickle.dumps({name: vars(self)[name] for name in _SHOWN})

    def copy_in(self, data: bytes) -> None:
        with self._lock:
            vars(self).update(pickle.loads(data))

    def as_items(self) -> list[str | Bundle]:
        """Its lines and displays, for a report."""
        screen, items = self.read(), list[str | Bundle]()
        shown: list[Line | RichOutput] = [*screen.rich_outputs, *screen.lines]
        expected = screen.top
        for each in sorted(shown, key=lambda each: each.number):
            if each.number > expected:
                items.append(f"... {each.number - expected:,} lines not shown: see `%ddp logs`")
            expected = each.number + isinstance(each, Line)
            if isinstance(each, Line):
                items.append(each.text)
            else:
                items.append({"data": each.display.data, "metadata": each.display.metadata})
        return items

    def add_items(self, items: list[str | Bundle]) -> None:
        for item in items:
            if isinstance(item, str):
                self.write(f"{item}\n".encode(errors="replace"))
            else:
                self.show(Display(item["data"], item["metadata"]))

    def add_points(self, points: list[tuple[str, int, float]], item: int | None) -> None:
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
    """A report in the making, with the live parts that a view needs while the run lasts."""

    lines: Lines
    """Spells the frames of this run's stacks."""
    ranks: list[RankStatus] = field(default_factory=list)
    outputs: list[Output] = field(default_factory=list)
    metrics: Metrics = field(default_factory=Metrics)
    started: float = field(default_factory=time.monotonic)
    activity: str = ""
    """What takes the time when it is not the cell: starting, sending, returning, recovering."""
    progress: float | None = None
    unclaimed: list[int] = field(default_factory=list)
    """The places in rank 0's list of the trained models that only `%ddp pull` can get."""
    stopped_for: str = ""
    """`stop` or `restart`, if that button of the sidebar has interrupted it."""
    can_leave: bool = False
    """It may be sent to the background now."""
    is_leaving: bool = False
    """It has been, and no keeper has it yet."""
    is_background: bool = False
    detached_as: str = ""
    """Its ID."""
    parts: dict[str, RunPart] = field(default_factory=dict)
    """The features', by name."""

    def report(self) -> RunReport:
        """A copy that stands by itself."""
        report = self.copy()
        report.seconds = self.seconds or time.monotonic() - self.started
        report.paces = [each.pace for each in self.ranks]
        report.printed = [each.as_items() for each in self.outputs]
        report.points = self.metrics.since({})
        return report

    def restore(self, report: RunReport) -> None:
        """Becomes the record of a run that has ended elsewhere."""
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
    """What each rank has used since the last call."""


class SessionRecord(NamedTuple):
    pool: PoolRecord | None
    running: RunRecord | None
    last_run: RunRecord | None
    held: dict[str, Held]
    news: str
    """How the last pool ended."""


class View(Protocol):
    """It shows a run's record, from the thread that runs the cell."""

    def draw(self) -> None:
        """Called about ten times a second while the run lasts."""

    def leave(self) -> None:
        """The cell returns, and the run goes on. Later calls may come from any one thread."""

    def ask(self) -> None:
        """Of a run in the background, from a cell that waits: puts a rank's prompt to the user."""

    def close(self) -> None:
        """Called once, when the record is final."""
