"""A DTensor, or a tensor that `--shard` has divided, travels as the plain one that it stands for.

On a rank, a `Whole` takes the place of its storage. Only all ranks together know its content
(state/sharding.py). The kernel joins the ranks' pieces, and each rank cuts its own from a change.
"""

import itertools
import math
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
from torch.utils.weak import WeakIdKeyDictionary, WeakIdRef

from nb_ddp.base.buffers import BufferWriter
from nb_ddp.compat import patches
from nb_ddp.compat.internals import tensors as internals
from nb_ddp.compat.slices import Slice, is_beside_weights, is_sliced, slice_of
from nb_ddp.compat.taken_apart import earlier_form
from nb_ddp.model.delta import Box
from nb_ddp.state.kinds import tensors
from nb_ddp.state.kinds.base import CannotTravel, Capture, Content, Geometry
from nb_ddp.state.receiver import Receiver

NOT_WHOLE = "it is sharded, and this rank has only its own shard"
_edits = itertools.count(1)
_wholes: Any = WeakIdKeyDictionary()


@dataclass(eq=False)
class Whole:
    owner: WeakIdRef
    """A DTensor, or a `Slice`."""
    key: int = 0
    """The storage's number in the last FindShards message."""
    edit: int = 0
    """Changes whenever the kernel writes to it."""
    is_forgotten: bool = False
    """Whether the kernel has given its tensor another storage since."""
    was_agreed: bool = False
    """Whether the kernel has the values from which the slices were cut."""


def is_sharded(obj: Any) -> bool:
    return type(obj).__name__ == "DTensor"


def owner_in(tensor: Any) -> Any:
    """What stands for all of this tensor's shards, or None if it has none."""
    if getattr(form := earlier_form(tensor), "find", None):
        return form.piece
    return slice_of(tensor) if is_sliced(tensor) else tensor if is_sharded(tensor) else None


def whole_of(tensor: Any) -> Whole:
    if tensor not in _wholes:
        _allow_swaps()
        _wholes[tensor] = Whole(WeakIdRef(tensor))
    return _wholes[tensor]  # type: ignore[no-any-return]


@cache
def _allow_swaps() -> None:
    @patches.SWAP.wrap
    def without_our_references(swap: Any, *pair: Any) -> None:
        own = [(tensor, _wholes.pop(tensor)) for tensor in pair if tensor in _wholes]
        for _, whole in own:
            del whole.owner
        try:
            swap(*pair)
        finally:
            for tensor, whole in own:
                _wholes[tensor], whole.owner = whole, WeakIdRef(tensor)


def drop_forgotten() -> None:
    for tensor in [tensor for tensor, whole in _wholes.items() if whole.is_forgotten]:
        del _wholes[tensor]


def piece(tensor: Any) -> tuple[Box, torch.Tensor]:
    """This rank's part of a `Whole`'s owner, and where it lies in the whole."""
    if isinstance(tensor, Slice):
        return ((tensor.start, len(tensor.own)),), tensor.own
    placements, local = tensor.placements, internals.local(tensor)
    for index, each in enumerate(placements):
        if each.is_partial():
            raise CannotTravel("each rank holds a partial sum; `full_tensor()` gives the total")
        later = {other.dim for other in placements[index + 1 :] if other.is_shard()}
        if hasattr(each, "split_factor") and each.dim not in later:
            raise CannotTravel("its shards are interleaved; `full_tensor()` joins them")
    if getattr(local, "completed", False):  # the result of a collective
        local = local.elem
    if type(local) not in (torch.Tensor, torch.nn.Parameter) or local.is_meta:
        raise CannotTravel("it is sharded, and its shards are meta tensors or of a subclass")
    if tensor.device_mesh.get_coordinate() is None:
        return (), local.detach()
    if (place := internals.shard_place(tensor)) is None:
        raise CannotTravel(
            "this torch does not say where its shards lie; `full_tensor()` joins them"
        )
    sizes, starts = place
    if local.numel() and tuple(local.shape) != tuple(sizes):
        raise CannotTravel("its shards are of irregular sizes; `full_tensor()` joins them")
    return tuple(zip(map(int, starts), map(int, sizes), strict=True)), local.detach()


