"""Copies the variables that differ on one rank. Objects that all ranks share go as paths."""

import contextlib
from collections.abc import Collection, Sequence
from typing import Any

from nb_ddp.base import collector, system, text
from nb_ddp.base.buffers import BufferWriter
from nb_ddp.compat.adapters.machinery import holds_no_work
from nb_ddp.model.delta import Standalone
from nb_ddp.state import packing, routes, unpacking
from nb_ddp.state.graph import Graph
from nb_ddp.state.kinds.base import CannotTravel
from nb_ddp.state.nodes import Node, walk

_SURELY_FITS = 1 << 24


@collector.paused()
def pack(
    own: dict[str, Any], common: dict[str, Any], by_name: Collection[str], out: BufferWriter
) -> Standalone:
    graph = Graph(on_rank=True, by_name=by_name)
    starts = {name: graph.node_for(value) for name, value in common.items()}
    for node in graph.scan(starts.values()):
        node.base = None if node.problem else node.seen
    roots = {name: graph.node_for(value) for name, value in own.items()}
    graph.scan(roots.values())
    try:
        while True:
            with contextlib.suppress(packing.Fault):  # the next round leaves that object out
                return _write(graph, roots, starts, out)
    finally:
        graph.keep_only(set())


def _write(
    graph: Graph, roots: dict[str, Node], starts: dict[str, Node], out: BufferWriter
) -> Standalone:
    stuck = packing.blocked(graph)
    going, left = {name: node for name, node in roots.items() if node not in stuck}, {}
    sending = packing.Packing(graph, [], going)
    if sending.size > _SURELY_FITS:
        # The bytes exist twice for a moment: in transit, and in the kernel.
        free = system.free_memory()
        sizes = {name: packing.Packing(graph, [], {name: it}).size for name, it in going.items()}
        while 2 * sending.size > free:
            del going[name := max(going, key=sizes.__getitem__)]
            left[name] = (
                f"it needs {text.size(2 * sizes[name])} of memory, and {text.size(free)} is free"
            )
            sending = packing.Packing(graph, [], going)
    delta = sending.delta(out)
    delta.edges = routes.edges_to([graph.nodes[uid] for uid in delta.needs], graph, starts)
    delta.needed_rows = sending.needed_rows()
    left |= {
        name: packing.explain(name, node) or ""
        for name, node in roots.items()
        if node in stuck and not (holds_no_work(node.obj) or _is_sharded(node))
    }
    return Standalone(delta, left=left)


def _is_sharded(root: Node) -> bool:
    """Whether only shards block the value. Those come back joined, as rank 0's value."""
    return all(type(node.obj).__name__ == "Whole" for node in walk([root]) if node.problem)


def unpack(
    part: Standalone, common: dict[str, Any], namespace: dict[str, Any], descriptors: Sequence[int]
) -> tuple[dict[str, Any], dict[str, str]]:
    """Returns the rebuilt values, and the reason for each one that is missing."""
    delta = part.delta
    objects = routes.follow(delta.edges, common, routes.Received())
    if routes.lacking(delta, objects):
        raise CannotTravel("it holds something that this kernel no longer has")
    receiver = unpacking.receiver_for(namespace, descriptors, share=False)
    refused = unpacking.unpack(delta, objects, receiver, binds=False).refusals.names
    values = {name: objects[uid] for name, uid in delta.bindings.items() if name not in refused}
    return values, part.left | refused
