"""What a rank has queued for NCCL, and in which order it must run.

An NCCL call returns at once. Its kernel starts after the earlier ones of its communicator, and
after everything that its stream was waiting for when it was issued. The order comes from watching
the calls that make a stream wait. kernels.py finds out how far the GPU has got.
"""

import collections
import contextlib
import functools
import math
import threading
import time
import weakref
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.distributed as dist

from nb_ddp.base.threads import PREFIX
from nb_ddp.compat import patches
from nb_ddp.compat.accelerators import runtime
from nb_ddp.compat.accelerators.nccl import RECORDS_ON_GPUS
from nb_ddp.compat.internals import autograd, groups
from nb_ddp.model.traffic import Counter, Frame, Wait
from nb_ddp.rank import events, stacks
from nb_ddp.rank.collectives.driver import Driver
from nb_ddp.rank.events import Order

_MARK_EVERY = 64
_MOST_CALLERS = 256
Communicator = tuple[Any, ...]
Clock = dict[Communicator, int]
"""What a stream or launch waits for: by communicator, when the latest such operation was issued."""


@dataclass
class Launch:
    """One kernel of NCCL's. A batch of sends and receives has several waits."""

    waits: list[Wait]
    issued_at: int
    after: Clock = field(default_factory=dict)
    returned_at: float = math.inf
    awaited_at: float = math.inf
    """When one of the user's streams began to wait for this kernel."""
    is_from_cpp: bool = False
    """If so, we cannot see which streams wait for the kernel, and assume that all of them do."""
    counts: dict[str, int] = field(default_factory=dict)
    """Each group's count of collectives before this launch, to order it among those from C++."""
    ready: Any = None
    """An event after the work that the kernel needs, for backends that do not report its start."""

    def __post_init__(self) -> None:
        self.communicators = set(map(_communicator, self.waits))

    @property
    def clock(self) -> Clock:
        return self.after | dict.fromkeys(self.communicators, self.issued_at)


@dataclass
class Replay:
    """One replay of a CUDA graph. The recorder cannot see it, so our own events surround it."""

    launch: Launch
    """This launch holds the graph's first operation on each counter."""
    steps: Callable[[], list[Launch]]
    start: Any
    end: Any


