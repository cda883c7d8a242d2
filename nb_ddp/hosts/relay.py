"""Stands in for the kernel on a host. When its input ends or goes quiet, so do the ranks."""

import contextlib
import os
import socket
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import Any

from nb_ddp import system
from nb_ddp.channel import Delivery
from nb_ddp.diagnose import machine
from nb_ddp.hosts import messages, network
from nb_ddp.hosts.tunnel import Tunnel
from nb_ddp.pool.crew import Died, in_background
from nb_ddp.pool.local import LocalCrew

_FIRST_PATIENCE = 30.0
_VITALS_EVERY = 1.0
# Where a host drops off every network, the kernel's own verdict on it should come first.
_HEAD_START = 1.0


class Relay:
    def __init__(self, tunnel: Tunnel) -> None:
        self._tunnel = tunnel
        self._crew: LocalCrew | None = None
        self._porter: network.Porter | None = None

    def serve(self) -> None:
        try:
            with contextlib.suppress(TimeoutError):
                for delivery in self._tunnel.deliveries():
                    with contextlib.closing(delivery):
                        self._obey(delivery)
        finally:
            if self._crew:
                self._crew.stop()

    def _obey(self, delivery: Delivery) -> None:
        match delivery.message, self._crew:
            case messages.Tell(ranks, message), LocalCrew() as crew:
                crew.tell(ranks, message, delivery.descriptors)
            case messages.Interrupt(rank), LocalCrew() as crew:
                crew.interrupt(rank)
            case messages.Kill(rank), LocalCrew() as crew:
                crew.kill(rank)
            case messages.NoteRun(), LocalCrew() as crew:
                crew.note_run()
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
                self._porter = network.Porter()
                return self._porter.door
            case messages.Knock(doors, names):
                with ThreadPoolExecutor(32) as threads:
                    connections = list(threads.map(network.knock, doors))
                for name, connection in zip(names or (), connections, strict=False):
                    if connection:
                        in_background(self._watch, name, connection)
                return [each and each.getsockname()[0] for each in connections]
            case messages.Launch(job):
                if self._porter:
                    self._porter.close()
                job = replace(job, directory=os.getcwd())
                self._crew = LocalCrew(job, self._report, log=sys.stderr.fileno())
                in_background(self._send_vitals, self._crew)
                return self._crew.port
        raise TypeError(f"the relay does not know {type(question).__name__}")

    def _report(self, delivery: Delivery) -> None:
        if isinstance(delivery.message, Died):
            delivery.message.death.time -= time.time()  # the kernel adds its own clock
        self._tunnel.send(delivery).wait()  # a rank prints no faster than the link carries

    def _watch(self, peer: str, connection: socket.socket) -> None:
        if network.is_cut(connection, self._tunnel.patience + _HEAD_START):
            self._tunnel.send(Delivery(messages.Severed(peer)), is_urgent=True)

    def _send_vitals(self, crew: LocalCrew) -> None:
        while True:
            crossed = max(self._tunnel.coming, self._tunnel.going)
            vitals = messages.Vitals(system.free_memory(), crew.usage(), crossed)
            self._tunnel.send(Delivery(vitals), is_urgent=True)
            time.sleep(_VITALS_EVERY)


def _enter(folder: str) -> str | None:
    """A relative path starts in the home folder."""
    try:
        os.chdir(os.path.join(os.path.expanduser("~"), os.path.expanduser(folder)))
    except OSError:
        return None
    return os.getcwd()


def main() -> None:
    # The stream is ours alone: what anything else prints goes to the log.
    reading, writing = os.dup(0), os.dup(1)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    Relay(Tunnel(reading, writing, _FIRST_PATIENCE)).serve()
