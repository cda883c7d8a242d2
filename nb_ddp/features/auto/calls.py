"""Splits a call among the ranks: each computes its rows, and the results are joined.

The first call of each form is tried. A module that fails its trial runs whole, and the modules
that it calls are tried in turn.
"""

import contextlib
import functools
import gc
import math
import sys
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
import xxhash

from nb_ddp.base.raw import bytes_at
from nb_ddp.compat.accelerators import runtime
from nb_ddp.compat.internals import autograd, dispatch, tensors
from nb_ddp.compat.slices import is_sliced
from nb_ddp.features.auto import joining, packed, trial, whole_batch
from nb_ddp.features.auto.effects import Conditions
from nb_ddp.features.auto.gradients import Gradients
from nb_ddp.features.auto.ranks import Rows, ranks
from nb_ddp.features.auto.refusal import NotSplittable
from nb_ddp.features.auto.trees import Tree
from nb_ddp.features.auto.trial import Plan
from nb_ddp.features.auto.whole_parts import WholeParts
from nb_ddp.rank import gpu_names, stacks

_torch = dispatch.require()
_jit: Any = torch.jit
_PLAIN = (torch.Tensor, torch.nn.Parameter, joining.Pending)
_PLACE_TENSORS = (gpu_names.__name__, "torch.utils._device")
"""The modules of the function modes that only choose a device."""
_FREE_TRIALS, _CALLS_PER_TRIAL, _KEPT_VERDICTS = 12, 50, 8
"""A module gets so many trials because a number has changed, and then one in so many calls."""
_MOST_TRIALS = 64
_COMPARE_EVERY = 256
_LONG_SEQUENCE = 16


@dataclass
class _Verdict:
    found: Plan | str
    conditions: Conditions
    numbers: list[Any]


@dataclass
class _History:
    """What is known of one module or function."""

    calls: int = 0
    trials: int = 0
    needs_eager: bool = False
    batch_dims: dict[Any, tuple[int, int | None]] = field(default_factory=dict)
    """By the form of the arguments: the tensor and the dimension that had the rows last time."""
    verdicts: dict[Any, list[_Verdict]] = field(default_factory=dict)


