"""One launcher for all the ranks on other hosts."""

import functools
import os
import threading
import time
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace

from nb_ddp.base import text, workspace
from nb_ddp.base.channel import Delivery
from nb_ddp.base.threads import in_background, reporting
from nb_ddp.compat.environment import notebooks_variables
from nb_ddp.diagnose.cause import Death
from nb_ddp.model import protocol
from nb_ddp.model.layout import Layout
from nb_ddp.pool.launcher import Arrived, Broke, Died, Report, Said, Usage
from nb_ddp.pool.local import launch
from nb_ddp.pool.remote import messages, rendezvous
from nb_ddp.pool.remote.connection import Connection, Unusable
from nb_ddp.settings import DDP

_MENTION_SILENCE_AFTER = 2.5
_TIME_TO_KILL = 1.5


class RemoteLauncher:
    def __init__(
        self, layout: Layout, settings: DDP, report: Report, after: Callable[[], None] | None
    ) -> None:
        """The ranks are launched once `after` has returned."""
        self.folder = launch.private_folder()
        self._layout = layout
        self._report = report
        self._vitals: dict[int, messages.Vitals] = {}
        self._living: set[int] = set()
        self._killed: set[int] = set()
        self._connections = [
            Connection(host, self.folder, settings, functools.partial(self._take, index))
            for index, host in enumerate(layout.hosts)
        ]
        job = launch.Job(layout, variables=notebooks_variables())
        start = reporting("launcher", lambda words: report(Delivery(Broke(words))))(self._launch)
        in_background(start, job, os.getcwd(), settings.interface, after)

    def _launch(
        self,
        job: launch.Job,
        notebook_folder: str,
        interface: str,
        after: Callable[[], None] | None,
    ) -> None:
        connections = self._connections
        try:
            owned = [each.describe(False, notebook_folder).addresses for each in connections]
            places = rendezvous.agree(connections, owned, interface) if owned[1:] else []
            job = replace(job, hosts=len(connections), address=places[0].ip) if places else job
            if after:
                after()
            for index, connection in enumerate(connections):
                own = replace(job, layout=self._layout.part(index), index=index)
                own = replace(own, interface=places[index].interface) if places else own
                job = replace(job, port=connection.ask(messages.Launch(own)))
        except Unusable as error:
            self._report(Delivery(Broke(str(error))))

    def _take(self, index: int, delivery: Delivery) -> None:
        name = self._layout.hosts[index].name
        match delivery.message:
            case messages.Vitals() as vitals:
                self._vitals[index] = vitals
                return
            case messages.Closed(reason):
                self._report(Delivery(Broke(reason)))
                for rank in sorted(self._living.intersection(self._layout.ranks_on(index))):
                    self._report(Delivery(Died(rank, Death(time.time(), None, lost=reason))))
                return
            case messages.Severed(peer):
                delivery.message = Broke(f"the network between hosts {peer} and {name} is cut")
            case Broke(reason):
                delivery.message = Broke(f"on host {name}, {reason}")
            case Arrived(rank):
                self._living.add(rank)
            # The kernel's clock decides which rank failed first, as the hosts' clocks may differ.
            case Said(_, protocol.Failed() as failure):
                failure.time = time.time()
            case Died(rank, death):
                self._living.discard(rank)
                death.time += time.time()
        self._report(delivery)

    def _connection(self, rank: int) -> Connection:
        return self._connections[rank // self._layout.local_size]

    def tell(self, ranks: Collection[int], message: object, descriptors: Sequence[int]) -> None:
        for index, connection in enumerate(self._connections):
            if there := [rank for rank in self._layout.ranks_on(index) if rank in ranks]:
                connection.send(messages.Tell(there, message), descriptors)

    def interrupt(self, rank: int) -> None:
        self._connection(rank).send(messages.Interrupt(rank))

    def kill(self, rank: int) -> None:
        if rank not in self._killed:
            self._killed.add(rank)
            self._connection(rank).send(messages.Kill(rank))
            timer = threading.Timer(_TIME_TO_KILL, self._give_up_on, [rank])
            timer.daemon = True
            timer.start()

    def _give_up_on(self, rank: int) -> None:
        connection = self._connection(rank)
        while rank in self._living and time.monotonic() - connection.heard_at < _TIME_TO_KILL:
            time.sleep(0.1)  # the host still answers, but the rank is slow to die
        if rank in self._living:
            connection.hang_up("did not answer when it was told to stop")

    def note_run(self) -> None:
        for connection in self._connections:
            connection.send(messages.NoteRun())

    def usage(self) -> dict[int, Usage]:
        return {r: it for each in list(self._vitals.values()) for r, it in each.usage.items()}

    def free_memory(self) -> tuple[int, str]:
        hosts = self._layout.hosts
        return min((it.free_memory, hosts[i].name) for i, it in list(self._vitals.items()))

    def holdups(self) -> dict[int, str]:
        found = {}
        for rank in self._living.copy():
            connection = self._connection(rank)
            if (seconds := time.monotonic() - connection.heard_at) > _MENTION_SILENCE_AFTER:
                found[rank] = f"host {connection.host.name} has been silent for {seconds:.0f} s"
            elif (vitals := self._vitals.get(rank // self._layout.local_size)) and vitals.crossed:
                found[rank] = f"{text.size(vitals.crossed)} have crossed the network"
        return found

    def log(self) -> str:
        return "".join(
            f"[{each.host.name}] {line}\n"
            for each in self._connections
            for line in workspace.end_of(each.log).splitlines()
        )

    def suspend(self) -> None:
        for connection in self._connections:
            connection.suspend()

    def resume(self) -> None:
        for connection in self._connections:
            connection.resume()

    def stop(self) -> None:
        for connection in self._connections:
            connection.hang_up()
        for connection in self._connections:
            connection.wait_until_closed()
