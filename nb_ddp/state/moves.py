"""`model.to(device)` gives every weight a new storage. The kernel can copy those it already has.

That is why a frozen base model does not come back with its LoRA weights.
"""

from typing import Any

from nb_ddp.base import system
from nb_ddp.compat.slices import Slice
from nb_ddp.state.nodes import Node


def unchanged_copies(pending: list[Node]) -> dict[Node, Node]:
    """Maps each new storage to the one that it replaced, where the two have equal bytes."""
    pairs = {}
    for node in pending:
        if node.kind and node.kind.counts_writes and node.base and not node.problem:
            old, new = dict(node.base.links).get(1), dict(node.seen.links).get(1)
            if old and new and old.base and not (old.is_pending or new.base or new.problem):
                pairs[new] = old
    if not pairs:
        return {}
    copies = {new: old for new, old in pairs.items() if _is_copy(new.obj, old.obj)}
    size = sum(old.obj.nbytes() for old in copies.values())
    return copies if size <= system.free_memory() // 2 else {}


def _is_copy(new: Any, old: Any) -> bool:
    from nb_ddp.state.kinds import tensors

    if isinstance(piece := getattr(new, "owner", bool)(), Slice):
        return piece.origin is not None and piece.origin() is old
    return tensors.have_same_bytes(new, old)


def free_storage(storage: Any) -> None:
    """For a GPU storage whose tensors have all been given other memory."""
    from nb_ddp.state.kinds import tensors

    tensors.empty_for_good(storage)
