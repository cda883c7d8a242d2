"""Python stacks as the user should see them."""

import _thread
import linecache
import signal
import sys
import threading
import time
from collections.abc import Iterable, Iterator
from types import FrameType, TracebackType
from typing import Any

from nb_ddp.base import collector
from nb_ddp.base.sources import OWN_FOLDER, is_users_file
from nb_ddp.model.traffic import Frame, Stack

_LOOK_MAY_TAKE = 1.0
_TRACER = "fx/experimental/proxy_tensor.py"
_borrowed: list[FrameType] = []
_returned: dict[int, set[FrameType]] = {}
_giving_back = threading.Lock()
_PULSE = signal.SIGIO  # this must differ from the signal that makes a rank write its stack
_release = _returned.pop
"""The signal's handler. It is C code, which `torch.compile` does not trace."""


def tops() -> dict[int, FrameType]:
    """Each thread's innermost frame.

    The calling thread is included, so keeping the result in a local variable makes a reference
    cycle.
    """
    return collector.without(_borrow_frames)


def _borrow_frames() -> dict[int, FrameType]:
    return _borrowing(sys._current_frames())


def _borrowing(frames: dict[int, FrameType]) -> dict[int, FrameType]:
    if (main := threading.main_thread().ident or 0) != threading.get_ident():
        frames[main] = _outside_tracing(frames[main])
        _borrowed.append(frames[main])
    return frames


def _outside_tracing(top: FrameType) -> FrameType:
    """Skips the frames inside torch's FX tracer.

    Holding such a frame keeps its tensors alive. torch then copies them, and the trace loses track
    of them.
    """
    frame: FrameType | None = top
    while frame is not None:
        top, frame = frame if frame.f_code.co_filename.endswith(_TRACER) else top, frame.f_back
    return top


def accept_frames() -> None:
    """Call this from the main thread, which will free the frames that `give_back` is given."""
    signal.signal(_PULSE, _release)


def give_back() -> None:
    """Call this after a side thread has looked at the main thread's frames.

    A frame that has returned meanwhile would free its variables in the side thread, where some of
    torch's objects crash. So the main thread releases the frames, as soon as it runs any Python.
    A pending call would not do: Python 3.11 spins for ever if one arrives while another is traced.
    """
    with _giving_back:
        while _borrowed:
            # No variable may hold a frame here, since the main thread can release them at any time.
            _returned[_PULSE] = {_borrowed.pop(), *_returned.get(_PULSE, ())}
        if _returned and signal.getsignal(_PULSE) is _release:
            _thread.interrupt_main(_PULSE)  # this only simulates it, so no system call notices
        else:
            _returned.clear()


def has_run_no_python() -> bool:
    """Whether the main thread has been inside one call since its frames were last given back."""
    return _PULSE in _returned or signal.getsignal(_PULSE) is not _release


def await_giving_back() -> None:
    """Waits until no side thread holds the main thread's frames.

    The main thread calls this where it matters that a frame's variables are freed on return.
    """
    deadline = time.monotonic() + _LOOK_MAY_TAKE
    while (_borrowed or _giving_back.locked()) and time.monotonic() < deadline:
        time.sleep(0.0005)


def of_main_thread() -> FrameType:
    return tops()[threading.main_thread().ident or 0]


def variables(frame: FrameType) -> dict[str, Any]:
    found: dict[str, Any] = collector.without(getattr, frame, "f_locals")
    return found


def locals_of(frame: Any) -> dict[str, Any]:
    """A copy of the frame's local variables.

    Before Python 3.13, the frame would keep a copy too, and with it a whole batch's graph.
    """
    found = frame.f_locals
    copied = dict(found)
    if sys.version_info < (3, 13) and frame.f_code.co_flags & 1 and frame.f_trace is None:
        found.clear()
    return copied


def outward(frame: FrameType | None) -> Iterator[FrameType]:
    while frame is not None:
        yield frame
        frame = collector.without(getattr, frame, "f_back")


def of_frame(frame: FrameType | None) -> Stack:
    return _visible(reversed([(each, each.f_lineno) for each in outward(frame)]))


def of_traceback(traceback: TracebackType | None) -> Stack:
    frames = []
    while traceback is not None:
        frames.append((traceback.tb_frame, traceback.tb_lineno))
        traceback = traceback.tb_next
    return _visible(frames)


def _describe(frame: FrameType, line: int) -> Frame:
    file = frame.f_code.co_filename
    return Frame(file, line, frame.f_code.co_name, linecache.getline(file, line))


def _visible(frames: Iterable[tuple[FrameType, int]]) -> Stack:
    stack = [_describe(frame, line or 0) for frame, line in frames]
    start = next((i for i, frame in enumerate(stack) if is_users_file(frame.file)), 0)
    return [
        frame
        for frame in stack[start:]
        if not frame.file.startswith((OWN_FOLDER, "<frozen runpy>", "<nb_ddp"))
    ]


def calling_line() -> Frame | None:
    """The innermost line of the user's that led here."""
    for frame in outward(sys._getframe(1)):
        if is_users_file(frame.f_code.co_filename):
            return _describe(frame, frame.f_lineno or 0)
    return None
