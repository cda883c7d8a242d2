"""A rank's life: the main thread serves the kernel's requests, and a side thread listens."""

import atexit
import contextlib
import gc
import importlib
import io
import marshal
import os
import queue
import signal
import sys
import time
import traceback
from collections import Counter
from collections.abc import Callable, Sequence
from pathlib import Path

import torch

from nb_ddp.base import sources, text, workspace
from nb_ddp.base.buffers import BufferWriter
from nb_ddp.base.channel import Channel, Delivery
from nb_ddp.base.threads import in_background, reporting
from nb_ddp.compat import patches, private, training
from nb_ddp.compat.accelerators import runtime
from nb_ddp.compat.adapters.base import RankInfo
from nb_ddp.compat.internals import recorder
from nb_ddp.compat.parking import Parking
from nb_ddp.compat.releases import Releases
from nb_ddp.model import features, protocol
from nb_ddp.model.delta import Findings
from nb_ddp.model.delta import Path as Route
from nb_ddp.rank import crash_stack, events, failure, spawning, stacks
from nb_ddp.rank.assignments import Assignments
from nb_ddp.rank.audit.auditor import Auditor
from nb_ddp.rank.cell import CellRunner
from nb_ddp.rank.collectives.board import Board
from nb_ddp.rank.collectives.driver import Driver
from nb_ddp.rank.collectives.groups import Groups
from nb_ddp.rank.collectives.neighbours import Neighbours
from nb_ddp.rank.collectives.probe import Prober, is_in_torch
from nb_ddp.rank.collectives.streams import Streams
from nb_ddp.rank.collectives.tracker import Tracker
from nb_ddp.rank.costs.stopwatch import Stopwatch
from nb_ddp.rank.libraries import Libraries
from nb_ddp.rank.local_modules import LocalModules
from nb_ddp.rank.notebook import frontend, helper, muting
from nb_ddp.rank.parts import RankPart, Tools
from nb_ddp.rank.randomness import draws
from nb_ddp.rank.rewriting.code import Rewriting
from nb_ddp.rank.training import weights
from nb_ddp.rank.training.object_gather import ObjectGather
from nb_ddp.rank.training.pause import Pause
from nb_ddp.rank.training.replicas import Replicas
from nb_ddp.rank.training.rollback import Rollback
from nb_ddp.rank.training.steps import Steps
from nb_ddp.rank.variables import VariableRequests
from nb_ddp.state import RankState

_BUFFERED = io.TextIOWrapper, io.BufferedWriter, io.BufferedRandom
_GOING_IDLE_MAY_TAKE = 0.1
_RELEASE_GPU_MEMORY_AFTER = 2.0
_RESUME_WITHIN = 0.01


