"""Follows the passes that a training loop makes over its DataLoaders."""

import itertools
import math
import mmap
import time
import weakref
from collections import Counter
from collections.abc import Iterator, Sized
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.utils import data

from nb_ddp.compat import training
from nb_ddp.compat.internals import loaders
from nb_ddp.model.notes import Epoch, SameOrder
from nb_ddp.rank import events, stacks
from nb_ddp.rank.audit import datasets
from nb_ddp.rank.audit.context import AuditContext
from nb_ddp.rank.audit.noise import NoiseAudit, augmentation_digest
from nb_ddp.rank.events import Order

_EARLY_NOTE_AT = 32
_MOST_INDICES = 1 << 16
_MOST_ROWS, _MOST_ROW_BYTES = 1024, 64 << 20
_MOST_PASSES = 8
"""The limit holds for each class of data set. Each loader is audited only once in a cell."""
_DIGEST_SIZE = 16
_OVERDUE = 1.0


@dataclass
class _Pass:
    loader: weakref.ref[Any]
    is_batched: bool
    wants_rows: bool = False
    is_audited: bool = False
    batches: int = 0
    length: int | None = None
    steps: int = 0
    has_ended: bool = False
    is_noted_early: bool = False
    indices: list[Any] = field(default_factory=list)
    rows: list[int] = field(default_factory=list)
    row_bytes: int = 0
    augmentation: mmap.mmap | None = None
    """Shared memory, so that a forked worker can write the digest of its random state."""
    facts: Epoch | None = None
    """What was read from the loader, which may be gone by the end."""
    dataset: Any = None


