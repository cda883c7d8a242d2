"""Keeps an interrupt from landing in the middle of a step that must be whole."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from nb_ddp.errors import without_frames


@contextmanager
def diverted(to: Callable[[], None]) -> Iterator[None]:
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    previous = signal.signal(signal.SIGINT, lambda *_: to())
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, previous)


@contextmanager
def postponed() -> Iterator[None]:
    arrived: list[None] = []
    with diverted(lambda: arrived.append(None)):
        yield
    if arrived:
        raise before_the_cell()


@contextmanager
def delayed() -> Iterator[None]:
    """Unlike `postponed`, this leaves it to the handler outside what an interrupt means."""
    arrived: list[None] = []
    with diverted(lambda: arrived.append(None)):
        yield
    for _ in arrived:
        signal.raise_signal(signal.SIGINT)


def before_the_cell() -> KeyboardInterrupt:
    return without_frames(KeyboardInterrupt("stopped before the cell began."))