class Worker:
    def __init__(
        self,
        channel: Channel,
        folder: Path,
        backend: str,
        devices: str,
        directory: str,
        stack_file: int,
    ) -> None:
        """`devices` are those of this host's ranks.

        `directory` is empty on the kernel's machine.
        """
        rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
        self._channel, self._rank = channel, rank
        self._stack_file = stack_file
        self._namespace = vars(sys.modules["__main__"])
        self._device = torch.device(devices.split(",")[int(os.environ["LOCAL_RANK"])])
        self._gpu = str(self._device) if self._device.type != "cpu" else None
        if self._gpu:
            torch.accelerator.set_device_index(self._device)
        recorder.switch_on()
        self._stopwatch = Stopwatch(self._device)
        self._driver = Driver(self._device) if backend == "nccl" else None
        streams = Streams(self._driver) if self._driver else None
        self._tracker = Tracker(rank, streams, Board(folder, rank), self._stopwatch)
        neighbours = Neighbours(self._tracker, folder)
        self._groups = Groups(backend, self._tracker, neighbours)
        channel.send(protocol.Joined())
        self._groups.prove(self._device)

        self._state = RankState(self._namespace, rank, self._gpu, directory or None)
        self._state.shards.trained = helper.trained
        self._modules, self._releases = LocalModules(), Releases()
        self._assignments = Assignments(self._namespace)
        carrier = self._device if backend == "nccl" else torch.device("cpu")
        gather = ObjectGather(workspace.secret_file(folder).read_bytes())
        draws.seed_alike(os.environ["TORCHELASTIC_RUN_ID"])
        sent = self._state.generators
        self._draws = draws.Draws(rank, self._device, self._namespace, sent) if size > 1 else None
        self._replicas = Replicas(gather, carrier)
        self._libraries = Libraries(RankInfo(rank, size, tuple(devices.split(","))))
        ranks_here = len(devices.split(","))
        self._auditor = Auditor(self._device, self._replicas, self._tracker, self._give_notice)
        risks = ranks_here, self._replicas.is_replicated, self._tracker.counts
        rollback = Rollback(streams.driver, *risks) if streams else None
        self._pause = Pause(self._namespace, self._serve_briefly, self._answer)
        self._steps = Steps(rollback, self._pause)
        self._tools = Tools(
            *(self._device, carrier, folder, neighbours, self._libraries, gather, self._replicas),
            *(self._tracker, self._steps, self._draws, Counter[str]()),
            *(Rewriting(self._namespace), [], self._give_notice, self._split_streams),
        )
        for name, feature in features.declared().items():
            if feature.is_always_on:
                features.module(name, "rank").install(self._tools)
        self._is_aborted = False
        crash_stack.install(stack_file)
        self._prober = Prober(self._tracker)
        self._cells = CellRunner(self._namespace, self._device, self._before_interrupt)
        self._inbox: queue.SimpleQueue[Delivery | None] = queue.SimpleQueue()
        self._parking = Parking(keeps_usable=False)
        self._is_idle = True
        self._is_cell_due = False
        self._request_id = 0
        self._endings: list[protocol.Message] = []
        self._reported: set[str] = set()
        # The agent cannot tell the kernel that its patch's target is missing, so check it here.
        patches.WORKER_START.is_whole()
        spawning.install(folder)
        self._link = frontend.install(channel)
        variables = VariableRequests(self._state, self._replicas, self._reply, self._ask_ranks)
        self._handlers: dict[type, Callable[[Delivery], None]] = variables.handlers() | {
            protocol.Find: self._find,
            protocol.Prepare: self._prepare,
            protocol.Execute: self._execute,
            protocol.Collect: self._collect,
            protocol.Recover: self._recover,
            protocol.LookAt: self._look_at,
            protocol.MakeRoom: self._make_room,
        }

    def serve(self) -> None:
        in_background(self._listen)
        uuid = runtime.uuid(torch, self._device) if self._gpu else None
        self._report_missing()
        self._channel.send(protocol.Ready(uuid))
        while delivery := self._next_request():
            self._serve(delivery)
            del delivery
        self._exit()

    def _serve(self, delivery: Delivery) -> None:
        try:
            if not isinstance(delivery.message, protocol.NEED_NO_GPU):
                self._parking.bring_back()
            if not isinstance(delivery.message, protocol.Recover):
                self._finish_stop(is_recovered=False)
            self._handlers[type(delivery.message)](delivery)
        except Exception as error:
            traceback.print_exception(error, file=sys.__stderr__)
            self._reply(protocol.Trouble(text.error(error)))
        finally:
            delivery.close()

    def _finish_stop(self, is_recovered: bool) -> None:
        while self._tools.after_a_stop:
            self._tools.after_a_stop.pop()(is_recovered)

    def _serve_briefly(self) -> None:
        """Serves one request, if one arrives soon, while the cell is paused."""
        cell_id = self._request_id
        try:
            if delivery := self._inbox.get(timeout=_RESUME_WITHIN):
                self._request_id = delivery.message.request_id
                self._serve(delivery)
        except queue.Empty:
            pass
        except KeyboardInterrupt:
            if self._request_id != cell_id:
                self._reply(protocol.Trouble("the cell was stopped"))
            raise
        finally:
            self._request_id = cell_id

    def _reply(self, message: protocol.Message, descriptors: Sequence[int] = ()) -> None:
        """Replies to the request that the main thread took last."""
        self._report_missing()
        message.request_id = self._request_id
        if isinstance(message, protocol.Failed | protocol.Finished):
            self._endings.append(message)
        self._channel.send(message, descriptors)

    def _answer(self, order: protocol.Message, message: protocol.Message) -> None:
        message.request_id = order.request_id
        self._channel.send(message)

    def _report_missing(self) -> None:
        for name, loss in list(private.missing.items()):
            if name not in self._reported:
                self._reported.add(name)
                self._channel.send(protocol.Missing(name, loss))

    def _next_request(self) -> Delivery | None:
        self._is_idle = True
        patience = _RELEASE_GPU_MEMORY_AFTER if self._gpu else None
        while True:
            try:
                delivery = self._inbox.get(timeout=patience)
            except queue.Empty:
                patience = None
                gc.collect()
                with contextlib.suppress(RuntimeError):
                    runtime.release_memory(torch)
            except Exception as error:  # from a signal handler, such as DataLoader's for SIGCHLD
                print(text.error(error), file=sys.stderr)
            else:
                self._is_idle = False
                self._request_id = delivery.message.request_id if delivery else 0
                return delivery

    def _listen(self) -> None:
        # Python runs handlers in the main thread, so that is the one a signal must wake.
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
        while True:
            with reporting("listener in a rank", self._report_mishap):
                if (delivery := self._channel.receive()) is None:
                    break
                self._obey(delivery)
            stacks.give_back()
        if not self._is_idle:  # the main thread may have replied just now
            time.sleep(_GOING_IDLE_MAY_TAKE)
        if not self._is_idle:
            events.LINK_LOST.send()
            os.kill(os.getpid(), signal.SIGKILL)
        self._inbox.put(None)

    def _report_mishap(self, words: str) -> None:
        self._give_notice(f"{words}. A hang may go unnoticed, and an interrupt may be slow.")

    def _give_notice(self, words: str) -> None:
        self._channel.send(protocol.Notice(words))

    def _obey(self, delivery: Delivery) -> None:
        """Handles the messages that cannot wait for the main thread, and queues the rest for it."""
        match order := delivery.message:
            case protocol.Probe():
                self._cells.wake_if_owed()
                self._link.send_points()
                self._answer_probe(order)
            case protocol.Repeat():
                self._pause.order = None
                self._steps.boundary.release()
                self._link.ask_again()
                for each in list(self._endings):
                    self._channel.send(each)
            case protocol.Answer():
                self._link.deliver(order)
            case protocol.Settle(is_open):
                try:
                    if is_open is not None:
                        self._tracker.threads.settle(is_open, order.request_id)
                    self._answer(order, protocol.Settled(self._prober.traffic()))
                except Exception as error:
                    self._answer(order, protocol.Trouble(text.error(error)))
                    raise
            case protocol.Hold(asked_at):
                held = self._steps.boundary.hold(), self._steps.is_training
                self._answer(order, protocol.Holding(asked_at, *held, self._steps.step_seconds))
            case protocol.StopAt():
                self._steps.boundary.stop_at(order)
            case protocol.Pause(None):
                if self._is_cell_due:
                    # Set this before reading the count, so that no step can pass in between.
                    self._pause.order = protocol.Pause(0)
                step = self._steps.progress.steps + 1 if self._pause.order else None
                self._answer(order, protocol.Pausing(step))
            case protocol.Pause():
                self._pause.order = order
            case protocol.Resume():
                self._pause.order = None
                self._pause.look_at(None)
            case protocol.Save():
                trained = self._replicas.trained
                self._steps.begin_saving(trained, lambda: self._answer(order, protocol.Saved()))
            case protocol.Abort():
                self._is_aborted = self._auditor.context.is_aborted = True
                self._steps.boundary.insist()
                self._groups.begin_abort()
            case protocol.Insist():
                self._cells.insist()
                self._steps.boundary.insist()
            case protocol.Execute():
                # Do this in the listener, so that it cannot undo a stop that arrives next.
                if order.preparation:
                    self._expect_cell(order.sent_at)
                self._is_cell_due = True
                self._inbox.put(delivery)
            case _:
                self._inbox.put(delivery)

    def _before_interrupt(self) -> None:
        """Finishes or takes back a queued step, since the user's handler may write a checkpoint."""
        if not self._is_aborted:
            self._steps.await_queued_steps()
        if self._is_aborted:
            self._steps.undo_aborted_steps()

    def _answer_probe(self, probe: protocol.Probe) -> None:
        context = self._auditor.context
        # The main thread may be changing what is read here. The next probe tries again.
        with contextlib.suppress(RuntimeError, KeyError):
            is_done = not self._is_cell_due
            handler = self._cells.on_interrupt
            snapshot = self._prober.snapshot(probe, is_done, handler, context.passes)
            snapshot.has_trained = self._steps.has_trained or context.passes > 0
            if probe.is_stopping and self._steps.is_updating():
                snapshot.is_working |= not snapshot.waits and is_in_torch(stacks.of_main_thread())
            snapshot.awaited_import = self._cells.imports.awaited
            snapshot.epoch_length = self._auditor.data.epoch_length
            snapshot.awaited_worker = self._auditor.data.awaited_worker()
            snapshot.timings = None if is_done else self._stopwatch.timings()
            snapshot.notes = [] if is_done else context.drain()
            self._answer(probe, snapshot)

    def _exit(self) -> None:
        """Run exit handlers and close the user's files, without waiting for any thread."""
        atexit._run_exitfuncs()
        # The garbage collector may close a raw file before the buffer on top of it is flushed.
        for file in [each for each in gc.get_objects() if issubclass(type(each), _BUFFERED)]:
            with contextlib.suppress(Exception):
                file.flush()
        del self._state, self._handlers
        self._namespace.clear()
        gc.collect()
        os._exit(0)

    def _make_room(self, delivery: Delivery) -> None:
        runtime.release_memory(torch)
        if runtime.memory(torch, self._device)[0] < delivery.message.size:
            self._parking.park([self._device.index])
        self._reply(protocol.MadeRoom(bool(self._parking)))

    def _find(self, delivery: Delivery) -> None:
        request: protocol.Find = delivery.message
        self._state.settings.apply(request.settings, load=True)
        importlib.invalidate_caches()
        self._reply(protocol.Found({n: sources.fingerprint(n) for n in request.modules}))

    def _expect_cell(self, since: float) -> None:
        self._endings = []
        self._cells.expect_cell(since)
        self._steps.begin_cell()
        self._is_aborted = False

    def _prepare(self, delivery: Delivery) -> None:
        self._expect_cell(time.monotonic())
        self._reply(self._catch_up(delivery.message, delivery.descriptors))

    def _catch_up(self, request: protocol.Prepare, descriptors: Sequence[int]) -> protocol.Prepared:
        self._modules.expect_new_files()
        self._state.follow_settings(request.settings)
        if self._draws:
            self._draws.note_settings(request.settings)
        reloaded = self._modules.reload_edited()
        refusals = self._state.receive(request.delta, descriptors, request.is_second_try)
        self._assignments.repeat(reloaded)
        return protocol.Prepared(refusals, reloaded)

    def _execute(self, delivery: Delivery) -> None:
        cell: protocol.Execute = delivery.message
        if cell.preparation:
            self._catch_up(cell.preparation, ())
        os.ftruncate(self._stack_file, 0)
        if self._rank and (words := muting.notice(self._assignments)):
            self._give_notice(words)
        self._tools.counts.clear()
        self._tools.rewriting.begin_cell()
        self._tracker.begin_cell()
        self._replicas.begin_cell()
        self._libraries.begin_cell()
        self._auditor.begin_cell(cell.checks)
        parts: dict[str, RankPart] = {
            name: features.module(name, "rank").Part(self._tools, cell) for name in cell.features
        }
        self._stopwatch.begin_cell()
        around = [part.running() for part in parts.values()]
        around += [self._tools.rewriting.applied(cell)] if cell.is_rewritten else []
        around += [] if cell.has_one_device else [self._libraries.with_the_group()]
        if cell.has_own_noise:
            self._split_streams(cell)
        assigned = self._cells.run(cell, lambda error: self._reply(failure.describe(error)), around)
        own_noise = self._draws.end_cell() if self._draws else []
        self._steps.end_training()
        self._auditor.end_training(is_sound=sys.last_value is None and not self._is_aborted)
        helper.trained += self._replicas.end_cell() * cell.in_cell
        self._link.end_cell()
        self._is_cell_due = False
        self._libraries.end_cell(failed=sys.last_value is not None)
        gpu_error = None
        if self._gpu:
            try:
                runtime.synchronize(torch, self._device)  # NCCL calls return before they are done
            except RuntimeError as error:
                gpu_error = type(error).__name__, text.error(error)
        progress = self._steps.end_cell(sys.last_value)
        observations = self._auditor.end_cell()
        self._stopwatch.end_cell(is_sound=not (gpu_error or self._is_aborted))
        observations.timings = self._stopwatch.timings()
        observations.remarks = self._libraries.remarks
        observations.features = {name: part.result() for name, part in parts.items()}
        self._reply(
            protocol.Finished(
                self._prober.traffic(),
                assigned,
                weights.holders(self._namespace),
                self._cells.shown,
                observations,
                gpu_error,
                self._cells.imports.broken,
                progress,
                self._tracker.history,
                bool(self._modules.versions()),
                own_noise,
                self._releases.news(),
            )
        )

    def _split_streams(self, cell: protocol.Execute) -> None:
        if self._draws and len(cell.selected) > 1:
            self._draws.begin_cell(marshal.loads(cell.code))

    def _collect(self, delivery: Delivery) -> None:
        request: protocol.Collect = delivery.message
        if self._is_aborted:  # no recovery has run since the abort
            self._replicas.drop_gradients()
        optimizers = (*self._steps.optimizers, *self._steps.damaged)
        kept = optimizers if request.keeps_trained else ()
        damaged = [parameter for each in kept for parameter in training.parameters_of(each)]
        with contextlib.closing(BufferWriter(share=False)) as out:
            results = self._state.results(request.wanted, out, self._ask_ranks, damaged)
            results.unclaimed = self._state.unclaimed(helper.trained)
            self._reply(protocol.Collected(results), out.descriptors)

    def _look_at(self, delivery: Delivery) -> None:
        try:
            self._pause.look_at(delivery.message.expression)
        except Exception as error:
            words = str(error) if type(error) is NameError else f"it raised {text.error(error)}"
            self._reply(protocol.Trouble(words))
        else:
            self._reply(protocol.Paused())

    def _ask_ranks(self, paths: dict[int, Route]) -> list[Findings]:
        self._reply(protocol.FindShards(paths))
        while delivery := self._inbox.get():
            self._request_id = delivery.message.request_id
            if isinstance(delivery.message, protocol.FoundShards):
                return delivery.message.findings
            self._handlers[protocol.FindShards](delivery)
        return []

    def _recover(self, delivery: Delivery) -> None:
        request: protocol.Recover = delivery.message
        dropped = request.drop_gradients and self._replicas.drop_gradients()
        if request.regroup:
            if self._gpu:  # NCCL's buffers do not come from torch's cache
                runtime.release_memory(torch)
            self._groups.form_again(request.groups, request.group_count)
        self._is_aborted = False
        self._libraries.repair()
        self._replicas.rebuild_wrappers()
        copied = self._replicas.resync(request.progress) if request.resync else {}
        for source, parameters in copied.items():
            self._steps.take_over(request.progress[source], parameters)
        self._finish_stop(is_recovered=True)
        self._reply(protocol.Recovered(sorted(copied), self._steps.progress, dropped))
