"""Follows each pass over a DataLoader, and cuts the indices of its batches."""

import sys
import weakref
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Literal

import torch
from torch.utils import data

from nb_ddp.base.sources import is_users_file
from nb_ddp.compat import random_streams, training
from nb_ddp.compat.internals import loaders
from nb_ddp.features.auto.refusal import NotSplittable
from nb_ddp.rank import stacks

_TORCHS_SAMPLERS = (
    *(data.SequentialSampler, data.RandomSampler),
    *(data.SubsetRandomSampler, data.WeightedRandomSampler, list, range),
)
"""They draw from the global stream only before their first index."""


@dataclass
class LoopFacts:
    """What is known of one loop over one loader."""

    trains: bool = False
    needs_trial: bool = True
    is_summed: bool = False
    counts_targets: bool = False
    """Its cross-entropy is a mean over something other than the samples."""
    models: list[tuple[weakref.ref[Any], bool]] = field(default_factory=list)
    """Each with whether it was in training mode."""


@dataclass
class Batch:
    kind: Literal["whole", "trial", "split"]
    indices: Any
    own: int
    """How many of them this rank has."""
    weight: float
    """Of this rank's gradient."""
    run: "Pass"
    is_first: bool = False
    is_trained: bool = False


class Seeded(list[int]):
    """Indices that bring a seed for their augmentation, to a worker too."""

    seed: tuple[int, ...] = ()


@dataclass
class Pass:
    loader: Any
    facts: LoopFacts
    may_split: bool
    line: object
    ordered: deque[Batch] = field(default_factory=deque)
    has_trial: bool = False
    has_cut: bool = False
    count: int = 0
    batch: Batch | None = None