class Streams:
    def __init__(self, driver: Driver) -> None:
        self.driver = driver
        self.captured: list[Launch] | None = None
        """While a CUDA graph is captured: the launches that go into it."""
        self.before_capturing: Callable[[], None] = lambda: None
        self.count_collectives: Callable[[], dict[str, int]] = dict
        self.is_timed = self.needs_marks = False
        self._is_old = groups.aborts_one_by_one()
        self._lasting = (
            ThreadPoolExecutor(_MOST_CALLERS, PREFIX)
            if groups.events_end_with_their_thread()
            else None
        )
        self.callers: list[None] = []
        """Has one item for each call in progress that may be inside NCCL."""
        self._backwards: collections.deque[tuple[int, Frame | None]] = _log()
        self.reset()
        patches.EVENT_RECORD.wrap(self._record_event)
        patches.EVENT_WAIT.wrap(self._wait_for_event)
        patches.WORK_FUTURE.wrap(self._hand_to_future)
        events.BACKWARD.subscribe(Order.COLLECTIVES, self._backward)
        events.DDP_FORWARD.subscribe(Order.COLLECTIVES, self._prepare_forward)
        if groups.waits_at_a_future():
            events.DDP_INIT.subscribe(Order.COLLECTIVES, self._mark_gradients)

    def reset(self) -> None:
        self.is_aborted = False
        self._mark: Any = None
        self._unmarked = 0
        self.formed_at = time.time_ns()
        self.launches: collections.deque[Launch] = _log()
        self.replays: collections.deque[Replay] = _log()
        self._passes: collections.deque[tuple[range, Any]] = _log()
        """Time spans, each with an event after all the work that its collectives from C++ need."""
        self._gradients: collections.deque[tuple[int, Any]] = _log()
        self.shifts: collections.deque[tuple[int, dict[str, int] | None]] = _log()
        self.shifts.append((self.formed_at, {}))
        self._clocks: dict[int | Communicator, Clock] = {}
        self._works: weakref.WeakKeyDictionary[Any, Launch] = weakref.WeakKeyDictionary()

    def require_communicators(self) -> None:
        """Raises once an abort has begun, since the communicators are freed a moment later."""
        if self.is_aborted:
            raise dist.DistBackendError("the NCCL communicator was aborted")

    def _inside_nccl(self, call: Any, *args: Any, **kwargs: Any) -> Any:
        self.callers.append(None)
        try:
            return call(*args, **kwargs)
        finally:
            self.callers.pop()

    def launch(self, waits: list[Wait], call: Callable[[], Any], blocks: bool = False) -> Any:
        """Makes an NCCL call and notes it.

        `blocks` means that it returns only when its kernel ends.
        """
        if self.captured is not None:
            self.before_capturing()
        elif self._is_old or waits[0].counter[0] != "collectives":
            self._leave_room()
        launch = self._queue(waits)
        if self.needs_marks and self.captured is None:
            launch.ready = runtime.mark(torch, self.driver.device)
        (self.launches if self.captured is None else self.captured).append(launch)
        if blocks:
            self._await(launch)
        if self._lasting and threading.current_thread() is not threading.main_thread():
            call = functools.partial(_in_one_of, self._lasting, call)
        try:
            work = self._inside_nccl(call)
        finally:
            launch.returned_at = time.time_ns()
        if work is None:  # the kernel was queued on the current stream
            self._await(launch)
        else:
            self._works[work] = launch
        return work

    def _leave_room(self) -> None:
        """Waits for the GPU now and then, so that a full launch queue blocks no thread inside NCCL.

        For single sends and receives, and for everything before torch 2.8, only an abort that frees
        the communicator could get such a thread out.
        """
        self._unmarked += 1
        if self._unmarked >= _MARK_EVERY:
            earlier, self._mark = self._mark, runtime.mark(torch, self.driver.device)
            self._unmarked = 0
            if earlier:
                earlier.synchronize()
                self.require_communicators()

    @contextlib.contextmanager
    def replaying(self, firsts: list[Wait], steps: Callable[[], list[Launch]]) -> Iterator[None]:
        replay = Replay(self._queue(firsts), steps, torch.cuda.Event(), torch.cuda.Event())
        self._await(replay.launch)
        replay.start.record()
        yield
        replay.end.record()
        self.replays.append(replay)

    def shift(self, uncounted: dict[str, int] | None) -> None:
        """Notes how far ahead of ours the recorder's numbers now are.

        None means a capture begins.
        """
        self.shifts.append((time.time_ns(), uncounted))

    def wait_for(self, work: Any) -> None:
        if launch := self._works.get(work):
            self._await(launch)

    def _queue(self, waits: list[Wait]) -> Launch:
        launch = Launch(waits, time.time_ns(), counts=self.count_collectives())
        sources: list[int | Communicator] = [_stream_id(None), *launch.communicators]
        launch.after = _latest(self._clocks.get(source, {}) for source in sources)
        self._clocks.update(dict.fromkeys(launch.communicators, launch.clock))
        return launch

    def _await(self, launch: Launch) -> None:
        launch.awaited_at = min(launch.awaited_at, time.time_ns())
        self._advance(None, launch.clock)

    def _advance(self, stream: Any, clock: Clock) -> None:
        key = _stream_id(stream)
        self._clocks[key] = _latest((self._clocks.get(key, {}), clock))

    def _record_event(self, record: Any, event: Any, stream: Any = None) -> None:
        record(event, stream)
        # This is an attribute, since older torch frees an event without clearing its weak
        # references, and then crashes.
        event.nb_ddp_clock = self._clocks.get(_stream_id(stream), {})

    def _wait_for_event(self, wait: Any, event: Any, stream: Any = None) -> None:
        wait(event, stream)
        if clock := getattr(event, "nb_ddp_clock", None):
            self._advance(stream, clock)

    def _hand_to_future(self, get_future: Any, work: Any) -> Any:
        if launch := self._works.get(work):
            launch.is_from_cpp = True
        return get_future(work)

    def _backward(self, run: Any, losses: Any, *args: Any, **kwargs: Any) -> Any:
        """Notes the user's line for DDP's collectives, which autograd's own thread issues."""
        self.require_communicators()
        self._backwards.append((began := time.time_ns(), stacks.calling_line()))
        if not self.needs_marks or not autograd.may_use_tensors():
            return self._inside_nccl(run, losses, *args, **kwargs)

        def mark() -> None:
            event = runtime.mark(torch, self.driver.device)
            self._passes.append((range(began, time.time_ns()), event))

        with autograd.before_waiting_for_gradients(losses, mark):
            return self._inside_nccl(run, losses, *args, **kwargs)

    def _prepare_forward(self, call: Any, wrapper: Any, *args: Any, **kwargs: Any) -> Any:
        """Records an event before DDP's forward pass, which broadcasts the model's buffers."""
        if not (self.needs_marks and autograd.may_use_tensors()):
            return call(wrapper, *args, **kwargs)
        began, event = time.time_ns(), runtime.mark(torch, self.driver.device)
        try:
            return call(wrapper, *args, **kwargs)
        finally:
            self._passes.append((range(began, time.time_ns()), event))

    def _mark_gradients(self, init: Any, wrapper: Any, *args: Any, **kwargs: Any) -> None:
        """Records an event before each gradient, for releases whose stream waits for each bucket.

        There, an event at the end of the backward pass would come after the pass's all-reduces.
        """

        def mark() -> None:
            if self.needs_marks and autograd.may_use_tensors():
                self._gradients.append((time.time_ns(), runtime.mark(torch, self.driver.device)))

        init(wrapper, *args, **kwargs)
        autograd.before_each_gradient(wrapper, mark)

    def is_ready(self, launch: Launch) -> bool:
        """Whether the GPU is known to have computed all that the launch waits for."""
        event = launch.ready
        for span, end in () if event else self._passes.copy():
            if launch.issued_at in span:
                marks = reversed(self._gradients.copy())
                event = next((it for at, it in marks if span.start <= at <= launch.issued_at), end)
        return bool(event and event.query())

    def line_of_backward(self, time_ns: int) -> Frame | None:
        """The user's line of the last backward pass that had begun by `time_ns`."""
        earlier = (line for began, line in reversed(self._backwards.copy()) if began <= time_ns)
        return next(earlier, None)