class DataAudit:
    def __init__(self, noise: NoiseAudit) -> None:
        self._noise = noise
        self._passes: weakref.WeakKeyDictionary[Any, tuple[int, int, Any]]
        self._passes = weakref.WeakKeyDictionary()
        self._training_samplers: weakref.WeakSet[Any] = weakref.WeakSet()
        self._first_fetches: dict[int, mmap.mmap] = {}
        events.PASS_START.subscribe(Order.AUDIT, self._start)
        self._indices = events.NEXT_INDICES.subscribe(Order.AUDIT, self._next_index)
        self._fetches = events.FETCH.subscribe(Order.AUDIT, self._fetch)
        events.SAMPLER_START.subscribe(Order.AUDIT, self._sample)
        events.NEXT_BATCH.subscribe(Order.AUDIT, self._next)
        self._sees_indices = events.NEXT_INDICES.is_available()

    def begin_cell(self, context: AuditContext) -> None:
        self._context = context
        self._open: weakref.WeakKeyDictionary[Any, _Pass] = weakref.WeakKeyDictionary()
        self._done: weakref.WeakSet[Any] = weakref.WeakSet()
        self._unnoted: list[_Pass] = []
        self._latest: _Pass | None = None
        self._kinds: Counter[str] = Counter()
        self._has_warned = False
        self._loading: Any = None
        self._awaited: tuple[object, float] = (None, 0.0)
        self._trained_on: _Pass | None = None
        self._yielded: _Pass | None = None

    def end_cell(self) -> None:
        self._note_passes(is_last=True)
        self._first_fetches.clear()

    @property
    def epoch_length(self) -> int | None:
        if (latest := self._trained_on or self._yielded) is None:
            return None
        return latest.batches if latest.has_ended else latest.length

    def awaited_worker(self) -> str | None:
        """Names the worker whose batch is overdue. The thread that answers probes calls this."""
        iterator, now = self._loading, time.monotonic()
        awaited = None if iterator is None else loaders.awaited_batch(iterator)
        if self._awaited[0] != (key := (id(iterator), awaited)):
            self._awaited = key, now
        if awaited is None or (waited := now - self._awaited[1]) < _OVERDUE:
            return None
        return f"DataLoader worker {awaited[1]} (pid {awaited[2]}, no batch for {waited:.0f} s)"

    def before_update(self) -> None:
        """Counts a training step for the pass that gave the latest batch."""
        if (latest := self._latest) is None:
            return
        self._latest, self._trained_on, latest.steps = None, latest, latest.steps + 1
        if latest.steps == min(2, latest.length or 2) and (loader := latest.loader()) is not None:
            sampler = training.innermost_sampler(loader)
            if isinstance(sampler, data.DistributedSampler):
                self._training_samplers.add(sampler)
        if latest.is_audited and latest.batches >= _EARLY_NOTE_AT and not latest.is_noted_early:
            with self._context.guard():
                latest.is_noted_early = self._note(latest, is_whole=False)

    def _start(self, start: Any, iterator: Any, loader: Any, *is_first: bool, **named: bool) -> Any:
        """A persistent iterator is reset for each pass. The first reset is part of its creation."""
        result = start(iterator, loader, *is_first, **named)
        if self._context.checks and not any([*is_first, *named.values()]):
            with self._context.guard():
                self._note_passes(is_last=False)
                self._open[iterator] = self._begin(loader)
            self._indices.turn(bool(self._unnoted))
            self._fetches.turn(bool(self._first_fetches))
        return result

    def _begin(self, loader: Any) -> _Pass:
        context, dataset = self._context, loader.dataset
        sampler = training.innermost_sampler(loader)
        is_sharded = isinstance(sampler, data.DistributedSampler) and sampler.num_replicas > 1
        context.has_loader = True
        context.has_sharded_loader |= training.shards_of(loader) > 1
        batches = getattr(loader, "batch_sampler", None)  # fastai's only looks like a DataLoader
        begun = _Pass(weakref.ref(loader), batches is not None)
        is_indexed = not isinstance(dataset, data.IterableDataset)
        is_sized = is_indexed and isinstance(dataset, Sized)
        indices = batches if begun.is_batched else getattr(loader, "sampler", None)
        if is_sized and isinstance(sampler, Sized) and isinstance(indices, Sized):
            begun.length = len(indices)
        kind = type(dataset).__name__
        is_new = loader not in self._done and self._kinds[kind] < _MOST_PASSES
        if not (context.checks & {"data", "noise"} and is_new and torch.is_grad_enabled()):
            return begun
        if is_indexed and (begun.length is None or not self._sees_indices):
            return begun
        is_whole_world = is_sharded and sampler.num_replicas == torch.distributed.get_world_size()
        begun.is_audited, begun.dataset = True, dataset
        begun.facts = Epoch(
            key=(kind, 0),
            frame=stacks.calling_line(),
            peers=tuple(range(sampler.num_replicas)) if is_whole_world else (),
            is_iterable=not is_indexed,
            is_whole=False,
            batch_size=loader.batch_size or 1,
            workers=loader.num_workers,
            planned=None,
            size=None,
            stride=1,
            members=frozenset(),
            seen=[],
            sampler=datasets.kind_of(sampler),
            content=datasets.content(datasets.base_of(dataset)[0]) if is_indexed else None,
            rows=[],
            augmentation=None,
            is_routed=False,
        )
        begun.wants_rows = begun.facts.content is None
        if is_indexed:
            begun.indices.append(datasets.drawn_from(sampler, len(dataset)))
            begun.augmentation = self._first_fetches[id(dataset)] = mmap.mmap(-1, _DIGEST_SIZE)
        self._unnoted.append(begun)
        return begun

    def _next_index(self, call: Any, iterator: Any) -> Any:
        index = call(iterator)
        current = self._unnoted and self._open.get(iterator)
        if current and current.is_audited and current.length:
            current.indices.append(index)
        return index

    def _next(self, call: Any, iterator: Any) -> Any:
        if (current := self._open.get(iterator)) is None:
            return call(iterator)
        try:
            self._loading = iterator
            noise = self._noise
            batch = noise.without_watching(call, iterator) if noise.context else call(iterator)
        except StopIteration:
            current.has_ended = True
            # A framework that reads ahead has yet to step on the last batch.
            self._latest = current if current.steps else self._latest
            raise
        finally:
            self._loading = None
        current.batches += 1
        self._yielded = current
        self._latest = current if torch.is_grad_enabled() else None
        if current.wants_rows:
            with self._context.guard():
                current.wants_rows = False
                rows, size = datasets.rows(batch, current.is_batched)
                current.rows += rows
                current.row_bytes += size
                has_room = len(current.rows) < _MOST_ROWS and current.row_bytes < _MOST_ROW_BYTES
                current.wants_rows = bool(rows) and has_room
        return batch

    def _fetch(self, fetch: Any, fetcher: Any, index: Any) -> Any:
        """This runs in a worker, if the loader has any."""
        slot = self._first_fetches.pop(id(fetcher.dataset), None)
        self._fetches.turn(bool(self._first_fetches))
        if slot is None or ((worker := data.get_worker_info()) and worker.id):
            return fetch(fetcher, index)
        digest = augmentation_digest()
        batch = fetch(fetcher, index)
        slot[:] = digest() or bytes(_DIGEST_SIZE)
        return batch

    def _note_passes(self, is_last: bool) -> None:
        """Reports ended passes late, since a framework that reads ahead still trains on them."""
        live = [id(each) for each in self._open.values()]
        for each in list(self._unnoted):
            is_whole = each.has_ended or each.batches == each.length
            if is_whole or is_last or id(each) not in live:
                is_noted = self._note(each, is_whole)
                if (loader := each.loader()) is not None and (is_whole or is_noted):
                    self._done.add(loader)
                if is_noted and each.facts:
                    self._kinds[each.facts.key[0]] += 1
                self._unnoted = [other for other in self._unnoted if other is not each]
                each.is_audited = each.wants_rows = False
                each.dataset, each.indices = None, []

    def _note(self, current: _Pass, is_whole: bool) -> bool:
        """Only a pass that trains is noted."""
        context, facts = self._context, current.facts
        if facts is None or current.steps < (1 if is_whole and current.batches == 1 else 2):
            return False
        digest = current.augmentation[:] if current.augmentation else b""
        facts = facts._replace(
            key=(facts.key[0], self._kinds[facts.key[0]]),
            peers=context.peers or facts.peers,
            is_whole=is_whole,
            rows=list(current.rows),
            augmentation=digest if any(digest) else None,
            is_routed="routed" in context.exchanges,
        )
        context.note(_with_indices(facts, current) if current.length else facts)
        return True

    def _sample(self, call: Any, sampler: Any) -> Iterator[int]:
        context, steps = self._context, self._context.steps

        def count_full_pass(epoch: int) -> Iterator[int]:
            last_epoch, passes, trained_at = self._passes.get(sampler, (epoch, 0, None))
            has_trained = context.steps > steps
            # Once the epoch has changed, a pass that does not train, or a new cell's, is no repeat.
            if trained_at is None:
                passes = passes + 1 if last_epoch == epoch else 1
            elif has_trained:
                passes = passes + 1 if (last_epoch, trained_at()) == (epoch, context) else 1
            else:
                return
            is_set = has_trained and (trained_at or last_epoch != epoch)
            self._passes[sampler] = epoch, passes, weakref.ref(context) if is_set else None
            if passes == 2 or (2 < passes < 1000 and self._has_warned):
                self._has_warned = True
                is_training = sampler in self._training_samplers or context.steps > steps + 1
                if is_training or not (context.steps or context.has_evaluated):
                    context.note(SameOrder(passes, is_training))
            yield from ()

        indices: Iterator[int] = call(sampler)
        if not (sampler.shuffle and "sampler_epoch" in context.checks and torch.is_grad_enabled()):
            return indices
        return itertools.chain(indices, count_full_pass(sampler.epoch))


def _with_indices(facts: Epoch, current: _Pass) -> Epoch:
    drawn_from, *batches = current.indices
    batches = [each if isinstance(each, list) else [each] for each in batches]
    indices = [index for batch in batches for index in batch]
    if facts.sampler == "other" or not all(type(index) is int for index in indices[:1]):
        return facts._replace(sampler="other")
    base, seen = datasets.base_of(current.dataset, indices)
    members = datasets.base_of(current.dataset, drawn_from)[1]
    stride = math.ceil(len(base) / _MOST_INDICES)
    # An even stride would see the samples of some ranks alone, where the order is not shuffled.
    stride = next(n for n in itertools.count(stride) if math.gcd(n, 2 * 3 * 5 * 7) == 1)
    assert current.length
    return facts._replace(
        batch_size=len(batches[0]),
        planned=len(indices) if facts.is_whole else len(batches[0]) * current.length,
        size=len(members),
        stride=stride,
        members=frozenset(index for index in members if index % stride == 0),
        seen=[index for index in seen if index % stride == 0],
    )
