"""A set of ranks that stay running between cells. They start in the background, and report in."""

import contextlib
import json
import os
import queue
import threading
import time
from collections import deque

import psutil

from nb_ddp.base import workspace
from nb_ddp.base.channel import Delivery
from nb_ddp.base.handover import HeldFile
from nb_ddp.base.threads import in_background, reporting
from nb_ddp.compat import notebooks, private
from nb_ddp.compat.accelerators import vendor_of
from nb_ddp.diagnose.cause import Death
from nb_ddp.diagnose.hints import Evidence, hint_for
from nb_ddp.model import protocol
from nb_ddp.model.layout import Layout
from nb_ddp.output.record import Output, PoolRecord, RankStatus, RunRecord
from nb_ddp.output.router import OutputRouter
from nb_ddp.pool.launcher import Arrived, Broke, CardLost, Died, Launcher, Printed, Said
from nb_ddp.pool.local import forking
from nb_ddp.pool.local.launch import Job
from nb_ddp.pool.local.launcher import LocalLauncher
from nb_ddp.pool.remote.launcher import RemoteLauncher
from nb_ddp.settings import DDP

Event = tuple[int, Delivery] | None
"""A rank's message. None only wakes the waiting thread."""
_TOLD_TO_STOP = "the pool was ended with `nb-ddp stop`"


