"""Knows which of the cell's threads write of the steps after a checkpoint."""

import os
import threading
import time
import weakref

from nb_ddp.base import threads
from nb_ddp.compat.idle_threads import is_idle


class Writers:
    def __init__(self) -> None:
        self._process, self._cells = os.getpid(), threading.current_thread()
        self._others: weakref.WeakKeyDictionary[threading.Thread, None]
        self._others = weakref.WeakKeyDictionary()
        self._behind: list[threading.Thread] = []

    def is_cells_thread(self) -> bool:
        return threading.current_thread() is self._cells and os.getpid() == self._process

    def is_users(self) -> bool:
        """For a thread that is about to change a file."""
        own = threading.current_thread()
        if is_users := os.getpid() == self._process and not own.name.startswith(threads.PREFIX):
            self._others[own] = None
        return is_users

    def is_in_step(self) -> bool:
        """A thread that was busy at the checkpoint may still write of an earlier step."""
        own = threading.current_thread()
        is_flushed = type(own).__module__.startswith("tensorboard.")
        return self.is_users() and (is_flushed or own not in self._behind)

    def catch_up(self, seconds: float) -> None:
        """In the cell's thread. It waits only for those that are known to write."""
        due, others = time.monotonic() + seconds, set(threading.enumerate()) - {self._cells}
        for each in (it for it in others if it in self._others):
            while not is_idle(each) and time.monotonic() < due:
                time.sleep(0.001)
        self._behind = [it for it in others if not is_idle(it)]
