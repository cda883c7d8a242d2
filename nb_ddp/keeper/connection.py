"""A kernel's or a terminal's connection to a keeper."""

import contextlib
import linecache
import os
import pickle
import shutil
import socket
import subprocess
import sys
import threading
import time
from concurrent.futures import Future
from dataclasses import replace
from pathlib import Path
from typing import Any

from nb_ddp.base import sources, system, workspace
from nb_ddp.base.channel import Channel, Delivery, patient
from nb_ddp.base.handover import HandOver
from nb_ddp.base.threads import in_background
from nb_ddp.diagnose.cause import Death
from nb_ddp.keeper import messages
from nb_ddp.keeper.store import Folder
from nb_ddp.pool.execution import Execution
from nb_ddp.pool.local import launch

_RESTORING_MAY_TAKE = 3.0


def listen() -> tuple[socket.socket, Path]:
    """Opens the socket on which a detached run's keeper listens."""
    listener = patient(socket.socket(socket.AF_UNIX))
    listener.bind(str(path := workspace.socket_path(launch.private_folder())))
    listener.listen()
    return listener, path


class Gone(Exception):
    """The keeper has ended."""


class Connection:
    def __init__(self, connection: socket.socket) -> None:
        self._channel = Channel(connection)
        self._turn = threading.Lock()

    @classmethod
    def to(cls, folder: Folder) -> "Connection | None":
        """Connects to the run's keeper. Returns None if the run has no keeper on this machine."""
        deadline = time.monotonic() + _RESTORING_MAY_TAKE
        while True:
            path, connection = folder.about().socket, patient(socket.socket(socket.AF_UNIX))
            with contextlib.suppress(OSError):
                if path and os.stat(os.path.dirname(path)).st_uid == os.getuid():
                    connection.connect(path)
                    return cls(connection)
            connection.close()
            if folder.has_ended or not folder.has_keeper or time.monotonic() > deadline:
                return None
            time.sleep(0.05)  # the keeper's socket was removed, and it is about to make another

    def exchange(self, request: object, timeout: float | None = None) -> Delivery:
        """Sends the request from a thread, so that an interrupt cannot leave its reply unread."""
        return self.send(request).result(timeout)

    def ask(self, request: object, timeout: float | None = None) -> Any:
        return self.exchange(request, timeout).message

    def send(self, request: object) -> "Future[Delivery]":
        future: Future[Delivery] = Future()
        in_background(self._exchange, request, future)
        return future

    def _exchange(self, request: object, future: "Future[Delivery]") -> None:
        try:
            with self._turn:
                self._channel.send(request)
                reply = self._channel.receive()
            if reply is None:
                raise Gone
            future.set_result(reply)
        except Exception as error:
            future.set_exception(error)

    def close(self) -> None:
        self._channel.close()


class KeeperProcess:
    """Starts a keeper, and hands it a pool with its running cell."""

    def __init__(
        self,
        execution: Execution,
        folder: Folder | None,
        wanted: tuple[str, ...] | None,
        is_repeat: bool = False,
    ) -> None:
        """`is_repeat` means that an earlier keeper had this run, and died."""
        self._execution, exchange = execution, execution.exchange
        pool, record = exchange.pool, exchange.record
        self._log = folder.path / "keeper.log" if folder else pool.folder / "keeper.log"
        roots = [execution, execution.supervisor, exchange, pool, record]
        self._handover = HandOver(roots, [exchange.redraw, record.lines.origin])
        cells = {
            name: (lines, record.lines.origin(name))
            for name in list(linecache.cache)
            if (lines := sources.cell_lines(name))
        }
        self._place: Path | None = None
        own, other = map(patient, socket.socketpair())
        self.connection = Connection(own)
        with contextlib.ExitStack() as opened:
            opened.enter_context(other)
            log = opened.enter_context(open(self._log, "ab"))
            file = opened.enter_context(open(system.anonymous_file(), "wb"))
            passed, words, claim = [file.fileno()], [str(file.fileno())], None
            if folder:
                listener, path = listen()
                opened.enter_context(listener)
                self._place = path.parent
                folder.describe(replace(folder.about(), pool=record.pool, socket=str(path)))
                opened.callback(os.close, claim := workspace.claim(pool.folder))
                passed += [listener.fileno(), claim]
                words += [str(path.parent), str(listener.fileno())]
            if not is_repeat:
                pool.launcher.suspend()
            handover, files = self._handover.for_child()
            place = folder.path if folder else None
            order = messages.Order(handover, os.getpid(), cells, place, claim, wanted, is_repeat)
            pickle.dump(order, file)
            file.flush()
            self._process = subprocess.Popen(
                [sys.executable, "-Pm", "nb_ddp.keeper.process", *words],
                cwd="/",
                env=os.environ | {"PYTHONPATH": launch.python_path()},
                stdin=other.fileno(),
                stdout=log,
                stderr=log,
                pass_fds=passed + files,
                start_new_session=True,
            )
        if folder:
            pool.owner = None
            folder.note_keeper(self._process.pid)
        in_background(self._process.wait)

    def take_back(self) -> None:
        """Takes the pool back from the keeper. Call this only after the run has ended."""
        self._handover.unpack(self.connection.ask(messages.HandBack()))
        self._execution.exchange.pool.resume()

    def end(self) -> str:
        """Ends a keeper that has not handed the pool back. Returns words on what became of it."""
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(1)
        self._process.kill()
        said = workspace.end_of(self._log).strip().splitlines()[-1:]
        ending = f"the process that supervised the run {Death(0, self._process.wait())}"
        self.connection.close()
        if self._place:
            shutil.rmtree(self._place, ignore_errors=True)
        return ": ".join([ending, *said]).rstrip(".")
