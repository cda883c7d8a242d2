"""Follows a cell's optimizer steps, to know whether its weights are those of a whole step."""

import contextlib
import itertools
import sys
import threading
import time
import traceback
import weakref
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, replace
from types import FrameType
from typing import Any

import torch

from nb_ddp.compat import training
from nb_ddp.compat.internals import autograd, modules, tensors
from nb_ddp.compat.taken_apart import FLATTENED
from nb_ddp.model.protocol import Progress
from nb_ddp.rank import events
from nb_ddp.rank.events import Order
from nb_ddp.rank.training.boundary import StepBoundary
from nb_ddp.rank.training.iterations import NextIteration
from nb_ddp.rank.training.late_updates import LateUpdates
from nb_ddp.rank.training.pause import Pause
from nb_ddp.rank.training.rollback import Rollback

_TRAINING_IF_WITHIN = 3.0


@dataclass
class _OptimizerUse:
    """How the training loop uses one optimizer."""

    optimizer: weakref.ref[Any]
    is_sharded: bool
    ends_a_step: bool = True
    """False once another optimizer has followed it with no forward pass in between."""
    is_scheduled_each_step: bool = False
    steps_since_scheduler: int = 0


class Steps:
    def __init__(self, rollback: Rollback | None, pause: Pause) -> None:
        """`rollback` is given on GPUs, where a call returns before its work is done."""
        self._rollback, self._pause = rollback, pause
        self._iteration = NextIteration()
        self._has_peers = torch.distributed.get_world_size() > 1
        self._main = threading.main_thread().ident
        self.begin_cell()
        events.BEFORE_STEP.subscribe(Order.STOPPING, self._before_step)
        events.AFTER_STEP.subscribe(Order.STOPPING, self._after_step)
        events.BACKWARD.subscribe(Order.STOPPING, self._count_backward)
        events.SCHEDULER_STEP.subscribe(Order.STOPPING, self._schedule)

    def begin_cell(self) -> None:
        if self._rollback:
            self._rollback.begin_cell()
        self.progress, self._late_updates = Progress(), LateUpdates()
        self.boundary = StepBoundary(self.progress, self.is_updating, self._owes_anything)
        self.damaged: list[Any] = []
        """Optimizers that were left with half a step, or with one on unreduced gradients."""
        self._uses: weakref.WeakKeyDictionary[Any, _OptimizerUse] = weakref.WeakKeyDictionary()
        self._updating: dict[Any, _OptimizerUse] = {}
        self._latest: _OptimizerUse | None = None
        self._forward_mark: object = None
        self.passes = 0
        self._stepped_at = -_TRAINING_IF_WITHIN
        self._ends: deque[tuple[float, int]] = deque([(time.monotonic(), 0)], maxlen=3)
        """For each of the last steps: when it ended, and the number of backward passes by then."""

    def begin_saving(self, models: list[Any], then: Callable[[], None]) -> None:
        assert self._rollback is not None
        self._rollback.begin_saving(models, self.has_trained, then)

    @property
    def optimizers(self) -> list[Any]:
        """The optimizers that have stepped in this cell."""
        return list(self._uses)

    @property
    def is_training(self) -> bool:
        since = time.monotonic() - self._stepped_at
        return since < max(_TRAINING_IF_WITHIN, 1.5 * self.step_seconds)

    @property
    def has_trained(self) -> bool:
        return bool(self.progress.steps or self.passes)

    @property
    def step_seconds(self) -> float:
        """The longer of the last two steps, since a CPU that runs ahead sees one as too short.

        It is 0 if the loop accumulates gradients: such steps are too far apart to wait for.
        """
        pairs = list(itertools.pairwise(self._ends.copy()))
        if any(later[1] - earlier[1] > 1 for earlier, later in pairs):
            return 0
        return max((later[0] - earlier[0] for earlier, later in pairs), default=0)

    def _count_backward(self, run: Any, *args: Any, **kwargs: Any) -> Any:
        self.passes += not torch.compiler.is_compiling()
        return run(*args, **kwargs)

    def is_updating(self) -> bool:
        return bool(self._updating)

    def _owes_scheduler(self) -> bool:
        use = self._latest
        return bool(use and use.is_scheduled_each_step and use.steps_since_scheduler == 1)

    def _owes_anything(self) -> bool:
        return bool(self._late_updates) or self._owes_scheduler()

    def _is_followed(self) -> bool:
        return not torch.compiler.is_compiling() and threading.get_ident() == self._main

    def _before_step(self, optimizer: Any, args: Any, kwargs: Any) -> Any:
        if (use := self._latest) is None or use.optimizer() is not optimizer:
            events.OTHER_OPTIMIZER.send(optimizer)
            use = None
        if threading.get_ident() != self._main:
            return None
        closure = args[1] if len(args) > 1 else kwargs.get("closure")
        if not callable(closure):
            self._begin_update(optimizer, use)
            return None
        closure = self._then_update(closure, optimizer)
        if len(args) > 1:
            return (args[0], closure, *args[2:]), kwargs
        return args, kwargs | {"closure": closure}

    def _then_update(self, closure: Callable[..., Any], optimizer: Any) -> Callable[..., Any]:
        """Lightning runs forward and backward inside `step`. No weight changes until they end."""

        def compute(*args: Any, **kwargs: Any) -> Any:
            loss = closure(*args, **kwargs)
            if optimizer not in self._updating:
                self._begin_update(optimizer, None)
            return loss

        return compute

    def _begin_update(self, optimizer: Any, use: _OptimizerUse | None) -> None:
        if not self._updating:
            events.UPDATE_BEGINS.send(optimizer)
        progress, rollback = self.progress, self._rollback
        if (progress.steps + 1) & progress.steps == 0 and self._has_peers:  # steps 1, 2, 4, 8...
            self._late_updates.look(training.parameters_of(optimizer))
        if rollback:
            rollback.await_turn(optimizer, has_late_updates=bool(self._late_updates))
        self.boundary.admit_step()
        use = use or self._use_of(optimizer)
        if rollback:
            rollback.before_step(optimizer, replace(progress, steps=progress.steps - 1))
        self._updating[optimizer] = use
        progress.sharded_steps += use.is_sharded
        self._stepped_at = time.monotonic()

    def _use_of(self, optimizer: Any) -> _OptimizerUse:
        if (use := self._uses.get(optimizer)) is None:
            weights = training.parameters_of(optimizer)
            is_sharded = any(tensors.is_divided(it) or FLATTENED in vars(it) for it in weights)
            use = self._uses[optimizer] = _OptimizerUse(weakref.ref(optimizer), is_sharded)
        return use

    def _after_step(self, optimizer: Any) -> None:
        is_main = threading.get_ident() == self._main
        if not is_main or (use := self._updating.pop(optimizer, None)) is None:
            return
        if self._rollback:
            self._rollback.after_step(optimizer)
        if self._updating:
            return  # another optimizer's `step` has called this one
        use.steps_since_scheduler += 1
        forward_mark = autograd.forward_mark()
        if self._latest is not use and self._latest and self._forward_mark == forward_mark:
            self._latest.ends_a_step = False
        self._latest, self._forward_mark = use, forward_mark
        for handler in events.UPDATE_ENDS.handlers:  # cheaper than `send`
            handler(optimizer)
        if not use.ends_a_step:
            return
        self._ends.append((time.monotonic(), self.passes))
        for handler in events.STEP_ENDS.handlers:
            handler()
        for handler in events.STEP_BEGINS.handlers:
            handler()
        if self.boundary.order and self.boundary.is_due:
            self._iteration.call_at_next(sys._getframe(3), self.boundary.stop_here)
        elif self._pause.order and self._pause.is_due(self.progress.steps):
            self._iteration.call_at_next(sys._getframe(3), self._pause_here)

    def _pause_here(self, frame: FrameType) -> None:
        self._pause.stay(frame, self.progress.steps)

    def end_training(self) -> None:
        self._iteration.forget()
        self.boundary.close()

    def _schedule(self, step: Any, scheduler: Any, *args: Any, **kwargs: Any) -> Any:
        optimizer = getattr(scheduler, "optimizer", None)
        if self._is_followed():  # a framework may have wrapped the optimizer
            events.SCHEDULING.send(scheduler, getattr(optimizer, "optimizer", optimizer))
        if not (self._is_followed() and optimizer and (use := self._uses.get(optimizer))):
            return step(scheduler, *args, **kwargs)
        if self._rollback:
            self._rollback.before_scheduling(scheduler)
        result = step(scheduler, *args, **kwargs)
        self.progress.scheduler_steps += 1
        if use.steps_since_scheduler:
            use.is_scheduled_each_step = use.steps_since_scheduler == 1
            use.steps_since_scheduler = 0
        return result

    def await_queued_steps(self) -> None:
        """Waits for the GPU's last step. That is needless if all ranks stopped after that step."""
        if self._rollback and self.boundary.stopped_after is None:
            with contextlib.suppress(RuntimeError):  # the GPU has failed
                for optimizer in self.optimizers:
                    self._rollback.await_last_step(optimizer)

    def undo_aborted_steps(self) -> None:
        """After an abort, restores the state of the last step that the GPU had finished."""
        if self._rollback:
            saved = self._rollback.restore()
            self.damaged += saved.damaged
            if saved.progress:
                vars(self.progress).update(vars(saved.progress))
                self._updating.clear()
                self._latest = None

    def end_cell(self, error: BaseException | None) -> Progress:
        """Call this only after the GPU has finished the cell's work."""
        self.undo_aborted_steps()
        progress, frames = self.progress, _codes_of(error)
        progress.owes_scheduler = self._owes_scheduler()
        for optimizer, use in self._updating.items():
            before, after = modules.step_hooks(optimizer)
            if _ran_any(frames, before):
                progress.steps -= 1
                progress.sharded_steps -= use.is_sharded
            elif _ran_any(frames, after):
                progress.owes_scheduler = use.is_scheduled_each_step
            else:
                self.damaged.append(optimizer)
        self._updating.clear()
        if error is not None and self._has_peers:
            self._late_updates.catch_up(error, has_weights=not self.damaged)
        self._late_updates = LateUpdates()
        progress.is_damaged = bool(self.damaged)
        progress.is_at_boundary = self.boundary.stopped_after == progress.steps
        return progress

    def take_over(self, source: Progress, copied: set[int]) -> None:
        """The parameters with these ids, and their optimizers, have been copied from a peer."""
        self.damaged = [
            optimizer
            for optimizer in self.damaged
            if not copied >= {id(p) for p in training.parameters_of(optimizer) if p.requires_grad}
        ]
        self.progress.is_damaged = bool(self.damaged) or source.is_damaged
        self.progress.owes_scheduler = source.owes_scheduler


def _codes_of(error: BaseException | None) -> set[object]:
    return (
        {each.f_code for each, _ in traceback.walk_tb(error.__traceback__)}
        if error is not None
        else set()
    )


def _ran_any(codes: set[object], hooks: list[Any]) -> bool:
    """The user's step hooks run between ours, but they are not part of the update."""
    return any(getattr(hook, "__code__", None) in codes for hook in hooks)
