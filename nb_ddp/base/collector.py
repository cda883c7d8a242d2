"""Pauses the garbage collector where it is unsafe, or slow (as when many objects are created)."""

import functools
import gc
import operator
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TypeVar

from nb_ddp.base import threads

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


_spared: set[bool] = set()
"""No lock guards it, since a collection can start while its own thread holds one."""


class _Phases(threading.local):
    """The collector reads `start` and `stop`, which call what the collecting thread has set."""

    start = property(operator.methodcaller("on_start"))
    stop = property(operator.methodcaller("on_stop"))
    flags: int | None = None

    def on_start(self) -> None:
        ours = (it.ident for it in threading.enumerate() if it.name.startswith(threads.PREFIX))
        if threading.get_ident() in ours and not gc.get_debug() & gc.DEBUG_SAVEALL:
            self.flags, self.kept = gc.get_debug(), len(gc.garbage)
            gc.set_debug(self.flags | gc.DEBUG_SAVEALL)

    def on_stop(self) -> None:
        if self.flags is not None:
            gc.set_debug(self.flags)
            self.flags = None
            if len(gc.garbage) > self.kept:
                _spared.add(True)
            del gc.garbage[self.kept :]  # its cycles keep it alive


def free_nothing_in_our_threads() -> None:
    """A collection that starts in one of our side threads leaves its garbage for a later one.

    Call this from the main thread. No Python runs for it there, which could swallow an interrupt.
    """
    phases = _Phases()
    vars(phases).update(on_start=int, on_stop=int)
    gc.callbacks.append(functools.partial(getattr, phases))


def free_spared_garbage() -> None:
    """Call this from the main thread. Such garbage has aged, so Python would keep it for long."""
    if _spared:
        _spared.clear()
        gc.collect()
