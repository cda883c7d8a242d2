"""Connects the audits to what a cell does. None of them communicates with another rank."""

import contextlib
import os
import weakref
from collections.abc import Callable
from typing import Any

import torch
import wrapt
from torch.nn.modules.module import register_module_module_registration_hook

from nb_ddp.compat import patches
from nb_ddp.compat.accelerators import runtime
from nb_ddp.compat.internals import groups, modules, tensors
from nb_ddp.compat.internals.autograd import may_use_tensors
from nb_ddp.model.notes import ForwardInputs, LateNoSync
from nb_ddp.model.protocol import Observations
from nb_ddp.rank import events, python_events, stacks
from nb_ddp.rank.audit import checksums
from nb_ddp.rank.audit.context import AuditContext, is_sampled
from nb_ddp.rank.audit.data import DataAudit
from nb_ddp.rank.audit.exchanges import ExchangeAudit
from nb_ddp.rank.audit.files import FileAudit
from nb_ddp.rank.audit.noise import NoiseAudit
from nb_ddp.rank.audit.steps import StepAudit
from nb_ddp.rank.collectives.tracker import Tracker
from nb_ddp.rank.events import Order
from nb_ddp.rank.training.replicas import Replicas
from nb_ddp.state import tensor_digest

_FILE_CHECKS = {"shared_file", "file_race"}
_FILE_EVENTS = {"open", "os.rename", "fcntl.flock", "fcntl.lockf"}


