"""The rank's one audit hook.

Python calls the hook for every `id()`, and so for every hash of a tensor. A plain function adds 0.1
µs to each call, and a bound method would add five times that.
"""

import sys
from collections.abc import Callable, Iterable
from typing import Any

Listener = Callable[[str, tuple[Any, ...]], None]
_listeners: dict[str, Listener] = {}


def listen(events: Iterable[str], listener: Listener) -> None:
    """Each event has only one listener, so a later one replaces an earlier one."""
    if not _listeners:
        sys.addaudithook(_hear)
    _listeners.update(dict.fromkeys(events, listener))


def _hear(event: str, arguments: tuple[Any, ...]) -> None:
    if event in _listeners:
        _listeners[event](event, arguments)
