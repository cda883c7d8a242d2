"""Pauses the garbage collector where it is unsafe, or slow (as when many objects are created)."""

import gc
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TypeVar

T = TypeVar("T")


@contextmanager
def paused() -> Iterator[None]:
    # Disable it only if it is on, or another thread's pause could be made to last for ever.
    if was_enabled := gc.isenabled():
        gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def without(read: Callable[..., T], *arguments: object) -> T:
    """Calls `read` with the garbage collector off. Use it to inspect another thread's frames.

    In Python 3.11, a collection during the inspection lets that thread run on and free the frame,
    which crashes the process. This runs once per frame, so it avoids the cost of `paused`.
    """
    if not gc.isenabled():
        return read(*arguments)
    gc.disable()
    try:
        return read(*arguments)
    finally:
        gc.enable()