class Calls:
    def __init__(
        self, gradients: Gradients, whole: WholeParts, turn: Callable[[bool], None]
    ) -> None:
        """`turn` says whether to report modules' calls here."""
        self._gradients, self._whole, self._turn = gradients, whole, turn
        self._histories: dict[Any, _History] = {}
        self._inner: dict[int, bool] = {}
        """The modules whose latest call was not reported, and whether it was on own rows."""
        self._splits = 0
        self.depth = 0
        """The number of modules that are running whole, one inside the other."""
        self.split_models = 0
        self.on_model: Callable[[Any], None] = lambda model: None

    @property
    def has_split(self) -> bool:
        return self._splits > 0

    def close(self) -> None:
        """Trials hold objects' `__dict__`s, which would then travel as if the user held them."""
        if self._histories:
            self._histories.clear()
            gc.collect()

    def is_run_again(self, module: Any) -> bool:
        """Whether a checkpoint is repeating a call that was inside another's."""
        if id(module) in self._inner and autograd.is_in_backward():
            return True
        self._inner.pop(id(module), None)
        return False

    def run_again(self, call: Any, module: Any, args: Any, kwargs: Any) -> Any:
        on_own_rows = self._on_own_rows(True, not any(map(is_sliced, module.parameters())))
        with on_own_rows if self._inner[id(module)] else self._unreported():
            return call(module, *args, **kwargs)

    def note_divided(self, model: Any, count: int) -> None:
        """For calls of which each rank has made some, whole."""
        self._gradients.adopt(model.parameters())
        self.on_model(model)
        self._splits += count
        self.split_models += count

    def run_unsplit(self, function: Any, *args: Any, **kwargs: Any) -> Any:
        with self._unreported(), torch.compiler.set_stance("default"):
            return function(*args, **kwargs)

    def call_module(self, call: Any, module: Any, args: Any, kwargs: Any) -> Any:
        function = functools.partial(call, module)
        is_model = not (self.depth or autograd.is_in_backward())  # a checkpoint repeats its parts
        if is_model:
            self.on_model(module)
        if id(module) not in self._histories:
            self._histories[id(module)] = _History()
            weakref.finalize(module, self._histories.pop, id(module), None).atexit = False
            if is_model:
                self._gradients.equalize(module)
        history, before, arguments = self._histories[id(module)], self._splits, Tree((args, kwargs))
        found: Plan | str | None
        with self._whole.timing_a_split():
            if packed.fits(module, args, kwargs):
                self._gradients.adopt(module.parameters())
                split = functools.partial(self._split, history=history)
                found, result = None, packed.call(function, module, args, split)
            elif isinstance(found := self._verdict(history, function, module, arguments), Plan):
                self._inner.update(found.inner)
                result = self._split(found, function, arguments, history)
                if history.calls == 1 and is_model:
                    self._say_if_uncompiled(module, found, history)
        if found == trial.TOO_FEW and not history.batch_dims and _trains_on_a_sequence(arguments):
            found = "gets fewer sequences than there are ranks"  # its layers can split their tokens
        if isinstance(found, str):
            result = self._run_whole(function, module, arguments, found)
        self.split_models += is_model and self._splits > before
        return result

    def _say_if_uncompiled(self, module: Any, plan: Plan, history: _History) -> None:
        codes = (each.f_code for each in stacks.outward(sys._getframe()))
        if any(map(autograd.is_compiled_call, codes)):
            why = "a compiled function calls it. Compile the model in its place"
        elif history.needs_eager:
            why = "`fullgraph=True` leaves no room to join BatchNorm's or a loss's sums"
        elif any(map(is_sliced, plan.leaves)) and _is_compiled(module):
            why = "its weights are sharded"
        elif not plan.may_compile and type(module).__name__ == "OptimizedModule":
            why = "its `forward` makes an `nn.CrossEntropyLoss`. Use `F.cross_entropy`"
        else:
            return
        self._whole.say_uncompiled(module, why)

    def call_function(self, function: Any, arguments: Tree) -> tuple[Any] | None:
        """For a torch function that has got a `Pending`. None if it needs the whole tensor."""
        history = self._histories.setdefault(function, _History())
        with self._whole.timing_a_split():
            found = self._verdict(history, function, None, arguments)
            # Outside a model, random numbers must be the ones that a single device would draw.
            if isinstance(found, Plan) and (self.depth or not found.draws):
                return (self._split(found, function, arguments, history, keeps_views=True),)
        return None

    def _run_whole(self, function: Any, module: Any, arguments: Tree, why: str) -> Any:
        args, kwargs = arguments.value
        if why == trial.TOO_FEW and any(map(torch.is_tensor, (*args, *kwargs.values()))):
            if torch.is_grad_enabled():
                self._inner.update(dict.fromkeys(map(id, module.modules()), False))
                del self._inner[id(module)]
            with self._whole.running(module, why, lambda: 0), self._unreported():
                return function(*args, **kwargs)
        before = self._splits
        self.depth += 1
        try:
            with self._whole.running(module, why, lambda: self._splits - before):
                return function(*args, **kwargs)
        finally:
            self.depth -= 1

    def _verdict(
        self, history: _History, function: Any, module: Any, arguments: Tree
    ) -> Plan | str:
        history.calls += 1
        given = arguments.tensors
        if any(type(it) not in _PLAIN or it.layout != torch.strided or it.is_meta for it in given):
            return "gets a kind of tensor that cannot be split"
        if (lead := trial.lead_of(given)) is None:
            return "gets no tensor"
        if module is not None and (last := history.batch_dims.get(arguments.form)):
            sizes = given[last[0]].shape[last[1] :]
            if sizes and sizes[0] < ranks.count:
                return trial.TOO_FEW
        # A function's whole numbers are dimensions and indices, on which its rows depend.
        numbers = arguments.numbers if module is not None else []
        exact = () if module is not None else tuple(n for n in arguments.numbers if type(n) is int)
        key = arguments.form, exact, _pattern(given, lead), torch.is_grad_enabled()
        known, spare = history.verdicts.setdefault(key, []), history.calls // _CALLS_PER_TRIAL
        found: Plan | str | None = None
        for each in known:
            holds = each.conditions.compare()
            is_final = isinstance(each.found, str) or history.trials >= _FREE_TRIALS + spare
            if each.conditions.tests_arguments and each.numbers != numbers:
                continue
            if (holds and each.numbers == numbers) or (holds is not False and is_final):
                found = each.found
                break
        if found is None:
            if history.trials >= _MOST_TRIALS + spare:
                return "changes from one call to the next"
            history.trials += 1
            made = trial.Trial(function, module, arguments, lead)
            with self._unreported(), self._whole.timing_a_trial():
                found = made.verdict()
            known[:] = [_Verdict(found, made.conditions, numbers), *known[:_KEPT_VERDICTS]]
            if isinstance(found, Plan) and torch.is_grad_enabled():
                self._gradients.adopt(found.leaves)
        if isinstance(found, Plan):
            history.batch_dims[arguments.form] = found.lead, found.inputs[found.lead]
            fewest = min(trial.sizes_of(given[lead], found.inputs[lead]))
            return found if fewest >= found.least else trial.TOO_FEW
        return found

    def _split(
        self,
        plan: Plan,
        function: Any,
        arguments: Tree,
        history: _History,
        keeps_views: bool = False,
    ) -> Any:
        given = arguments.tensors
        sizes = trial.sizes_of(given[plan.lead], plan.inputs[plan.lead])
        self._splits += 1
        if not self._splits & (self._splits - 1) or not self._splits % _COMPARE_EVERY:
            _require_equal(given)
        inputs = [
            joining.enter(each) if dim is None else joining.split(each, Rows(dim, sizes))
            for each, dim in zip(given, plan.inputs, strict=True)
        ]
        args, kwargs = arguments.rebuilt(inputs, plan.changes_arguments)
        unchanged = dict(zip(map(id, inputs), given, strict=True))
        try:
            with own_noise(plan.draws):
                returned = self._run(plan, function, history, args, kwargs)
        except BaseException:
            left = Tree((args, kwargs) if plan.changes_arguments else ())
            left.rebuilt([unchanged.get(id(each), each) for each in left.tensors], in_place=True)
            raise
        result = Tree((returned, args, kwargs) if plan.changes_arguments else returned)
        if len(result.tensors) != len(plan.outputs):
            raise NotSplittable(
                "A split call has returned other tensors than in its trial, so the ranks' rows "
                "cannot be joined. Its result must not depend on the size of the batch."
            )
        joined = []
        for place, (own, dim) in enumerate(zip(result.tensors, plan.outputs, strict=True)):
            if dim is None or id(own) in unchanged:
                joined.append(unchanged.get(id(own), own))
                continue
            each = own.shape[dim] // sizes[ranks.rank]
            rows = Rows(dim, tuple(size * each for size in sizes))
            shared = (
                it for it, part in zip(given, inputs, strict=True) if _share_memory(part, own)
            )
            if keeps_views and joining.is_lazy(base := next(shared, None)):
                again = functools.partial(_nth_result, function, arguments, place)
                joined.append(joining.view_of(base, own, rows, again))
            else:
                # Most of a cache only goes back into the next call.
                joined.append(joining.join(own, rows, must_wait=plan.changes_arguments))
        returned = result.rebuilt(joined, plan.changes_arguments)
        return returned[0] if plan.changes_arguments else returned

    def _run(self, plan: Plan, function: Any, history: _History, args: Any, kwargs: Any) -> Any:
        try:
            with self._on_own_rows(
                plan.covers_whole_batch, plan.may_compile and not history.needs_eager
            ):
                return whole_batch.current(function)(*args, **kwargs)
        except Exception as error:
            # `fullgraph=True` cannot hold the collectives. It fails before anything has run.
            is_ours = plan.covers_whole_batch and type(error).__name__ == "Unsupported"
            if history.needs_eager or not is_ours:
                raise
        history.needs_eager = True
        return self._run(plan, function, history, args, kwargs)

    @contextlib.contextmanager
    def _unreported(self) -> Iterator[None]:
        try:
            self._turn(False)
            yield
        finally:
            self._turn(True)

    @contextlib.contextmanager
    def _on_own_rows(self, covers_whole_batch: bool, may_compile: bool) -> Iterator[None]:
        patched = whole_batch.patched() if covers_whole_batch else contextlib.nullcontext()
        stance = "default" if may_compile else "force_eager"
        with self._unreported(), ranks.apart(), patched, torch.compiler.set_stance(stance):
            yield


