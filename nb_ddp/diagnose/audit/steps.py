"""Checks that the gradients reach the weights, and that the weights stay finite."""

from collections import defaultdict

from nb_ddp.base import text
from nb_ddp.diagnose.audit.drift import spelled
from nb_ddp.diagnose.audit.ledger import Ledger
from nb_ddp.model.notes import Cut, LateNoSync, Schedule, Step, Stray

NAN_ADVICE = (
    "Lower the learning rate, clip gradients, or find the source with "
    "`torch.autograd.set_detect_anomaly(True)`."
)
_NO_GRAPH = ("does not require grad", "Expected to have finished reduction")
_ENOUGH_CUTS = 4


def not_finite(ledger: Ledger) -> str | None:
    for sample in ledger.matched(Step, lambda it: (it.optimizer, it.number, it.is_final)).values():
        broken = {rank: step for rank, step in sample.items() if step.not_finite}
        if broken and (ledger.is_over or len(sample) == len(ledger.ranks)):
            step = next(iter(broken.values()))
            parameter = step.parameters[step.not_finite[0]]
            return (
                f"`{parameter.model or parameter.name}` has NaN or Inf weights on "
                f"{text.ranks(broken)} by step {step.number}. {NAN_ADVICE}"
            )
    return None


def unstepped(ledger: Ledger) -> str | None:
    for steps in ledger.of(Step).values():
        samples = [each for each in steps if not each.is_final]
        stepped = {parameter.key for each in steps for parameter in each.parameters}
        strays: dict[int, list[Stray]] = defaultdict(list)
        for stray in (it for each in samples for it in each.strays):
            strays[stray.parameter.key].append(stray)
        # A weight that changes is updated by hand, and a gradient that never changes was left by
        # earlier code. Neither is a fault.
        still = [
            seen
            for key, seen in strays.items()
            if key not in stepped
            and len({it.weights for it in seen}) == 1
            and (ledger.is_over or not seen[-1].is_held)
        ]
        if any(len({it.gradient for it in seen}) > 1 or _is_reduced(seen) for seen in still):
            return _describe([seen[0] for seen in still], samples, ledger)
        if words := _idle(samples, ledger):
            return words
    return None


def _is_reduced(seen: list[Stray]) -> bool:
    return seen[0].parameter.role == "reduced" and len(seen) > 1


def _describe(strays: list[Stray], samples: list[Step], ledger: Ledger) -> str:
    first, more = strays[0].parameter, len(strays) - 1
    others = f" and {text.count(more, 'other parameter')} get" if more else " gets"
    words = f"{spelled(first)}{others} gradients and {'are' if more else 'is'} never stepped"
    step = next(each for each in reversed(samples) if each.strays)
    if unused := len(step.unused):
        return (
            f"{words}. The optimizer{ledger.place(step.frame)} holds "
            f"{text.count(unused, 'parameter')} that no model uses any more. Make the optimizer "
            "after layers are replaced, and after the model is copied or sharded."
        )
    them = "them" if more else "it"
    return (
        f"{words}. Give {them} to an optimizer that steps, or freeze {them} with "
        "`requires_grad_(False)`."
    )


def _idle(samples: list[Step], ledger: Ledger) -> str | None:
    """Finds an optimizer that has stepped after training passes, but never had a gradient."""
    courses: dict[object, list[Step]] = defaultdict(list)
    for each in samples:
        courses[each.optimizer].append(each)
    for steps in courses.values():
        is_idle = all(
            each.passes > 0 and not each.strays and set(each.gradients) == {None} for each in steps
        )
        is_still = len(steps) > 1 and steps[0].after == steps[-1].after
        if is_idle and is_still and ledger.is_over:
            return (
                f"The optimizer{ledger.place(steps[0].frame)} steps with no gradient for any of "
                "its parameters, so it changes nothing. Call `zero_grad()` before `backward()`, "
                "and check that it holds the parameters of the model that runs."
            )
    return None


def cut_graph(ledger: Ledger) -> str | None:
    for rank, cuts in ledger.of(Cut).items():
        error = ledger.failures[rank].message if rank in ledger.failures else ""
        for frame in dict.fromkeys(each.frame for each in cuts):
            here = [each for each in cuts if each.frame == frame]
            gradients = [each.gradient for each in here if each.gradient is not None]
            is_enough = len(gradients) >= (1 if ledger.is_over else _ENOUGH_CUTS)
            if not any(gradients) and (is_enough or any(it in error for it in _NO_GRAPH)):
                return (
                    f"`{here[0].function}`{ledger.place(frame)} cuts the graph: no gradient "
                    "flows back through what it gathers, so the model learns nothing from it. Use "
                    "`torch.distributed.nn.functional.all_gather`, or put the rank's own tensor "
                    "back: `parts[rank] = x`."
                )
    return None


def short_schedule(ledger: Ledger) -> str | None:
    for each in (it for notes in ledger.of(Schedule).values() for it in notes):
        times = round(each.scheduler_steps / each.steps)
        is_early = each.lowest_at <= 1.1 * each.steps / max(times, 1) + 2 < each.steps
        is_rushed = times > 1 and is_early and each.falls > 2 and not each.has_restarted
        if is_rushed or each.zero_steps >= max(3, each.steps / 10):
            words = (
                f"The learning rate of the optimizer{ledger.place(each.frame)} "
                f"{'was zero from' if each.zero_steps else 'reached its lowest at'} step "
                f"{each.lowest_at} of {each.steps}. "
            )
            return words + (
                f"Its scheduler takes {times} steps for each of the optimizer's, as one that "
                "accelerate has prepared does, once for each rank. Count the schedule's length "
                f"before `prepare` shards the loader, or multiply it by {times}."
                if times > 1
                else "The schedule is shorter than the training: give it the number of steps."
            )
    return None


def late_no_sync(ledger: Ledger) -> str | None:
    for each in (it for notes in ledger.of(LateNoSync).values() for it in notes):
        return (
            f"The backward pass{ledger.place(each.frame)} is inside `no_sync()`, and still "
            "averages the gradients, because its forward pass was outside. Move that inside too."
        )
    return None
