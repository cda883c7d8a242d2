"""The keeper: it takes over a pool and its running cell, and supervises them in the kernel's place.

    follow the cell -> detached: store the results -> hand the pool back, or else end it

It has no torch and an interpreter of its own, so nothing that the kernel does can hold it up.
"""

import contextlib
import os
import pickle
import shutil
import signal
import socket
import sys
import threading
import time
from dataclasses import replace
from pathlib import Path
from typing import Any

from nb_ddp.base import sources, system, text
from nb_ddp.base.channel import Channel, Delivery
from nb_ddp.base.handover import HandOver
from nb_ddp.base.threads import in_background, reporting
from nb_ddp.errors import StateError
from nb_ddp.keeper import messages, results
from nb_ddp.keeper.connection import listen
from nb_ddp.keeper.store import About, Ending, Folder
from nb_ddp.model.lines import Origin
from nb_ddp.model.protocol import Display, Repeat
from nb_ddp.pool import copying
from nb_ddp.pool.execution import Execution

_TICK = 0.1
_UPKEEP_EVERY = 1.0
_RETRY_EVERY = 5.0
# A debugger swallows an interrupt, so its prompt is sent end-of-file after this many seconds.
_END_PROMPT_AFTER = 0.7


class Owner:
    """The kernel that follows the run."""

    def __init__(self, pid: int, channel: Channel) -> None:
        self.pid, self.channel = pid, channel
        self.has_left = False
        self._process = system.process(pid)

    @property
    def is_there(self) -> bool:
        """Checks the process too, since a fork of the kernel can hold the kernel's socket open."""
        return not self.has_left and system.is_alive(self._process)


