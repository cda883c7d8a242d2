"""Finds out whether a call's rows are independent, by running it on five of them, and on fewer.

A trial leaves nothing behind: no change, no draw, no activation. So it costs the same for a batch
of any size, and on any number of ranks.
"""

import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch

from nb_ddp.base import text
from nb_ddp.compat.internals import tensors as tensor_internals
from nb_ddp.compat.slices import is_sliced
from nb_ddp.features.auto import effects, gradients, joining, operators
from nb_ddp.features.auto.on_rows import OnRows, Run, snapshot_of, undisturbed
from nb_ddp.features.auto.ranks import Rows, ranks
from nb_ddp.features.auto.refusal import NotSplittable, Objection
from nb_ddp.features.auto.trees import Tree

ROWS, _PARTS = 5, (2, 3)
_MOST_ATTEMPTS, _MOST_COMPARED = 12, 1 << 17
_LARGER = 64
_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
_HOOK_OWN_MODELS = ("torch.", "transformers.", "peft.", "accelerate.", "unsloth")
"""Their hooks are part of a model. Any other is there to look at its batch."""
NO_WEIGHTS_YET = "has no weights yet"
TOO_FEW = "gets fewer rows than there are ranks"
DIFFERENT = (
    "The ranks have come to hold different {}, so their rows cannot be joined. Under --auto every "
    "rank must compute the same. Look for a value that differs between processes, such as "
    "`os.getpid()`, or a variable that an earlier %%ddp cell left different on each rank."
)
Dims = tuple[int | None, ...]
"""For each tensor, the dimension that has the rows, or None if every rank needs all of it."""


@dataclass
class Plan:
    """How to split a call."""

    lead: int
    """The place of the tensor whose rows are the batch's."""
    inputs: Dims
    outputs: Dims
    least: int
    """The fewest rows that a rank may get."""
    changes_arguments: bool
    """It fills a cache, or a dict. Then `outputs` is for the result and the arguments together."""
    covers_whole_batch: bool
    draws: set[torch.device]
    leaves: list[Any]
    inner: dict[int, bool]
    """Has the id of each module that the call uses."""
    may_compile: bool = True


def lead_of(tensors: list[Any]) -> int | None:
    """The place of the tensor whose sizes are taken for the batch's."""
    for test in (joining.is_lazy, lambda it: it.ndim and len(it) >= ranks.count, torch.Tensor.dim):
        if (place := next((at for at, it in enumerate(tensors) if test(it)), None)) is not None:
            return place
    return None


def row_dims(lead: Any) -> tuple[int, ...]:
    """Where it may have the rows. An earlier layer may have split it along a sequence instead."""
    own = (lead.rows.dim,) if joining.is_lazy(lead) else ()
    return tuple(dict.fromkeys((*own, *(0, 1)[: lead.ndim])))


def sizes_of(lead: Any, dim: int | None) -> tuple[int, ...]:
    """How many of the batch's rows each rank gets."""
    is_divided = joining.is_lazy(lead) and lead.rows.dim == dim
    return lead.rows.sizes if is_divided else ranks.divide(lead.shape[dim])


