"""The ranks on this machine, under one reaper and one torchrun agent."""

import contextlib
import io
import os
import shutil
import signal
import socket
import time
from collections.abc import Callable, Collection, Sequence

from nb_ddp.base import system, workspace
from nb_ddp.base.channel import Channel, Delivery, patient
from nb_ddp.base.readers import Readers
from nb_ddp.base.threads import in_background, reporting
from nb_ddp.compat.accelerators import vendor_of
from nb_ddp.diagnose.cause import Death
from nb_ddp.model import protocol
from nb_ddp.pool.launcher import Arrived, Broke, CardLost, Died, Printed, Report, Said, Usage
from nb_ddp.pool.local import launch
from nb_ddp.pool.local.process import OutputPipe, RankProcess
from nb_ddp.pool.local.usage import Meter

_CHECK_CARDS_EVERY = 1.0
_RELEASE_MAY_TAKE = 10.0


class LocalLauncher:
    def __init__(
        self,
        job: launch.Job,
        report: Report,
        log: int | None = None,
        after: Callable[[], None] | None = None,
    ) -> None:
        """If `log` is given, the agent prints to that descriptor and not to a file in the folder.

        The ranks are launched once `after` has returned.
        """
        self._layout = job.layout
        self._first_rank = job.index * job.layout.size
        self._report = report
        self._processes: dict[int, RankProcess] = {}
        self._meters: dict[int, Meter] = {}
        self._oom_kills = system.oom_kills()
        self._is_stopped = self._has_lost_agent = False
        self.folder = launch.private_folder()
        self._listener = socket.socket(socket.AF_UNIX)
        self._listener.bind(str(workspace.socket_path(self.folder)))
        self._listener.listen(job.layout.size)
        if after:
            workspace.hold_file(self.folder).touch()
            in_background(self._release, after)
        reading, writing = os.pipe()
        try:
            self._reaper, self.port = launch.start_reaper(self.folder, job, writing, log)
        finally:
            os.close(writing)
        self._exits = io.FileIO(reading)
        self._readers, self._exit_readers = Readers(), Readers()
        self._follow(self._accept)
        self.resume()

    def suspend(self) -> None:
        self._readers.end()
        self._exit_readers.end()  # last, since a reader may be waiting for its rank's exit status
        for process in self._processes.values():
            process.channel.let_go()

    def resume(self) -> None:
        for process in self._processes.values():
            self._listen_to(process)
        self._exit_readers.start(self._guarded(self._read_exits), self._exit_readers)
        self._exit_readers.start(self._guarded(self._await_reaper), self._exit_readers)
        self._follow(self._watch_cards, self._exit_readers)

    def tell(self, ranks: Collection[int], message: object, descriptors: Sequence[int]) -> None:
        for rank in ranks:
            self._processes[rank].channel.send(message, descriptors)

    def interrupt(self, rank: int) -> None:
        self._processes[rank].signal(signal.SIGINT)

    def kill(self, rank: int) -> None:
        self._processes[rank].kill()

    def note_run(self) -> None:
        self._oom_kills = system.oom_kills()

    def usage(self) -> dict[int, Usage]:
        return {rank: meter.sample() for rank, meter in list(self._meters.items())}

    def free_memory(self) -> tuple[int, str]:
        return system.free_memory(), ""

    def holdups(self) -> dict[int, str]:
        return {}

    def log(self) -> str:
        return workspace.end_of(workspace.agent_log(self.folder))

    def _guarded(self, listen: Callable[..., None]) -> Callable[..., None]:
        """Wraps a thread's function so that an error in it marks the pool as broken."""
        return reporting("listener", self._break)(listen)

    def _follow(self, listen: Callable[..., None], *arguments: object) -> None:
        in_background(self._guarded(listen), *arguments)

    def _release(self, after: Callable[[], None]) -> None:
        try:
            after()
        finally:
            workspace.hold_file(self.folder).unlink(missing_ok=True)

    def _watch_cards(self, readers: Readers) -> None:
        """Polls for a lost GPU, since a rank may wait for one forever and never raise."""
        while self._layout.gpus and not (self._is_stopped or readers.have_ended):
            if self._report_lost_card():
                return
            time.sleep(_CHECK_CARDS_EVERY)

    def _report_lost_card(self) -> bool:
        for rank, gpu in enumerate(self._layout.gpus, self._first_rank):
            if gpu.card and vendor_of(gpu).is_lost(gpu.card):
                self._report(Delivery(CardLost(rank)))
                return True
        return False

    def _accept(self) -> None:
        self._listener.settimeout(0.25)
        with self._listener:
            waiting = self._layout.size
            while waiting and not self._is_stopped:
                with contextlib.suppress(TimeoutError):
                    connection, _ = self._listener.accept()
                    self._follow(self._greet, Channel(patient(connection)))
                    waiting -= 1

    def _greet(self, channel: Channel) -> None:
        if (greeting := channel.receive()) is None:
            channel.close()
            return
        hello: protocol.Hello = greeting.message
        rank, gpus = hello.rank, self._layout.gpus
        output = OutputPipe(
            greeting.descriptors[0], lambda data: self._report(Delivery(Printed(rank, data)))
        )
        process = self._processes[rank] = RankProcess(hello, channel, output, self.folder)
        self._meters[rank] = Meter(hello.pid, gpus[rank % len(gpus)] if gpus else None)
        self._report(Delivery(Arrived(rank, hello.pid, hello.host)))
        self._listen_to(process)

    def _listen_to(self, process: RankProcess) -> None:
        self._readers.start(process.output.pump, self._readers)
        if process.rank in self._meters:  # only living ranks have a meter
            self._readers.start(self._guarded(self._read_rank), process, self._readers)

    def _read_rank(self, process: RankProcess, readers: Readers) -> None:
        channel = process.channel
        # Even if reading fails, the rank's death must be reported, or the cell could never end.
        with reporting("listener", self._break):
            while not self._is_stopped:
                if not readers.await_data(channel.connection):
                    return
                if not (delivery := channel.receive()):
                    break
                process.output.drain()  # show what the rank printed before this message first
                if _tells_of_an_error(delivery.message):
                    self._report_lost_card()
                self._report(Delivery(Said(process.rank, delivery.message), delivery.descriptors))
        self._bury(process)
        channel.close()

    def _bury(self, process: RankProcess) -> None:
        moment = time.time()
        if not self._is_stopped and not process.has_exited.wait(0.1 if self._has_lost_agent else 5):
            process.signal(signal.SIGKILL)  # it closed its socket, so it is of no use
        process.output.drain()
        del self._meters[process.rank]
        if not self._is_stopped:
            self._report_lost_card()
        death = process.examine_death(moment, system.oom_kills() > self._oom_kills)
        self._report(Delivery(Died(process.rank, death)))

    def _read_exits(self, readers: Readers) -> None:
        while not self._exits.closed and readers.await_data(self._exits):
            if not (line := self._exits.readline().decode()):
                self._exits.close()
            else:
                who, status = line.split()
                processes = list(self._processes.values())
                if process := next((each for each in processes if str(each.pid) == who), None):
                    process.exit_status = int(status)
                    process.has_exited.set()
                    # The rank's children may hold the socket open, so end the reading here.
                    with contextlib.suppress(OSError):
                        process.channel.connection.shutdown(socket.SHUT_RD)
                elif who != "agent":
                    self._break(f"a rank {Death(0, int(status))} before it could report")
                elif sum(each.has_exited.is_set() for each in processes) < self._layout.size:
                    self._break(f"the torchrun agent {Death(0, int(status))}")

    def _await_reaper(self, readers: Readers) -> None:
        if readers.await_data(self._reaper.lifeline):
            self._break(f"the pool's {'reaper' if self._processes else 'fork server'} has died")

    def _break(self, reason: str) -> None:
        if not self._is_stopped:
            self._has_lost_agent = True
            self._report(Delivery(Broke(reason)))

    def stop(self) -> None:
        self._is_stopped = True
        processes = list(self._processes.values())
        for process in processes:
            if self._reaper.has_ended():
                process.signal_children(signal.SIGKILL)
            process.channel.close()
        self._reaper.stop()
        if self.folder.exists():
            self._clean_up_without_reaper(processes)
        self._reaper.lifeline.close()
        for readers in (self._readers, self._exit_readers):
            with contextlib.suppress(RuntimeError):  # Python 3.12.1 starts no thread at exit
                in_background(readers.close_when_done)
        self._await_memory({process.pid for process in processes})

    def _await_memory(self, pids: set[int]) -> None:
        end = time.monotonic() + _RELEASE_MAY_TAKE
        for gpu in self._layout.gpus:
            while gpu.card and vendor_of(gpu).is_held_by(gpu.card, pids) and time.monotonic() < end:
                time.sleep(0.05)

    def _clean_up_without_reaper(self, processes: list[RankProcess]) -> None:
        for process in processes:
            process.kill()
        self._reaper.kill()
        shutil.rmtree(self.folder, ignore_errors=True)


def _tells_of_an_error(message: object) -> bool:
    if isinstance(message, protocol.Finished):
        return message.gpu_error is not None
    return isinstance(message, protocol.Failed | protocol.Trouble)
