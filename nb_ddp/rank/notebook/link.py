"""The connection through which the user's code sends the notebook requests and logged numbers."""

import contextlib
import itertools
import operator
import os
import queue
import threading
from collections import deque
from collections.abc import Iterator, Mapping
from typing import Any

from nb_ddp.base.channel import Channel
from nb_ddp.model import protocol


class Link:
    def __init__(self, channel: Channel) -> None:
        self.pid = os.getpid()
        self._channel = channel
        self._tickets = itertools.count()
        self._waiting: dict[int, tuple[object, queue.SimpleQueue[protocol.Answer]]] = {}
        self._item: int | None = None
        self._points: deque[tuple[str, int, float]] = deque()
        self._next_step: dict[str, int] = {}
        self._sending = threading.Lock()
        self.points: list[tuple[str, int, float]] | None = None
        """All that the cell has logged, if a checkpoint may want it."""
        self._is_sending = True

    def ask(
        self, content: str | protocol.Display | protocol.Clear, is_secret: bool = False
    ) -> str | None:
        return self._await(protocol.Question(next(self._tickets), content, is_secret)).text

    def request(self, feature: str, content: Any) -> Any:
        """Returns the answer of that feature's part in the kernel."""
        return self._await(protocol.FeatureRequest(next(self._tickets), feature, content)).content

    def tell(self, feature: str, content: Any) -> None:
        self._channel.send(protocol.FeatureRequest(None, feature, content))

    def _await(self, request: protocol.Question | protocol.FeatureRequest) -> protocol.Answer:
        assert request.ticket is not None
        answers: queue.SimpleQueue[protocol.Answer] = queue.SimpleQueue()
        self._waiting[request.ticket] = request, answers
        try:
            self._channel.send(request)
            return answers.get()
        finally:
            del self._waiting[request.ticket]

    def log_for_item(self, item: int | None) -> None:
        """Attributes whatever is logged from now on to that item of a map."""
        if self._next_step:
            self.end_cell()
        self._item = item

    def deliver(self, answer: protocol.Answer) -> None:
        if waiting := self._waiting.get(answer.ticket):
            waiting[1].put(answer)

    def ask_again(self) -> None:
        for request, _ in list(self._waiting.values()):
            self._channel.send(request)

    def add_point(self, name: str, step: int | None, value: float) -> None:
        step = self._next_step.get(name, 0) if step is None else step
        self._next_step[name] = step + 1
        if self._is_sending:
            self._points.append(point := (name, step, value))
            if self.points is not None:
                self.points.append(point)

    @contextlib.contextmanager
    def keeping_points(self, is_resumed: bool) -> Iterator[None]:
        """A resumed cell logs nothing until `go_on_from`."""
        try:
            self.points, self._is_sending = [], not is_resumed
            yield
        finally:
            self.points, self._is_sending = None, True

    def go_on_from(self, points: list[tuple[str, int, float]]) -> None:
        self._next_step, self._is_sending = {}, True
        for each in points:
            self.add_point(*each)

    def send_points(self) -> None:
        """Sends the logged points. They go with the answers to probes, so logging costs no I/O."""
        with self._sending:
            if points := [self._points.popleft() for _ in range(len(self._points))]:
                self._channel.send(protocol.Logged(points, self._item))

    def end_cell(self) -> None:
        self.send_points()
        self._next_step.clear()


_link: Link | None = None


def connect(channel: Channel) -> Link:
    global _link
    _link = Link(channel)
    return _link


def current() -> Link | None:
    """The rank's link, or None in a child process of the rank, such as a DataLoader's worker."""
    return _link if _link and _link.pid == os.getpid() else None


def log(step: Any, values: Mapping[str, Any]) -> None:
    if (link := current()) is None:
        return
    if "rank" in values:
        raise TypeError("nb_ddp.log records the rank itself. Choose another name than `rank`.")
    is_whole = hasattr(step, "__index__") and abs(step := operator.index(step)) < 1 << 62
    if step is not None and not is_whole:
        raise TypeError(f"nb_ddp.log takes a whole number as `step`, not {step!r:.40}.")
    for name, value in values.items():
        try:
            number = float(value.item() if hasattr(value, "item") else value)
        except (TypeError, ValueError, RuntimeError) as error:
            raise TypeError(f"nb_ddp.log takes one number as `{name}`: {error}") from None
        link.add_point(name, step, number)