class Trial:
    def __init__(
        self, function: Callable[..., Any], module: Any, arguments: Tree, lead: int
    ) -> None:
        """`function` calls `module`, unless that is None."""
        self._function, self._arguments, self._lead = function, arguments, lead
        self._modules = [] if module is None else list(module.modules())
        self.conditions = effects.Conditions()
        self._totals: list[float] = []
        self._slack = 0.0

    def verdict(self) -> Plan | str:
        """A plan, or why the call must run whole. All ranks come to the same verdict."""
        with ranks.apart(), undisturbed():
            return self._objection_to_module() or self._search()

    def _objection_to_module(self) -> str:
        if found := next(filter(None, map(objection_to, self._modules)), ""):
            snapshot = snapshot_of(self._modules)
            self.conditions.add(snapshot, effects.Follower(snapshot), ())
        return found

    def _search(self) -> Plan | str:
        tensors, objections = self._arguments.tensors, []
        for dim in row_dims(tensors[self._lead])[: None if self._modules else 1]:
            size = tensors[self._lead].shape[dim]
            if size < ranks.count:
                objections.append(TOO_FEW)
                continue
            choices = [_choices(each, size, dim) for each in tensors]
            choices[self._lead] = [dim]
            failure = ""
            for dims in itertools.islice(_likeliest(choices), _MOST_ATTEMPTS):
                found, has_raised = self._try_on_all_ranks(dims)
                if isinstance(found, Plan):
                    return found
                failure = failure or found
                if not has_raised and all(len(each) <= 2 for each in choices):
                    break  # no size is there twice, so the rows can be nowhere else
            objections.append(failure)
        return objections[0]

    def _try_on_all_ranks(self, dims: Dims) -> tuple[Plan | str, bool]:
        """Also returns whether the call has raised an error."""
        sample, plan, failure, has_raised = self._sample(dims), None, "", False
        try:
            plan = self._try(sample, dims)
        except Objection as objection:
            failure = str(objection)
        except Exception as error:
            words, has_raised = text.error(error).partition("\n")[0][:120], True
            is_one_sample = len(sample) == sample[0].ndim == 1
            failure = TOO_FEW if is_one_sample else f"fails on a part of the batch ({words})"
        told = ranks.share((failure, has_raised, plan and (plan.outputs, plan.least), self._totals))
        failures, errors, forms, totals = zip(*told, strict=True)
        if plan is None or len(set(forms)) > 1:
            return max(failures) or operators.MIXES, any(errors)
        for versions in zip(*totals, strict=True):
            if not math.isclose(min(versions), max(versions), rel_tol=self._slack):
                raise NotSplittable(DIFFERENT.format("weights or batches"))
        return plan, False

    def _try(self, sample: list[Any], dims: Dims) -> Plan:
        on_rows = OnRows(
            self._function, self._modules, self._arguments, sample, dims, self.conditions
        )
        whole = on_rows.run(0, ROWS)
        first, second = on_rows.run(0, _PARTS[0]), on_rows.run(*_PARTS)
        self._slack = slack = operators.tolerance(whole.recorder, sample[self._lead].device)
        operators.compare(whole.recorder, (first.recorder, second.recorder), _PARTS, slack)
        # Another dimension may have the size of one run's rows, but not of two.
        if (whole.tested & first.tested) | (whole.tested ^ first.tested) & second.tested:
            raise Objection("tests the size of its batch")
        leaves = [each for ref in whole.recorder.leaves.values() if (each := ref()) is not None]
        if whole.has_own_backward and torch.is_grad_enabled():
            if any(gradients.is_hooked(tensor_internals.hooks(each)) for each in leaves):
                raise Objection("has a hook on a gradient, which a trial must not call")
            _require_linear_gradients(on_rows, slack)
        if not whole.changes == first.changes == second.changes:
            raise Objection("keeps something that depends on the size of the batch")
        if any(each.form != whole.form for each in (first, second)):
            raise Objection("returns something that depends on the size of the batch")
        results = zip(*(each.tensors for each in (whole, first, second)), strict=True)
        outputs = tuple(_dim_of_rows(a, b, c, slack) for a, b, c in results)
        if any(dim is None and is_own for dim, is_own in zip(outputs, whole.of_rows, strict=True)):
            raise Objection(operators.MIXES)
        if not (whole.recorder.covers_whole_batch or any(it is not None for it in outputs)):
            raise Objection("returns nothing for each row")
        self._totals = [step.total for step in whole.recorder.steps if math.isfinite(step.total)]
        self._totals = [*self._totals[:1], *self._totals[-1:], sum(self._totals)]
        least = 1 if self._takes_one_row(on_rows, whole, outputs) else _PARTS[0]
        inner = dict.fromkeys(whole.modules - set(map(id, self._modules[:1])), True)
        facts = whole.changes_arguments, whole.recorder.covers_whole_batch, whole.recorder.draws
        may_compile = whole.may_compile and not any(map(is_sliced, leaves))
        return Plan(self._lead, dims, outputs, least, *facts, leaves, inner, may_compile)

    def _takes_one_row(self, on_rows: OnRows, whole: Run, outputs: Dims) -> bool:
        """A `squeeze()` would drop its dimension."""
        try:
            one = on_rows.run(0, 1)
        except (Exception, Objection):
            return False
        results = zip(one.tensors, whole.tensors, outputs, strict=False)
        return one.form == whole.form and all(
            _is_close(
                own, it if dim is None else it.narrow(dim, 0, it.shape[dim] // ROWS), self._slack
            )
            for own, it, dim in results
        )

    def _sample(self, dims: Dims) -> list[Any]:
        """A few rows of each tensor, the same on all ranks. Each rank has some of them already."""
        sizes = sizes_of(self._arguments.tensors[self._lead], dims[self._lead])
        taken = tuple(min(each, -(-ROWS // ranks.count)) for each in sizes)
        starts = [0, *itertools.accumulate(sizes)]
        places = [
            start + at for start, count in zip(starts, taken, strict=False) for at in range(count)
        ]
        found = []
        for each, dim_of_rows in zip(self._arguments.tensors, dims, strict=True):
            known, data = places, each
            if joining.is_lazy(each) and each.rows == (dim_of_rows, sizes):
                own = each.own.narrow(each.rows.dim, 0, taken[ranks.rank])
                data, known = ranks.join(own, Rows(each.rows.dim, taken)), list(range(len(places)))
                data = data if each.scale == 1 else data * each.scale
            elif type(each) is joining.Pending:
                data = each.data_of_all()
            data = data.detach()
            if dim_of_rows is not None:
                chosen = itertools.islice(itertools.cycle(known), ROWS)
                data = torch.cat([data.narrow(dim_of_rows, at, 1) for at in chosen], dim_of_rows)
            found.append(data)
        return found


def _require_linear_gradients(on_rows: OnRows, slack: float) -> None:
    """A rank's rows have larger gradients than on one device, which a `clamp` would notice."""
    whole = on_rows.run(0, ROWS, scale=1 / _LARGER).gradients
    first, second = (on_rows.run(*it, _LARGER).gradients for it in ((0, _PARTS[0]), _PARTS))
    for (dim, expected), (_, one), (_, other) in zip(whole, first, second, strict=True):
        both = one + other if dim is None else torch.cat([one, other], dim)
        if not _is_close(both / _LARGER, expected * _LARGER, slack):
            raise Objection("has a `backward` of its own that needs the whole batch's gradient")


def objection_to(module: Any) -> str:
    if getattr(module, "has_uninitialized_params", bool)():
        return NO_WEIGHTS_YET
    tables = {name: it for name, it in vars(module).items() if name in _HOOKS}
    homes = [
        str(getattr(hook, "__module__", "")) * name.startswith("_forward")
        for name, table in tables.items()
        for hook in table.values()
    ]
    is_watched = not all(each.startswith(_HOOK_OWN_MODELS) for each in homes)
    return "has a hook, which must see the whole batch" * is_watched


def _choices(tensor: Any, size: int, leads_dim: int) -> list[int | None]:
    """Where a tensor may have its rows, the likeliest first."""
    dims = [dim for dim, each in enumerate(tensor.shape) if each == size]
    likeliest = tensor.rows.dim if joining.is_lazy(tensor) else leads_dim
    return [*sorted(dims, key=lambda dim: dim != likeliest)[:2], None]


def _likeliest(choices: list[list[int | None]]) -> Iterator[Dims]:
    """The combinations, from those that depart from the fewest first choices."""
    open_places = [place for place, each in enumerate(choices) if each[1:]]
    for count in range(len(open_places) + 1):
        for places in itertools.combinations(open_places, count):
            options = (each[1:] if at in places else each[:1] for at, each in enumerate(choices))
            yield from itertools.product(*options)


def _is_close(actual: Any, expected: Any, slack: float) -> bool:
    if actual.shape != expected.shape or actual.dtype != expected.dtype:
        return False
    if not (actual.is_floating_point() or actual.is_complex()):
        return torch.equal(actual, expected)
    exact = torch.promote_types(actual.dtype, torch.float32)
    step = actual.numel() // _MOST_COMPARED | 1
    actual, expected = (
        each.reshape(-1)[::step].to(exact).nan_to_num(0, 0, 0) for each in (actual, expected)
    )
    return bool((actual - expected).abs().sum() <= slack * expected.abs().sum())


def _dim_of_rows(whole: Any, first: Any, second: Any, slack: float) -> int | None:
    if _is_close(first, whole, slack) and _is_close(second, whole, slack):
        return None
    shapes = list(zip(whole.shape, first.shape, second.shape, strict=False))
    dims = [dim for dim, sizes in enumerate(shapes) if len(set(sizes)) > 1]
    if len(dims) == 1 and whole.ndim == first.ndim == second.ndim:
        each = whole.shape[dims[0]] // ROWS
        is_in_proportion = shapes[dims[0]] == (each * ROWS, *(each * it for it in _PARTS))
        expected = whole.split([each * it for it in _PARTS], dims[0]) if is_in_proportion else []
        adds_up = expected and all(map(_is_close, (first, second), expected, (slack, slack)))
        if adds_up and (each == 1 or _shows_its_order(first, expected[0], dims[0])):
            return dims[0]
    raise Objection(operators.MIXES)


def _shows_its_order(actual: Any, expected: Any, dim: int) -> bool:
    """A sample's rows may be interleaved with others', which nearly equal rows would hide."""
    step = actual.numel() // actual.shape[dim] // 64 + 1
    actual, expected = (
        it.movedim(dim, 0).reshape(it.shape[dim], -1)[:, ::step].float()
        for it in (actual, expected)
    )
    return bool(
        (actual - expected).abs().nansum() < 0.3 * (expected - expected.mean(0)).abs().nansum()
    )
