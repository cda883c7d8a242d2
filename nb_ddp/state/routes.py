"""How ranks other than 0 find their own version of an object that the kernel knows by number.

A model made in a cell exists once per rank, but only rank 0's came back. So a delta lists the
steps from variables to the objects that it patches or mentions, and each rank follows them.
"""

from collections import defaultdict, deque
from collections.abc import Collection, Hashable, Iterable
from typing import Any

from nb_ddp.compat import wrappers
from nb_ddp.model.delta import Edge
from nb_ddp.state import kinds, packing
from nb_ddp.state.graph import Graph, Node, walk


def note_origins(bindings: dict[str, Node], patches: Iterable[Node]) -> None:
    """Remember the first route to each new object. Later ones may differ from rank to rank."""

    def claim(via: int | str, nodes: list[Node]) -> list[Node]:
        unclaimed = [node for node in nodes if node.origin is None]
        for node in unclaimed:
            node.origin = via
        return unclaimed

    def spread(todo: list[Node]) -> None:
        while todo:
            holder = todo.pop()
            todo += claim(holder.uid, holder.children)

    for name, node in bindings.items():
        spread(claim(name, [node]))
    spread(list(patches))


def edges_to(targets: Iterable[Node], graph: Graph, bound: dict[str, Node]) -> list[Edge]:
    parents = packing.parents_as_agreed(graph)
    on_the_way = set(walk(targets, lambda node: [parent for parent, _ in parents.get(node, ())]))

    def edge(parent: int | None, slot: Hashable, child: Node, via: object) -> Edge:
        return Edge(parent, slot, child.uid, wrappers.type_name(child.obj), child.origin == via)

    edges = [edge(None, name, node, name) for name, node in bound.items() if node in on_the_way]
    for child in on_the_way:
        for parent, index in parents.get(child, ()):
            if parent.kind:
                slot = parent.kind.slot((parent.base or parent.seen).parts, index)
                edges.append(edge(parent.uid, slot, child, parent.uid))
    return edges


def follow(edges: list[Edge], namespace: dict[str, Any]) -> dict[int, Any]:
    """The objects at the ends of these steps. Where routes disagree, the oldest wins."""
    onward: dict[int | None, list[Edge]] = defaultdict(list)
    for edge in edges:
        onward[edge.parent].append(edge)
    found: dict[int, Any] = {}
    classifier, wrapper_types = kinds.Classifier(), wrappers.wrapper_types()
    first: deque[tuple[Edge, Any]] = deque()
    later: deque[tuple[Edge, Any]] = deque()

    def offer(parent: int | None, inside: dict[Any, Any]) -> None:
        for edge in onward[parent]:
            if edge.slot in inside:
                (first if edge.is_origin else later).append((edge, inside[edge.slot]))

    offer(None, namespace)
    while first or later:
        edge, candidate = (first or later).popleft()
        for obj in wrappers.layers(candidate, wrapper_types):
            if edge.child not in found and wrappers.type_name(obj) == edge.type_name:
                found[edge.child] = obj
                if edge.child in onward:
                    offer(edge.child, slots(obj, classifier))
    return found


def slots(obj: Any, classifier: kinds.Classifier) -> dict[Hashable, Any]:
    try:
        kind = classifier.kind_of(obj)
        parts, _ = kind.capture(obj)
    except Exception:
        return {}
    return {kind.slot(parts, index): parts[index] for index in classifier.mutable_indices(parts)}


def make_up_for(
    missing: Collection[int], first: packing.Packing, bound: dict[str, Node]
) -> packing.Packing:
    """The same changes, for a rank that lacks some of the objects.

    What it lacks is described in full. A changed object that it lacks is also put in its place,
    by rewriting the nearest holder or variable that the rank does have.
    """
    graph = first.graph
    lacking = {graph.nodes[uid] for uid in missing}
    parents = packing.parents_as_agreed(graph)
    above = set(
        walk(
            [node for node in first.patches if node in lacking],
            lambda node: [p for p, _ in parents.get(node, ())] if node in lacking else (),
        )
    )
    holders = {node for node in above - lacking if node.base is not None}
    bindings = {name: node for name, node in bound.items() if node in above and node in lacking}
    patched = set(first.patches) - lacking
    whole = (set(walk([*lacking & (first.needs | above), *holders])) - patched) | holders
    return packing.Packing(graph, patched | holders, bindings | first.bindings, whole)
