"""One rank's process, as seen from its own machine."""

import contextlib
import io
import os
import pickle
import signal
import threading
import time
from collections.abc import Callable
from pathlib import Path

import psutil

from nb_ddp.base import system, workspace
from nb_ddp.base.channel import Channel
from nb_ddp.base.readers import Readers
from nb_ddp.diagnose.cause import Death
from nb_ddp.model import lines
from nb_ddp.model.protocol import Hello
from nb_ddp.model.traffic import Operation, Stack

_READ = 1 << 16
_STACK_MAY_TAKE = 0.5


class RankProcess:
    def __init__(self, hello: Hello, channel: Channel, output: "OutputPipe", folder: Path) -> None:
        self.rank, self.pid = hello.rank, hello.pid
        self.channel, self.output = channel, output
        self.exit_status: int | None = None
        self.has_exited = threading.Event()
        self._folder = folder
        self._is_killed = False
        self._process = system.process(hello.pid)

    def signal(self, number: int) -> None:
        if self._process:
            with contextlib.suppress(psutil.Error):
                self._process.send_signal(number)

    def signal_children(self, number: int) -> None:
        with contextlib.suppress(psutil.Error):
            for child in self._process.children(recursive=True) if self._process else ():
                with contextlib.suppress(psutil.Error):
                    child.send_signal(number)

    def kill(self) -> None:
        """Lets the rank dump its stack, and then kills it. The reaper ends its children."""
        if not self._is_killed:
            self._is_killed = True
            self.signal(workspace.STACK_SIGNAL)
            end = time.monotonic() + _STACK_MAY_TAKE
            while self._written_stack() is None and self._can_run() and time.monotonic() < end:
                time.sleep(0.005)
            self.signal(signal.SIGKILL)

    def _can_run(self) -> bool:
        with contextlib.suppress(psutil.Error):
            if self._process:
                return self._process.status() in (psutil.STATUS_RUNNING, psutil.STATUS_SLEEPING)
        return False

    def examine_death(self, moment: float, oom_killer_struck: bool) -> Death:
        by_oom = oom_killer_struck and self.exit_status == -signal.SIGKILL and not self._is_killed
        stack, last = self._written_stack() or [], self._last_collective()
        return Death(moment, self.exit_status, stack, by_oom, self._is_killed, last)

    def _written_stack(self) -> Stack | None:
        try:
            dump = workspace.stack_file(self._folder, self.rank).read_text(errors="replace")
        except OSError:
            return None
        return lines.parse_dump(dump)

    def _last_collective(self) -> Operation | None:
        try:
            found = pickle.loads(
                workspace.last_collective_file(self._folder, self.rank).read_bytes()
            )
        except (OSError, EOFError, pickle.UnpicklingError):
            return None
        return found if isinstance(found, Operation) else None


class OutputPipe:
    """Hands what a rank prints to `keep`."""

    def __init__(self, pipe: int, keep: Callable[[bytes], None]) -> None:
        self._pipe = io.FileIO(pipe)
        self._keep = keep
        self._lock = threading.Lock()
        os.set_blocking(pipe, False)

    def pump(self, readers: Readers) -> None:
        while not self._pipe.closed and readers.await_data(self._pipe):
            if not self.drain():
                with self._lock:
                    self._pipe.close()

    def drain(self) -> bool:
        """Reads all that the rank has written so far. Returns False once the pipe has no writer."""
        with self._lock:
            for _ in range(16):  # enough to empty the pipe, but bounded if output never stops
                if (data := b"" if self._pipe.closed else self._pipe.read(_READ)) is None:
                    break
                if not data:
                    return False
                self._keep(data)
        return True
