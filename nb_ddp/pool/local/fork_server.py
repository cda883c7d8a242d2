"""Imports torch once, and forks a reaper for each pool that the kernel orders."""

import contextlib
import os
import select
import shutil
import signal
import socket
import sys

import psutil

from nb_ddp.pool.local import reaper
from nb_ddp.pool.local.order import Files, Order, fork, take_environment
from nb_ddp.pool.local.preload import Preload

_TICK = 0.25
_LONGEST_PATH = 4096


class ForkServer:
    def __init__(self, kernel_pid: int) -> None:
        self._orders = socket.socket(fileno=0)
        self._kernel_pid = kernel_pid

    def serve(self) -> None:
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # the notebook may have ignored SIGCHLD
        # The kernel may die during the import. A timer checks for that, because a watching thread
        # would make this process unsafe to fork.
        signal.signal(signal.SIGALRM, self._end_with_kernel)
        signal.siginterrupt(signal.SIGALRM, False)
        signal.setitimer(signal.ITIMER_REAL, _TICK, _TICK)
        self._kernel = psutil.Process(os.getppid())
        self._end_with_kernel()
        preload = Preload()
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        with open(os.devnull, "wb") as nowhere:  # stop writing to the first pool's log
            for descriptor in (1, 2):
                os.dup2(nowhere.fileno(), descriptor)
        signal.signal(signal.SIGCHLD, signal.SIG_IGN)
        is_new = True
        while True:
            self._end_with_kernel()
            if select.select([self._orders], [], [], _TICK)[0]:
                if not is_new and preload.is_outdated:  # the order stays queued across the exec
                    os.execve(sys.executable, sys.orig_argv, psutil.Process().environ())
                self._obey(preload)
                is_new = False

    def _obey(self, preload: Preload) -> None:
        _, (file, *descriptors), _, _ = socket.recv_fds(self._orders, 1, 1 + len(Files._fields))
        order = Order.load(file)
        os.close(file)
        with contextlib.suppress(OSError):  # if this fails, the kernel sees the lifeline close
            fork(lambda: self._become_reaper(order, Files(*descriptors), preload))
        for descriptor in descriptors:
            os.close(descriptor)

    def _become_reaper(self, order: Order, files: Files, preload: Preload) -> None:
        os.setsid()
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        with open(os.devnull, "rb") as nothing:
            for source, descriptor in ((nothing.fileno(), 0), (files.log, 1), (files.log, 2)):
                os.dup2(source, descriptor)
        os.close(files.log)
        os.chdir(order.folder)
        take_environment(order.environment | preload.variables)
        reaper.run(order, files, self._kernel, preload.can_fork_ranks)

    def _end_with_kernel(self, *_: object) -> None:
        if os.getppid() != self._kernel_pid:
            while select.select([self._orders], [], [], 0)[0] and (
                folder := self._orders.recv(_LONGEST_PATH)
            ):
                shutil.rmtree(folder, ignore_errors=True)
            os._exit(0)


if __name__ == "__main__":
    ForkServer(int(sys.argv[1])).serve()
