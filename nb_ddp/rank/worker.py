"""A rank's life: the main thread serves the kernel's requests, and a side thread listens."""

import atexit
import contextlib
import gc
import importlib
import os
import queue
import signal
import sys
import threading
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from nb_ddp import protocol, text, workspace
from nb_ddp.accelerators import runtime
from nb_ddp.adapters.base import Place
from nb_ddp.channel import Channel, Delivery
from nb_ddp.rank import failure, frontend, internals, spawning, weights
from nb_ddp.rank.cell import CellRunner
from nb_ddp.rank.gpu.rollback import Rollback
from nb_ddp.rank.groups import Groups
from nb_ddp.rank.ledger import Ledger
from nb_ddp.rank.libraries import Libraries
from nb_ddp.rank.observer import Observer
from nb_ddp.rank.probe import Prober
from nb_ddp.rank.replicas import Replicas
from nb_ddp.rank.signed import Courier
from nb_ddp.rank.steps import Steps
from nb_ddp.state import copies, digest, modules, rescue, routes, survey, training, unpacking
from nb_ddp.state.ambient import Ambient
from nb_ddp.state.buffers import BufferWriter
from nb_ddp.state.kinds.base import CannotTravel
from nb_ddp.state.local_modules import LocalModules
from nb_ddp.state.results import RankState

_RELEASE_GPU_MEMORY_AFTER = 2.0


