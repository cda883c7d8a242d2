"""Starts the agent. When the kernel stops the pool or dies, ends all its processes and cleans up.

The reaper has its own Unix session, so a signal aimed at the kernel or a rank does not stop it.
"""

import contextlib
import os
import select
import shutil
import signal
import time
from collections.abc import Callable
from pathlib import Path

import psutil

from nb_ddp.base import system, workspace
from nb_ddp.pool.local import agent
from nb_ddp.pool.local.order import Files, Order, fork

_TICK = 0.25
_TIME_TO_EXIT = 1.0
_TIME_TO_SAVE = 35.0


class Reaper:
    def __init__(self, folder: Path, files: Files, be_agent: Callable[[], None]) -> None:
        self._folder, self._files = folder, files
        self._adopts = system.adopt_orphans()
        self._known: set[psutil.Process] = set()
        self._is_told_to_stop = False
        self._agent: int | None = fork(be_agent)
        if files.store is not None:
            os.close(files.store)
        for number in (signal.SIGTERM, signal.SIGHUP, signal.SIGINT):
            signal.signal(number, self._on_signal)

    def _on_signal(self, *_: object) -> None:
        self._is_told_to_stop = True

    def watch(self, is_wanted: Callable[[], bool]) -> None:
        while is_wanted() and not self._is_told_to_stop:
            self._reap()
            if not self._adopts:
                self._descendants()
            if select.select([self._files.lifeline], [], [], _TICK)[0]:
                return

    def _reap(self) -> None:
        with contextlib.suppress(ChildProcessError):
            while (ended := os.waitpid(-1, os.WNOHANG))[0]:
                if ended[0] == self._agent:
                    self._agent, status = None, os.waitstatus_to_exitcode(ended[1])
                    with contextlib.suppress(OSError):
                        os.write(self._files.reports, f"agent {status}\n".encode())

    def _descendants(self) -> set[psutil.Process]:
        """Returns the living descendants, including known ones that init has since adopted."""
        for process in (psutil.Process(), *(() if self._adopts else self._known)):
            with contextlib.suppress(psutil.Error):
                if process.pid == os.getpid() or process.ppid() not in {p.pid for p in self._known}:
                    self._known.update(process.children(recursive=True))
        self._known = {process for process in self._known if system.is_alive(process)}
        return self._known

    def end_everything(self) -> None:
        # Wait first: idle ranks exit by themselves without the kernel, and close the user's files.
        self._descendants()
        deadline = time.monotonic() + _TIME_TO_EXIT
        while self._agent and (late := time.monotonic() - deadline) < _TIME_TO_SAVE:
            if late > 0 and not workspace.is_saving(self._folder):
                break
            time.sleep(0.002)
            self._reap()
        deadline = time.monotonic() + 0.5
        while (left := self._descendants()) and time.monotonic() < deadline + 30:
            for process in left:
                with contextlib.suppress(psutil.Error):
                    # Python's resource tracker removes the dead ranks' semaphores, then exits.
                    is_tracker = "multiprocessing.resource_tracker" in " ".join(process.cmdline())
                    if not is_tracker or time.monotonic() > deadline:
                        process.kill()
            time.sleep(0.01)
            self._reap()
        self._reap()


def run(order: Order, files: Files, kernel: psutil.Process, can_fork_ranks: bool) -> None:
    try:
        workspace.reaper_file(order.folder).write_text(str(os.getpid()))
        reaper = Reaper(order.folder, files, lambda: agent.run(order, files, can_fork_ranks))
        try:
            reaper.watch(lambda: workspace.is_wanted(order.folder, system.is_alive(kernel)))
        finally:
            reaper.end_everything()
    finally:
        shutil.rmtree(order.folder, ignore_errors=True)
