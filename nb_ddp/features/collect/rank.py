"""Notes the indices of each loader's latest pass, and puts all ranks' values in their order."""

import sys
import weakref
from array import array
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch.utils import data

from nb_ddp.base import text
from nb_ddp.compat import training
from nb_ddp.compat.internals import tensors
from nb_ddp.rank import events
from nb_ddp.rank.audit import datasets
from nb_ddp.rank.events import Order
from nb_ddp.rank.parts import Tools
from nb_ddp.rank.training.object_gather import ObjectGather

_MOST_INDICES = 1 << 26


class _Share(NamedTuple):
    values: Any
    indices: Sequence[int]
    base_indices: Sequence[int]
    members: int
    """The same on ranks whose data sets are the same subset."""


def install(tools: Tools) -> None:
    Collector.current = Collector(tools.gather)


class Collector:
    current: "Collector"

    def __init__(self, gather: ObjectGather) -> None:
        self._gather = gather
        self._drawn: weakref.WeakKeyDictionary[Any, array[int]] = weakref.WeakKeyDictionary()
        self._is_possible = events.PASS_START.is_available() & events.NEXT_INDICES.is_available()
        if self._is_possible:
            events.PASS_START.subscribe(Order.AUDIT, self._start)
            events.NEXT_INDICES.subscribe(Order.AUDIT, self._next_index)

    def _start(self, start: Any, iterator: Any, loader: Any, *args: Any, **named: Any) -> Any:
        self._drawn[loader] = array("q")
        iterator.nb_ddp_pass = (
            self._drawn[loader],
            getattr(loader, "batch_sampler", None) is not None,
        )
        return start(iterator, loader, *args, **named)

    def _next_index(self, call: Any, iterator: Any) -> Any:
        index, (drawn, is_batched) = call(iterator), iterator.nb_ddp_pass
        if len(drawn) < _MOST_INDICES:  # a sampler may have no end
            try:  # noqa: SIM105 (`suppress` would cost three calls for each batch)
                drawn.fromlist([*index] if is_batched else [index])
            except (TypeError, OverflowError):
                pass
        return index

    def collect(self, values: Any, loader: Any) -> Any:
        loader = getattr(loader, "base_dataloader", loader)  # accelerate's
        if not isinstance(loader, data.DataLoader):
            raise TypeError(f"nb_ddp.collect takes a DataLoader, not {type(loader).__name__}.")
        if isinstance(loader.dataset, data.IterableDataset):
            raise TypeError(
                "an IterableDataset has no indices, so the values cannot be put in order."
            )
        if not self._is_possible:
            raise RuntimeError("nb_ddp.collect does not know the DataLoader of this torch.")
        if loader not in self._drawn:
            raise ValueError(
                "nothing has iterated over this loader. Pass the one that the loop used."
            )
        indices, everything = self._drawn[loader].tolist(), range(len(loader.dataset))  # type: ignore[arg-type]
        base, members = (datasets.base_of(loader.dataset, it)[1] for it in (indices, everything))
        devices = [it.device for it in tensors.leaves(values) if isinstance(it, torch.Tensor)]
        values = tensors.map_only(torch.Tensor, lambda it: it.detach().to("cpu", copy=True), values)
        shares = self._gather.all_gather(_Share(values, indices, base, hash(tuple(members))))
        is_one_set = len({each.members for each in shares}) == 1
        drawn = [
            index for it in shares for index in (it.indices if is_one_set else it.base_indices)
        ]
        places = dict(zip(reversed(drawn), range(len(drawn) - 1, -1, -1), strict=True))
        if training.shards_of(loader) > 1 and len(places) < len(everything):
            raise ValueError(
                f"the ranks have seen {len(places)} of {len(everything)} samples, so the values "
                "would not line up with the data set. Finish the pass, and do not use `drop_last`."
            )
        order = [places[index] for index in sorted(places)]
        counts = [len(each.indices) for each in shares]
        joined = _joined([each.values for each in shares], counts, order, "values")
        return (
            tensors.map_only(torch.Tensor, lambda it: it.to(devices[0]), joined)
            if devices
            else joined
        )


def _joined(parts: list[Any], counts: list[int], order: list[int], name: str) -> Any:
    first = next((part for part, count in zip(parts, counts, strict=True) if count), parts[0])
    if isinstance(first, Mapping):
        columns = {key: [part.get(key, []) for part in parts] for key in first}
        return {key: _joined(it, counts, order, f"{name}[{key!r}]") for key, it in columns.items()}
    if isinstance(first, tuple):
        rows = enumerate(zip(*parts, strict=True))
        joined = [_joined(list(it), counts, order, f"{name}[{place}]") for place, it in rows]
        return _tuple_like(first, joined)
    lengths, pieces = list(map(_length, parts)), parts
    if lengths != counts and all(isinstance(each, list) for each in parts):  # a list of batches?
        pieces = [batch for part in parts for batch in part]
        if pieces and [sum(map(_rows, part)) for part in parts] == counts:
            return _joined([_columns(part, pieces[0]) for part in parts], counts, order, name)
        if [sum(map(_length, part)) for part in parts] == counts:
            lengths = counts
    if wrong := [rank for rank, count in enumerate(counts) if lengths[rank] != count]:
        raise ValueError(
            f"`{name}` must have one entry for each sample. Rank {wrong[0]} has "
            f"{max(0, lengths[wrong[0]])}, for {text.count(counts[wrong[0]], 'sample')}."
        )
    if not (pieces := [each for each in pieces if len(each)]):
        return first
    if hasattr(pieces[0], "iloc"):
        return sys.modules["pandas"].concat(pieces).iloc[order].reset_index(drop=True)
    is_ragged = len({getattr(each, "shape", ())[1:] for each in pieces}) > 1
    if isinstance(pieces[0], torch.Tensor) and not is_ragged:
        return torch.cat(pieces)[order]
    if hasattr(pieces[0], "__array_function__") and not is_ragged:
        import numpy  # it is optional

        return numpy.concatenate(pieces)[order]
    flat = [each for piece in pieces for each in piece]
    return [flat[place] for place in order]


def _rows(batch: Any) -> int:
    """The samples in a batch that is a dict or a tuple of columns, and otherwise -1."""
    if not isinstance(batch, Mapping | tuple):
        return -1
    columns = batch.values() if isinstance(batch, Mapping) else batch
    lengths = {_rows(it) if isinstance(it, Mapping) else _length(it) for it in columns}
    return lengths.pop() if len(lengths) == 1 else -1


def _columns(batches: list[Any], like: Any) -> Any:
    if isinstance(like, Mapping):
        return {key: [batch[key] for batch in batches] for key in like}
    return _tuple_like(like, [[batch[place] for batch in batches] for place in range(len(like))])


def _tuple_like(like: Any, members: list[Any]) -> Any:
    return type(like)(*members) if hasattr(like, "_fields") else tuple(members)


def _length(value: Any) -> int:
    try:
        return -1 if isinstance(value, str | Mapping) else len(value)
    except TypeError:
        return -1