class Keeper:
    def __init__(self, order: messages.Order, channel: Channel) -> None:
        self._order = order
        for filename, (lines, _) in order.cells.items():
            sources.remember_cell(filename, lines)
        self._handover = HandOver.from_parent(order.handover, [self._do_upkeep, self._origin])
        self._execution: Execution = self._handover.roots[0]
        self._pool, self._record = self._execution.exchange.pool, self._execution.exchange.record
        self._folder = order.folder and Folder(order.folder)
        self._about = self._folder and self._folder.about()
        self._restoring = threading.Lock()
        self.places: list[Path] = []
        """The folders that hold the keeper's sockets."""
        self._first = self._owner = Owner(order.kernel_pid, channel)
        self._owning = threading.Lock()
        self._using_ranks = threading.Lock()
        """Held during a peek, and during everything that uses the ranks after the cell."""
        self._has_pool = True
        self._peek: messages.Peek | None = None
        self._peeked: Delivery | None = None
        self._ending: tuple[Ending, list[int]] | None = None
        self._is_over = self._is_released = False
        self._why_not_stored = ""
        """Why the results are not on disk."""
        self._copied: dict[int, int] = {}
        self._upkeep_at = 0.0

    def _origin(self, filename: str) -> Origin | None:
        return self._order.cells.get(filename, ([], None))[1]

    def serve(self) -> None:
        record = self._record
        record.is_leaving = False
        signal.signal(signal.SIGTERM, lambda *_: self._execution.exchange.interrupt())
        self._pool.resume()
        if self._order.is_repeat:
            self._execution.exchange.order(self._pool.living, Repeat())
        in_background(self._serve_channel, self._first.channel)
        in_background(self._watch_kernel)
        in_background(self._stay_findable)
        self._execution.follow()
        first = self._execution.outcome.finished.get(record.selected[0])
        if first and first.shown:
            record.outputs[record.selected[0]].show(Display(*first.shown))
        if self._folder:
            with self._using_ranks, record.doing("storing the results"):
                self._ending = results.gather(self._execution, self._order.wanted)
                self._store()
        self._is_over = True
        while self._has_pool and self._first.is_there:
            time.sleep(_TICK)
        with self._using_ranks:
            if is_alone := self._has_pool:
                self._has_pool = False
                self._pool.stop()
        for part in record.parts.values() if self._folder and is_alone else ():
            part.settle_without_a_kernel(self._execution.error, self._execution.was_killed)
        retry_at = time.monotonic() + _RETRY_EVERY
        while not self._is_released and (self._why_not_stored or self._owner.is_there):
            time.sleep(_TICK)
            if self._why_not_stored and time.monotonic() > retry_at:
                self._store()
                retry_at = time.monotonic() + _RETRY_EVERY

    def _watch_kernel(self) -> None:
        while self._folder is None:
            if not self._first.is_there:
                os._exit(0)  # the pool's own processes do the cleaning up
            time.sleep(_TICK)

    def _stay_findable(self) -> None:
        """Recreates the socket and the run's folder if a temp cleaner or the user removes them."""
        while (about := self._about) and (self._why_not_stored or not self._is_over):
            with contextlib.suppress(OSError), self._restoring:
                if not os.path.exists(about.socket):
                    self._move(about)
            with contextlib.suppress(OSError):
                self._restore_folder()
            time.sleep(_TICK)

    def _move(self, about: About) -> None:
        assert self._folder
        listener, path = listen()
        in_background(self.listen, listener)
        self.places.append(path.parent)
        about.socket = str(path)
        self._folder.describe(about)

    def _restore_folder(self) -> None:
        with self._restoring:
            if self._folder and (about := self._about) and not self._folder.exists:
                self._folder.make(about)
                self._folder.note_keeper(os.getpid())
                self._copied.clear()

    def _store(self) -> None:
        assert self._folder and self._ending
        try:
            self._restore_folder()
            self._folder.store(*self._ending)
            self._why_not_stored = ""
        except OSError as error:
            self._why_not_stored = error.strerror or str(error)
        self._copy_logs()

    def _do_upkeep(self) -> None:
        now = time.monotonic()
        if any(each.state == "stopping" for each in self._record.ranks):
            for output in self._record.outputs:
                if (prompt := output.prompt) and now > prompt.time + _END_PROMPT_AFTER:
                    output.prompt = None
                    prompt.answer(None)
        if now >= self._upkeep_at:
            self._upkeep_at = now + _UPKEEP_EVERY
            self._copy_logs()
            with reporting("gauge", self._pool.notify):
                for rank, sample in self._pool.launcher.usage().items():
                    self._record.ranks[rank].usage.append(sample)

    def _copy_logs(self) -> None:
        for rank, router in self._pool.routers.items() if self._folder else ():
            assert self._folder
            log, start = router.log, self._copied.get(rank)
            if start != log.size:
                start = start if start and start < log.size else 0
                mode = "r+b" if start else "wb"
                with contextlib.suppress(OSError), open(self._folder.log(rank), mode) as file:
                    file.seek(start)
                    file.writelines(log.read(start))
                    file.flush()
                    self._copied[rank] = file.tell()

    def listen(self, listener: socket.socket) -> None:
        while True:
            in_background(self._serve_channel, Channel(listener.accept()[0]))

    def _serve_channel(self, channel: Channel) -> None:
        with reporting("keeper", print):
            while request := channel.receive():
                reply = self._answer(request.message, channel)
                if not isinstance(reply, Delivery):
                    reply = Delivery(reply)
                channel.send(reply.message, reply.descriptors)
                reply.close()
                if isinstance(request.message, messages.Release):
                    channel.flush()
                    self._is_released = True
        if self._owner.channel is channel:
            self._owner.has_left = True
        channel.close()

    def _answer(self, request: object, channel: Channel) -> Any:
        record = self._record
        match request:
            case messages.Own(pid):
                with self._owning:
                    if self._owner.is_there:
                        return self._owner.pid
                    self._owner = Owner(pid, channel)
                pool, file, cells = self._pool, record.lines.cell_file, self._order.cells
                return messages.RunInfo(pool.layout, pool.started, record.started, file, cells)
            case messages.Look():
                return self._update(request)
            case messages.Describe():
                return self._describe()
            case messages.Interrupt():
                self._execution.exchange.interrupt()
            case messages.Answer(rank, asked_at, answer):
                if (prompt := record.outputs[rank].prompt) and prompt.time == asked_at:
                    record.outputs[rank].prompt = None
                    prompt.answer(answer)
            case messages.Peek(expression):
                self._peek, self._peeked = request, None
                if expression:
                    in_background(self._take_peek, request)
            case messages.Peeked():
                peeked, self._peeked = self._peeked, None
                return peeked or copying.describe_wait(record)
            case messages.Release():
                self._about = None  # stop restoring the run's folder, which may now be deleted
            case messages.HandBack():
                return self._hand_back()
            case messages.Take() if self._ending:
                return Delivery(self._ending[0], [*map(os.dup, self._ending[1])])
        return None

    def _update(self, known: messages.Look) -> messages.Update:
        record, is_over = self._record, self._is_over  # read first, so the last update is complete
        ranks = [replace(each, usage=each.usage.copy()) for each in record.ranks]
        update = messages.Update(record.copy(), ranks, record.activity, is_over)
        update.report.warnings += self._unstored()
        update.progress = record.progress
        update.points = record.metrics.since(known.points)
        for output in record.outputs:
            if output.version != known.versions.get(output.rank):
                update.outputs[output.rank] = output.copy_out()
            if prompt := output.prompt:
                update.prompts[output.rank] = prompt.text, prompt.is_secret, prompt.time
            update.log_sizes[output.rank] = output.log.size if output.log else 0
        return update

    def _unstored(self) -> list[str]:
        why = self._why_not_stored
        words = f"The results could not be stored, so they exist only in memory: {why}."
        return [words] if why else []

    def _describe(self) -> messages.Status | None:
        if self._why_not_stored:
            size = text.size(sum(os.fstat(each).st_size for each in (self._ending or ((), ()))[1]))
            return messages.Status(
                f"ended, and its results ({size}) are only in memory: {self._why_not_stored}. "
                "Free some space, or attach to it",
                has_ended=True,
            )
        if self._is_over:
            return None
        words = "waits for input" if any(it.prompt for it in self._record.outputs) else "running"
        if self._owner.is_there:
            return messages.Status(f"{words}, in kernel {self._owner.pid}", has_kernel=True)
        return messages.Status(words)

    def _take_peek(self, asked: messages.Peek) -> None:
        assert asked.expression

        def refuse(reason: object) -> None:
            if self._peek is asked:
                self._peeked = Delivery(StateError(str(reason)))

        def is_wanted() -> bool:
            return self._peek is asked and self._owner.is_there

        with reporting("peek", refuse), self._using_ranks:
            try:
                if not self._has_pool:
                    raise StateError("the run has just ended. `%ddp wait` brings its variables.")
                is_over = lambda: self._execution.is_over  # noqa: E731
                found = copying.peek(self._pool, asked.expression, asked.known, is_over, is_wanted)
            except StateError as error:
                refuse(error)
            else:
                if self._peek is asked:
                    self._peeked = found
                elif found:
                    found.close()

    def _hand_back(self) -> bytes:
        with self._using_ranks:
            self._pool.launcher.suspend()
            self._record.warnings += self._unstored()
            handover = self._handover.pack()
            self._has_pool = False
            if self._order.claim is not None:
                os.close(self._order.claim)
        return handover


def main() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGHUP, signal.SIG_IGN)
    kernel, order = Channel(socket.socket(fileno=0)), _read_order(int(sys.argv[1]))
    keeper = Keeper(order, kernel)
    try:
        if sys.argv[2:]:
            keeper.places.append(Path(sys.argv[2]))
            in_background(keeper.listen, socket.socket(fileno=int(sys.argv[3])))
        keeper.serve()
    finally:
        for place in keeper.places:
            shutil.rmtree(place, ignore_errors=True)
    os._exit(0)


def _read_order(descriptor: int) -> messages.Order:
    with open(descriptor, "rb") as file:
        file.seek(0)
        order: messages.Order = pickle.load(file)
    return order


if __name__ == "__main__":
    main()
