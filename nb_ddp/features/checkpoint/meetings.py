"""Lets the ranks' threads tell each other small things at the store, with no collective."""

import datetime
import json
import time
from collections.abc import Callable
from typing import Any

import torch.distributed as dist

from nb_ddp.features.checkpoint import messages, place

_VOTE_MAY_TAKE = 2.0
"""A rank that has finished its cell does not vote."""


class Meetings:
    def __init__(self, order: messages.Order, ranks: tuple[int, ...], pause: Callable[[], None]):
        self._prefix, self._ranks, self._pause = f"nb_ddp/{order.attempt}", ranks, pause
        self._rank, self._store = place.RANK, None

    @property
    def store(self) -> Any:
        if self._store is None:
            client = dist.TCPStore(*place.STORE, timeout=datetime.timedelta(seconds=60))
            self._store = dist.PrefixStore(self._prefix, client)  # type: ignore[assignment]
        return self._store

    def close(self) -> None:
        self._store = None

    def post(self, key: str, value: Any) -> None:
        self.store.set(key, json.dumps(value))

    def look(self, key: str) -> Any:
        return json.loads(self.store.get(key)) if self.store.check([key]) else None

    def share(self, topic: str, value: Any) -> list[Any]:
        keys = [f"{topic}/{each}" for each in self._ranks]
        self.post(f"{topic}/{self._rank}", value)
        while not self.store.check(keys):
            self._pause()
        return [json.loads(self.store.get(each)) for each in keys]

    def vote(self, topic: str, objection: str) -> str:
        """Returns an objection, if any, and the same on all ranks. Silence counts as "late"."""
        keys, due = [f"{topic}/{each}" for each in self._ranks], time.monotonic() + _VOTE_MAY_TAKE
        self.post(f"{topic}/{self._rank}", objection)
        while not (is_complete := self.store.check(keys)) and time.monotonic() < due:
            self._pause()
        found = max(map(self.look, keys)) if is_complete else "late"
        return str(json.loads(self.store.compare_set(topic, "", json.dumps(found))))
