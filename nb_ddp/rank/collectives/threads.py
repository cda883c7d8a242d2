"""The user's other threads: whether they may still communicate, and to which cell they belong.

A thread may communicate if it has called a collective, or if its code leads to one. A thread that
outlives its cell is called late. A late call first waits for its peers at the store, where only
other late calls wait, so it cannot pair with a later cell's collective.
"""

import collections
import concurrent.futures
import contextlib
import functools
import inspect
import itertools
import sys
import threading
import time
import weakref
from collections.abc import Callable, Iterator
from concurrent.futures import thread as executors
from types import BuiltinFunctionType, CodeType, FrameType, FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

import torch
from torch.distributed import distributed_c10d as c10d

from nb_ddp.base import raw, threads
from nb_ddp.model.traffic import Counter, Operation, Wait
from nb_ddp.rank import stacks

_VERBS = ("barrier", "broadcast", "reduce", "gather", "scatter", "all_to_all", "send", "recv")
_WAITING_FILES = (threading.__file__, inspect.getfile(concurrent.futures.Future))
_LEAVES = (type(None), str, int, float, bool, BuiltinFunctionType)
_MOST_STEPS = 2000
_PAUSE = 0.005


class Others(NamedTuple):
    """The threads other than the main one, at one moment."""

    exist: bool
    may_talk: bool
    calls: list[Wait | None]
    """The calls that block the threads which the main thread waits for, if all of them are blocked.

    None stands for a collective.
    """


class Threads:
    def __init__(self, store: Callable[[], Any]) -> None:
        self._store = store
        self.inside: dict[int | None, Wait | None] = {}
        """For each thread that is in a communicating call: what it waits for, if that is known."""
        self.late_calls: collections.Counter[Counter] = collections.Counter()
        self._main = threading.main_thread().ident
        self._callers: weakref.WeakSet[Any] = weakref.WeakSet()
        self._leads: weakref.WeakKeyDictionary[Any, bool] = weakref.WeakKeyDictionary()
        self._late: weakref.WeakSet[Any] = weakref.WeakSet()
        self._issuing: set[int] = set()
        self._round = self._generation = 0

    def reset(self) -> None:
        """Called when the groups are formed again. A call that waits at the store then fails."""
        self._generation += 1
        self.late_calls.clear()

    def settle(self, is_open: bool, request_id: int) -> None:
        """Marks every thread as late, or none if `is_open`. Afterwards, no call is half issued."""
        self._leads.clear()
        if is_open:
            self._late.clear()
            self.late_calls.clear()
            self._round = request_id
            return
        self._late.update(job for job, _ in _jobs().values())
        end = time.monotonic() + 1
        while self._issuing and time.monotonic() < end:
            time.sleep(_PAUSE)

    @contextlib.contextmanager
    def calling(self, operation: Operation, members: tuple[int, ...]) -> Iterator[bool]:
        """Wraps a call from any thread but the main one, and yields whether the call is late."""
        ident, job = threading.get_ident(), _job(threading.current_thread(), sys._getframe())
        self._callers.add(job)
        self._issuing.add(ident)
        try:
            if job in self._late and len(members) > 1:
                self._issuing.discard(ident)
                self._meet(ident, operation, members)
                self._issuing.add(ident)
            yield job in self._late
        finally:
            self._issuing.discard(ident)

    def _meet(self, ident: int, operation: Operation, members: tuple[int, ...]) -> None:
        counter = ("late", operation.group, members)
        round_, generation = self._round, self._generation
        self.late_calls[counter] += 1
        number = self.late_calls[counter]
        store, key = self._store(), f"{counter}/{round_}/{number}"
        operation = operation._replace(number=number, is_late=True)
        self.inside[ident] = Wait(operation, members, counter, number)
        try:
            store.add(key, 1)
            while round_ == self._round and store.add(key, 0) < len(members):
                time.sleep(_PAUSE)
                if generation != self._generation:
                    raise RuntimeError(
                        f"this {operation.name} comes from a thread of an earlier cell, and some "
                        "ranks have no such thread that makes the same call"
                    )
        finally:
            del self.inside[ident]

    def look(self, main: FrameType | None = None) -> Others:
        jobs, inside = _jobs(), self.inside.copy()

        def is_blocked(ident: int, met: frozenset[int] = frozenset()) -> bool:
            if ident in inside or ident in met:
                return True
            awaited = _awaited(jobs[ident][1], jobs)
            return awaited is not None and all(is_blocked(it, met | {ident}) for it in awaited)

        talkers = [ident for ident, (job, top) in jobs.items() if self._is_talker(job, top)]
        awaited = _awaited(main, jobs) if main else None
        if awaited and all(map(is_blocked, awaited)):
            calls = [inside[ident] for ident in jobs if ident in inside]
            return Others(True, not all(map(is_blocked, talkers)), calls)
        # A thread's call may end, and the thread then go on communicating. A late thread that waits
        # at the store cannot help this cell.
        is_in_call = any(not _is_held(inside[ident]) for ident in talkers if ident in inside)
        return Others(bool(jobs), is_in_call or not all(map(is_blocked, talkers)), [])

    def _is_talker(self, job: Any, top: FrameType) -> bool:
        if job not in self._callers and job not in self._leads:
            self._leads[job] = _leads_to_peers(job)
        return job in self._callers or self._leads[job]


