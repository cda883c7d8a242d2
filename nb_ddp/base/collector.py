"""Pauses the garbage collector where it is slow, as among many new objects, or unsafe."""

import gc
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TypeVar

T = TypeVar("T")


@contextmanager
def paused() -> Iterator[None]:
    if was_enabled := gc.isenabled():  # or another thread's pause could be made to last for ever
        gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def without(read: Callable[..., T], *arguments: object) -> T:
    """For a look at another thread's frames. In Python 3.11, a collection in the middle of one
    lets that thread run on and free the frame, and the process crashes. It is called for each
    frame of a stack, so it does without the generator of `paused`."""
    if not gc.isenabled():
        return read(*arguments)
    gc.disable()
    try:
        return read(*arguments)
    finally:
        gc.enable()
