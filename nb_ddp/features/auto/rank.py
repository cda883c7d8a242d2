"""One `--auto` cell in a rank."""

import contextlib
import functools
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel
from torch.overrides import has_torch_function

from nb_ddp.base import text
from nb_ddp.compat import patches, random_streams, training
from nb_ddp.compat.internals import autograd
from nb_ddp.features.auto import statistics
from nb_ddp.features.auto.batches import Batch, Batches
from nb_ddp.features.auto.gradients import Gradients
from nb_ddp.features.auto.outcome import Outcome
from nb_ddp.features.auto.refusal import NotSplittable
from nb_ddp.features.auto.saving import Saving
from nb_ddp.features.auto.trial import Evidence, Trial, Verdict
from nb_ddp.features.auto.watching import Watch
from nb_ddp.model.protocol import Execute
from nb_ddp.rank import events
from nb_ddp.rank.audit import datasets
from nb_ddp.rank.events import Order
from nb_ddp.rank.parts import RankPart, Tools
from nb_ddp.state import tensor_digest

_MOST_TRIALS = 30
_OWN_PART = (
    "The code depends on a number that differs between ranks, such as the training loss. Use a "
    "validation loss, which is the whole set's on every rank."
)
_DIFFERENT_BRANCHES = (
    "The code takes a backward pass for {} but not for {}, so it depends on the batch's length or "
    "its loss, which differ between ranks. To skip a short batch, use `drop_last=True`."
)
_SHAPE_ERRORS = (RuntimeError, ValueError, IndexError, AssertionError)