def _is_held(wait: Wait | None) -> bool:
    return wait is not None and wait.counter[0] == "late"


def _jobs() -> dict[int, tuple[Any, FrameType]]:
    """What each of the user's threads is busy with, and its innermost frame."""
    tops = stacks.tops()
    del tops[threading.get_ident()]  # a cycle through our own frame would keep the cell's locals
    return {
        ident: (job, tops[ident])
        for thread in threading.enumerate()
        if (ident := thread.ident or 0) in tops
        and not (thread is threading.main_thread() or thread.name.startswith(threads.PREFIX))
        and not isinstance(thread, threading._DummyThread)
        and (job := _job(thread, tops[ident]))
    }


def _job(thread: threading.Thread, top: FrameType) -> Any:
    """The thread itself, or an executor's work item. None for an executor's idle thread."""
    for frame in stacks.outward(top):
        if frame.f_code is executors._WorkItem.run.__code__:
            return stacks.variables(frame)["self"] or thread
        if frame.f_code is executors._worker.__code__:
            return None
    return thread


def _awaited(top: FrameType, jobs: dict[int, tuple[Any, FrameType]]) -> list[int] | None:
    """The threads that can end this wait. None unless it is a wait for threads, with no timeout."""
    is_waiting = top.f_code.co_filename == threading.__file__
    if not is_waiting or stacks.variables(top).get("timeout", 0) not in (None, -1):
        return None
    for frame in itertools.takewhile(
        lambda each: each.f_code.co_filename in _WAITING_FILES, stacks.outward(top)
    ):
        if frame.f_code.co_name in ("join", "result", "exception"):
            own = stacks.variables(frame)["self"]
            ident = getattr(own, "ident", None)
            found = [
                i for i, (it, _) in jobs.items() if i == ident or vars(it).get("future") is own
            ]
            return found or None
    return list(jobs)


def _leads_to_peers(job: Any) -> bool:
    """Whether the job's code can reach one of torch's communicating functions.

    This follows the objects that the code refers to, and does not judge by what they are called.
    """
    todo, met = collections.deque([(job, frozenset({"run"}))]), set[object]()
    while todo and len(met) < _MOST_STEPS:
        value, words = todo.popleft()
        is_function = type(value) is FunctionType
        if type(value) not in _LEAVES and (key := (id(value), is_function or words)) not in met:
            if _communicates(value, words):
                return True
            met.add(key)
            todo += _named_by(value, words)
    return False


def _communicates(value: Any, words: frozenset[str]) -> bool:
    if issubclass(type(value), torch.nn.parallel.DistributedDataParallel):
        return "backward" in words
    home = str(value.__module__) if type(value) is FunctionType else ""
    is_collective = home == c10d.__name__ and any(verb in value.__name__ for verb in _VERBS)
    return is_collective or home.startswith("torch.distributed.checkpoint")


def _named_by(value: Any, words: frozenset[str]) -> list[tuple[Any, frozenset[str]]]:
    """What code that uses these names can reach from the value, found without running any code."""
    cls = type(value)
    if cls is FunctionType:
        own = _words(value.__code__)
        held = [value.__globals__.get(word, sys.modules.get(word)) for word in own]
        for cell in value.__closure__ or ():
            with contextlib.suppress(ValueError):
                held.append(cell.cell_contents)
        return [(each, own) for each in (*held, value.__defaults__)]
    if cls is MethodType:
        return [(value.__func__, words), (value.__self__, words | _words_of(value.__func__))]
    if cls is staticmethod or cls is classmethod:
        return [(value.__func__, words)]
    if cls is functools.partial:
        return [(value.func, words), (value.args, words | _words_of(value.func))]
    if cls in (tuple, list):
        return [(each, words) for each in value[:8]]
    classes = (value if issubclass(cls, type) else cls).__mro__
    scopes: list[Any] = [raw.attributes(value), *map(vars, classes)]
    found = [scope.get(word) for scope in scopes for word in words & scope.keys()]
    if issubclass(cls, ModuleType):
        return [(each, words) for each in found]
    # A method's `self` is this value, and a thread's target gets its other attributes.
    more = words.union(*map(_words_of, found))
    return [(each, more) for each in (*found, value)]


def _words_of(value: Any) -> frozenset[str]:
    return _words(value.__code__) if type(value) is FunctionType else frozenset()


@functools.lru_cache(maxsize=1024)
def _words(code: CodeType) -> frozenset[str]:
    inner = (_words(each) for each in code.co_consts if isinstance(each, CodeType))
    return frozenset(code.co_names).union(*inner)
