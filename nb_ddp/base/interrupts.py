"""Keeps a KeyboardInterrupt from being raised in the middle of work that must complete.

A command runs inside `guarded`, where an interrupt is only recorded. It takes effect where the
command waits: at a `check`, inside `abortable`, or through the handler given to `diverted`.
"""

import _thread
import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from nb_ddp.errors import without_frames

_CHECK_MAY_TAKE = 0.3
_holding: list[bool] = []
_noted: list[None] = []


def _note(*_: object) -> None:
    _noted.append(None)


def _is_main() -> bool:
    return threading.current_thread() is threading.main_thread()


def take() -> bool:
    """Returns whether an interrupt has been recorded. If so, the caller must act on it."""
    if is_noted := bool(_noted) and _is_main():
        _noted.pop()
    return is_noted


def check() -> None:
    if take():
        _noted.clear()
        raise KeyboardInterrupt


@contextmanager
def guarded() -> Iterator[None]:
    """Records interrupts in the block instead of raising them. Also works as a decorator."""
    if not _is_main() or (previous := signal.getsignal(signal.SIGINT)) is _note:
        yield
        return
    _noted.clear()
    signal.signal(signal.SIGINT, _note)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, previous)
        is_noted = take()
        _noted.clear()
    if is_noted and previous is signal.default_int_handler:
        raise without_frames(
            KeyboardInterrupt("the interrupt came after the command had finished.")
        )
    if is_noted:
        signal.raise_signal(signal.SIGINT)


class abortable:
    """Lets an interrupt stop long work: if no `check` comes soon, it is raised wherever it is."""

    def __enter__(self) -> None:
        self._previous: Any = None
        if _is_main() and signal.getsignal(signal.SIGINT) is _note:
            check()
            self._previous = signal.signal(signal.SIGINT, self._hear)

    def _hear(self, *_: object) -> None:
        if _noted:
            self._end()
            check()
        _note()
        _thread.start_new_thread(self._insist, ())

    def _insist(self) -> None:
        time.sleep(_CHECK_MAY_TAKE)
        if self._previous and _noted:
            signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGINT)

    def _end(self) -> None:
        if previous := self._previous:
            self._previous = None
            signal.signal(signal.SIGINT, previous)

    def __exit__(self, *_: object) -> None:
        self._end()


@contextmanager
def diverted(to: Callable[[], None]) -> Iterator[None]:
    if not _is_main():
        yield
        return
    previous = signal.signal(signal.SIGINT, lambda *_: to())
    try:
        while take():
            to()
        yield
    finally:
        if _is_main():  # another thread may finish a run that has gone to the background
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
    """Like `postponed`, but at the block's end it passes interrupts to the outer handler."""
    arrived: list[None] = []
    with diverted(lambda: arrived.append(None)):
        yield
    for _ in arrived:
        signal.raise_signal(signal.SIGINT)


@contextmanager
def held_back() -> Iterator[None]:
    """A cheaper `delayed` that keeps the current SIGINT handler, which must call `hold`."""
    is_main = threading.current_thread() is threading.main_thread()
    _holding.extend([False] * is_main)
    try:
        yield
    finally:
        if is_main and _holding.pop():
            signal.raise_signal(signal.SIGINT)


def hold() -> bool:
    """Inside `held_back`, defers the interrupt to the block's end and returns True."""
    if _holding:
        _holding[-1] = True
    return bool(_holding)


def before_the_cell() -> KeyboardInterrupt:
    return without_frames(KeyboardInterrupt("stopped before the cell began."))
