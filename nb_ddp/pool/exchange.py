"""Waiting for ranks. Every wait here redraws the view, and ends on a death or an interrupt."""

import math
import queue
import time
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager

from nb_ddp import protocol
from nb_ddp.channel import Delivery
from nb_ddp.pool.interrupts import diverted
from nb_ddp.pool.pool import Event, Pool

REDRAW_EVERY = 0.1


class Exchange:
    def __init__(self, pool: Pool, redraw: Callable[[], None], kill_after: float) -> None:
        self.pool = pool
        self.kill_after = kill_after
        self.interrupts = 0
        self._redraw = redraw
        self._drawn_at = time.monotonic()

    def counting_interrupts(self) -> AbstractContextManager[None]:
        """Inside this, an interrupt is a number to act on and no exception."""
        return diverted(self._on_interrupt)

    def _on_interrupt(self) -> None:
        self.interrupts += 1
        self.pool.events.put(None)

    def redraw_if_due(self) -> None:
        if time.monotonic() - self._drawn_at >= REDRAW_EVERY:
            for rank, holdup in self.pool.crew.holdups().items():
                self.pool.statuses[rank].detail = holdup
            self._redraw()
            self._drawn_at = time.monotonic()

    def next_event(self, within: float = REDRAW_EVERY) -> Event:
        self.redraw_if_due()
        try:
            return self.pool.events.get(timeout=max(0, min(within, REDRAW_EVERY)))
        except queue.Empty:
            return None

    def send(self, ranks: Iterable[int], message: object, descriptors: Sequence[int] = ()) -> None:
        self.pool.crew.tell(set(ranks), message, descriptors)

    def replies(
        self, ranks: Iterable[int], deadline: float | None = None, together: bool = False
    ) -> dict[int, Delivery]:
        """One reply from each rank that survives. The caller closes them.

        `together`: the ranks need each other for this, so one's trouble aborts the others.
        """
        pool, waiting = self.pool, set(ranks)
        replies: dict[int, Delivery] = {}
        interrupts, began = self.interrupts, time.monotonic()
        has_failed = False
        while waiting:
            if event := self.next_event():
                rank, delivery = event
                if isinstance(delivery.message, protocol.ASIDES) or rank not in waiting:
                    delivery.close()
                    continue
                replies[rank] = delivery
                waiting.remove(rank)
                has_failed |= isinstance(delivery.message, protocol.Trouble)
                continue
            deaths = pool.deaths
            if pool.events.empty():  # a dead rank's last words come before its death
                waiting -= deaths.keys()
            now = time.monotonic()
            if together and (has_failed or pool.damage):
                together = False
                self.send(waiting, protocol.Abort())
                deadline = min(deadline or math.inf, now + self.kill_after)
            if self.interrupts > interrupts:
                interrupts = self.interrupts
                limit = now + (self.kill_after if interrupts == 1 else 0)
                deadline = min(deadline or limit, limit)
            for rank in waiting:
                if deadline is not None and now >= deadline:
                    pool.crew.kill(rank)
                elif now - began > 2:
                    pool.statuses[rank].detail = "no answer yet"
        for rank in pool.living:
            pool.statuses[rank].detail = ""
        return replies