def can_split_now() -> bool:
    """A tracer, a transform or a counter of operators must see the whole call."""
    is_watched = _torch.count_modes() or _torch.is_transforming() or _jit.is_tracing()
    is_watched = is_watched or any(
        type(it).__module__ not in _PLACE_TENSORS for it in _torch.function_modes()
    )
    return not is_watched and autograd.may_use_tensors()


def _is_compiled(module: Any) -> bool:
    return any(
        type(it).__name__ == "OptimizedModule" or vars(it).get(tensors.COMPILED_CALL)
        for it in module.modules()
    )


def _trains_on_a_sequence(arguments: Tree) -> bool:
    """Whether the call gets a long row of tokens, or of their vectors."""
    return torch.is_grad_enabled() and any(
        each.ndim == 2 + each.is_floating_point() and each.shape[1] >= _LONG_SEQUENCE
        for each in arguments.tensors[:1]
    )


def _pattern(given: list[Any], lead: int) -> Any:
    """Which sizes are equal to the batch's, or to 1. The others may vary from call to call."""
    batch = [given[lead].shape[dim] for dim in trial.row_dims(given[lead])]
    kinds = {1: -1} | {size: place for place, size in reversed(list(enumerate(batch)))}
    forms = [
        (it.dtype, it.is_cpu, joining.is_lazy(it) and it.rows.dim + 1, *map(kinds.get, it.shape))
        for it in given
    ]
    return lead, *[(size < ranks.count, size < trial.ROWS) for size in batch], *forms