class Part(RankPart):
    def __init__(self, tools: Tools, cell: Execute) -> None:
        self._gather, self._replicas, self._carrier = tools.gather, tools.replicas, tools.carrier
        self._rank, self._is_checked = dist.get_rank(), "auto" in cell.checks
        self._give_own_noise = functools.partial(tools.give_own_noise, cell)
        needed = (events.PASS_START, events.NEXT_INDICES, events.FETCH, events.NEXT_BATCH)
        self._is_possible = len(cell.selected) > 1 and all(each.is_available() for each in needed)
        carrier, tracker, cell_id = tools.carrier, tools.tracker, cell.request_id
        self._batches = Batches(self._rank, dist.get_world_size(), self._end_batch)
        self._batches.on_batch = self._begin_batch
        self._gradients = Gradients(carrier, tracker.stopwatch.count)
        self._saving = Saving(cell_id, tracker.store)
        self._watch: Watch | None = None
        self._trial: Trial | None = None
        self._trials = self._divisions = 0
        self._loose: list[weakref.ref[Any]] = []
        self._optimizers: weakref.WeakSet[Any] = weakref.WeakSet()
        self._rates: list[Any] = []
        self._uncompiled: weakref.WeakSet[Any] = weakref.WeakSet()
        self._is_in_backward = self._is_gradient_of_a_batch = self._has_gradients = False
        self._skipped_by_rank_0: Batch | None = None
        self._layer_patches: contextlib.ExitStack | None = None
        self._in_layers = list(map(_once_uncompiled, (self._batch_norm, self._mean_over_targets)))
        self._batches.on_pass_end = lambda: self._patch_layers(_is_part(self._batches.current))
        self.report = Outcome()

    def result(self) -> Outcome | None:
        return self.report if self._is_possible else None

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        if not self._is_possible:  # every rank runs the whole cell
            self._give_own_noise()
            yield
            return
        batches, self._own_streams = self._batches, random_streams.read()
        random_streams.write(self._gather.all_gather(self._own_streams)[0])
        self._seed = torch.initial_seed()
        on = self._while_on
        wrapped = [
            events.PASS_START.subscribed(Order.FEATURE, on(batches.start)),
            events.NEXT_INDICES.subscribed(Order.FEATURE, on(batches.next_index)),
            events.FETCH.subscribed(Order.FEATURE, on(batches.fetch)),
            events.NEXT_BATCH.subscribed(Order.FEATURE, on(batches.next)),
            events.USERS_BACKWARD.subscribed(Order.FEATURE, on(self._backward)),
            events.BEFORE_STEP.subscribed(Order.FEATURE, self._before_step),
            patches.AUTO_PLATEAU.wrapped(on(self._plateau)),
            patches.AUTO_SAVE.wrapped(on(self._save)),
            events.DDP_INIT.subscribed(Order.FEATURE, on(self._wrap_in_ddp)),
            patches.COMPILE.wrapped(on(_with_graph_breaks)),
        ]
        autograd.fix_compilers_rules()
        with contextlib.ExitStack() as hooks:
            for each in wrapped:
                hooks.enter_context(each)
            hooks.callback(self._close)
            try:
                yield
            except Exception as error:
                if type(error) in _SHAPE_ERRORS:
                    self._note_part(error)
                raise
            self._end_batch()
            if batches.split:
                self._compare_weights()

    def _note_part(self, error: Exception) -> None:
        batch = self._batches.current
        if batch and batch.kind != "whole" and batch.own < len(batch.indices):
            error.add_note(
                f"Under --auto, a rank has only part of this batch of {len(batch.indices)}. If the "
                "code counts on that size, use `len(x)` there."
            )

    def _compare_weights(self) -> None:
        """An old model may have been collected on some ranks."""
        digests = [tensor_digest(it) if it else None for it in self._gradients.whole_groups()]
        for versions in zip(*self._gather.all_gather(digests), strict=True):
            if len(set(versions) - {None}) > 1:
                raise NotSplittable(f"The ranks have ended with different weights. {_OWN_PART}")

    def _while_on(self, wrapper: Callable[..., Any]) -> Callable[..., Any]:
        batches = self._batches

        def around(call: Any, *args: Any, **kwargs: Any) -> Any:
            return wrapper(call, *args, **kwargs) if batches.is_on else call(*args, **kwargs)

        return around

    def _patch_layers(self, is_due: bool) -> None:
        """Only while a batch is a part, since TorchScript and whole graphs cannot hold them."""
        if is_due and self._layer_patches is None:
            self._layer_patches = stack = contextlib.ExitStack()
            stack.enter_context(patches.AUTO_BATCH_NORM.wrapped(self._in_layers[0]))
            stack.enter_context(patches.AUTO_TARGET_MEANS.wrapped(self._in_layers[1]))
            stack.enter_context(patches.AUTO_COMPILED.wrapped(self._call_compiled))
        elif not is_due and self._layer_patches:
            stack, self._layer_patches = self._layer_patches, None
            stack.close()

    def _call_compiled(self, call: Any, model: Any, *args: Any, **kwargs: Any) -> Any:
        """An earlier cell may have asked for a whole graph. That fails before anything has run."""
        if torch.compiler.is_compiling():
            return call(model, *args, **kwargs)
        if model not in self._uncompiled:
            try:
                return call(model, *args, **kwargs)
            except Exception as error:
                if type(error).__name__ != "Unsupported":
                    raise
                self._uncompiled.add(model)
        with torch.compiler.set_stance("force_eager"):
            return call(model, *args, **kwargs)

    def _close(self) -> None:
        batches, report = self._batches, self.report
        self._stop_watching()
        self._patch_layers(False)
        batches.share_streams()
        batches.is_on = False
        self._gradients.close()
        report.split, report.untrained = batches.split, batches.untrained

    def _turn_off(self) -> None:
        """The code sees to its ranks itself."""
        if self._batches.split:
            raise NotSplittable("This cell has split batches, and now distributes a model itself.")
        self._close()
        self.report.is_left_alone = True
        if torch.initial_seed() == self._seed:
            random_streams.write(self._own_streams)
            self._give_own_noise()

    def _wrap_in_ddp(self, init: Any, *args: Any, **kwargs: Any) -> None:
        self._turn_off()
        init(*args, **kwargs)

    def _stop_watching(self) -> None:
        if self._watch:
            self._watch.close()
        self._watch = self._trial = None

    def _begin_batch(self, batch: Batch) -> None:
        self._divisions = 0
        self._patch_layers(_is_part(batch))
        if batch.kind == "trial" and self._rank == 0:
            self._watch = self._trial = Trial(None)
        elif batch.kind == "trial":
            if evidence := self._gather.all_gather(None)[0]:
                self._watch = self._trial = Trial(evidence)
            else:
                self._skipped_by_rank_0 = batch
        elif torch.is_grad_enabled() and (batch.is_first or batch.kind == "whole"):
            self._watch = Watch()

    def _end_batch(self) -> None:
        has_skipped_trial = self._trial is not None
        self._stop_watching()
        if not has_skipped_trial:
            return
        if self._rank:  # it has a trial only after rank 0's backward pass
            raise NotSplittable(_DIFFERENT_BRANCHES.format("a whole batch", "half of it"))
        self._gather.all_gather(None)  # the others wait for its evidence

    def _backward(
        self, backward: Any, tensors: Any, grad_tensors: Any = None, *args: Any, **kwargs: Any
    ) -> None:
        if self._is_in_backward:
            backward(tensors, grad_tensors, *args, **kwargs)
            return
        batch, watch, trial = self._batches.current, self._watch, self._trial
        losses = [tensors] if isinstance(tensors, torch.Tensor) else list(tensors)
        if watch and self._is_distributed(watch):
            self._turn_off()
            backward(tensors, grad_tensors, *args, **kwargs)
            return
        if batch and batch is self._skipped_by_rank_0:
            raise NotSplittable(_DIFFERENT_BRANCHES.format("half a batch", "all of it"))
        models = list(watch.models) if watch else []
        if trial and batch:
            trial.close()
            self._trial = None
            self._try(
                trial,
                batch,
                losses[0] if grad_tensors is None else (losses[0] * _first(grad_tensors)),
            )
        elif watch and batch and not batch.is_trained:
            self._batches.learn(batch, models)
            self._compare_ranks(batch)
            batch.run.facts.needs_trial &= self._is_checked
        if watch or not batch:
            self._adopt(models, losses)
        self._is_gradient_of_a_batch, self._has_gradients = batch is not None, True
        if batch:
            batch.is_trained = True
            if batch.kind == "split" and batch.run.facts.is_summed:
                tensors = [each / batch.weight for each in losses]
        self._gradients.begin(batch.weight if batch else float(self._rank == 0))
        self._is_in_backward = True
        try:
            backward(tensors, grad_tensors, *args, **kwargs)
            self._gradients.finish()
        finally:
            self._is_in_backward = False
            self._gradients.end()
        if batch and batch.kind != "split":
            self._gradients.copy_from_rank_0(it for each in models for it in each.buffers())

    def _is_distributed(self, watch: Watch) -> bool:
        parameters = (it for each in watch.models for it in each.parameters())
        return (
            self._batches.has_sharded_loader
            or any(
                isinstance(it, DistributedDataParallel)
                for each in watch.models
                for it in each.modules()
            )
            or any(type(each).__name__ in ("DTensor", "FlatParameter") for each in parameters)
        )

    def _compare_ranks(self, batch: Batch) -> None:
        if not batch.is_first:
            return
        samples = list(datasets.base_of(batch.run.loader.dataset, batch.indices)[1])
        found = self._gather.all_gather((repr(samples), [float(each) for each in self._rates]))
        if len({each[0] for each in found}) > 1:
            raise NotSplittable(
                "The ranks have drawn different samples for one batch. Give the generator that "
                "splits or shuffles the data a seed. If each rank takes its own part, drop --auto."
            )
        if self._batches.split and any(each[1] != found[0][1] for each in found):
            raise NotSplittable(f"The ranks have different learning rates. {_OWN_PART}")

    def _adopt(self, models: list[Any], losses: list[Any]) -> None:
        for model in models:
            if self._gradients.adopt(model.parameters()):
                self._replicas.adopt(model)
        # A leaf that is new in each step, such as an adversarial input, belongs to its samples.
        leaves = {
            id(it): it for each in losses for it in autograd.leaves_of_graph(each)[0]
        }.values()
        earlier = {id(it) for each in self._loose if (it := each()) is not None}
        batch = self._batches.current
        is_lasting = batch is None or not batch.is_trained
        self._gradients.adopt(
            it
            for it in leaves
            if isinstance(it, torch.nn.Parameter) or (is_lasting and id(it) in earlier)
        )
        self._loose = [weakref.ref(each) for each in leaves]

    def _try(self, trial: Trial, batch: Batch, loss: torch.Tensor) -> None:
        facts, verdict = batch.run.facts, None
        if self._rank == 0:
            self._gather.all_gather(trial.gather(loss.sum()))
        elif self._rank == 1:
            verdict = trial.judge(loss.sum(), batch.own / len(batch.indices))
        self._take(self._gather.all_gather(verdict)[1], batch, trial.evidence)
        facts.counts_targets = trial.evidence.counts_targets

    def _take(self, verdict: Verdict, batch: Batch, evidence: Evidence) -> None:
        facts, report = batch.run.facts, self.report
        self._trials += verdict.kind == "again"
        if verdict.kind == "refused":
            raise NotSplittable(
                f"{verdict.words}\nNo split batch has changed the weights."
                if not self._batches.split
                else verdict.words
            )
        if verdict.kind == "again" and self._trials < _MOST_TRIALS:
            batch.run.has_trial = False
            return
        facts.needs_trial, facts.is_summed = False, verdict.kind == "sum"
        if verdict.kind in ("mean", "sum"):
            report.losses.add("tokens" if evidence.counts_targets else verdict.kind)
        else:
            report.unchecked = verdict.words or "its gradients were zero, or not finite"

    def _before_step(self, optimizer: Any, args: Any, kwargs: Any) -> None:
        has_closure = len(args) > 1 or kwargs.get("closure")
        if not self._batches.is_on:
            return
        batch = self._batches.current
        if has_closure and isinstance(optimizer, torch.optim.LBFGS):
            raise NotSplittable("LBFGS uses the loss's value, which is only one rank's part.")
        if batch and not (self._has_gradients or has_closure):
            raise NotSplittable(
                "No `backward()` has come before this step. Gradients from `torch.autograd.grad` "
                "cannot be averaged."
            )
        if not (self._is_gradient_of_a_batch or (has_closure and batch)):
            raise NotSplittable(
                "This step's batch did not come straight from a DataLoader, so it cannot be split. "
                "Loop over `DataLoader(TensorDataset(x, y), batch_size)`, with no `list` or "
                "`cycle` around it, and call `backward()`."
            )
        if (
            batch
            and batch.kind == "split"
            and (batch.is_first or optimizer not in self._optimizers or not batch.is_trained)
        ):
            stray = [p for p in training.parameters_of(optimizer) if not self._gradients.knows(p)]
            if any(each.grad is not None for each in stray) or not (
                batch.is_trained or has_closure
            ):
                raise NotSplittable(
                    f"This optimizer has {text.count(len(stray), 'parameter')} that no averaged "
                    "backward pass reached. Make models and optimizers before the loop, and get "
                    "their gradients with `backward()`."
                )
        self._optimizers.add(optimizer)
        self._rates = [each.get("lr", 0) for each in optimizer.param_groups]

    def _batch_norm(self, plain: Any, *args: Any, **kwargs: Any) -> Any:
        batch = self._batches.current
        if batch and batch.kind == "split":
            return statistics.batch_norm(plain, batch.weight, self._carrier, *args, **kwargs)
        if batch and batch.kind == "trial" and self._rank and args[0].numel() == args[0].shape[1]:
            return plain(args[0].expand(2, *args[0].shape[1:]), *args[1:], **kwargs)[:1]
        return plain(*args, **kwargs)

    def _mean_over_targets(self, call: Any, *args: Any, **kwargs: Any) -> Any:
        """A part counts by its share of the targets, which may not be that of the samples."""
        loss, batch, trial = call(*args, **kwargs), self._batches.current, self._trial
        is_counted = batch and batch.kind == "split" and batch.run.facts.counts_targets
        if not (batch and (trial or is_counted) and loss.requires_grad):
            return loss
        if (divisor := statistics.divisor(*args, **kwargs)) is None:
            return loss
        own = divisor.value
        if trial and trial.is_gathering:
            trial.evidence.divisors.append(float(own))
            trial.evidence.counts_targets |= float(own) != batch.own or divisor.may_vary
            return loss
        self._divisions += 1
        if not trial:
            whole: Any = statistics.summed(own.clone(), self._carrier)
        elif trial.evidence.counts_targets and self._divisions <= len(trial.evidence.divisors):
            whole = trial.evidence.divisors[self._divisions - 1]
        else:
            return loss
        factor = (own / whole * len(batch.indices) / batch.own).to(loss.dtype)
        loss.register_hook(lambda gradient: gradient * factor)
        return loss

    def _plateau(self, step: Any, scheduler: Any, metrics: Any, *args: Any, **kwargs: Any) -> Any:
        """A training loss is each rank's own."""
        self._end_batch()
        values = self._gather.all_gather(float(metrics))
        mean = sum(values) / len(values) if len(set(values)) > 1 else metrics
        return step(scheduler, mean, *args, **kwargs)

    def _save(self, save: Any, *args: Any, **kwargs: Any) -> None:
        self._saving.save(save, self._batches.yielded, *args, **kwargs)


def _is_part(batch: Batch | None) -> bool:
    return batch is not None and batch.kind != "whole"


def _with_graph_breaks(compile: Any, *args: Any, **options: Any) -> Any:
    """The layers that use the whole batch's statistics communicate, outside the graph."""
    return compile(*args, **options | {"fullgraph": False})


def _once_uncompiled(wrapper: Callable[..., Any]) -> Any:
    """It is called from compiled models, and depends on a state that changes with each batch."""

    def once(call: Any, *args: Any, **kwargs: Any) -> Any:
        # Under a function mode, torch's function comes here again, with the mode off.
        is_handed_on = has_torch_function((*args, *kwargs.values()))
        return call(*args, **kwargs) if is_handed_on else wrapper(call, *args, **kwargs)

    return autograd.uncompiled(once)


def _first(gradients: Any) -> Any:
    first = gradients if isinstance(gradients, torch.Tensor) else gradients[0]
    return 1 if first is None else first
