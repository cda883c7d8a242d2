"""Gathers sharded tensors for the user's other threads, as for `generate` with a streamer.

Their order differs between the ranks, so they cannot share the cell's collectives. They have a
group of their own, and in each round every rank names the tensor that it needs.
"""

import threading
import weakref
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

from nb_ddp.compat.slices import Slice
from nb_ddp.features.auto.ranks import as_bytes, ranks
from nb_ddp.features.auto.refusal import NotSplittable

_turn = threading.Lock()
_groups: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()


def _group() -> Any:
    if (world := dist.group.WORLD) not in _groups:
        _groups[world] = dist.new_group(
            backend="gloo" if ranks.carrier.type == "cpu" else "cuda:nccl"
        )
    return _groups[world]


def _from_all(own: Any) -> Any:
    carried = as_bytes(own.to(ranks.carrier).contiguous())
    table = carried.new_empty(ranks.count, len(carried))
    dist.all_gather(list(table), carried, _group())
    return table.view(-1).view(own.dtype).to(own.device)


def gather(needed: Slice, padded: Callable[[Any], Any]) -> Any:
    """`padded` gives a slice's elements in the length that the longest one has."""
    with _turn:
        asked = _from_all(torch.tensor([needed.serial, needed.size], device="cpu")).view(-1, 2)
        found = {
            serial: piece if (piece := Slice.living.get(serial)) and piece.size == size else None
            for serial, size in sorted(asked.tolist())
        }
        is_one = bool((asked == asked[0]).all())
        if not (is_one or _from_all(torch.tensor([all(found.values())], device="cpu")).all()):
            raise NotSplittable(
                "A thread needs a sharded tensor that another rank has not made yet, or has "
                "deleted. Keep the tensor in a variable for as long as the threads run."
            )
        wholes = {serial: _from_all(padded(piece)) for serial, piece in found.items()}
        return wholes[needed.serial]
