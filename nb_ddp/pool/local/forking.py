"""The kernel's side of its fork server, and of a reaper that the server has started."""

import contextlib
import os
import resource
import select
import signal
import socket
import subprocess
import sys
import threading
from pathlib import Path

import psutil

from nb_ddp.base import system, workspace
from nb_ddp.base.channel import patient
from nb_ddp.base.handover import ForeignProcess
from nb_ddp.compat import environment
from nb_ddp.pool.local.order import Files, Order

_END_MAY_TAKE = 40.0


class ReaperProcess:
    def __init__(self, folder: Path, lifeline: socket.socket, server: int) -> None:
        self.lifeline = lifeline
        self._folder = folder
        self._server = ForeignProcess(server, None)
        self._pid: int | None = None

    @property
    def pid(self) -> int | None:
        """The reaper's pid, or None while the fork server is still importing torch."""
        with contextlib.suppress(OSError, ValueError):
            self._pid = self._pid or int(workspace.reaper_file(self._folder).read_bytes())
        return self._pid

    def has_ended(self, within: float = 0) -> bool:
        poll = select.poll()
        poll.register(self.lifeline, select.POLLIN)
        return bool(poll.poll(within * 1000))

    def stop(self) -> None:
        """Stops the reaper, which removes the pool's folder if it ends normally."""
        if not (pid := self.pid) and not self.has_ended():
            self._server.kill()
        process = pid and ForeignProcess(pid, None)
        with contextlib.suppress(OSError):
            self.lifeline.send(b"stop")
        if self.has_ended(_END_MAY_TAKE) and process:
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(1)

    def kill(self) -> None:
        """Kills the reaper's process group, which includes the agent."""
        if (pid := self.pid) and not self.has_ended():
            with contextlib.suppress(OSError):
                os.killpg(pid, signal.SIGKILL)


class _Server:
    def __init__(self, order: Order, log: int) -> None:
        self.owner, self.inheritance = os.getpid(), _inheritance(order)
        self.path = _path(order)
        self.orders, theirs = map(patient, socket.socketpair(type=socket.SOCK_DGRAM))
        with theirs:
            self.process = subprocess.Popen(
                [sys.executable, "-P", "-m", "nb_ddp.pool.local.fork_server", str(self.owner)],
                cwd=os.sep,
                env=environment.at_import(order.environment),
                stdin=theirs.fileno(),
                stdout=log,
                stderr=log,
                start_new_session=True,
            )

    def takes(self, order: Order, files: Files) -> bool:
        """Sends the order. Returns False if the server has died, or a new one would differ."""
        # Folders appended to `sys.path` hide no module, and the ranks get them with the first cell.
        has_path = _path(order)[: len(self.path)] == self.path
        if (self.owner, self.inheritance) != (os.getpid(), _inheritance(order)) or not has_path:
            return False
        descriptors = [order.as_file(), *(each for each in files if each is not None)]
        try:
            socket.send_fds(self.orders, [os.fsencode(order.folder)], descriptors)
        except ConnectionError:
            return False
        finally:
            os.close(descriptors[0])
        return True

    def end(self) -> None:
        """Ends the fork server. The pools that it started keep running."""
        self.orders.close()
        if self.owner == os.getpid():
            self.process.kill()
            self.process.wait()


_server: _Server | None = None
_lock = threading.RLock()


def _path(order: Order) -> list[str]:
    return order.environment["PYTHONPATH"].split(os.pathsep)


def _inheritance(order: Order) -> object:
    """Returns everything that a process inherits from its parent and a notebook might change."""
    limits = [resource.getrlimit(it) for name, it in vars(resource).items() if "RLIMIT_" in name]
    cores = os.sched_getaffinity(0) if system.LINUX else None
    status = Path("/proc/self/status").read_bytes().splitlines() if system.LINUX else []
    umask = [line for line in status if line.startswith(b"Umask")]
    variables = environment.at_import(order.environment) | {"PYTHONPATH": ""}
    return variables, limits, cores, umask, psutil.Process().nice()


def start(order: Order, reports: int, log: int, store: int | None) -> ReaperProcess:
    global _server
    lifeline, theirs = map(patient, socket.socketpair())
    with _lock, theirs:
        files = Files(theirs.fileno(), reports, log, store)
        if not (_server and _server.takes(order, files)):
            end_server()
            _server = _Server(order, log)
            _server.takes(order, files)
        return ReaperProcess(order.folder, lifeline, _server.process.pid)


def end_server() -> None:
    global _server
    with _lock:
        if _server:
            _server.end()
        _server = None
