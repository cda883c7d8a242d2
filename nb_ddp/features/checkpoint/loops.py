"""Knows which iteration each training loop is in, and leads a resumed cell back there.

On the way, a loop that had ended before the checkpoint runs one iteration, so that the code after
it finds its variables. A loop that was running skips to the iteration that it was in.
"""

import collections
import itertools
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from typing import Any, Protocol

from nb_ddp.errors import StateError

TRAINER = "trainer"
_Found = dict[tuple[str, int], Any]
"""By the key of a statement or a loop, and its occurrence."""


class Findings(Protocol):
    def read(self) -> Any: ...
    def write(self, saved: Any) -> None: ...


class Replay(Protocol):
    path: list[dict[str, Any]]
    """The loops that were running, outermost first, as `Loop.position` gives them."""
    trained: set[str]
    findings: list[_Found]
    """Those of the cell, and of each of these loops."""

    def restore(self, is_final: bool) -> None: ...
    def without_loading(self) -> AbstractContextManager[None]: ...
    def cut_short(self) -> None: ...


class Loop:
    """One execution of a loop, or of a framework's trainer."""

    saved: dict[str, Any] | None = None
    """Its position in the checkpoint, while it is on its way there."""
    iterator: Any = None
    is_cut = False
    framework: Any = None
    first_findings: _Found | None = None
    saved_findings: _Found | None = None

    def __init__(self, loops: "Loops", key: str, occurrence: int) -> None:
        self._loops, self.key, self.occurrence = loops, key, occurrence
        self.begun, self.work_at_entry = 0, loops.work()
        self.bounds: list[Any] = []
        self.inner: dict[str, int] = {}
        """How often each loop has run within this iteration."""
        self.findings: _Found = {}
        """What the statements after them have found, and what their first iterations have."""

    @property
    def has_trained(self) -> bool:
        return self._loops.work() != self.work_at_entry

    def position(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in ("key", "occurrence", "begun", "bounds")}

    def __enter__(self) -> "Loop":
        return self

    def __exit__(self, *_: object) -> None:
        running = self._loops.running
        del running[running.index(self) :]
        if self.has_trained:
            self._loops.trained.add(self.key)
        if first := self.findings if self.first_findings is None else self.first_findings:
            running[-1].findings[self.key, self.occurrence] = first


class Loops:
    """Rewritten code calls this object. It ignores other threads than the cell's."""

    iter = staticmethod(iter)

    def __init__(
        self, work: Callable[[], object], on_tick: Callable[[], None], findings: Findings
    ) -> None:
        """`work` changes with each backward pass. `on_tick` is called while `is_wanted`."""
        self.work, self._on_tick, self._findings = work, on_tick, findings
        self.thread: int | None = threading.get_ident()
        self.running = [Loop(self, "", 0)]
        self.trained: set[str] = set()
        self.replay: Replay | None = None
        self.is_wanted = False

    def enter(self, key: str) -> AbstractContextManager[Any]:
        if threading.get_ident() != self.thread:
            return nullcontext()
        outer = self.running[-1]
        outer.inner[key] = occurrence = outer.inner.get(key, 0) + 1
        loop = Loop(self, key, occurrence)
        if replay := self.replay:
            saved = (
                replay.path[depth] if (depth := len(self.running) - 1) < len(replay.path) else {}
            )
            is_on_path = not depth or outer.saved is not None
            if is_on_path and (saved.get("key"), saved.get("occurrence")) == (key, occurrence):
                loop.saved = saved
                if key != TRAINER:
                    replay.restore(is_final=False)
            elif key in replay.trained:
                loop.is_cut, loop.saved_findings = True, self._saved_findings(key, occurrence)
                replay.cut_short()
        self.running.append(loop)
        return loop

    def mark(self, key: str) -> None:
        """A statement has ended, whose results may depend on a training that is not repeated."""
        loop = self.running[-1]
        if not (loop.inner and threading.get_ident() == self.thread and loop.has_trained):
            return
        loop.inner[key] = occurrence = loop.inner.get(key, 0) + 1
        found = self._saved_findings(key, occurrence) if self.replay else self._findings.read()
        if found:
            loop.findings[key, occurrence] = found
            if self.replay:
                self._findings.write(found)

    def _saved_findings(self, key: str, occurrence: int) -> Any:
        assert self.replay
        loop, depth, known = self.running[-1], len(self.running) - 1, self.replay.findings
        is_on_path = (loop.saved or not depth) and depth < len(known)
        return (known[depth] if is_on_path else loop.saved_findings or {}).get((key, occurrence))

    def bounds(self, *given: Any) -> Any:
        if threading.get_ident() != self.thread:
            return given
        loop = self.running[-1]
        given = loop.saved["bounds"][len(loop.bounds)] if loop.saved else given
        loop.bounds.append([int(it) if hasattr(it, "__index__") else it for it in given])
        return given

    def over(self, iterator: Iterator[Any]) -> Iterator[Any]:
        if threading.get_ident() != self.thread:
            return iterator
        loop = self.running[-1]
        loop.iterator = iterator
        if not (self.replay and loop.saved):
            return iterator
        with self.replay.without_loading():
            passed = enumerate(itertools.islice(iterator, loop.saved["begun"]), 1)
            ((count, last),) = collections.deque(passed, maxlen=1) or [(0, None)]
        if count < loop.saved["begun"]:
            raise StateError(
                f"this loop was in its iteration {loop.saved['begun']:,} at the checkpoint, and "
                f"now it has only {count:,}."
            )
        return itertools.chain([last], iterator)

    def is_resuming(self) -> bool:
        loop = self.running[-1]
        return bool(self.replay and loop.saved and not loop.begun)

    def tick(self) -> bool:
        """An iteration begins. Returns whether the loop must end."""
        if threading.get_ident() != self.thread:
            return False
        loop = self.running[-1]
        loop.begun += 1
        if loop.begun == 2:
            loop.first_findings = dict(loop.findings)
        if loop.inner:
            loop.inner, loop.findings = {}, {}
        if self.replay:
            return self._tick_in_replay(self.replay, loop)
        if self.is_wanted and loop.has_trained:
            self._on_tick()
        return False

    def _tick_in_replay(self, replay: Replay, loop: Loop) -> bool:
        if loop.saved is None:
            return loop.is_cut and loop.begun > 1
        if loop.begun > 1:
            raise StateError(ASTRAY)
        loop.begun, is_final = loop.saved["begun"], len(self.running) > len(replay.path)
        replay.restore(is_final)
        if is_final:
            self.replay = None
            self.trained |= replay.trained
            for each in self.running:
                each.saved = None
        return False


ASTRAY = (
    "the cell did not come back to the loop that it was in at the checkpoint. A condition on the "
    "way has another value now."
)
