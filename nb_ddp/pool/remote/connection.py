"""The kernel's connection to one host."""

import contextlib
import os
import queue
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from nb_ddp.base import workspace
from nb_ddp.base.channel import Channel, Delivery, patient
from nb_ddp.base.readers import Readers
from nb_ddp.base.threads import reporting
from nb_ddp.model.host import Host
from nb_ddp.pool.local import launch
from nb_ddp.pool.remote import messages
from nb_ddp.pool.remote.allocation import Allocation
from nb_ddp.settings import DDP


class Unusable(Exception):
    """A host cannot be used. The message names the host, and says why."""


class Connection:
    def __init__(
        self, host: Host, folder: Path, settings: DDP, report: Callable[[Delivery], None]
    ) -> None:
        """`report` receives every message that is not a reply, and finally one `Closed`."""
        self.host = host
        self.heard_at = time.monotonic()
        self.log = workspace.host_log(folder, host.name)
        self._link_timeout = settings.link_timeout
        self._report = report
        self._replies: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._reason = "was lost when nb_ddp's bridge to it ended"
        own, other = map(patient, socket.socketpair())
        with other, open(self.log, "ab") as log:
            self._bridge = subprocess.Popen(
                [sys.executable, "-Pm", "nb_ddp.pool.remote.bridge", self.log, str(os.getpid())],
                env=os.environ | {"PYTHONPATH": launch.python_path()},
                stdin=other.fileno(),
                stdout=log,
                stderr=log,
                start_new_session=True,
                pass_fds=[it.lifeline] if (it := Allocation.current) and it.job == host.job else [],
            )
        self._channel = Channel(own)
        environment = launch.inherited_environment()
        self.send(messages.Open(host, environment, settings.connect_timeout, self._link_timeout))
        self._readers, self._is_open = Readers(), True
        self.resume()

    def suspend(self) -> None:
        self._readers.end()
        self._channel.let_go()

    def resume(self) -> None:
        if self._is_open:
            self._readers.start(self._read, self._readers)

    def send(self, message: object, descriptors: Sequence[int] = ()) -> None:
        self._channel.send(message, descriptors)

    def ask(self, question: object) -> Any:
        self.send(question)
        return self._reply()

    def describe(self, with_gpus: bool, notebook_folder: str) -> messages.Description:
        """Call this first. It also makes the relay change to its working directory."""
        self._reply()  # the reply to Open
        directory = self.host.directory
        question = messages.Describe(self._link_timeout, with_gpus, directory, notebook_folder)
        description: messages.Description = self.ask(question)
        if description.directory is None:
            raise Unusable(
                f"host {self.host.name} has no folder {directory or '~'} "
                "(`%config DDP.remote_directory`)"
            )
        return description

    def _reply(self) -> Any:
        reply = self._replies.get()
        if isinstance(reply, Unusable):
            self._replies.put(reply)
            raise reply
        return reply

    def _read(self, readers: Readers) -> None:
        with reporting("listener", lambda words: self.hang_up(f"was disconnected, since {words}")):
            while readers.await_data(self._channel.connection):
                if not self._pass_on():
                    break
            else:
                return
        self._is_open = False
        reason = f"host {self.host.name} {self._reason}"
        self._report(Delivery(messages.Closed(reason)))
        self._replies.put(Unusable(reason))

    def _pass_on(self) -> bool:
        """Passes on one message. Returns False when the connection has ended."""
        if not (delivery := self._channel.receive()):
            return False
        self.heard_at = time.monotonic()
        if isinstance(delivery.message, messages.Closed):
            self._reason = delivery.message.reason
            return False
        if isinstance(delivery.message, messages.Reply):
            self._replies.put(delivery.message.value)
        else:
            self._report(delivery)
        return True

    def hang_up(self, reason: str = "was disconnected") -> None:
        self._reason = reason
        self._channel.close()

    def wait_until_closed(self) -> None:
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._bridge.wait(10)
        self._bridge.kill()
        self._bridge.wait()