class Pool:
    def __init__(self, layout: Layout, settings: DDP, replaces: "Pool | None" = None) -> None:
        """The ranks are launched once the ranks of the pool `replaces` have freed their GPUs."""
        self.layout = layout
        self._predecessor = replaces if replaces and replaces.layout.gpus else None
        self.started = time.monotonic()
        self.statuses = [
            RankStatus(rank, layout.device_label(rank), host=layout.host_of(rank))
            for rank in range(layout.size)
        ]
        self.routers: dict[int, OutputRouter] = {}
        """The output router of each rank that has been launched."""
        self.events: queue.SimpleQueue[Event] = queue.SimpleQueue()
        self.side_events: queue.SimpleQueue[Event] = queue.SimpleQueue()
        """The replies to requests that are made while another exchange may be running a cell."""
        self.start_failure: str | None = None
        self.breakage: str | None = None
        self.loss: tuple[str, str] | None = None
        """The reason and advice, if the pool must not be replaced, as after losing a GPU."""
        self.has_lost_a_card = False
        self.trial_began: float | None = None
        self.is_stopped = False
        self.retired_because: str | None = None
        """Why the ranks must not run another cell, although they are alive."""
        self.has_threads = False
        """Whether the last cell left some of the user's threads running."""
        self.is_at_rest = False
        """Whether the last cell ended without a stop, and no rank may have to reload a module."""
        self.missing: dict[str, str] = {}
        self._notices = deque(layout.notices)
        self._said: set[str] = set()
        self._deaths: dict[int, Death] = {}
        self._joined: set[int] = set()
        self._ready: set[int] = set()
        self.owner: int | None = os.getpid()
        """The pid of the only process that can stop the pool."""
        self._stop_file: HeldFile | None = None
        """Kept open, so that it can still be read after the folder has been removed."""
        self._stopping = threading.Lock()
        self._has_launcher = threading.Event()
        self.launcher = self._launch(settings)
        self.folder = self.launcher.folder
        self._has_launcher.set()
        about = {"pool": str(layout), "notebook": notebooks.at_start(), "kernel": os.getpid()}
        about |= {"born": psutil.Process().create_time(), "started": time.time()}
        with contextlib.suppress(OSError):  # if this fails, so will the start, which says why
            self._stop_file = HeldFile(workspace.stop_file(self.folder), "w")
            workspace.about_file(self.folder).write_text(json.dumps(about))

    def resume(self) -> None:
        """Call this in the process that has just received the pool in a handover."""
        self.owner = os.getpid()
        self.launcher.resume()

    def give_up(self, reason: str) -> None:
        """Ends a suspended pool that will never be resumed."""
        self.owner, self.breakage = os.getpid(), reason
        self.stop()
        for rank in self.living:
            self._bury(rank, Death(time.time(), None, lost=reason))

    def _launch(self, settings: DDP) -> Launcher:
        after = self._await_predecessor if self._predecessor else None
        if not self.layout.hosts:
            return LocalLauncher(Job(self.layout), self._take, after=after)
        return RemoteLauncher(self.layout, settings, self._take, after)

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
        return sorted(self.routers.keys() - self._deaths.keys())

    @property
    def damage(self) -> str | None:
        """Why the pool cannot run another cell, or None if it can."""
        if self.loss:
            return self.loss[0]
        if deaths := self.deaths:
            rank = min(deaths, key=lambda rank: deaths[rank].time)
            return deaths[rank].lost or f"{self.layout.name_ranks([rank])} {deaths[rank]}"
        return self.breakage or self.start_failure or self.retired_because

    def record(self) -> PoolRecord:
        state = self.statuses, self.is_ready, self.damage, self.missing
        return PoolRecord(self.layout, self.started, *state, self.launcher.usage)

    def attach(self, record: RunRecord) -> None:
        """Sends the ranks' output to this record."""
        self.pass_notices(record)
        record.outputs = [Output(each.rank, record.metrics) for each in self.statuses]
        for rank, router in self.routers.items():
            router.sink = record.outputs[rank]
        for rank in self.living:
            status = self.statuses[rank]
            status.state, status.detail, status.pace = "idle", "", None
            status.slows_the_steps, status.silent_for = False, 0
        self.launcher.note_run()

    def detach(self, record: RunRecord) -> None:
        if record.ranks is self.statuses:
            self.pass_notices(record)
        for router in list(self.routers.values()):
            router.sink = None

    def notify(self, words: str) -> None:
        """Queues a notice that this cell or the next shows once. Safe to call from any thread."""
        if words not in self._said:
            self._said.add(words)
            self._notices.append(words)

    def _note_missing(self, name: str, loss: str) -> None:
        if name not in self.missing:
            self.missing = self.missing | {name: loss}
            self.notify(private.describe(name, loss))

    def pass_notices(self, record: RunRecord) -> None:
        for name, loss in list(private.missing.items()):  # names that the kernel found missing
            self._note_missing(name, loss)
        while self._notices:
            record.notices.append(self._notices.popleft())

    def _take(self, delivery: Delivery) -> None:
        self._has_launcher.wait()
        with reporting("reader", lambda words: self._lose(delivery.message, words)):
            self._dispatch(delivery)

    def _lose(self, report: object, reason: str) -> None:
        """Handles a report that could not be processed.

        A cell can go on without some of its output, but would wait forever for a lost reply.
        """
        if isinstance(report, Printed):
            self.notify(reason)
            return
        self._break(reason)
        if isinstance(report, Said):
            self.launcher.kill(report.rank)

    def _break(self, reason: str) -> None:
        if not self.is_stopped:
            self.breakage = self.breakage or reason
            self._fail_start(reason)
            self.events.put(None)

    def _dispatch(self, delivery: Delivery) -> None:
        match delivery.message:
            case Said(rank) | Printed(rank) if rank not in self.routers:
                delivery.close()
            case Said(_, protocol.Missing(name, loss)):
                self._note_missing(name, loss)
            case Said(_, protocol.Notice(words)):
                self.notify(words)
            case Said(rank, message):
                if self.routers[rank].take(message, lambda it: self.launcher.tell([rank], it, ())):
                    return
                if rank in self._ready:
                    events = self.side_events if message.request_id < 0 else self.events
                    events.put((rank, Delivery(message, delivery.descriptors)))
                    return
                self._follow_start(rank, message)
            case Printed(rank, data):
                self.routers[rank].write(data)
                return
            case Arrived(rank, pid, host):
                status = self.statuses[rank]
                status.pid, status.host = pid, status.host or host
                with contextlib.suppress(FileNotFoundError):  # the pool has been stopped
                    self.routers[rank] = OutputRouter(workspace.output_log(self.folder, rank))
            case Died(rank, death):
                self._bury(rank, death)
            case CardLost(rank) if not (self.is_stopped or self.loss):
                self._lose_card(rank)
            case Broke(reason):
                self._break(reason)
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
        self.loss, self.has_lost_a_card = (reason, vendor.loss_advice()), True
        self._fail_start(f"{reason}. {vendor.loss_advice()}")
        self._break(reason)

    def _bury(self, rank: int, death: Death) -> None:
        status = self.statuses[rank]
        if (stop_file := self._stop_file) and os.fstat(stop_file.fileno()).st_size:
            death.lost = _TOLD_TO_STOP
            self.loss = _TOLD_TO_STOP, "The next cell starts a new one."
            forking.end_server()
        death.stack = death.stack or status.stack
        status.state, status.detail = "dead", "stopped" if self.is_stopped else str(death)
        status.was_stopped = self.is_stopped
        self._deaths[rank] = death
        self._fail_start(f"{self.layout.name_ranks([rank])} {death} while starting", rank)

    def _fail_start(self, reason: str, rank: int | None = None) -> None:
        if not (self.start_failure or self.is_stopped or self.is_ready):
            self.start_failure = self.with_log(reason, rank)
            in_background(self.stop)

    def with_log(self, reason: str, rank: int | None) -> str:
        """Returns the reason, the end of that rank's log (or the agent's), and any hint."""
        if rank is None:
            log = self.launcher.log()
        else:
            log = workspace.end_of(workspace.output_log(self.folder, rank))
        rows = [reason, *(f"  {line}" for line in log.splitlines()[-12:])]
        hint = hint_for(Evidence(reason + log, log))
        return "\n".join([*rows, f"Hint: {hint}"] if hint else rows)

    def startup_stage(self) -> str:
        late = [rank for rank in range(self.layout.size) if rank not in self._ready]
        name = self.layout.name_ranks
        if absent := [rank for rank in late if rank not in self.routers]:
            return f"torchrun has not launched {name(absent)}"
        if importing := [rank for rank in late if rank not in self._joined]:
            return f"{name(importing)} had not imported torch and joined the group"
        return f"{name(late)} had not finished a trial all-reduce"

    def stop(self) -> None:
        """Returns once every process is gone."""
        if os.getpid() != self.owner:
            return
        with self._stopping:
            if self.is_stopped:
                return
            self.is_stopped = True
            self.launcher.stop()
            self._stop_file = None
            if self.start_failure or self.loss:  # no new pool starts automatically
                forking.end_server()
            self._await_predecessor()
            for status in self.statuses:
                if status.rank not in self.routers:
                    status.state, status.detail = "dead", "was not launched"
            with contextlib.suppress(queue.Empty):
                while True:
                    if event := self.events.get_nowait():
                        event[1].close()
