"""Batches too small to split, which Hugging Face's Trainer accumulates: each rank takes some whole.

A loop of the user's reads each batch's loss at once, so its ranks could only take turns. A Trainer
has all of a step's batches at hand, and needs only the sum of their losses.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from nb_ddp.compat import patches
from nb_ddp.compat.internals import tensors
from nb_ddp.features.auto import calls, effects, trial
from nb_ddp.features.auto.ranks import ranks
from nb_ddp.features.auto.stand_ins import StandIns
from nb_ddp.features.auto.trees import Tree


class _Tally(NamedTuple):
    """What one batch has added to the Trainer's counters and lists, by their place and key."""

    counts: dict[tuple[int, Any], int]
    items: dict[tuple[int, Any], list[float]]
    mirrors: dict[tuple[int, Any], tuple[int, Any]]
    """The lists that only hold a counter's value."""


class Accumulation:
    def __init__(
        self, note_split: Callable[[Any, int], None], is_sharded: Callable[[Any], bool]
    ) -> None:
        """`note_split` gets a model, and the number of its calls that were divided."""
        self._note_split, self._is_sharded = note_split, is_sharded
        self._due = 0
        self._put_off: list[Callable[[], Any]] = []
        self._is_first, self._is_hopeless = True, False

    def install(self, patched: StandIns) -> None:
        patched.replace(patches.TRAINER_BATCHES, self._take_batches)
        patched.replace(patches.TRAINER_STEP, self._step)

    def _take_batches(self, take: Any, trainer: Any, *args: Any, **kwargs: Any) -> Any:
        found = take(trainer, *args, **kwargs)
        leads = [next((it for it in Tree(each).tensors if it.ndim), None) for each in found[0]]
        are_small = all(it is not None and len(it) < ranks.count for it in leads)
        is_worth_it = are_small and len(leads) > 1 and not self._is_hopeless
        # Ranks with different batches could need different weights at the same time.
        is_worth_it = is_worth_it and not self._is_sharded(trainer.model)
        self._due, self._put_off = len(leads) * (is_worth_it and ranks.are_together()), []
        return found

    def _step(self, step: Any, trainer: Any, model: Any, *args: Any, **kwargs: Any) -> Any:
        if not self._due:
            return step(trainer, model, *args, **kwargs)
        self._put_off.append(lambda: step(trainer, model, *args, **kwargs))
        if len(self._put_off) < self._due:
            return torch.zeros((), device=trainer.args.device)
        steps, self._due, self._put_off = self._put_off, 0, []
        is_hooked = self._is_first and any(map(trial.objection_to, model.modules()))
        loss = None if is_hooked else self._divide(steps, trainer, model)
        if loss is None:
            self._is_hopeless = True
            model.zero_grad()
            return sum(each() for each in steps)
        return loss

    def _divide(self, steps: list[Callable[[], Any]], trainer: Any, model: Any) -> Any:
        """None if a batch changes more than can be added up. Then nothing has changed."""
        snapshot = effects.Snapshot()
        snapshot.add(vars(trainer), depth=0)
        for each in vars(trainer).values():
            snapshot.add(each if isinstance(each, dict) else None, depth=2)
        buffers, tallies = list(model.buffers()), dict[int, _Tally | None]()
        writes = list(map(tensors.writes, buffers))
        copies = [each.clone() for each in buffers] if self._is_first else []
        loss = torch.zeros((), device=trainer.args.device)
        if scaler := trainer.accelerator.scaler:
            scaler.scale(loss)  # its first use sets it up, and this rank may get no batch
        # Rank 0 gets the last, so whatever a model keeps of its latest batch comes back right.
        with ranks.apart(), calls.own_noise({torch.device("cpu"), loss.device}):
            for place in range(
                (len(steps) - 1 - ranks.rank) % ranks.count, len(steps), ranks.count
            ):
                loss += steps[place]()
                tallies[place] = _tally(snapshot)
                snapshot.restore()
        is_sound = all(tallies.values()) and writes == list(map(tensors.writes, buffers))
        parameters = list(model.parameters())
        used = {place for place, each in enumerate(parameters) if each.grad is not None}
        verdicts, all_tallies, all_used = zip(*ranks.share((is_sound, tallies, used)), strict=True)
        if not all(verdicts):
            for buffer, copy in zip(buffers, copies, strict=False):
                buffer.copy_(copy)
            return None
        self._is_first = False
        for _, tally in sorted(item for each in all_tallies for item in each.items()):
            _apply(tally, snapshot)
        self._note_split(model, len(steps))
        _add_up_gradients([parameters[place] for place in sorted(set().union(*all_used))])
        return ranks.add_up(loss)


def _add_up_gradients(parameters: list[Any]) -> None:
    """A backward pass that adds nothing has them averaged, as any other would."""
    torch.autograd.backward(parameters, [each.new_zeros(()).expand_as(each) for each in parameters])
    for each in parameters:
        each.grad *= ranks.count


def _tally(snapshot: effects.Snapshot) -> _Tally | None:
    found, totals, lists = _Tally({}, {}, {}), {}, {}
    for (place, key), new in snapshot.changes().items():
        if key is list:
            holder, earlier = snapshot.sequences[place]
            if type(holder) is not list or holder[: len(earlier)] != earlier:
                return None
            found.items[place, list] = holder[len(earlier) :]
        elif (
            key is not bytes and type(new) is type(old := snapshot.tables[place][1].get(key)) is int
        ):
            found.counts[place, key], totals[new] = new - old, (place, key)
        elif type(new) is list:
            lists[place, key] = new
        else:
            return None
    for (place, key), new in lists.items():
        if len(new) == 1 and type(new[0]) is int and new[0] in totals:
            found.mirrors[place, key] = totals[new[0]]
        elif key in snapshot.tables[place][1]:
            return None
        else:
            found.items[place, key] = new
    are_numbers = all(type(it) in (int, float) for each in found.items.values() for it in each)
    return found if are_numbers else None


def _apply(tally: _Tally, snapshot: effects.Snapshot) -> None:
    tables = [table for table, _ in snapshot.tables]
    for (place, key), count in tally.counts.items():
        tables[place][key] += count
    for (place, key), (home, name) in tally.mirrors.items():
        tables[place][key] = [tables[home][name]]
    for (place, key), items in tally.items.items():
        holder = snapshot.sequences[place][0] if key is list else tables[place].setdefault(key, [])
        holder.extend(items)
