"""Acts for the kernel on a remote host, and ends the ranks if its input closes or goes silent."""

import contextlib
import os
import signal
import socket
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import Any

from nb_ddp.base import system, workspace
from nb_ddp.base.channel import Delivery
from nb_ddp.base.threads import in_background
from nb_ddp.compat import machine
from nb_ddp.pool.launcher import Died
from nb_ddp.pool.local import forking
from nb_ddp.pool.local.launcher import LocalLauncher
from nb_ddp.pool.remote import messages, network
from nb_ddp.pool.remote.tunnel import Tunnel

_FIRST_PATIENCE = 30.0
_VITALS_EVERY = 1.0
_MOMENT = 0.2
# If a host drops off every network, the kernel should notice before the other hosts report it.
_HEAD_START = 1.0


class Relay:
    def __init__(self, tunnel: Tunnel) -> None:
        self._tunnel = tunnel
        self._launcher: LocalLauncher | None = None
        self._listener: network.Listener | None = None

    def serve(self) -> None:
        try:
            with contextlib.suppress(TimeoutError):
                for delivery in self._tunnel.deliveries():
                    with contextlib.closing(delivery):
                        self._obey(delivery)
        finally:
            if self._launcher:
                self._launcher.stop()
            forking.end_server()

    def end_after_saving(self, *_: object) -> None:
        """Slurm kills all of a step when this process ends, and the ranks have had SIGTERM too."""
        time.sleep(_MOMENT)
        while self._launcher and workspace.is_saving(self._launcher.folder):
            time.sleep(_MOMENT)
        time.sleep(_MOMENT)  # the kernel is yet to hear of the checkpoint
        sys.exit(1)

    def _obey(self, delivery: Delivery) -> None:
        match delivery.message, self._launcher:
            case messages.Tell(ranks, message), LocalLauncher() as launcher:
                launcher.tell(ranks, message, delivery.descriptors)
            case messages.Interrupt(rank), LocalLauncher() as launcher:
                launcher.interrupt(rank)
            case messages.Kill(rank), LocalLauncher() as launcher:
                launcher.kill(rank)
            case messages.NoteRun(), LocalLauncher() as launcher:
                launcher.note_run()
            case question, _:
                self._tunnel.send(Delivery(messages.Reply(self._answer(question))))

    def _answer(self, question: object) -> Any:
        match question:
            case messages.Describe(patience, with_gpus, directory, notebook_folder):
                self._tunnel.patience = patience
                snapshot = replace(machine.snapshot(with_gpus), kernel_pid=None)
                entered = _enter(directory) if directory else _enter(notebook_folder) or _enter("~")
                return messages.Description(snapshot, network.addresses(), entered)
            case messages.Listen():
                self._listener = network.Listener()
                return self._listener.endpoint
            case messages.Connect(endpoints, names):
                with ThreadPoolExecutor(32) as threads:
                    connections = list(threads.map(network.connect, endpoints))
                for name, connection in zip(names or (), connections, strict=False):
                    if connection:
                        in_background(self._watch, name, connection)
                return [each and each.getsockname()[0] for each in connections]
            case messages.Launch(job):
                if self._listener:
                    self._listener.close()
                job = replace(job, directory=os.getcwd())
                self._launcher = LocalLauncher(job, self._report, log=sys.stderr.fileno())
                in_background(self._send_vitals, self._launcher)
                return self._launcher.port
        raise TypeError(f"the relay does not know {type(question).__name__}")

    def _report(self, delivery: Delivery) -> None:
        if isinstance(delivery.message, Died):
            delivery.message.death.time -= time.time()  # the kernel adds its own time back
        self._tunnel.send(delivery).wait()  # so a rank prints no faster than the link can carry

    def _watch(self, peer: str, connection: socket.socket) -> None:
        if network.is_cut(connection, self._tunnel.patience + _HEAD_START):
            self._tunnel.send(Delivery(messages.Severed(peer)), is_urgent=True)

    def _send_vitals(self, launcher: LocalLauncher) -> None:
        while True:
            crossed = max(self._tunnel.coming, self._tunnel.going)
            vitals = messages.Vitals(system.free_memory(), launcher.usage(), crossed)
            self._tunnel.send(Delivery(vitals), is_urgent=True)
            time.sleep(_VITALS_EVERY)


def _enter(folder: str) -> str | None:
    """Changes to the folder and returns it, or None. A relative path starts in the home folder."""
    try:
        os.chdir(os.path.join(os.path.expanduser("~"), os.path.expanduser(folder)))
    except OSError:
        return None
    return os.getcwd()


def main() -> None:
    # Keep stdin and stdout for the tunnel alone. Anything that is printed goes to the log.
    reading, writing = os.dup(0), os.dup(1)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    signal.signal(signal.SIGUSR1, signal.SIG_IGN)  # Slurm's warning, which is for the ranks
    relay = Relay(Tunnel(reading, writing, _FIRST_PATIENCE))
    signal.signal(signal.SIGTERM, relay.end_after_saving)
    relay.serve()
