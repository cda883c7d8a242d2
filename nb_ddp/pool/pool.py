"""A set of warm ranks. Making one returns at once, and the ranks report as they come up."""

import contextlib
import os
import queue
import threading
import time

from nb_ddp import protocol, workspace
from nb_ddp.accelerators import vendor_of
from nb_ddp.channel import Delivery
from nb_ddp.diagnose.cause import Death
from nb_ddp.diagnose.hints import Evidence, hint_for
from nb_ddp.diagnose.layout import Layout
from nb_ddp.pool.crew import Arrived, Broke, CardLost, Crew, Died, Printed, Said, in_background
from nb_ddp.pool.launch import Job
from nb_ddp.pool.local import LocalCrew
from nb_ddp.pool.output import Intake
from nb_ddp.pool.record import RankStatus
from nb_ddp.settings import DDP

Event = tuple[int, Delivery] | None
"""A rank's message. None only wakes the waiting thread."""


class Pool:
    def __init__(self, layout: Layout, settings: DDP, replaces: "Pool | None" = None) -> None:
        """The ranks are launched when those of `replaces` have let go of their GPUs."""
        self.layout = layout
        self._predecessor = replaces if replaces and replaces.layout.gpus else None
        self.started = time.monotonic()
        self.statuses = [
            RankStatus(rank, layout.device_label(rank), host=layout.host_of(rank))
            for rank in range(layout.size)
        ]
        self.intakes: dict[int, Intake] = {}
        """One for each rank that has been launched."""
        self.events: queue.SimpleQueue[Event] = queue.SimpleQueue()
        self.start_failure: str | None = None
        self.breakage: str | None = None
        self.loss: tuple[str, str] | None = None
        """If a card has fallen off the bus: words that say so, and advice."""
        self.trial_began: float | None = None
        self.is_stopped = False
        self._deaths: dict[int, Death] = {}
        self._joined: set[int] = set()
        self._ready: set[int] = set()
        self._owner = os.getpid()
        self._stopping = threading.Lock()
        self._has_crew = threading.Event()
        self.crew = self._muster(settings)
        self.folder = self.crew.folder
        self._has_crew.set()

    def _muster(self, settings: DDP) -> Crew:
        after = self._await_predecessor if self._predecessor else None
        if not self.layout.hosts:
            return LocalCrew(Job(self.layout), self._take, after=after)
        from nb_ddp.hosts.remote import RemoteCrew

        return RemoteCrew(self.layout, settings, self._take, after)

    def _await_predecessor(self) -> None:
        if predecessor := self._predecessor:
            predecessor.stop()
            self._predecessor = None

    @property
    def is_ready(self) -> bool:
        return len(self._ready) == self.layout.size

    @property
    def deaths(self) -> dict[int, Death]:
        return dict(self._deaths)

    @property
    def living(self) -> list[int]:
        return sorted(self.intakes.keys() - self._deaths.keys())

    @property
    def damage(self) -> str | None:
        """Why it cannot run another cell."""
        if self.loss:
            return self.loss[0]
        if deaths := self.deaths:
            rank = min(deaths, key=lambda rank: deaths[rank].time)
            return deaths[rank].lost or f"{self.layout.name_ranks([rank])} {deaths[rank]}"
        return self.breakage or self.start_failure

    def _take(self, delivery: Delivery) -> None:
        self._has_crew.wait()
        match delivery.message:
            case Said(rank) | Printed(rank) if rank not in self.intakes:
                delivery.close()
            case Said(rank, message):
                if self.intakes[rank].take(message, lambda it: self.crew.tell([rank], it, ())):
                    return
                if rank in self._ready:
                    self.events.put((rank, Delivery(message, delivery.descriptors)))
                    return
                self._follow_start(rank, message)
            case Printed(rank, data):
                self.intakes[rank].write(data)
                return
            case Arrived(rank, pid, host):
                status = self.statuses[rank]
                status.pid, status.host = pid, status.host or host
                with contextlib.suppress(FileNotFoundError):  # the pool has been stopped
                    self.intakes[rank] = Intake(workspace.output_log(self.folder, rank))
            case Died(rank, death):
                self._bury(rank, death)
            case CardLost(rank) if not (self.is_stopped or self.loss):
                self._lose_card(rank)
            case Broke(reason) if not self.is_stopped:
                self.breakage = self.breakage or reason
                self._fail_start(reason)
        self.events.put(None)

    def _follow_start(self, rank: int, message: object) -> None:
        gpus, name = self.layout.gpus, self.layout.name_ranks([rank])
        if isinstance(message, protocol.Joined):
            self._joined.add(rank)
            if len(self._joined) == self.layout.size:
                self.trial_began = time.monotonic()
        elif isinstance(message, protocol.Ready):
            if gpus and not vendor_of(gpus[rank]).is_same(gpus[rank], message.gpu_uuid or ""):
                reason = f"{name} is on GPU-{message.gpu_uuid}, not on {gpus[rank].uuid}"
                self._fail_start(reason, rank)
            else:
                self.statuses[rank].state = "idle"
                self._ready.add(rank)
        elif isinstance(message, protocol.Trouble):
            self._fail_start(f"{name} could not start:\n{message.text.rstrip()}", rank)

    def _lose_card(self, rank: int) -> None:
        gpu, vendor = self.layout.gpus[rank], vendor_of(self.layout.gpus[rank])
        assert gpu.card is not None
        reason = f"{vendor.loss(gpu.card.index)} under {self.layout.name_ranks([rank])}"
        self.loss = reason, vendor.loss_advice()
        self.breakage = self.breakage or reason
        self._fail_start(f"{reason}. {vendor.loss_advice()}")

    def _bury(self, rank: int, death: Death) -> None:
        status = self.statuses[rank]
        death.stack = death.stack or status.stack
        status.state, status.detail = "dead", "stopped" if self.is_stopped else str(death)
        self._deaths[rank] = death
        self._fail_start(f"{self.layout.name_ranks([rank])} {death} while starting", rank)

    def _fail_start(self, reason: str, rank: int | None = None) -> None:
        if not (self.start_failure or self.is_stopped or self.is_ready):
            self.start_failure = self.with_log(reason, rank)
            in_background(self.stop)

    def with_log(self, reason: str, rank: int | None) -> str:
        """The reason, then the end of that rank's log or the agent's, then any hint."""
        if rank is None:
            log = self.crew.log()
        else:
            log = workspace.end_of(workspace.output_log(self.folder, rank))
        rows = [reason, *(f"  {line}" for line in log.splitlines()[-12:])]
        hint = hint_for(Evidence(reason + log, log))
        return "\n".join([*rows, f"Hint: {hint}"] if hint else rows)

    def startup_stage(self) -> str:
        late = [rank for rank in range(self.layout.size) if rank not in self._ready]
        name = self.layout.name_ranks
        if absent := [rank for rank in late if rank not in self.intakes]:
            return f"torchrun has not launched {name(absent)}"
        if importing := [rank for rank in late if rank not in self._joined]:
            return f"{name(importing)} had not imported torch and joined the group"
        return f"{name(late)} had not finished a trial all-reduce"

    def stop(self) -> None:
        """Returns once every process is gone."""
        if os.getpid() != self._owner:
            return
        with self._stopping:
            if self.is_stopped:
                return
            self.is_stopped = True
            self.crew.stop()
            self._await_predecessor()
            for status in self.statuses:
                if status.rank not in self.intakes:
                    status.state, status.detail = "dead", "was not launched"
            with contextlib.suppress(queue.Empty):
                while True:
                    if event := self.events.get_nowait():
                        event[1].close()