class Batches:
    def __init__(self, rank: int, size: int, before_next: Callable[[], None]) -> None:
        self._rank, self._size, self._before_next = rank, size, before_next
        self._passes: weakref.WeakKeyDictionary[Any, Pass] = weakref.WeakKeyDictionary()
        self._facts: weakref.WeakKeyDictionary[Any, dict[object, LoopFacts]]
        self._facts = weakref.WeakKeyDictionary()
        self._held: list[Pass] = []
        """Those with a batch in the user's hands, the latest last."""
        self.current: Batch | None = None
        self.on_batch: Callable[[Batch], None] = lambda batch: None
        self.on_pass_end: Callable[[], None] = lambda: None
        self.is_on = True
        self.has_sharded_loader = False
        self.split = self.untrained = self.yielded = 0
        self._shared: random_streams.State | None = None
        """Put aside, while this rank draws its own dropout and noise."""
        self._seeds = 0

    def start(self, start: Any, iterator: Any, loader: Any, *args: Any, **named: Any) -> Any:
        """An iterator with workers is made and then reset, and the second pass counts."""
        self._before_next()
        self.share_streams()
        self.has_sharded_loader |= training.shards_of(loader) > 1
        frames = [(it.f_code.co_filename, it.f_lineno) for it in stacks.outward(sys._getframe(1))]
        site = tuple(each for each in frames if is_users_file(each[0]))
        facts = self._facts.setdefault(loader, {}).setdefault(site, LoopFacts())
        is_as_before = all((it := ref()) is None or it.training == was for ref, was in facts.models)
        run = Pass(
            loader, facts, facts.trains and is_as_before and torch.is_grad_enabled(), site[:1]
        )
        self._passes[iterator] = run
        weakref.finalize(iterator, self._abandon, weakref.ref(run)).atexit = False
        return start(iterator, loader, *args, **named)

    def _abandon(self, reference: "weakref.ref[Pass]") -> None:
        """As by `break`. Its batch may still be in use."""
        if self.is_on and self.current and self.current.run is reference():
            self.share_streams()

    def next_index(self, call: Any, iterator: Any) -> Any:
        if (run := self._passes.get(iterator)) is None:
            return call(iterator)
        indices = self._draw(call, iterator, run) if self._shared else call(iterator)
        is_due = run.may_split and isinstance(indices, list | tuple) and len(indices) >= self._size
        total = len(indices) if isinstance(indices, list | tuple) else 1
        if not is_due:
            run.ordered.append(Batch("whole", indices, total, float(self._rank == 0), run))
            return indices
        if run.facts.needs_trial and not run.has_trial:
            run.has_trial = True
            own = Seeded(indices[: (total + 1) // 2] if self._rank else indices)
            run.ordered.append(Batch("trial", indices, len(own), float(self._rank == 0), run))
            own.seed = (loaders.seed_of_pass(iterator), 0, *map(hash, indices[:1]))
            return own
        least, more = divmod(total, self._size)
        first = self._rank * least + min(self._rank, more)
        part = indices[first : first + least + (self._rank < more)]
        run.ordered.append(Batch("split", indices, len(part), len(part) / total, run))
        if run.loader.num_workers or not run.has_cut:
            run.has_cut, part = True, Seeded(part)
            self._seeds += 1
            part.seed = (loaders.seed_of_pass(iterator), 1 + self._rank, self._seeds)
        return part

    def _draw(self, call: Any, iterator: Any, run: Pass) -> Any:
        """Every rank must get the same indices."""
        sampler = run.loader.batch_sampler
        is_torchs = type(sampler) is data.BatchSampler and type(sampler.sampler) in _TORCHS_SAMPLERS
        if is_torchs and run.count:
            return call(iterator)
        assert self._shared
        own = random_streams.read()
        random_streams.write(self._shared)
        try:
            return call(iterator)
        finally:
            self._shared = random_streams.read()
            random_streams.write(own)

    def fetch(self, fetch: Any, fetcher: Any, indices: Any) -> Any:
        """This runs in a worker, if the loader has any."""
        if type(indices) is Seeded:
            if data.get_worker_info() is None:
                self._split_streams()
            random_streams.seed(*indices.seed)
            indices = list(indices)
        return fetch(fetcher, indices)

    def next(self, call: Any, iterator: Any) -> Any:
        if (run := self._passes.get(iterator)) is None:
            return call(iterator)
        self._before_next()
        if (last := run.batch) is not None:
            self.untrained += last.kind != "whole" and not last.is_trained
            self._held = [each for each in self._held[-8:] if each is not run]
            run.batch = self.current = None
        if run.has_cut or run.has_trial:
            self._split_streams()
        try:
            loaded = call(iterator)
        except StopIteration:
            self.current = self._held[-1].batch if self._held else None
            self.on_pass_end()
            self.share_streams()
            raise
        batch = run.batch = self.current = run.ordered.popleft()
        if batch.kind != "whole":
            self._split_streams()
        batch.is_first, run.count = run.count == 0, run.count + 1
        self._held.append(run)
        self.yielded += 1
        self.split += batch.kind == "split"
        self.on_batch(batch)
        stacks.await_giving_back()  # a `break` shows only by the end of the iterator
        return loaded

    def learn(self, batch: Batch, models: list[Any]) -> None:
        """A backward pass has followed this batch."""
        run, loader = batch.run, batch.run.loader
        if isinstance(loader.dataset, data.IterableDataset):
            raise NotSplittable(
                "An IterableDataset has no indices, so a rank cannot load only its part of a "
                "batch. Use a data set with `__getitem__` and `__len__`."
            )
        if loader.batch_sampler is None or not getattr(loader, "in_order", True):
            raise NotSplittable(
                "The DataLoader must make the batches itself, and in order: give it a "
                "`batch_size`, and not `in_order=False`."
            )
        beside = [it for it in self._held[-2:-1] if it.line == run.line and it.count == run.count]
        if beside and beside[0].batch and not beside[0].batch.is_trained:
            raise NotSplittable(
                "Each step takes batches of two DataLoaders. Join their data sets into one, as "
                "with `torch.utils.data.StackDataset`."
            )
        if not run.facts.trains and run.count > 1:
            raise NotSplittable(
                "The loop has taken several batches before its first backward pass, so it is not "
                "known which batch a step uses. Read ahead with the DataLoader's `num_workers`."
            )
        run.facts.trains = run.may_split = True
        run.facts.models = [(weakref.ref(each), each.training) for each in models]

    def _split_streams(self) -> None:
        if self._shared is None:
            self._shared, self._seeds = random_streams.read(), self._seeds + 1
            random_streams.seed(
                int(torch.randint(1 << 62, (), device="cpu")), self._rank, self._seeds
            )

    def share_streams(self) -> None:
        """Back to the stream that all ranks have, and that one device would have."""
        if self._shared:
            random_streams.write(self._shared)
            self._shared = None
