"""Are the replicas of each parameter the same, and if not, what differed first?"""

import math
from collections import defaultdict
from collections.abc import Iterator
from typing import Any, NamedTuple

from nb_ddp.base import text
from nb_ddp.diagnose.audit.ledger import Ledger, sides
from nb_ddp.model.notes import Epoch, Parameter, Step

_PATIENCE = 1024
"""After this many steps, the code is no longer expected to start averaging weights by hand."""
_SCRATCH = 3
"""This many optimizers of the same shape in one cell are assumed to belong to an inner loop."""

Sample = dict[int, Step]


class Difference(NamedTuple):
    """The first sample in which a parameter is not the same on all of its ranks."""

    place: int
    sample: Sample
    opening: Sample
    """The sample from the optimizer's first step."""

    @property
    def step(self) -> Step:
        return next(iter(self.sample.values()))

    @property
    def parameter(self) -> Parameter:
        return self.step.parameters[self.place]

    def differs(self, field: str) -> bool:
        return len({repr(getattr(each, field)) for each in self.sample.values()}) > 1

    def differs_at(self, field: str, sample: Sample) -> bool:
        steps = [step for rank, step in sample.items() if rank in self.sample]
        key = self.parameter.name, self.parameter.shape
        found = {
            value
            for step in steps
            for each, value in zip(step.parameters, getattr(step, field), strict=True)
            if (each.name, each.shape) == key
        }
        return len(found) > 1


def spelled(parameter: Parameter) -> str:
    return f"`{parameter.name}`" + (f" of `{parameter.model}`" if parameter.model else "")


def drift(ledger: Ledger) -> str | None:
    for found, latest in _differences(ledger):
        cause, is_certain = _cause(found, latest)
        is_due = is_certain or ledger.is_over or latest.number >= _PATIENCE
        if cause and is_due and not _is_meant(found, latest, ledger):
            parameter, step = found.parameter, found.step
            same, others = sides({r: _mark(each, found.place) for r, each in found.sample.items()})
            when = "at the end" if step.is_final else f"after step {step.number}"
            first = f", first in `{parameter.name}`" if parameter.model else ""
            return (
                f"`{parameter.model or parameter.name}` has drifted apart: its weights on "
                f"{text.ranks(others)} differ from those on {text.ranks(same)} {when}{first}. "
                f"{cause}"
            )
    return None


def is_explained(ledger: Ledger) -> bool:
    """Whether the steps show why models differ between the ranks, on purpose or not."""
    return any(
        _cause(found, latest)[0] or _is_meant(found, latest, ledger)
        for found, latest in _differences(ledger)
    )


def began_alike(ledger: Ledger) -> bool:
    """Whether the models that differ were the same at their first step, and had no loader."""
    apart = [found.differs_at("before", found.opening) for found, _ in _differences(ledger)]
    return bool(apart) and not (any(apart) or ledger.of(Epoch))


def _mark(step: Step, place: int) -> object:
    """Returns what to compare: the weights' checksum, or their steps if the weights are gone."""
    return (step.number, step.rate_sum) if step.after[place] is None else step.after[place]


def _differences(ledger: Ledger) -> Iterator[tuple[Difference, Step]]:
    """Yields the first difference per optimizer and kind of parameter, with the latest step."""
    courses: dict[Any, list[Sample]] = defaultdict(list)
    matched = ledger.matched(
        Step, lambda it: (it.optimizer, math.inf if it.is_final else it.number)
    )
    for key in sorted(matched, key=lambda key: key[1]):
        courses[key[0]].append(matched[key])
    for samples in courses.values():
        seen: set[object] = set()
        latest = max((it for each in samples for it in each.values()), key=lambda it: it.number)
        for sample in samples:
            for place, group in _unequal(sample, ledger):
                found = Difference(place, group, samples[0])
                it = found.parameter
                if (kind := (it.role, it.model, len(it.shape) > 1, it.is_averaged)) not in seen:
                    seen.add(kind)
                    yield found, latest


def _unequal(sample: Sample, ledger: Ledger) -> Iterator[tuple[int, Sample]]:
    for rank, step in sample.items():
        wrapped = next((each.members for each in step.parameters if each.members), ())
        shapes = [each.shape for each in step.parameters]
        alike = {r for r, it in sample.items() if [p.shape for p in it.parameters] == shapes}
        for place, parameter in enumerate(step.parameters):
            members = parameter.members or wrapped or sorted(ledger.ranks)
            if parameter.role != "sharded" and rank == members[0] and alike >= set(members):
                group = {member: sample[member] for member in members}
                marks = [_mark(each, place) for each in group.values()]
                if len(set(marks)) > 1 and len(set(map(type, marks))) == 1:
                    yield place, group


