"""Each rank loads its part of a DataLoader's batch, and the parts are joined before the loop.

The sampler and `collate_fn` see the whole batch, as they do on one device.
"""

import contextlib
import copy
import functools
import io
import multiprocessing
import pickle
import sys
import weakref
from collections import Counter, deque
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch.utils import data

from nb_ddp.base.raw import bytes_at
from nb_ddp.compat import generators, random_streams
from nb_ddp.compat.internals import loaders
from nb_ddp.features.auto import effects, joining
from nb_ddp.features.auto.ranks import Rows, ranks
from nb_ddp.features.auto.trees import Tree
from nb_ddp.rank import events
from nb_ddp.rank.events import Order

_IN_MEMORY = (data.TensorDataset, torch.Tensor, list, tuple, range, dict)
_SMALL = 32 << 10
_DEPTH, _ATTEMPTS = 6, 2
"""A data set that changes in so many batches running is not just opening its files."""


class _Share(list[int]):
    """This rank's indices. They may go to a worker."""

    whole: list[int]
    seed: tuple[int, ...]
    is_watched: bool


class _Loaded(NamedTuple):
    whole: list[int]
    seed: tuple[int, ...]
    printed: str = ""
    collated: Any = None
    pickled: bytes = b""
    trouble: str = ""


@dataclass
class _Pass:
    loader: Any
    number: int
    batches: int = 0
    failures: int = 0
    is_watched: bool = True
    ordered: deque[_Share | None] = field(default_factory=deque)
    """What the workers have been asked for. None stands for a whole batch."""


_outliving: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()
"""The iterators, with their loaders, whose workers were still loading parts when a cell ended."""


@functools.cache
def _watch_outliving() -> None:
    def next_batch(call: Any, iterator: Any) -> Any:
        loaded = call(iterator)
        is_part = type(loaded) is _Loaded and iterator in _outliving
        return _load_whole(_outliving[iterator], loaded.whole) if is_part else loaded

    events.NEXT_BATCH.subscribe(Order.FEATURE, next_batch)


class Loading:
    def __init__(self, notify: Callable[[str], None], counts: Counter[str]) -> None:
        self._notify, self._counts = notify, counts
        self._passes: weakref.WeakKeyDictionary[Any, _Pass] = weakref.WeakKeyDictionary()
        self._generators: dict[int, list[Any]] = {}
        """By the id of a data set: the random generators that it holds."""
        self._said: set[str] = set()
        self.split = 0

    def close(self) -> None:
        for iterator, run in self._passes.items():
            if any(run.ordered):
                _outliving[iterator] = run.loader
                _watch_outliving()

    def begin_pass(self, iterator: Any, loader: Any, is_second_call: bool) -> None:
        self._counts["passes"] += not is_second_call
        _outliving.pop(iterator, None)  # persistent workers keep their iterator
        if _is_in_memory(loader.dataset) and not loader.num_workers:
            return
        joining.join_all()  # a rank that loads alone could not join them
        if isinstance(loader.dataset, data.IterableDataset):
            self._say("an `IterableDataset` has no indices to divide")
            return
        if _is_in_memory(loader.dataset) or getattr(loader, "batch_sampler", None) is None:
            return
        context = loader.multiprocessing_context or multiprocessing.get_context()
        if loader.num_workers and loader.collate_fn is not data.default_collate:
            self._say("its workers run a `collate_fn`, which needs the whole batch")
        elif loader.num_workers and context.get_start_method() != "fork":
            self._say("its workers are not forked")
        elif getattr(loader, "in_order", True):
            self._passes[iterator] = _Pass(loader, self._counts["passes"])
            (snapshot := effects.Snapshot()).add(loader.dataset, _DEPTH)
            self._generators[id(loader.dataset)] = snapshot.generators

    def _say(self, why: str) -> None:
        if why not in self._said:
            self._said.add(why)
            self._notify(
                f"--auto: every rank loads a DataLoader's whole batches, because {why}. More ranks "
                "do not speed up that loading."
            )

    def next_indices(self, call: Any, iterator: Any) -> Any:
        indices, run = call(iterator), self._passes.get(iterator)
        self.skip(iterator, 1)
        own = self._divided(indices, iterator, run)
        if run and run.loader.num_workers:
            run.ordered.append(own if type(own) is _Share else None)
        return own

    def skip(self, iterator: Any, batches: int) -> None:
        if run := self._passes.get(iterator):
            run.batches += batches

    def _divided(self, indices: Any, iterator: Any, run: _Pass | None) -> Any:
        if not (run and run.failures < _ATTEMPTS and ranks.are_together()):
            return indices
        if not isinstance(indices, list | tuple) or len(indices) < ranks.count:
            return indices
        sizes = ranks.divide(len(indices))
        own = _Share(indices[sum(sizes[: ranks.rank]) :][: sizes[ranks.rank]])
        own.whole, own.seed = (
            list(indices),
            (loaders.seed_of_pass(iterator), run.number, run.batches),
        )
        own.is_watched = run.is_watched and not run.loader.num_workers
        return own

    def fetch(self, fetch: Any, fetcher: Any, indices: Any) -> Any:
        """This runs in a worker, if the loader has any."""
        if type(indices) is not _Share:
            return fetch(fetcher, indices)
        loaded, dataset = _Loaded(indices.whole, indices.seed), fetcher.dataset
        uncollated, snapshot = copy.copy(fetcher), effects.Snapshot(is_users_only=True)
        uncollated.collate_fn = list
        watching = (
            effects.Follower(snapshot).following if indices.is_watched else contextlib.nullcontext
        )
        snapshot.add(dataset if indices.is_watched else None, _DEPTH)
        try:
            seeded, printed = self._seeded(dataset, *indices.seed, ranks.rank), io.StringIO()
            with seeded, ranks.apart(), contextlib.redirect_stdout(printed), watching():
                samples = fetch(uncollated, list(indices))
            if snapshot.changes():
                snapshot.restore()
                return loaded._replace(trouble="its data set changes as it is read")
            loaded = loaded._replace(printed=printed.getvalue())
            if fetcher.collate_fn is data.default_collate and not _has_text(samples[0]):
                return loaded._replace(collated=data.default_collate(samples))
            return loaded._replace(pickled=_pickled(samples))
        except Exception:  # every rank then loads the batch, and gets the error if it is real
            snapshot.restore()
            return loaded._replace(trouble="its samples cannot be loaded apart and then joined")

    @contextlib.contextmanager
    def _seeded(self, dataset: Any, *ingredients: int) -> Iterator[None]:
        """Augmentation draws from streams of its own, which leaves the ranks' shared ones equal."""
        own = self._generators.get(id(dataset), [])
        streams, restorers = random_streams.read(), [generators.saved(each) for each in own]
        try:
            random_streams.seed(*ingredients)
            for place, each in enumerate(own):
                generators.seed(each, hash((*ingredients, place)))
            yield
        finally:
            random_streams.write(streams)
            for restore in restorers:
                restore()

    def next_batch(self, call: Any, iterator: Any) -> Any:
        if (run := self._passes.get(iterator)) is None:
            return call(iterator)
        asked = run.ordered.popleft() if run.ordered else None
        loaded = call(iterator)
        if asked is not None and type(loaded) is not _Loaded:
            loaded = _Loaded(
                asked.whole, asked.seed, trouble="an earlier cell has started its workers"
            )
        if type(loaded) is not _Loaded:
            return loaded
        if not ranks.are_together():  # another thread has taken over the iterator
            return _load_whole(run.loader, loaded.whole)
        tree = Tree(loaded.collated)
        form = repr((tree.form, [(each.dtype, each.shape[1:]) for each in tree.tensors]))
        # Small tensors travel with the message, which saves a collective for each.
        is_small = [
            it.is_cpu and not it.requires_grad and it[0].nbytes * len(loaded.whole) < _SMALL
            for it in tree.tensors
        ]
        small = [
            it if is_sent else None for it, is_sent in zip(tree.tensors, is_small, strict=True)
        ]
        told = ranks.share(
            (loaded.trouble, form, loaded.printed, loaded.pickled or _pickled(small))
        )
        troubles, forms, printed, parts = zip(*told, strict=True)
        if any(troubles) or len(set(forms)) > 1:
            batch = _load_whole(run.loader, loaded.whole)
            run.failures += 1
            if run.failures == _ATTEMPTS:
                self._say(max(troubles) or "its samples differ in form")
            return batch
        run.failures, run.is_watched = 0, False
        self.split += 1
        sys.stdout.write("".join(printed))
        if loaded.pickled:
            return run.loader.collate_fn([each for part in parts for each in pickle.loads(part)])
        rows = Rows(0, ranks.divide(len(loaded.whole)))
        sent = zip(*map(pickle.loads, parts), strict=True)
        return tree.rebuilt(
            joining.join(own, rows) if pieces[0] is None else torch.cat(pieces)
            for own, pieces in zip(tree.tensors, sent, strict=True)
        )


