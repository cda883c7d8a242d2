"""Pauses the garbage collector while many lasting objects are made, where it takes much time."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def paused() -> Iterator[None]:
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def promote_all() -> None:
    """Count every object as old, without looking at any."""
    gc.freeze()
    gc.unfreeze()