def _is_meant(found: Difference, latest: Step, ledger: Ledger) -> bool:
    parameter = found.parameter
    # `join` makes the replicas equal when it ends, and local SGD whenever it averages them.
    if latest.is_joining:
        return True
    is_averaged = any(p.is_averaged for p in latest.parameters if p.name == parameter.name)
    if is_averaged and found.differs_at("gradients", found.sample):
        return True
    if parameter.role != "plain":
        return False
    starts_apart = found.differs_at("before", found.opening)
    if "routed" in latest.exchanges or (starts_apart and "gathered" in latest.exchanges):
        return True  # model parallelism: experts, pipeline stages, or columns of one layer
    if any(each.role == "sharded" for each in latest.parameters) and not latest.is_data_parallel:
        return True
    layout = latest.optimizer[0]
    alike = {it.optimizer for each in ledger.of(Step).values() for it in each}
    is_alone = not any(each.role != "plain" for each in latest.parameters)
    if is_alone and not parameter.model and (layout, _SCRATCH - 1) in alike:
        return True
    is_by_hand = is_averaged or latest.is_data_parallel
    return not is_by_hand and (starts_apart or found.differs("settings"))


def _cause(found: Difference, latest: Step) -> tuple[str | None, bool]:
    """Explains what differed first, and says whether no later step could excuse it."""
    parameter, step, sample = found.parameter, found.step, found.sample
    has_own_gradients = found.differs_at("gradients", sample)
    if parameter.role == "plain" and (has_own_gradients or step.is_final):
        return _unwrapped(found, latest)
    if found.differs_at("before", found.opening):
        return (
            "They differed before the first step, and only gradients are averaged. Load or change "
            "weights on every rank, or before wrapping the model in DDP."
        ), True
    if parameter.role in ("unfrozen", "added"):
        verb = "unfrozen" if parameter.role == "unfrozen" else "added or replaced"
        if has_own_gradients or step.is_final:
            return (
                f"It was {verb} after the model was wrapped, so DDP does not average its "
                "gradient. Wrap the model again after the change."
            ), True
    if found.differs("number" if step.is_final else "passes"):
        return _skipped(found), True
    if words := _settings(found):
        return words, True
    if step.unsynced:
        return (
            "The optimizer stepped after a pass inside `no_sync()`, on gradients that were never "
            "averaged. Run the last forward and backward pass of each step outside it."
        ), False
    if step.unwrapped and parameter.members and (has_own_gradients or step.is_final):
        return (
            "The forward pass did not go through the DDP wrapper, so its gradients were never "
            "averaged. Call the wrapper, not the model inside it or one of its methods."
        ), False
    if step.is_final:
        return None, False
    if has_own_gradients:
        return (
            "Its gradient was not the same on all ranks at that step: something added to it or "
            "changed it after DDP had averaged it, or a backward pass went around the wrapper."
        ), False
    return (
        "The gradients and hyper-parameters agree, so the optimizer's state differs, or "
        "something changed the weights on some ranks. Load and reset both on every rank."
    ), True


def _unwrapped(found: Difference, latest: Step) -> tuple[str | None, bool]:
    step = found.step
    if found.step.after[found.place] is None or not step.is_data_parallel:
        return None, False
    if any(each.role != "plain" for each in step.parameters) or step.passes:
        return (
            "It is outside the wrapper, so its gradient is never averaged. Make it a part of the "
            "model before wrapping that, or give it a DDP wrapper of its own."
        ), latest.number > 1 and any(each.role != "plain" for each in step.parameters)
    return (
        "It is in no DDP wrapper, so each rank trains a copy of its own on its part of the data. "
        "Wrap it in DDP, and call the wrapper."
    ), False


def _skipped(found: Difference) -> str:
    counts = [
        f"{text.ranks([rank])} took {text.count(step.number, 'step')} in "
        f"{text.count(step.passes, 'pass', 'passes')}"
        for rank, step in _one_of_each(found.sample, "number", "passes").items()
    ]
    return (
        f"A rank skipped a step: {text.listing(counts, 3)}. Skip on all ranks or on none: "
        "decide from the averaged gradients, or all-reduce the condition."
    )


def _settings(found: Difference) -> str | None:
    steps = _one_of_each(found.sample, "settings")
    fix = "Use the same values on all ranks. Give a scheduler a metric that is averaged over them."
    for groups in zip(*(each.settings for each in steps.values()), strict=False):
        for key in groups[0]:
            values = dict(zip(steps, (group.get(key) for group in groups), strict=True))
            if len(set(map(repr, values.values()))) > 1:
                what = "learning rates" if key == "lr" else f"values of `{key}`"
                shown = [f"{_number(value)} on rank {rank}" for rank, value in values.items()]
                return f"The {what} differ: {text.listing(shown, 3)}. {fix}"
    if found.differs("rate_sum"):
        return f"The learning rates differed at an earlier step. {fix}"
    return None


def _number(value: Any) -> str:
    return f"{value:.6g}" if isinstance(value, float) else str(value)


def _one_of_each(sample: Sample, *fields: str) -> Sample:
    firsts: dict[str, int] = {}
    for rank, step in sample.items():
        firsts.setdefault(repr([getattr(step, field) for field in fields]), rank)
    return {rank: sample[rank] for rank in firsts.values()}
