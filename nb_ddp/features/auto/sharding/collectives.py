"""Cuts a tensor into the ranks' slices, and gathers it again."""

from typing import Any

import torch
import torch.distributed as dist

from nb_ddp import state
from nb_ddp.compat.internals import autograd
from nb_ddp.compat.slices import Slice, slice_of
from nb_ddp.features.auto.ranks import as_bytes, ranks
from nb_ddp.features.auto.refusal import NotSplittable
from nb_ddp.features.auto.sharding import threads

_ELSEWHERE = (
    "This tensor is sharded, so it can be used only while a `%%ddp --auto` cell runs, and not by a "
    "loader's worker. Give a worker a copy from `.numpy()`. For a cell without `--auto`, add "
    "`--fresh`: it then starts from the kernel's whole model."
)
_TRAINS_ELSEWHERE = "Only the cell's main thread can run a backward pass through sharded weights."
other_backward_passes: set[int] = set()
"""The ids of the user's other threads that are in a backward pass."""


def require_all_ranks() -> None:
    if not ranks.is_in_cell():
        raise NotSplittable(_ELSEWHERE)
    if other_backward_passes and autograd.is_in_backward():
        raise NotSplittable(_TRAINS_ELSEWHERE)


def length_of_slices(size: int) -> int:
    """The last rank's may be shorter."""
    return -(-size // ranks.count)


def cut(whole: Any, device: Any = None) -> Slice:
    """For a tensor that all ranks have alike."""
    length = length_of_slices(size := whole.numel())
    own = whole.detach().reshape(-1)[ranks.rank * length :][:length]
    return Slice(own.to(device or whole.device, copy=True), ranks.rank * length, size)


def equalize(wholes: list[Any]) -> None:
    """Gives all ranks rank 0's values, since an earlier cell may have left each its own.

    An aborted collective leaves garbage on a GPU, so none runs needlessly, and no caller goes on
    before all have ended.
    """
    if len(set(ranks.share(state.tensor_digest(wholes)))) > 1:
        for each in wholes:
            dist.broadcast(as_bytes(carried := each.detach().contiguous()), 0)
            each.data.copy_(carried)
        ranks.share(state.tensor_digest(wholes))


def padded(own: Any, length: int) -> Any:
    return own if len(own) == length else torch.cat([own, own.new_zeros(length - len(own))])


def gather(piece: Slice) -> Any:
    """A new flat tensor with every rank's slice."""
    require_all_ranks()
    if not ranks.is_cells_thread():
        return threads.gather(piece, _of_equal_length)[: piece.size]
    return ranks.stack(_of_equal_length(piece)).view(-1)[: piece.size]


def _of_equal_length(piece: Slice) -> Any:
    return padded(piece.own, length_of_slices(piece.size))


def in_shape_of(tensor: Any, flat: Any) -> Any:
    """The view of the gathered slices that the sharded tensor stands for."""
    flat = flat if flat.dtype == tensor.dtype else flat.view(tensor.dtype)
    start = flat.storage_offset() + tensor.storage_offset()
    return flat.as_strided(tensor.shape, tensor.stride(), start)


def read(tensor: Any) -> Any:
    """The whole tensor, for one operator: it may be in memory that FSDP frees afterwards."""
    piece = slice_of(tensor)
    flat = piece.read_gathered() if piece.read_gathered and ranks.is_cells_thread() else None
    return in_shape_of(tensor, gather(piece) if flat is None else flat)


def on_host(tensor: Any) -> Any:
    piece = slice_of(tensor)
    return in_shape_of(tensor, gather(piece).cpu() if piece.on_host is None else piece.on_host)