def _load_whole(loader: Any, indices: list[int]) -> Any:
    many = getattr(loader.dataset, "__getitems__", None)
    samples = many(indices) if many else [loader.dataset[each] for each in indices]
    return loader.collate_fn(samples)


def _is_in_memory(dataset: Any) -> bool:
    """Indexing such a data set is quicker than sending its samples."""
    if type(dataset) is data.Subset:
        return _is_in_memory(dataset.dataset)
    if type(dataset) in (data.ConcatDataset, data.StackDataset):
        parts = dataset.datasets
        return all(map(_is_in_memory, parts.values() if isinstance(parts, dict) else parts))
    return type(dataset) in _IN_MEMORY or type(dataset).__name__ == "ndarray"


def _has_text(sample: Any) -> bool:
    if isinstance(sample, Mapping | list | tuple):
        return any(map(_has_text, sample.values() if isinstance(sample, Mapping) else sample))
    return isinstance(sample, str | bytes)


def _tensor(content: bytearray, dtype: torch.dtype, shape: Any, kind: Any, state: Any) -> Any:
    flat = (
        torch.frombuffer(content, dtype=dtype)
        if content
        else torch.empty(0, dtype=dtype, device="cpu")
    )
    made = flat.view(shape) if kind is torch.Tensor else flat.view(shape).as_subclass(kind)
    vars(made).update(state)
    return made


class _Pickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        """torch's own pickle of a row would hold the whole tensor that it is a view of."""
        if not isinstance(value, torch.Tensor) or value.layout != torch.strided:
            return NotImplemented
        if not value.is_cpu or value.requires_grad:
            raise pickle.PicklingError("this tensor belongs to its rank")
        dense = value.contiguous()
        content = (
            bytearray(bytes_at(dense.data_ptr(), dense.nbytes)) if dense.numel() else bytearray()
        )
        return _tensor, (content, value.dtype, tuple(value.shape), type(value), vars(value))


def _pickled(samples: list[Any]) -> bytes:
    _Pickler(file := io.BytesIO(), pickle.HIGHEST_PROTOCOL).dump(samples)
    return file.getvalue()
