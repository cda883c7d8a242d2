"""Tells from a thread's stack that it has done all the work that it was given."""

import queue
import sys
import threading
from concurrent.futures import thread as executors


def is_idle(thread: threading.Thread) -> bool:
    """True if it has ended, or waits for an empty queue or for its executor's next task."""
    if (frame := sys._current_frames().get(thread.ident or 0)) is None or not thread.is_alive():
        return True
    if frame.f_code.co_filename == executors.__file__:
        own = frame.f_locals
        return "work_queue" in own and own.get("work_item") is None and own["work_queue"].empty()
    caller = frame.f_back if frame.f_code is threading.Condition.wait.__code__ else None
    is_getting = caller and caller.f_code is queue.Queue.get.__code__
    return bool(caller and is_getting and caller.f_locals["self"].empty())
