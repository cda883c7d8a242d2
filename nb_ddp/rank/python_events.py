"""The rank's one audit hook.

Python calls the hook for every `id()`, and so for every hash of a tensor. A plain function adds 0.1
µs to each call, and a bound method would add five times that.
"""

import contextlib
import sys
from collections.abc import Callable, Collection, Iterator
from typing import Any

Listener = Callable[[str, tuple[Any, ...]], None]
_listeners: dict[str, list[Listener]] = {}


def listen(events: Collection[str], listener: Listener) -> None:
    if not _listeners:
        sys.addaudithook(_hear)
    for each in events:
        _listeners[each] = [*_listeners.get(each, ()), listener]


@contextlib.contextmanager
def listening(events: Collection[str], listener: Listener) -> Iterator[None]:
    listen(events, listener)
    try:
        yield
    finally:
        for each in events:
            _listeners[each] = [it for it in _listeners[each] if it != listener]


def _hear(event: str, arguments: tuple[Any, ...]) -> None:
    if event in _listeners:
        for listener in _listeners[event]:
            listener(event, arguments)