class Auditor:
    def __init__(
        self,
        device: torch.device,
        replicas: Replicas,
        tracker: Tracker,
        report: Callable[[str], object],
    ) -> None:
        self._device, self._replicas, self._tracker = device, replicas, tracker
        self._report = report
        self._noise = NoiseAudit()
        self.data = DataAudit(self._noise)
        self._foreign_before: dict[int, int] = {}
        self.begin_cell(frozenset())
        events.DDP_FORWARD.subscribe(Order.AUDIT, self._before_forward)
        events.UPDATE_BEGINS.subscribe(Order.AUDIT, self._before_update)
        self._update_ends = events.UPDATE_ENDS.subscribe(Order.AUDIT, self._after_update)
        events.SCHEDULING.subscribe(Order.AUDIT, self._before_scheduling)
        events.BACKWARD.subscribe(Order.AUDIT, self._before_backward)
        patches.SAVE.wrap(self._opener(0, "w"))
        register_module_module_registration_hook(self._note_data_parallel)
        wrapt.register_post_import_hook(self._hear_safetensors, patches.TENSORS_READ.module)
        os.register_at_fork(after_in_child=self._turn_off)
        python_events.listen(_FILE_EVENTS, self._hear)

    def begin_cell(self, checks: frozenset[str]) -> None:
        self.context = context = AuditContext(checks, self._report)
        self._steps = StepAudit(context, self._replicas)
        self._files = FileAudit(context, self._tracker.traffic)
        self._tracker.on_call = ExchangeAudit(context).see
        self.data.begin_cell(context)
        self._wrappers: weakref.WeakKeyDictionary[Any, list[int]] = weakref.WeakKeyDictionary()
        self._wrappers_seen = 0
        self._syncing: weakref.ref[Any] | None = None
        """The wrapper of the last forward pass, if that was outside `no_sync`."""
        self._has_data_parallel = False
        self._is_watching_noise = False

    def end_training(self, is_sound: bool) -> None:
        """Call this while the cell's models still exist, and before waiting for the GPU."""
        self._noise.end()
        with self.context.guard():
            self.data.end_cell()
            self._steps.note_schedules()
            if is_sound and self.context.checks & {"drift", "nan", "optimizer"}:
                self._steps.end_cell()

    def end_cell(self) -> Observations:
        context, seen = self.context, Observations(data_parallel=self._has_data_parallel)
        with contextlib.suppress(RuntimeError):  # the GPU has failed
            context.settle()
        seen.written, seen.steps, seen.notes = (
            self._files.end_cell(),
            context.steps,
            context.drain(),
        )
        context.checks = frozenset()
        if self._device.type != "cpu":
            held = runtime.memory_on_others(torch, self._device)
            grown = {i: size for i, size in held.items() if size > self._foreign_before.get(i, 0)}
            seen.foreign_gpus, self._foreign_before = grown, held
        return seen

    def _before_update(self, optimizer: Any) -> None:
        context = self.context
        context.steps += 1
        if context.checks:
            self.data.before_update()
            if self._steps.before_update(optimizer) or context.waiting:
                self._update_ends.turn(True)

    def _after_update(self, optimizer: Any) -> None:
        self._update_ends.turn(False)
        context = self.context
        steps = self._steps.after_update(optimizer)
        if steps == 1 and not self._is_watching_noise:
            self._is_watching_noise = True
            self._noise.begin(context)
        elif steps == 2:
            self._noise.end()
        if context.waiting:
            with context.guard():
                context.settle()

    def _before_scheduling(self, scheduler: Any, optimizer: Any) -> None:
        self._steps.before_scheduling(scheduler, optimizer)

    def _turn_off(self) -> None:
        self.context.checks = frozenset()
        self._noise.end()

    def _before_forward(self, call: Any, wrapper: Any, *inputs: Any, **kwargs: Any) -> Any:
        context = self.context
        if not torch.is_grad_enabled():
            context.has_evaluated = True
            return call(wrapper, *inputs, **kwargs)
        context.passes += 1
        context.is_unsynced = not wrapper.require_backward_grad_sync
        self._syncing = None if context.is_unsynced else weakref.ref(wrapper)
        context.is_joining |= modules.is_joining(wrapper)
        if (counts := self._wrappers.get(wrapper)) is None:
            self._wrappers_seen += 1
            counts = self._wrappers[wrapper] = [self._wrappers_seen, 0]
            context.peers = groups.members(wrapper.process_group)
        counts[1] += 1
        if is_sampled(counts[1]) and "same_batches" in context.checks and may_use_tensors():
            with context.guard():
                self._note_batch(counts[0], counts[1], tensors.leaves((inputs, kwargs)))
        return call(wrapper, *inputs, **kwargs)

    def _before_backward(self, run: Any, *args: Any, **kwargs: Any) -> Any:
        if (syncing := self._syncing) and not torch.compiler.is_compiling():
            wrapper, self._syncing = syncing(), None
            is_late = wrapper is not None and not wrapper.require_backward_grad_sync
            if is_late and kwargs.get("accumulate_grad") and not self.context.has_late_no_sync:
                self.context.has_late_no_sync = True
                self.context.note(LateNoSync(stacks.calling_line()))
        return run(*args, **kwargs)

    def _note_batch(self, wrapper: int, number: int, leaves: list[Any]) -> None:
        values = [
            checksums.of_sequence(each) if runtime.is_on_gpu(each) else tensor_digest([each])
            for each in leaves
            if checksums.is_dense(each)
        ]
        if values:
            size, peers = (
                sum(it.numel() for it in leaves if checksums.is_dense(it)),
                self.context.peers,
            )
            self.context.note_later(
                values, lambda found: ForwardInputs(wrapper, number, found, size, peers)
            )

    def _note_data_parallel(self, holder: Any, *_: object) -> None:
        self._has_data_parallel |= isinstance(holder, torch.nn.DataParallel)

    def _opener(self, place: int, mode: str) -> Callable[..., Any]:
        """Reports a file that native code opens, for which Python sends no audit event."""

        def opener(call: Any, *args: Any, **kwargs: Any) -> Any:
            for target in args[place : place + 1]:
                self._hear("open", (target, mode))
            return call(*args, **kwargs)

        return opener

    def _hear_safetensors(self, _: Any) -> None:
        patches.TENSORS_READ.wrap(self._opener(0, "r"))
        patches.TENSORS_WRITE.wrap(self._opener(1, "w"))

    def _hear(self, event: str, arguments: tuple[Any, ...]) -> None:
        if not self.context.checks & _FILE_CHECKS:
            return
        # The call itself reports a bad argument, and another thread may be changing the counters.
        with contextlib.suppress(OSError, ValueError, RuntimeError):
            if event == "os.rename":
                self._files.see(arguments[1], is_write=True, is_atomic=True)
            elif event != "open":
                self._files.see_lock(arguments[0], arguments[1])
            # Appending to one log from every rank is usually meant.
            elif arguments[1] and not {"a", "x"} & set(arguments[1]):
                self._files.see(arguments[0], is_write="w" in arguments[1])
