"""Knows which iteration each training loop is in, and leads a resumed cell back there.

On the way, a loop that had ended before the checkpoint runs one iteration, so that the code after
it finds its variables. A loop that was running skips to the iteration that it was in.
If an iteration has made something that only the user's code can make, such as a fold's trainer,
its loop is repeated instead: it runs each iteration, and the loops inside are cut short.
"""

import collections
import itertools
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, nullcontext
from typing import Any, Protocol

from nb_ddp.errors import StateError

TRAINER = "trainer"
_Found = dict[tuple[str, int], Any]
"""By the key of a statement or a loop, and its occurrence."""
_ITERATION = "iteration"
"""With its number, this is the key of all that an earlier iteration has found."""
_START = "start", 0
"""The key of what an iteration has got from the one before."""


class Findings(Protocol):
    def read(self) -> Any: ...
    def write(self, saved: Any) -> None: ...


class Replay(Protocol):
    path: list[dict[str, Any]]
    """The loops that were running, outermost first, as `Loop.position` gives them."""
    trained: set[str]
    repeated: list[str]
    findings: list[_Found]
    """Those of the cell, and of each of these loops."""

    def restore(self, is_final: bool) -> None: ...
    def without_loading(self) -> AbstractContextManager[None]: ...
    def cut_short(self) -> None: ...


class Loop:
    """One execution of a loop, or of a framework's trainer."""

    saved: dict[str, Any] | None = None
    """Its position in the checkpoint, while it is on its way there."""
    goal: dict[str, Any] | None = None
    """The same, while it repeats the iterations before."""
    iterator: Any = None
    is_cut = has_made_any = False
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
        self.earlier: _Found = {}
        """Those of its earlier iterations, if they may have to be repeated."""

    @property
    def has_trained(self) -> bool:
        return self._loops.work() != self.work_at_entry

    def position(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in ("key", "occurrence", "begun", "bounds")}

    def iteration(self) -> tuple[str, object, int]:
        return self.key, self.work_at_entry, self.begun

    def keep_findings_of(self, iteration: int) -> None:
        if self.has_made_any and self.findings:
            self.earlier[_ITERATION, iteration] = self.findings

    def __enter__(self) -> "Loop":
        return self

    def __exit__(self, *_: object) -> None:
        running = self._loops.running
        del running[running.index(self) :]
        if self.has_trained:
            self._loops.trained.add(self.key)
        self.keep_findings_of(self.begun)
        first = self.findings if self.first_findings is None else self.first_findings
        if first or self.earlier:
            running[-1].findings[self.key, self.occurrence] = first | self.earlier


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
        self._outer: set[str] = set()
        self._made: dict[int, set[tuple[str, object, int]]] = {}
        """By an object's id: the iterations that were running when it was made."""

    def note_made(self, value: Any) -> None:
        if threading.get_ident() == self.thread and self.running[1:]:
            self._made[id(value)] = {each.iteration() for each in self.running[1:]}
            weakref.finalize(value, self._made.pop, id(value), None)
            for each in self.running:
                each.has_made_any = True

    def has_made(self, value: Any) -> bool:
        return id(value) in self._made

    def to_repeat(self, made: Iterable[Any]) -> tuple[list[str], str]:
        """The loops whose earlier iterations have made any of these, and any obstacle to that."""
        now = {each.iteration() for each in self.running}
        found = {key: type(it).__name__ for it in made for key, _, _ in self._made[id(it)] - now}
        # To repeat a loop with no other inside would be to train again.
        training = self.trained | {each.key for each in self.running}
        lost = (name for key, name in found.items() if key in training - self._outer)
        words = (f"an earlier step has made a `{it}`, which cannot be saved" for it in lost)
        return sorted(found), next(words, "")

    def enter(self, key: str) -> AbstractContextManager[Any]:
        if threading.get_ident() != self.thread:
            return nullcontext()
        outer = self.running[-1]
        outer.inner[key] = occurrence = outer.inner.get(key, 0) + 1
        self._outer.add(outer.key)
        loop = Loop(self, key, occurrence)
        if replay := self.replay:
            saved = (
                replay.path[depth] if (depth := len(self.running) - 1) < len(replay.path) else {}
            )
            is_on_path = not depth or outer.saved is not None
            if is_on_path and (saved.get("key"), saved.get("occurrence")) == (key, occurrence):
                found = replay.findings[depth + 1] if depth + 1 < len(replay.findings) else {}
                if key in replay.repeated and saved["begun"] > 1:
                    loop.goal = saved
                    replay.cut_short()
                else:
                    loop.saved = saved
                    if key != TRAINER:
                        replay.restore(is_final=False)
            elif key in replay.trained:
                found = loop.saved_findings = self._saved_findings(key, occurrence) or {}
                loop.is_cut = key not in replay.repeated
                replay.cut_short()
            else:
                found = {}
            loop.earlier = {at: it for at, it in found.items() if at[0] == _ITERATION}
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
            loop.keep_findings_of(loop.begun - 1)
            loop.inner, loop.findings = {}, {}
            if loop.has_made_any and not self.replay:
                loop.findings[_START] = self._findings.read()
        if self.replay:
            return self._tick_in_replay(self.replay, loop)
        if self.is_wanted and loop.has_trained:
            self._on_tick()
        return False

    def _tick_in_replay(self, replay: Replay, loop: Loop) -> bool:
        if loop.goal and loop.begun == loop.goal["begun"]:
            loop.saved, loop.goal = loop.goal, None
        elif loop.saved is None:
            if loop.key in replay.repeated:
                loop.saved_findings = loop.earlier.get((_ITERATION, loop.begun), {})
                if found := loop.saved_findings.get(_START):
                    self._findings.write(loop.findings.setdefault(_START, found))
            return loop.is_cut and loop.begun > 1
        elif loop.begun > 1:
            raise StateError(ASTRAY)
        loop.begun, is_final = loop.saved["begun"], len(self.running) > len(replay.path)
        if found := self._saved_findings(*_START):
            loop.findings[_START] = found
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