def _share_memory(first: Any, second: Any) -> bool:
    return first.untyped_storage() is second.untyped_storage()


def _nth_result(function: Any, arguments: Tree, place: int) -> Any:
    args, kwargs = arguments.value
    return Tree(function(*args, **kwargs)).tensors[place]


def _require_equal(given: list[Any]) -> None:
    """This waits for the device, so it is done for few calls."""
    plain = [each.detach().flatten() for each in given if type(each) is not joining.Pending]
    own = [
        it[:: len(it) // 64 | 1][:64].abs().double().nan_to_num(0, 0).tolist()
        for it in plain
        if it.dtype != torch.bool
    ]
    for first, *others in zip(*ranks.share(own), strict=False):
        gaps = [math.dist(first, it) if len(it) == len(first) else math.inf for it in others]
        if max(gaps) > 0.02 * math.hypot(*first):  # a GPU's sums may round in another way
            raise NotSplittable(trial.DIFFERENT.format("batches"))


@contextlib.contextmanager
def own_noise(devices: set[torch.device]) -> Iterator[None]:
    """Seeds this rank's dropout from the stream that all ranks share, and then advances that."""
    own = {
        it: runtime.generator(torch) if it.type != "cpu" else torch.default_generator
        for it in devices
    }
    states = {device: generator.get_state() for device, generator in own.items()}
    try:
        for device, state in states.items():
            seed = xxhash.xxh3_64_intdigest(bytes_at(state.data_ptr(), len(state)), ranks.rank)
            own[device].manual_seed(seed)
        yield
    finally:
        for device, state in states.items():
            own[device].set_state(state)
            torch.rand((), device=device)