def own_counter(wait: Wait) -> Counter:
    """This rank's own counter for the operation.

    `wait.counter` is the peers' counter, which for a send is their count of receives.
    """
    if wait.counter[0] == "collectives":
        return wait.counter
    return wait.operation.name, *wait.counter[1:3], wait.peers[0]


def _in_one_of(threads: ThreadPoolExecutor, call: Callable[[], Any]) -> Any:
    stream = torch.cuda.current_stream()

    def on_that_stream() -> Any:
        torch.cuda.set_stream(stream)
        return call()

    return threads.submit(on_that_stream).result()


def _communicator(wait: Wait) -> Communicator:
    """torch gives sends and receives outside a batch a communicator for each pair."""
    _, group, *rest = wait.counter
    return (group, *wait.peers) if rest and rest[0] == "single" else (group,)


def _latest(clocks: Iterable[Clock]) -> Clock:
    merged: Clock = {}
    for clock in clocks:
        for communicator, at in clock.items():
            if at > merged.get(communicator, 0):
                merged[communicator] = at
    return merged


def _stream_id(stream: Any) -> int:
    return int((torch.accelerator.current_stream() if stream is None else stream).stream_id)


def _log() -> collections.deque[Any]:
    return collections.deque(maxlen=RECORDS_ON_GPUS)
