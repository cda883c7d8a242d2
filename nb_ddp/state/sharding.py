"""How the whole of a sharded tensor reaches the kernel.

    rank 0 --paths--> kernel --paths--> every rank     which shards do you have?
    rank 0 <--------- kernel <--hashes-- every rank    so rank 0 knows what changed, anywhere
    rank 0 --delta-> kernel <--pieces-- every rank    only for what the delta carries

No process group takes part, so it works after a failure too, and no GPU ever holds the whole.
"""

import functools
import math
import operator
import sys
from collections import deque
from collections.abc import Callable, Iterable
from typing import Any

from nb_ddp.base.buffers import Blob, BufferWriter
from nb_ddp.compat import wrappers
from nb_ddp.compat.slices import SHARDED_AS, Slice, is_beside_weights
from nb_ddp.model.delta import Findings, Path, Shard
from nb_ddp.state import kinds, routes
from nb_ddp.state.graph import Graph
from nb_ddp.state.kinds.base import CannotTravel
from nb_ddp.state.nodes import Node

Ask = Callable[[dict[int, Path]], list[Findings]]


def _is_in_use() -> bool:
    return "torch.distributed.tensor" in sys.modules or "deepspeed" in sys.modules


def prepare(graph: Graph) -> None:
    """Call this on rank 0 before its scan."""
    if _is_in_use():
        from nb_ddp.state.kinds import shards

        shards.drop_forgotten()
        for node in list(graph.nodes.values()) if Slice.tensor_class else ():
            if node.base and (piece := _sharded_as(node.obj)):
                _take_over(graph, node, piece)


def _sharded_as(obj: Any) -> Slice | None:
    is_storage = type(obj).__name__ == "UntypedStorage"
    return vars(obj).pop(SHARDED_AS, bool)() or None if is_storage else None


def _take_over(graph: Graph, node: Node, piece: Slice) -> None:
    """The slices take their storage's number, so the kernel's own storage gets their changes."""
    from nb_ddp.state.kinds import shards

    graph.refresh(node)
    graph.read_gpus()
    whole = shards.whole_of(piece)
    whole.was_agreed = not node.is_pending
    graph.adopt(node.uid, whole).kind = shards.JOINED


def size_beside_weights(wholes: Iterable[Node]) -> int:
    owners = (node.obj.owner() for node in wholes)
    return sum(it.size * it.dtype.itemsize for it in owners if is_beside_weights(it))


def conduct(graph: Graph, roots: dict[str, Node], ask: Ask) -> list[Node]:
    """Gives each sharded tensor's storage a hash over all ranks. Call on rank 0 after its scan."""
    if not _is_in_use():
        return []
    from nb_ddp.state.kinds import shards

    if shards.Whole not in {type(node.obj) for node in graph.visited}:
        return []
    wholes = {node: path for node, path in _paths(roots).items() if type(node.obj) is shards.Whole}
    findings = ask({node.uid: path[:-1] for node, path in wholes.items()}) if wholes else []
    for node in wholes:
        found = [each.get(node.uid, shards.NOT_WHOLE) for each in findings]
        tensor, node.obj.key = node.obj.owner(), node.uid
        if problem := _problem(found, count := math.prod(tensor.shape)):
            node.problem = CannotTravel(problem)
            continue
        graph.changed.discard(node)  # the scan mistook its failed read for a change
        home = tensor.own.device.type if isinstance(tensor, Slice) else "cpu"
        stamp = count * tensor.dtype.itemsize, (*map(tuple, found), node.obj.edit), home
        graph.refresh(node, known=((), stamp))
        if node.obj.was_agreed and not tensor.writes:
            node.base = node.seen
            graph.changed.discard(node)
        node.obj.was_agreed = False
    return list(wholes)


def _paths(roots: dict[str, Node]) -> dict[Node, Path]:
    paths: dict[Node, Path] = {}
    for name, node in roots.items():
        paths.setdefault(node, (name,))
    queue = deque(paths)
    while queue:
        node = queue.popleft()
        for index, child in () if node.problem else node.seen.links:
            if child not in paths and node.kind and index >= 0:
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


def spare(index: int) -> str:
    """Returns the name that stands in a path for a trained model that no variable holds."""
    return f"\0{index}"


class OwnShards:
    """Answers the kernel's requests for this rank's shards."""

    def __init__(self, namespace: dict[str, Any]) -> None:
        self._namespace = namespace
        self._paths: dict[int, Path] = {}
        self.trained: list[Any] = []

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
                digest = tensors.digest(tensors.compact(local))
                whole = (tuple(tensor.shape), str(tensor.dtype))
                findings[key] = Shard(whole, box if local.numel() else None, digest)
        return findings

    def write(self, keys: Iterable[int], out: BufferWriter) -> dict[int, Blob]:
        from nb_ddp.state.kinds import shards, tensors

        return {
            key: tensors.put_whole(tensors.compact(shards.piece(tensor)[1]), out, lasting=False)
            for key, tensor in self._find(keys)
        }

    def _find(self, keys: Iterable[int]) -> Iterable[tuple[int, Any]]:
        from nb_ddp.state.kinds import shards

        classifier, wrapper_types = kinds.Classifier(), wrappers.wrapper_types()
        spares = {spare(index): model for index, model in enumerate(self.trained)}
        inside: dict[Path, dict[Any, Any]] = {(): self._namespace | spares}
        for key in keys:
            path, layers = self._paths[key], [None]
            for depth, slot in enumerate(path):
                if path[:depth] not in inside:
                    # The path leads through those wrappers that the kernel has made.
                    tables = (routes.slots(each, classifier) for each in layers)
                    inside[path[:depth]] = functools.reduce(operator.or_, tables)
                layers = wrappers.layers(inside[path[:depth]].get(slot), wrapper_types)
            if (owner := shards.owner_in(layers[-1])) is not None:
                yield key, owner
