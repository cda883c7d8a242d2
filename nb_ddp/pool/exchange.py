"""Sends a run's requests to the ranks. Each wait redraws, and handles deaths and interrupts."""

import contextlib
import itertools
import math
import queue
import time
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import TypeVar

from nb_ddp.base.channel import Delivery
from nb_ddp.base.interrupts import diverted
from nb_ddp.model import protocol
from nb_ddp.output.record import RunRecord
from nb_ddp.pool.pool import Event, Pool

REDRAW_EVERY = 0.1
_Reply = TypeVar("_Reply")
_ids = itertools.count(time.monotonic_ns())  # a keeper's ids must differ from the kernel's
_IN_PASSING = 2.0
_SENDING = "is sending its results; interrupt again to kill it"


def ask_in_passing(pool: Pool, message: protocol.Message) -> Iterator[protocol.Message]:
    """Asks the ranks between runs, and yields the replies that come soon, in rank order.

    The next run drops any reply that comes later.
    """
    message.request_id, deadline = next(_ids), time.monotonic() + _IN_PASSING
    pool.launcher.tell(set(ranks := pool.living), message, ())
    replies: dict[int, protocol.Message] = {}
    for rank in ranks:
        while rank not in replies and (left := deadline - time.monotonic()) > 0:
            with contextlib.suppress(queue.Empty):
                if event := pool.events.get(timeout=left):
                    event[1].close()
                    if event[1].message.request_id == message.request_id:
                        replies[event[0]] = event[1].message
        if rank in replies:
            yield replies[rank]


class Exchange:
    def __init__(
        self,
        pool: Pool,
        record: RunRecord,
        redraw: Callable[[], None],
        kill_after: float,
        is_aside: bool = False,
    ) -> None:
        """Set `is_aside` if another exchange may be running a cell at the same time."""
        self._is_aside = is_aside
        self.pool = pool
        self.record = record
        self.kill_after = kill_after
        self.interrupts = 0
        self.redraw = redraw
        self.before_request: Callable[[protocol.Message], None] = lambda message: None
        self._drawn_at = time.monotonic()
        self._latest_id = 0
        self._awaited: dict[int, int] = {}
        """The id of each rank's latest request."""
        record.pool, record.ranks = str(pool.layout), pool.statuses

    @property
    def _events(self) -> "queue.SimpleQueue[Event]":
        return self.pool.side_events if self._is_aside else self.pool.events

    def counting_interrupts(self) -> AbstractContextManager[None]:
        """Inside this context, an interrupt is counted in `interrupts` and raises nothing."""
        return diverted(self.interrupt)

    def interrupt(self) -> None:
        self.interrupts += 1
        self.pool.events.put(None)

    def redraw_if_due(self) -> None:
        if time.monotonic() - self._drawn_at >= REDRAW_EVERY:
            for rank, holdup in self.pool.launcher.holdups().items():
                self.pool.statuses[rank].detail = holdup
            if not self._is_aside:
                self.pool.pass_notices(self.record)
            self.redraw()
            self._drawn_at = time.monotonic()

    def request(
        self, ranks: Collection[int], message: protocol.Message, descriptors: Sequence[int] = ()
    ) -> None:
        """Sends a request. From now on, these ranks' replies to earlier requests are dropped."""
        self.before_request(message)
        message.request_id = self._latest_id = -next(_ids) if self._is_aside else next(_ids)
        self._awaited |= dict.fromkeys(ranks, message.request_id)
        self.pool.launcher.tell(set(ranks), message, descriptors)

    def order(self, ranks: Iterable[int], message: protocol.Message) -> None:
        """Sends a message to the ranks' listener threads, under the id of the latest request."""
        message.request_id = self._latest_id
        self.pool.launcher.tell(set(ranks), message, ())

    def next_event(self, within: float = REDRAW_EVERY) -> Event:
        self.redraw_if_due()
        try:
            event = self._events.get(timeout=max(0, min(within, REDRAW_EVERY)))
        except queue.Empty:
            return None
        if event is None or event[1].message.request_id == self._awaited.get(event[0]):
            return event
        rank, stale = event
        stale.close()
        if isinstance(stale.message, protocol.Trouble):
            self.pool.notify(f"An earlier request failed on rank {rank}: {stale.message.text}")
        return None

    def ask(
        self, ranks: Collection[int], message: protocol.Message, kind: type[_Reply]
    ) -> dict[int, _Reply]:
        """Sends a request, and returns the replies of type `kind`, which must carry no buffers."""
        self.request(ranks, message)
        replies = sorted(self.replies(ranks).items())
        return {rank: it.message for rank, it in replies if isinstance(it.message, kind)}

    def replies(
        self,
        ranks: Iterable[int],
        deadline: float | None = None,
        together: bool = False,
        has_results: bool = False,
    ) -> dict[int, Delivery]:
        """Waits for one reply from each rank that survives. The caller must close the replies.

        With `together`, the ranks need each other for the request, so a failure on one aborts the
        others. With `has_results`, killing a rank would lose results, so it takes two interrupts.
        """
        pool, waiting = self.pool, set(ranks)
        replies: dict[int, Delivery] = {}
        interrupts, began = self.interrupts, time.monotonic()
        has_failed = False
        while waiting:
            if event := self.next_event():
                rank, delivery = event
                if rank in waiting:
                    replies[rank] = delivery
                    waiting.remove(rank)
                    has_failed |= isinstance(delivery.message, protocol.Trouble)
                else:
                    delivery.close()
                continue
            deaths = pool.deaths
            if self._events.empty():  # read a dead rank's last messages before giving up on it
                waiting -= deaths.keys()
            now = time.monotonic()
            if together and (has_failed or pool.damage):
                together = False
                self.order(waiting, protocol.Abort())
                deadline = min(deadline or math.inf, now + self.kill_after)
            if self.interrupts > interrupts + has_results:
                interrupts = self.interrupts
                limit = now + (self.kill_after if interrupts == 1 else 0)
                deadline = min(deadline or limit, limit)
            for rank in waiting:
                if deadline is not None and now >= deadline:
                    pool.launcher.kill(rank)
                elif now - began > 2:
                    is_kept = has_results and self.interrupts > interrupts
                    pool.statuses[rank].detail = _SENDING if is_kept else "no answer yet"
        for rank in pool.living:
            pool.statuses[rank].detail = ""
        return replies
