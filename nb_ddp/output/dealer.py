"""Hands the items of a map to whichever rank is free, and keeps the results, all as bytes."""

import threading
import time
from collections import deque
from collections.abc import Callable

from nb_ddp.model import protocol

_MOST_BYTES_IN_A_HAND = 4 << 20


class Dealer:
    def __init__(self, items: list[bytes], results: dict[int, bytes], ranks: int) -> None:
        self.items, self.results, self._ranks = items, results, ranks
        self.hands: dict[int, list[int]] = {}
        """The items that each rank has, and has not finished."""
        self._left = deque(index for index in range(len(items)) if index not in results)
        self._done_before = len(results)
        self._began = self._latest = 0.0
        self._lock = threading.Lock()

    def take(self, rank: int, message: protocol.Wants, reply: Callable[[object], None]) -> None:
        with self._lock:
            self._latest = time.monotonic()
            self._began = self._began or self._latest
            self.results |= message.results
            unfinished = [each for each in self.hands.pop(rank, ()) if each not in self.results]
            if not message.count:
                self.hands[rank] = unfinished[:1]
                return
            self._left.extendleft(reversed(unfinished))
            count = min(message.count, 1 + len(self._left) // (4 * self._ranks))
            hand, size = dict[int, bytes](), 0
            while self._left and len(hand) < count and size < _MOST_BYTES_IN_A_HAND:
                index = self._left.popleft()
                hand[index] = self.items[index]
                size += len(hand[index])
            self.hands[rank] = list(hand)
        reply(protocol.Answer(message.ticket, None, hand))

    @property
    def progress(self) -> float:
        return len(self.results) / max(1, len(self.items))

    def __str__(self) -> str:
        words = f"{len(self.results):,} of {len(self.items):,} items"
        if (done := len(self.results) - self._done_before) and self._latest > self._began:
            rate = done / (self._latest - self._began)
            words += f", {rate:,.1f} items/s" if rate >= 1 else f", {1 / rate:,.1f} s each"
        return words