class Worker:
    def __init__(
        self,
        channel: Channel,
        folder: Path,
        backend: str,
        devices: str,
        directory: str,
        stacks: int,
    ) -> None:
        """`devices` are those of this host's ranks. `directory` is empty beside the kernel."""
        rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
        self._channel = channel
        self._stacks = stacks
        self._namespace = vars(sys.modules["__main__"])
        self._device = torch.device(devices.split(",")[int(os.environ["LOCAL_RANK"])])
        self._gpu = str(self._device) if self._device.type != "cpu" else None
        if self._gpu:
            torch.accelerator.set_device_index(self._device)
        journal = os.open(workspace.last_collective_file(folder, rank), os.O_WRONLY | os.O_CREAT)
        self._ledger = Ledger(rank, backend == "nccl", journal)
        self._groups = Groups(backend, self._ledger)
        channel.send(protocol.Joined())
        self._groups.prove(self._device)

        self._state = RankState(self._namespace) if rank == 0 else None
        self._ambient = Ambient(remote_root=directory or None)
        self._modules = LocalModules()
        carrier = self._device if backend == "nccl" else torch.device("cpu")
        courier = Courier(workspace.secret_file(folder).read_bytes())
        self._replicas = Replicas(courier, carrier)
        ranks_here = len(devices.split(","))
        self._steps = Steps(Rollback(self._device, ranks_here) if backend == "nccl" else None)
        self._survivor = rescue.Survivor(self._namespace)
        self._is_aborted = False
        self._observer = Observer(self._device, stacks, self._replicas.note_training)
        self._prober = Prober(self._ledger, backend == "nccl")
        self._cells = CellRunner(self._namespace, self._device, self._before_interrupt)
        self._inbox: queue.SimpleQueue[Delivery | None] = queue.SimpleQueue()
        self._is_idle = True
        self._is_cell_due = False
        self._libraries = Libraries(Place(rank, size, tuple(devices.split(","))))
        self._shards = survey.OwnShards(self._namespace)
        spawning.install(folder)
        self._link = frontend.install(channel)

    def serve(self) -> None:
        threading.Thread(target=self._listen, name="nb_ddp listener", daemon=True).start()
        uuid = runtime.uuid(torch, self._device) if self._gpu else None
        self._channel.send(protocol.Ready(uuid))
        handlers: dict[type, Callable[[Delivery], None]] = {
            protocol.Find: self._find,
            protocol.Prepare: self._prepare,
            protocol.Execute: self._execute,
            protocol.Collect: self._collect,
            protocol.Survey: self._survey,
            protocol.SendShards: self._send_shards,
            protocol.Receipt: self._acknowledge,
            protocol.Inspect: self._inspect,
            protocol.Recover: self._recover,
            protocol.Fetch: self._fetch,
            protocol.Rescue: self._rescue,
        }
        while delivery := self._next_request():
            try:
                handlers[type(delivery.message)](delivery)
            except Exception as error:
                traceback.print_exception(error, file=sys.__stderr__)
                self._channel.send(protocol.Trouble(text.error(error)))
            finally:
                delivery.close()
                del delivery
        self._exit()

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
                return delivery

    def _listen(self) -> None:
        # Python runs handlers in the main thread, so that is the one a signal must wake.
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
        while delivery := self._channel.receive():
            message = delivery.message
            if isinstance(message, protocol.Probe):
                self._link.send_points()
                self._answer_probe(message)
            elif isinstance(message, protocol.Answer):
                self._link.deliver(message)
            elif isinstance(message, protocol.Hold):
                steps, is_training = self._steps.boundary.hold(), self._steps.is_training
                self._channel.send(protocol.Holding(message.asked_at, steps, is_training))
            elif isinstance(message, protocol.StopAt):
                self._steps.boundary.stop_at(message)
            elif isinstance(message, protocol.Save):
                self._steps.begin_saving(self._replicas.trained, self._say_saved)
            elif isinstance(message, protocol.Abort):
                self._is_aborted = True
                self._steps.boundary.insist()
                self._groups.begin_abort()
            elif isinstance(message, protocol.Insist):
                self._cells.insist()
                self._steps.boundary.insist()
            else:
                self._is_cell_due |= isinstance(message, protocol.Execute)
                self._inbox.put(delivery)
        if not self._is_idle:
            os.kill(os.getpid(), signal.SIGKILL)
        self._inbox.put(None)

    def _say_saved(self) -> None:
        self._channel.send(protocol.Saved())

    def _before_interrupt(self) -> None:
        """The user's handler may write a checkpoint. A queued step must be done, or taken back."""
        if not self._is_aborted:
            self._steps.await_queued_steps()
        if self._is_aborted:
            self._steps.undo_aborted_steps()

    def _answer_probe(self, probe: protocol.Probe) -> None:
        passes = self._observer.notes.backward_passes
        # The main thread may be changing what is read here. The next probe tries again.
        with contextlib.suppress(RuntimeError, KeyError):
            is_done = not self._is_cell_due
            handler = self._cells.on_interrupt
            snapshot = self._prober.snapshot(probe.asked_at, is_done, handler, passes)
            snapshot.awaited_import = self._cells.imports.awaited
            self._channel.send(snapshot)

    def _exit(self) -> None:
        """Run exit handlers and close the user's files, without waiting for any thread."""
        atexit._run_exitfuncs()
        self._state = None
        self._namespace.clear()
        gc.collect()
        os._exit(0)

    def _find(self, delivery: Delivery) -> None:
        request: protocol.Find = delivery.message
        self._ambient.apply(request.ambient, load=True)
        importlib.invalidate_caches()
        self._channel.send(protocol.Found({n: modules.fingerprint(n) for n in request.modules}))

    def _prepare(self, delivery: Delivery) -> None:
        request: protocol.Prepare = delivery.message
        parcel = request.parcel
        self._cells.expect_cell()
        self._steps.begin_cell()
        self._is_aborted = False
        self._ambient.apply(request.ambient, load=True)
        if self._state and request.ambient:
            self._ambient.agree(self._ambient.changes())
        self._modules.expect_new_files()
        objects: dict[int, Any] = {}
        if not self._state:
            objects = routes.follow(parcel.edges, self._namespace)
            if not request.is_second_try and not objects.keys() >= set(parcel.needs):
                expected = {edge.child for edge in parcel.edges} | set(parcel.needs)
                self._channel.send(protocol.Lacking(list(expected - objects.keys())))
                return
        reloaded = self._modules.reload_edited()
        site = unpacking.site_for(self._namespace, delivery.descriptors, share=True, gpu=self._gpu)
        if self._state:
            refusals = self._state.receive(parcel, site)
        else:
            refusals = unpacking.unpack(parcel, objects, site).refusals
        self._channel.send(protocol.Prepared(refusals, reloaded))

    def _execute(self, delivery: Delivery) -> None:
        cell: protocol.Execute = delivery.message
        os.ftruncate(self._stacks, 0)
        self._ledger.begin_cell()
        self._replicas.begin_cell()
        self._libraries.begin_cell()
        if not self._state:
            self._survivor.begin_cell()
        self._observer.begin_cell(cell.checks)
        assigned = self._cells.run(cell, lambda error: self._channel.send(failure.describe(error)))
        self._steps.boundary.close()
        self._link.end_cell()
        self._is_cell_due = False
        self._libraries.end_cell(failed=sys.last_value is not None)
        gpu_error = None
        if self._gpu:
            try:
                runtime.synchronize(torch, self._device)  # NCCL calls return before they are done
            except RuntimeError as error:
                gpu_error = text.error(error)
        progress = self._steps.end_cell(sys.last_value)
        observations = self._observer.end_cell()
        traffic, count = self._prober.traffic(), internals.world.group_count
        shown = self._cells.shown
        self._channel.send(
            protocol.Finished(
                traffic,
                assigned,
                weights.holders(self._namespace),
                shown,
                observations,
                count,
                gpu_error,
                self._cells.imports.broken,
                progress,
            )
        )

    def _collect(self, delivery: Delivery) -> None:
        assert self._state is not None
        request: protocol.Collect = delivery.message
        if self._is_aborted:  # there was no recovery
            self._replicas.drop_gradients()
        optimizers = (*self._steps.optimizers, *self._steps.damaged)
        kept = optimizers if request.keeps_trained else ()
        damaged = [parameter for each in kept for parameter in training.parameters_of(each)]
        with contextlib.closing(BufferWriter(share=False)) as out:
            results = self._state.results(request.wanted, out, self._ask_ranks, damaged)
            changes = self._ambient.changes()
            self._channel.send(protocol.Collected(results, changes), out.descriptors)
        self._ambient.agree(changes)

    def _ask_ranks(self, paths: dict[int, survey.Path]) -> list[survey.Findings]:
        self._channel.send(protocol.Survey(paths))
        while (delivery := self._inbox.get()) and isinstance(delivery.message, protocol.Survey):
            self._survey(delivery)
        return delivery.message.findings if delivery else []

    def _survey(self, delivery: Delivery) -> None:
        self._channel.send(protocol.Surveyed([self._shards.describe(delivery.message.paths)]))

    def _send_shards(self, delivery: Delivery) -> None:
        with contextlib.closing(BufferWriter(share=False)) as out:
            blobs = self._shards.write(delivery.message.uids, out)
            self._channel.send(protocol.Shards(blobs), out.descriptors)

    def _acknowledge(self, delivery: Delivery) -> None:
        assert self._state is not None
        self._state.acknowledge(delivery.message.refusals)

    def _inspect(self, delivery: Delivery) -> None:
        request: protocol.Inspect = delivery.message
        values = {
            name: self._namespace[name] for name in request.compare if name in self._namespace
        }
        summaries = weights.summarize(request.models, self._namespace)
        self._channel.send(protocol.Inspected(digest.content_digests(values), summaries))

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
        self._channel.send(protocol.Recovered(sorted(copied), self._steps.progress, dropped))

    def _rescue(self, delivery: Delivery) -> None:
        self._replicas.drop_gradients()
        with contextlib.closing(BufferWriter(share=False)) as out:
            models = self._replicas.shared_with(0)
            try:
                parcel, kept = self._survivor.pack(models, out, delivery.message.by_name)
            except CannotTravel as error:
                self._channel.send(protocol.Trouble(str(error)))
            else:
                self._channel.send(protocol.Rescued(parcel, kept), out.descriptors)

    def _fetch(self, delivery: Delivery) -> None:
        request: protocol.Fetch = delivery.message
        if request.name not in self._namespace:
            self._channel.send(protocol.Fetched(None))
            return
        with contextlib.closing(BufferWriter(share=False)) as out:
            try:
                parcel = copies.pack(
                    request.name, self._namespace[request.name], out, request.by_name
                )
            except CannotTravel as error:
                self._channel.send(protocol.Trouble(str(error)))
            else:
                self._channel.send(protocol.Fetched(parcel), out.descriptors)
