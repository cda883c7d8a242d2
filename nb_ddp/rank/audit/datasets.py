"""Reads what a DataLoader draws from, without loading a sample."""

import os
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
import xxhash
from torch.utils import data

from nb_ddp.base.raw import bytes_at
from nb_ddp.compat.internals.tensors import leaves as leaves_of
from nb_ddp.rank.audit import checksums

_ITEMS, _MOST_ITEMS, _MOST_BYTES = 64, 1024, 32 << 20
_PLAIN_SAMPLERS = (data.SequentialSampler, data.SubsetRandomSampler, list, range)


def kind_of(sampler: Any) -> str:
    if type(sampler) is data.DistributedSampler:
        return "sharded"
    if isinstance(sampler, data.RandomSampler):
        is_whole = sampler.num_samples == len(sampler.data_source)
        return "plain" if is_whole and not sampler.replacement else "other"
    return "plain" if type(sampler) in _PLAIN_SAMPLERS else "other"


def drawn_from(sampler: Any, size: int) -> Sequence[int]:
    if type(sampler) is data.SubsetRandomSampler:
        return _as_list(sampler.indices)
    return sampler if type(sampler) in (list, range) else range(size)


def base_of(dataset: Any, indices: Sequence[int] = ()) -> tuple[Any, Sequence[int]]:
    """The data set underneath any nested Subsets, and these indices translated to it."""
    while isinstance(dataset, data.Subset):
        chosen = _as_list(dataset.indices) if indices else []
        dataset, indices = dataset.dataset, [chosen[index] for index in indices]
    return dataset, indices


def _as_list(indices: Any) -> Sequence[int]:
    found: Sequence[int] = indices.tolist() if hasattr(indices, "tolist") else indices
    return found


def content(dataset: Any) -> bytes | None:
    """A digest of the data set's containers that have one item per sample. Big ones are sampled."""
    size, digest, is_found = len(dataset), xxhash.xxh3_128(), False
    for column in _columns(dataset, size, depth=3):
        most = _MOST_BYTES * size // (column.nbytes + 1) if _is_array(column) else _MOST_ITEMS
        for leaf in leaves_of(column[:: max(size // max(most, _ITEMS), 1)]):
            if (found := _digest(leaf)) is not None:
                digest.update(found.to_bytes(8, "little"))
                is_found = True
    return digest.digest() if is_found else None


def _columns(value: Any, size: int, depth: int) -> Iterator[Any]:
    kind = type(value)
    is_array = _is_array(value) and value.ndim
    if (kind in (list, tuple, range) or is_array) and len(value) == size:
        yield value
    elif hasattr(kind, "iloc") and len(value) == size:
        yield value.iloc[:: max(size // _ITEMS, 1)].to_numpy().tolist()
    elif depth and (kind in (list, tuple, dict) or isinstance(value, data.Dataset)):
        inside = value if kind in (list, tuple, dict) else getattr(value, "__dict__", {})
        if len(inside) <= _ITEMS:
            for each in inside.values() if isinstance(inside, dict) else inside:
                yield from _columns(each, size, depth - 1)


def _is_array(value: Any) -> bool:
    is_numpys = type(value).__module__ == "numpy" and hasattr(value, "dtype")
    return is_numpys or (checksums.is_dense(value) and value.is_cpu)


def _digest(leaf: Any) -> int | None:
    if isinstance(leaf, str | bytes | int | float | range | os.PathLike):
        return xxhash.xxh3_64_intdigest(repr(leaf).encode())
    if not _is_array(leaf):
        return None
    if isinstance(leaf, torch.Tensor):
        leaf = leaf.contiguous()
        return xxhash.xxh3_64_intdigest(bytes_at(leaf.data_ptr(), leaf.nbytes))
    return _digest(repr(leaf.tolist()) if leaf.dtype.hasobject else leaf.tobytes())


def rows(batch: Any, is_batched: bool) -> tuple[list[int], int]:
    """A digest of each sample in the batch, and the number of bytes that were read for them."""
    leaves = leaves_of(dict(batch) if isinstance(batch, Mapping) else batch)
    tensors = [it.contiguous() for it in leaves if checksums.is_dense(it) and it.is_cpu]
    count = next((len(it) for it in tensors if it.dim()), 1) if is_batched else 1
    columns = [it for it in tensors if it.nbytes and (count == 1 or it.shape[:1] == (count,))]
    digests = []
    for column in columns:
        raw, width = bytes_at(column.data_ptr(), column.nbytes), column.nbytes // count
        digests.append(
            [xxhash.xxh3_64_intdigest(raw[at : at + width]) for at in range(0, len(raw), width)]
        )
    return list(map(hash, zip(*digests, strict=True))), sum(it.nbytes for it in columns)
