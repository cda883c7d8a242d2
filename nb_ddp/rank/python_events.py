"""The rank's one audit hook.

Python calls it for every `id()`, and so for every hash of a tensor. As a plain function it adds
0.1 µs to each. A bound method adds five times that.
"""

import sys
from collections.abc import Callable, Iterable
from typing import Any

Listener = Callable[[str, tuple[Any, ...]], None]
_listeners: dict[str, Listener] = {}


def listen(events: Iterable[str], listener: Listener) -> None:
    """An event has one listener."""
    if not _listeners:
        sys.addaudithook(_hear)
    _listeners.update(dict.fromkeys(events, listener))


def _hear(event: str, arguments: tuple[Any, ...]) -> None:
    if event in _listeners:
        _listeners[event](event, arguments)
