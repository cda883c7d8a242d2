"""A rank's thread that agrees with the others on a step, and writes what is copied there.

    rank 0 names a step -> each rank says that it has not passed it -> each copies its state there
    -> each has written -> rank 0 makes it the latest -> the earlier one goes

The ranks meet at their store, so a checkpoint needs neither the kernel nor a collective.

Inside a library's loop they can save only the models, in an interim checkpoint. They then owe a
whole one, and stop for it where the next iteration of the user's loop begins.
"""

import contextlib
import ctypes
import math
import os
import queue
import select
import signal
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from nb_ddp.base import text, workspace
from nb_ddp.base.threads import in_background, reporting
from nb_ddp.compat import training
from nb_ddp.compat.internals import tensors
from nb_ddp.features.checkpoint import messages, place
from nb_ddp.features.checkpoint.disk.data_files import DataFiles
from nb_ddp.features.checkpoint.meetings import Meetings
from nb_ddp.features.checkpoint.memory import HostCopy
from nb_ddp.features.checkpoint.messages import Inputs
from nb_ddp.features.checkpoint.snapshot import Snapshot
from nb_ddp.features.checkpoint.store import SHOW_LIFE_EVERY, Folder, Json, digests_in
from nb_ddp.rank.notebook import link
from nb_ddp.rank.parts import Tools

_LOOK_EVERY, _LOOK_IN_PEACE = 0.1, 0.5
_LOOK_WHILE_MEETING = 0.01
_NOTICE = 0.3
"""The step that rank 0 names lies this many seconds ahead, so that all ranks hear of it."""
_ASK_FOR_INPUTS_AFTER = 10.0
_WORTH_OUTLIVING_THE_KERNEL = 30.0
_LAST_STEP_MAY_TAKE = 3.0
_MOST_MISSES = 12
_NEXT_ITERATION_MAY_TAKE, _STEPS_IN_AN_ITERATION = 1.0, 3
"""If both have passed and no iteration of the user's has begun, a library's loop is running."""
_OWED_MAY_TAKE = 30.0
_BEFORE_SLURMS_LIMIT = 120.0
_SIGNALS = signal.SIGTERM, signal.SIGUSR1


class _CellEnded(Exception):
    pass


class _Target(NamedTuple):
    clock: int
    reading: int
    patience: int
    """After so many more steps, the checkpoint is an interim one."""
    is_owed: bool
    """Then the next iteration gets it, whatever the clock reads."""


