"""How the whole of a sharded tensor reaches the kernel.

    rank 0 --paths--> kernel --paths--> every rank     which shards do you have?
    rank 0 <--------- kernel <--hashes-- every rank    so rank 0 knows what changed, anywhere
    rank 0 --parcel-> kernel <--pieces-- every rank    only for what the parcel carries

No process group takes part, so it works after a failure too, and no GPU ever holds the whole.
"""

import math
import sys
from collections import deque
from collections.abc import Callable, Hashable, Iterable
from typing import Any, NamedTuple

from nb_ddp.state import kinds, routes, wrappers
from nb_ddp.state.buffers import Blob, BufferWriter
from nb_ddp.state.graph import Graph, Node
from nb_ddp.state.kinds.base import CannotTravel
from nb_ddp.state.site import Box

Path = tuple[Hashable, ...]
"""A variable's name, then the slots that lead to a DTensor."""


class Shard(NamedTuple):
    of: tuple[Any, ...]
    """The shape and the dtype of the whole."""
    box: Box | None
    """None if the rank has none of it."""
    digest: bytes


Findings = dict[int, Shard | str]
"""One rank's shard at the end of each path, or why it has none to give."""
Ask = Callable[[dict[int, Path]], list[Findings]]


def _is_in_use() -> bool:
    return "torch.distributed.tensor" in sys.modules


def prepare() -> None:
    """On rank 0, before its scan."""
    if _is_in_use():
        from nb_ddp.state.kinds import shards

        shards.drop_forgotten()


def conduct(graph: Graph, roots: dict[str, Node], ask: Ask) -> list[Node]:
    """On rank 0, after its scan: give each sharded tensor's storage a hash over all ranks."""
    if not _is_in_use():
        return []
    from nb_ddp.state.kinds import shards

    wholes = {node: path for node, path in _paths(roots).items() if type(node.obj) is shards.Whole}
    findings = ask({node.uid: path[:-1] for node, path in wholes.items()}) if wholes else []
    for node in wholes:
        found = [each.get(node.uid, shards.NOT_WHOLE) for each in findings]
        tensor, node.obj.key = node.obj.owner(), node.uid
        if problem := _problem(found, tensor.numel()):
            node.problem = CannotTravel(problem)
            continue
        graph.changed.discard(node)  # the scan could not read it, which it takes for a change
        size = tensor.numel() * tensor.element_size()
        graph.refresh(node, known=((), (size, (*map(tuple, found), node.obj.edit), "cpu")))
    return list(wholes)


def _paths(roots: dict[str, Node]) -> dict[Node, Path]:
    paths: dict[Node, Path] = {}
    for name, node in roots.items():
        paths.setdefault(node, (name,))
    queue = deque(paths)
    while queue:
        node = queue.popleft()
        for index, child in () if node.problem else node.seen.links:
            if child not in paths and node.kind:
                paths[child] = (*paths[node], node.kind.slot(node.seen.parts, index))
                queue.append(child)
    return paths


def _problem(found: list[Shard | str], count: int) -> str | None:
    held = [each for each in found if isinstance(each, Shard)]
    boxes = {each.box for each in held if each.box is not None and each.of == held[0].of}
    if sum(math.prod(size for _, size in box) for box in boxes) == count:
        return None
    reasons = (each for each in found if isinstance(each, str))
    return next(reasons, "it is sharded, and not every shard is there")


class OwnShards:
    """A rank's answers."""

    def __init__(self, namespace: dict[str, Any]) -> None:
        self._namespace = namespace
        self._paths: dict[int, Path] = {}

    def describe(self, paths: dict[int, Path]) -> Findings:
        from nb_ddp.state.kinds import shards, tensors

        self._paths = paths
        findings: Findings = {}
        for key, tensor in self._find(paths):
            try:
                box, local = shards.piece(tensor)
            except CannotTravel as error:
                findings[key] = str(error)
            else:
                digest = tensors.digest(_compact(local))
                whole = (tuple(tensor.shape), str(tensor.dtype))
                findings[key] = Shard(whole, box if local.numel() else None, digest)
        return findings

    def write(self, keys: Iterable[int], out: BufferWriter) -> dict[int, Blob]:
        from nb_ddp.state.kinds import shards, tensors

        return {
            key: tensors.put_whole(_compact(shards.piece(tensor)[1]), out, lasting=False)
            for key, tensor in self._find(keys)
        }

    def _find(self, keys: Iterable[int]) -> Iterable[tuple[int, Any]]:
        sorter, wrapper_types = kinds.Sorter(), wrappers.wrapper_types()
        inside: dict[Path, dict[Any, Any]] = {(): self._namespace}
        for key in keys:
            path, obj = self._paths[key], None
            for depth, slot in enumerate(path):
                if path[:depth] not in inside:
                    inside[path[:depth]] = routes.slots(obj, sorter)
                obj = wrappers.layers(inside[path[:depth]].get(slot), wrapper_types)[-1]
            if type(obj).__name__ == "DTensor":
                yield key, obj


def _compact(tensor: Any) -> Any:
    """A storage that holds the tensor's values in order, and nothing else."""
    size = tensor.numel() * tensor.element_size()
    if not (tensor.is_contiguous() and size == tensor.untyped_storage().nbytes()):
        tensor = tensor.new_empty(tensor.shape).copy_(tensor)
    return tensor.untyped_storage()


def assign(findings: dict[int, Findings], keys: Iterable[int]) -> dict[int, dict[int, Box]]:
    """In the kernel: which boxes to take from each rank. A replica is taken from the first."""
    chosen: dict[int, dict[int, Box]] = {rank: {} for rank in findings}
    for key in keys:
        found = {
            r: shard for r in sorted(findings) if isinstance(shard := findings[r].get(key), Shard)
        }
        whole, taken = next(iter(found.values())).of, set()
        for rank, shard in found.items():
            if shard.of == whole and shard.box is not None and shard.box not in taken:
                taken.add(shard.box)
                chosen[rank][key] = shard.box
    return chosen