def _inside(whole: torch.Tensor, box: Box) -> torch.Tensor:
    return whole[tuple(slice(start, start + size) for start, size in box)]


def _take_piece(tensor: Any, whole: torch.Tensor) -> None:
    if (whole.shape, whole.dtype) != (tensor.shape, tensor.dtype):
        raise CannotTravel("a sharded tensor cannot change its shape or dtype; use `--fresh`")
    box, local = piece(tensor)
    if local.numel():
        local.copy_(_inside(whole, box))
    if isinstance(tensor, Slice):
        tensor.note_write()
    whole_of(tensor).edit = next(_edits)


def take_other_data(owner: Any, whole: torch.Tensor) -> None:
    """The kernel has given the tensor another storage."""
    _take_piece(owner, whole)
    whole_of(owner).is_forgotten = True


class Joined(tensors.Storage):
    """A `Whole` on a rank, and an ordinary storage in the kernel."""

    def capture(self, obj: Any) -> Capture:
        if isinstance(obj, Whole):
            raise CannotTravel(NOT_WHOLE)
        return super().capture(obj)

    def glance(self, obj: Any) -> Any:
        return None if isinstance(obj, Whole) else super().glance(obj)

    def is_borrowed(self, obj: Any) -> bool:
        return not isinstance(obj, Whole) and super().is_borrowed(obj)

    def payload(self, obj: Any, out: BufferWriter, is_new: bool) -> Any:
        if isinstance(obj, Whole):
            tensor: Any = obj.owner()
            return [obj.key, tensor.dtype, tuple(tensor.shape), is_beside_weights(tensor)]
        return tensors.put_whole(obj, out, lasting=is_new)

    def create(self, content: Content, receiver: Receiver) -> Any:
        is_state = isinstance(content.payload, list) and any(content.payload[3:])
        if not (is_state and receiver.placement.keeps_state_on_cpu):
            return super().create(content, receiver)
        return self.update(torch.UntypedStorage(content.stamp[0], device="cpu"), content, receiver)

    def update(self, obj: Any, content: Content, receiver: Receiver) -> Any:
        if isinstance(obj, Whole):
            tensor: Any = obj.owner()
            if tensor is not None and math.prod(tensor.shape):
                whole = torch.frombuffer(receiver.buffers.view(content.payload), dtype=tensor.dtype)
                _take_piece(tensor, whole.view(tensor.shape))
            return obj
        if not isinstance(content.payload, list):
            return super().update(obj, content, receiver)
        key, dtype, shape, *_ = content.payload
        if key not in receiver.pieces:
            raise CannotTravel("a rank did not send its shard")
        whole = tensors.as_bytes(obj).view(dtype).view(shape) if obj.nbytes() else torch.empty(0)
        for box, data in receiver.pieces[key]:
            target = _inside(whole, box)
            target.copy_(torch.frombuffer(data, dtype=dtype).view(target.shape))
        return obj

    def known_capture(self, obj: Any, content: Content) -> Capture | None:
        return None


class Sharded(tensors.Tensor):
    """A DTensor on a rank, and an ordinary tensor in the kernel. Its gradient stays sharded."""

    def capture(self, obj: Any) -> Capture:
        if not is_sharded(obj):
            return super().capture(obj)
        cls = torch.nn.Parameter if isinstance(obj, torch.nn.Parameter) else torch.Tensor
        stride = torch.empty(obj.shape, device="meta").stride()
        place = Geometry(obj.dtype, 0, tuple(obj.shape), stride, False, False)
        return (cls, whole_of(obj), place, "requires_grad", obj.is_leaf and obj.requires_grad), None

    def update(self, obj: Any, content: Content, receiver: Receiver) -> Any:
        if not is_sharded(obj):
            return super().update(obj, content, receiver)
        parts = content.parts
        if parts[0] is not None and not isinstance(parts[1], Whole):
            take_other_data(obj, tensors.view_of(parts[1], parts[2]))
        state = dict(
            zip(*self.split(tuple(parts[: len(parts) - (content.removed or 0)])), strict=True)
        )
        if obj.is_leaf and "requires_grad" in state:
            obj.requires_grad = state["requires_grad"]
        return obj


JOINED, SHARDED = Joined(), Sharded()