class Saver:
    def __init__(
        self,
        tools: Tools,
        order: messages.Order,
        ranks: tuple[int, ...],
        want: Callable[[bool], None],
    ) -> None:
        """`want` turns on or off that the main thread calls `offer` between two steps."""
        self._tools, self._order, self._ranks, self._want = tools, order, ranks, want
        self._is_first = ranks[0] == place.RANK
        self._is_hosts_first = self._is_first or place.LOCAL_RANK == 0
        self._meetings = Meetings(order, ranks, self._pause)
        self.folder = Folder.at_home(order.id)
        self.host = HostCopy()
        self.inputs: Inputs | None = None
        self.is_ready = not order.is_resumed
        """False while a resumed cell is on its way back."""
        self.kept = self._interim = ""
        """The names of the last whole checkpoint, and of a later interim one."""
        self.stored: set[str] = set()
        """This rank's blobs in the one that was written last."""
        self.data_files = DataFiles()
        self._is_owed = self._awaits_owed = False
        self._can_go_on = order.is_resumed
        self._is_over = self._has_asked = self._has_folder = False
        self._round = self._misses = self._tried = 0
        self._urgency: float | None = None
        self._is_terminated = False
        self._target: _Target | None = None
        self._is_agreed, self._has_verdict = False, threading.Event()
        self._copied: queue.SimpleQueue[Snapshot | str] = queue.SimpleQueue()
        self._is_writing, self._may_end = False, threading.Event()
        self._began = self._saved_at = self._shown_at = time.monotonic()
        self._marks = [(self._began, 0)] * 2
        self._limit = float(os.environ.get("SLURM_JOB_END_TIME") or math.inf)
        self._has_complained = False

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        with self.data_files.watching(), self._serving():
            yield

    @contextlib.contextmanager
    def _serving(self) -> Iterator[None]:
        self._signals, writing = os.pipe()
        os.set_blocking(writing, False)
        self._handler = lambda *_: None
        earlier = {each: signal.signal(each, self._handler) for each in _SIGNALS}
        wakeup = signal.set_wakeup_fd(writing, warn_on_full_buffer=False)
        thread = in_background(self._serve)
        _in_children[:] = [earlier]
        try:
            yield
        finally:
            self._is_over, _in_children[:] = True, []
            signal.set_wakeup_fd(wakeup)
            for number, handler in earlier.items():
                if signal.getsignal(number) is self._handler:
                    signal.signal(number, handler)
            os.close(writing)
            thread.join()
            # This object is in a reference cycle, which may wait long for the garbage collector.
            self._meetings.close()
            self.host.release()

    # The main thread calls these.

    def offer(self, take: Callable[[str], Snapshot]) -> None:
        """Where an iteration begins. `take` gets the checkpoint's name."""
        if self._is_owed:
            self._await_owed_round()
        is_agreed = self._agreed_target(is_patient=False)
        self._is_owed = self._awaits_owed = False
        if is_agreed:
            self._want(False)
            self._copy(take)

    def offer_interim(
        self, clock: int, take: Callable[[str], Snapshot], is_in_a_loop: bool
    ) -> None:
        """At a step's end, or before a backward pass, as `clock` says."""
        if (it := self._target) and it.clock == clock and self._agreed_target(is_in_a_loop):
            self._is_owed = is_in_a_loop
            self._want(is_in_a_loop)
            self._copy(take)

    def _await_owed_round(self) -> None:
        """Not for ever, since rank 0 may be waiting in a collective that comes after this place."""
        self._awaits_owed, due = True, time.monotonic() + _OWED_MAY_TAKE
        while self._is_owed and time.monotonic() < due:
            if self._agreed_target(is_patient=False):
                return
            due = time.monotonic() + _OWED_MAY_TAKE if self._is_writing else due
            time.sleep(_LOOK_WHILE_MEETING)

    def _agreed_target(self, is_patient: bool) -> _Target | None:
        if (target := self._target) is None:
            return None
        due = target.reading + target.patience if is_patient else target.reading
        if self._clock()[target.clock] < due and (is_patient or not target.is_owed):
            return None
        self._has_verdict.wait()
        return target if self._is_agreed and self._target is target else None

    def _copy(self, take: Callable[[str], Snapshot]) -> None:
        self._target = None
        found: Snapshot | str = "it was interrupted"
        try:
            found = take(self._name())
        except Exception as error:
            found = text.error(error)
        finally:
            self._copied.put(found)
        if isinstance(found, Snapshot):
            found.await_release()

    def _clock(self) -> tuple[int, int]:
        """A loop that updates its weights by hand has only backward passes to count."""
        return self._tools.steps.progress.steps, self._tools.steps.passes

    def _name(self) -> str:
        return f"save-{self._order.attempt}-{self._round}"

    # The listener's thread calls this.

    def save_before_the_end(self) -> None:
        unsaved = time.monotonic() - self._saved_at
        is_worth_it = self._order.is_remote or unsaved > _WORTH_OUTLIVING_THE_KERNEL
        if is_worth_it and self._is_training() and not self._is_over:
            for descriptor in 1, 2:  # nobody reads them now, so a `print` would raise
                os.dup2(os.open(os.devnull, os.O_WRONLY), descriptor)
            self._hurry()
            self._may_end.wait()

    # The rest runs in the saver's thread.

    def _is_training(self) -> bool:
        return self.is_ready and self._tools.steps.has_trained

    def _is_near(self) -> bool:
        is_soon = time.monotonic() + 2 * _LOOK_IN_PEACE > self._saved_at + self._order.every
        return bool(is_soon or self._urgency or self._misses > self._tried or self._is_owed)

    def _hurry(self) -> None:
        if self._urgency is None:
            workspace.saving_file(self._tools.folder, place.RANK).touch()
            self._may_end.clear()
            patience = max(_LAST_STEP_MAY_TAKE, (2 + _STEPS_IN_AN_ITERATION) * self._seconds_per(0))
            self._urgency = time.monotonic() + patience

    def _relax(self) -> None:
        if self._urgency is not None or self._is_terminated:
            self._urgency = None
            workspace.saving_file(self._tools.folder, place.RANK).unlink(missing_ok=True)
        self._may_end.set()
        if self._is_terminated:  # `signal.signal` is only for the main thread, which may be stuck
            ctypes.CDLL(None).signal(int(signal.SIGTERM), None)
            os.kill(os.getpid(), signal.SIGTERM)

    def _pause(self, seconds: float = _LOOK_WHILE_MEETING) -> None:
        if select.select([self._signals], [], [], seconds)[0]:
            for number in set(os.read(self._signals, 64)) & {*_SIGNALS}:
                is_ours = signal.getsignal(number) is self._handler
                self._is_terminated |= number == signal.SIGTERM and is_ours
                self._hurry() if self._is_training() else self._relax()
        now = time.monotonic()
        if self._urgency and now > self._urgency and not self._is_writing:
            self._relax()
        if self._is_over:
            raise _CellEnded
        if now > self._marks[-1][0] + 1 and (count := max(self._clock())) > self._marks[-1][1]:
            self._marks = [self._marks[-1], (now, count)]
        if self._has_folder and self._is_first and now > self._shown_at + SHOW_LIFE_EVERY:
            self._shown_at = now
            self.folder.show_life()

    def _seconds_per(self, clock: int) -> float:
        """The time between two steps, or between two backward passes."""
        (then, earlier), counts = self._marks[0], self._clock()
        share = max(counts) / max(1, counts[clock])
        return (time.monotonic() - then) / max(1, max(counts) - earlier) * share

    def _serve(self) -> None:
        try:
            with reporting("checkpoint", self._tools.notify), contextlib.suppress(_CellEnded):
                while True:
                    self._pause(_LOOK_EVERY if self._is_near() else _LOOK_IN_PEACE)
                    if self._is_training() and (target := self._next_target()):
                        self._save(target)
        finally:
            self._is_agreed = self._is_owed = False
            self._has_verdict.set()
            while not self._copied.empty():
                if isinstance(left := self._copied.get(), Snapshot):
                    left.release()
            if self._has_folder and self._is_first:
                self.folder.end_life()
            self._relax()
            while not self._is_over:  # after a fault, SIGTERM must still end the rank
                self.is_ready = False
                with contextlib.suppress(_CellEnded):
                    self._pause(_LOOK_EVERY)
            os.close(self._signals)

    def _next_target(self) -> _Target | None:
        age, every = time.monotonic() - self._began, self._order.every
        if not self._has_asked and (self._urgency or age > min(every / 2, _ASK_FOR_INPUTS_AFTER)):
            self._has_asked = True
            in_background(self._ask_for_inputs)
            self._has_room()
        if self._urgency:
            self._meetings.post(f"{self._round}/urgent", True)
        if time.time() > self._limit - _BEFORE_SLURMS_LIMIT:
            self._limit, self._saved_at = math.inf, -math.inf
        if self._is_near() and not self._urgency:
            self.host.prepare(self.host.last_size or self._estimate(), lambda: self._pause(0))
        if self._is_first:
            is_due = self.inputs and time.monotonic() > self._saved_at + every
            is_due = is_due or self._misses > self._tried or self._awaits_owed
            if is_due or self._meetings.look(f"{self._round}/urgent"):
                self._meetings.post(f"{self._round}/target", self._choose_target())
        found = self._meetings.look(f"{self._round}/target")
        return _Target(*found) if found else None

    def _choose_target(self) -> _Target:
        clock = 0 if self._clock()[0] else 1
        count, seconds = self._clock()[clock], self._seconds_per(clock)
        ahead = max(self._misses + 1, math.ceil(_NOTICE * 2**self._misses / seconds))
        patience = max(_STEPS_IN_AN_ITERATION, math.ceil(_NEXT_ITERATION_MAY_TAKE / seconds))
        return _Target(clock, count + ahead, patience, self._is_owed)

    def _ask_for_inputs(self) -> None:
        while self.inputs is None and not self._is_over and (notebook := link.current()):
            self.inputs = notebook.request("checkpoint", "inputs")
            time.sleep(_LOOK_WHILE_MEETING)

    def _estimate(self) -> int:
        """The bytes of the optimizers' weights, gradients and state."""
        found = []
        with contextlib.suppress(RuntimeError):  # the main thread is changing an optimizer
            for optimizer in self._tools.steps.optimizers:
                found += 2 * [it for it in training.parameters_of(optimizer) if it.requires_grad]
                found += [each for each, _ in training.optimizer_state(optimizer)]
        return sum(tensors.local(each).nbytes for each in found)

    def _has_room(self) -> bool:
        """A framework writes its own files, and would stop only at a full disk."""
        try:
            self.folder.require_room(self._estimate())
        except OSError as error:
            self._say_unsaved(str(error))
            return False
        return True

    def _save(self, target: _Target) -> None:
        self._has_verdict.clear()
        self._target = target
        self._want(True)
        is_late = self._clock()[target.clock] >= target.reading
        own = "late" if is_late else "no room" * (not self._has_room())
        own = own if target.is_owed == self._is_owed else "one has not waited"
        objection = self._meetings.vote(f"{self._round}/ready", own)
        self._is_agreed = not objection
        if not self._is_agreed:
            self._target = None
            self._is_owed &= objection == "late"
            self._want(self._is_owed)
        else:
            with contextlib.suppress(OSError):  # the notes of what is added to files come at once
                self._make_folder()
        self._has_verdict.set()
        if self._is_agreed:
            while self._copied.empty():
                self._pause()
            self._write(self._copied.get())
        if objection != "late" or self._misses == _MOST_MISSES:
            self.host.release()
            self._saved_at = time.monotonic()
            self._tried = self._misses = max(0, self._misses - 1)
            self._relax()
        else:
            self._tried, self._misses = self._misses, self._misses + 1
        self._round += 1

    def _write(self, snapshot: Snapshot | str) -> None:
        name, self._is_writing = self._name(), True
        try:
            summary: Json = {"trouble": snapshot}
            if isinstance(snapshot, Snapshot):
                summary = self._write_own(snapshot)
            told = self._meetings.share(f"{self._round}/written", summary)
            trouble = next((each["trouble"] for each in told if "trouble" in each), "")
            if self._is_first and not trouble:
                trouble = self._make_latest(told)
            if trouble := self._meetings.share(f"{self._round}/latest", trouble)[0]:
                self._say_unsaved(trouble)
            elif isinstance(snapshot, Snapshot):
                self.stored = snapshot.blobs
                if self._is_interim(told):
                    self._interim = name
                else:
                    self.kept, self._interim = name, ""
                    self._can_go_on = not any(each["obstacle"] for each in told)
            if self._is_hosts_first and self._has_folder:
                with contextlib.suppress(OSError):
                    self.folder.keep_only(self.kept, self._interim)
            self._meetings.share(f"{self._round}/tidy", True)
        finally:
            self._is_writing = False

    def _make_folder(self) -> None:
        self.folder.make()
        self._has_folder = True

    def _write_own(self, snapshot: Snapshot) -> Json:
        try:
            self._make_folder()
            return snapshot.write(lambda: self._pause(0)) | {"data_files": self.data_files.stamps()}
        except OSError as error:
            return {"trouble": error.strerror or str(error)}
        finally:
            snapshot.release()

    def _is_interim(self, told: list[Json]) -> bool:
        """One that has only the models never replaces one from which the run can go on."""
        return bool(self._can_go_on and told[0]["has_only_models"])

    def _make_latest(self, told: list[Json]) -> str:
        inputs = self.inputs or Inputs({}, frozenset())
        latest: Json = {"inputs": inputs.fingerprints, "detached_as": inputs.detached_as}
        latest |= self._order.about | told[0] | {"time": time.time()}
        latest["obstacle"] = next(filter(None, (each["obstacle"] for each in told)), "")
        if not latest["cell"]:
            latest["obstacle"] = "it began outside a notebook"
        for field in "left_out", "data_files":
            latest[field] = {k: v for each in told for k, v in each[field].items()}
        try:
            if latest["framework"]:
                latest["files"] = digests_in(self.folder.path / latest["framework"])
            self.folder.write("interim" if self._is_interim(told) else "latest", latest)
        except OSError as error:
            return error.strerror or str(error)
        if not self._is_interim(told) and (notebook := link.current()):
            notebook.tell("checkpoint", latest)
        return ""

    def _say_unsaved(self, why: str) -> None:
        if self._is_hosts_first and not self._has_complained:
            self._has_complained = True
            self._tools.notify(self.folder.unsaved(why))


_in_children: list[dict[Any, Any]] = []


def _give_signals_back() -> None:
    """A pool of the user's ends its processes with SIGTERM."""
    for earlier in _in_children:
        signal.set_wakeup_fd(-1)
        signal.signal(signal.SIGTERM, earlier[signal.SIGTERM])


os.register_at_fork(after_in_child=_give_signals_back)
