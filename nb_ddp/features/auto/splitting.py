"""Connects the parts of `--auto` to the rank's events, for one cell."""

import contextlib
import functools
import json
import weakref
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch.nn.parallel import DataParallel, DistributedDataParallel

from nb_ddp import state
from nb_ddp.base import text
from nb_ddp.compat import patches, training
from nb_ddp.compat.internals import autograd
from nb_ddp.features.auto import functions, joining, whole_batch
from nb_ddp.features.auto.accumulation import Accumulation
from nb_ddp.features.auto.calls import Calls, can_split_now
from nb_ddp.features.auto.gradients import Gradients
from nb_ddp.features.auto.loading import Loading
from nb_ddp.features.auto.outcome import Outcome
from nb_ddp.features.auto.ranks import ranks
from nb_ddp.features.auto.refusal import NotSplittable
from nb_ddp.features.auto.sharding.cell import Sharding
from nb_ddp.features.auto.stand_ins import StandIns
from nb_ddp.features.auto.trees import Tree
from nb_ddp.features.auto.whole_parts import WholeParts
from nb_ddp.model.protocol import Execute
from nb_ddp.rank import events
from nb_ddp.rank.events import Order
from nb_ddp.rank.parts import Tools


class Splitting:
    def __init__(self, tools: Tools, cell: Execute, leave_alone: Callable[[], None]) -> None:
        self._tools, self._cell_id, self._leave_alone = tools, cell.request_id, leave_alone
        self._notify: Callable[[str], None] = (lambda _: None) if ranks.rank else tools.notify
        self._gradients = Gradients(tools.carrier, tools.tracker.stopwatch.count)
        advise = self._notify if "auto" in cell.checks else lambda _: None
        self._whole, self._loading = WholeParts(tools.device, advise), Loading(advise, tools.counts)
        self._calls = Calls(self._gradients, self._whole, lambda is_on: self._modules.turn(is_on))
        self._calls.on_model = self._note_model
        self.sharding = Sharding(tools.device, self._notify)
        self._called: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        self._trained: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        self._optimizers: weakref.WeakSet[Any] = weakref.WeakSet()

    def install(self, stack: StandIns) -> None:
        stack.enter_context(whole_batch.for_a_cell())
        joining.begin_cell(functools.partial(functions.apply, self._calls))
        stack.callback(self._gradients.close)
        stack.callback(self._calls.close)
        stack.callback(self._loading.close)
        # Compiled code could not be split at the modules inside it. A split call compiles as usual.
        stack.enter_context(torch.compiler.set_stance("force_eager"))
        self._modules = stack.enter_context(
            events.MODULE_CALL.subscribed(Order.FEATURE, self._call)
        )
        autograd.hide_from_compiler(torch.nn.Module.__call__.__code__)
        Accumulation(self._calls.note_divided, self.sharding.before_call).install(stack)
        stack.replace(patches.EXPORT, self._calls.run_unsplit)
        for event, handler in (
            (events.BACKWARD, self._backward),
            (events.BEFORE_STEP, self._before_step),
            (events.PASS_START, self._begin_pass),
            (events.NEXT_INDICES, self._loading.next_indices),
            (events.BATCHES_SKIPPED, self._loading.skip),
            (events.FETCH, self._loading.fetch),
            (events.NEXT_BATCH, self._loading.next_batch),
        ):
            is_for_loading = event not in (events.BACKWARD, events.BEFORE_STEP, events.PASS_START)
            if not is_for_loading or _can_split_loading():
                stack.enter_context(event.subscribed(Order.FEATURE, handler))

    def outcome(self) -> Outcome:
        counts = self._calls.split_models, self._loading.split
        return Outcome(False, *counts, self._whole.names(), sum(self.sharding.sizes.values()))

    def _call(self, call: Any, module: Any, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling() or not ranks.are_together():
            return call(module, *args, **kwargs)
        if self._calls.is_run_again(module):
            return self._calls.run_again(call, module, args, kwargs)
        if not can_split_now():
            return call(module, *args, **kwargs)
        kind = type(first := next(module.parameters(), None)).__name__
        if is_distributed := isinstance(module, DistributedDataParallel) or kind == "DTensor":
            self._leave_alone()
        if is_distributed or first is None or first.is_meta or kind == "FakeTensor":
            return call(module, *args, **kwargs)
        if isinstance(module, DataParallel):  # on one device, it only moves its arguments there
            tree = Tree((args, kwargs))
            args, kwargs = tree.rebuilt(each.to(first.device) for each in tree.tensors)
            return module.module(*args, **kwargs)
        return self._calls.call_module(call, module, args, kwargs)

    def _note_model(self, model: Any) -> None:
        self.sharding.before_call(model)
        if torch.is_grad_enabled() and id(model) not in self._trained:
            self._called[id(model)] = model

    def _begin_pass(self, start: Any, iterator: Any, loader: Any, *args: Any, **kwargs: Any) -> Any:
        if ranks.are_together() and training.shards_of(loader) > 1:
            self._leave_alone()
        elif ranks.are_together():
            self._loading.begin_pass(iterator, loader, any((*args, *kwargs.values())))
        return start(iterator, loader, *args, **kwargs)

    def _backward(self, run: Any, outputs: Any, *args: Any, **kwargs: Any) -> Any:
        if autograd.is_in_backward() or not ranks.are_together():
            return run(outputs, *args, **kwargs)
        gradients, keeps, has_graph, inputs, *rest = args
        args = gradients, keeps, has_graph, tuple(map(joining.origin, inputs)), *rest
        if not kwargs.get("accumulate_grad"):
            with torch.set_grad_enabled(has_graph), self._gradients.before_hooks():
                return tuple(map(self._true_gradient, inputs, run(outputs, *args, **kwargs)))
        if can_split_now():
            self._require_a_split()
        with self._gradients.before_hooks(), self._gradients.averaging(has_graph):
            result = run(outputs, *args, **kwargs)
        for key, model in list(self._called.items()) if self._called else ():
            if any(each.grad is not None for each in model.parameters()):
                self._trained[key] = self._called.pop(key)
                self._tools.replicas.adopt(model)
        return result

    def _true_gradient(self, source: Any, gradient: Any) -> Any:
        if type(gradient) is joining.Pending:
            return gradient.read()
        is_own = gradient is not None and self._gradients.knows(source) and not gradient.is_sparse
        return joining.average(gradient) if is_own else gradient

    def _before_step(self, optimizer: Any, args: Any, kwargs: Any) -> None:
        if optimizer not in self._optimizers and ranks.are_together():
            parameters = training.parameters_of(optimizer)
            has_closure = any(map(callable, (*args[1:], *kwargs.values())))  # which is yet to run
            if not has_closure and any(each.grad is not None for each in parameters):
                self._require_a_split()
            self._optimizers.add(optimizer)
            # A GPU's atomic additions could let weights that no split call uses drift apart.
            self._gradients.adopt(parameters)

    def _require_a_split(self) -> None:
        if self._calls.has_split or self._loading.split or self.sharding.sizes:
            return
        why = self._whole.first_reason or "no `nn.Module` with weights has been called on a batch"
        raise NotSplittable(
            f"--auto found nothing that it could split: {why}. No weight has changed. More ranks "
            "would not make this cell faster, so run it without the magic."
        )

    def join_after_stop(self, namespace: dict[str, Any]) -> None:
        """The ranks may be at different places now, so they join their rows once they recover."""
        if not (waiting := joining.waiting()):
            return
        store, key = self._tools.tracker.store, f"nb_ddp/auto/{self._cell_id}"

        def serials_of(rank: int) -> list[int]:
            """A rank that has said nothing has none."""
            return json.loads(store.get(f"{key}/{rank}")) if store.check([f"{key}/{rank}"]) else []

        def finish(is_recovered: bool) -> None:
            try:
                with ranks.once_more(), contextlib.suppress(dist.DistError):  # the store was shut
                    others = [*map(serials_of, range(ranks.count))] if is_recovered else [[]]
                    joining.join_common(waiting, others)
            finally:
                self._drop_unjoined(namespace)

        self._tools.after_a_stop.append(finish)
        with contextlib.suppress(RuntimeError):
            store.set(f"{key}/{ranks.rank}", json.dumps([*waiting]))

    def _drop_unjoined(self, namespace: dict[str, Any]) -> None:
        if left := list(joining.waiting().values()):
            names = [f"`{name}`" for name, it in namespace.items() if type(it) is joining.Pending]
            state.swap([(each, None) for each in left], namespace)
            self._notify(
                "--auto: the ranks stopped before they had joined their rows of "
                f"{text.listing(names) or 'a batch or its output'}, so None stands in its place."
            )


def _can_split_loading() -> bool:
    return all(it.is_available() for it in (events.NEXT_INDICES, events.FETCH, events.NEXT_BATCH))
