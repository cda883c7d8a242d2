"""How ranks other than 0 find their own version of an object that the kernel knows by number.

A model made in a cell exists once per rank, but only rank 0's came back. So a delta lists the
steps from variables to the objects that it patches or mentions, and each rank follows them.
An object that came from the kernel is known by its number, wherever the rank has moved it.
"""

from collections import defaultdict, deque
from collections.abc import Collection, Hashable, Iterable
from itertools import chain, repeat
from operator import is_
from typing import Any

from nb_ddp.base import raw
from nb_ddp.compat import wrappers
from nb_ddp.model.delta import Delta, Edge
from nb_ddp.state import kinds, marks, packing
from nb_ddp.state.graph import Graph
from nb_ddp.state.kinds.base import BLANK, Keyed
from nb_ddp.state.kinds.chunks import ROW, ROWS, Chunk, Chunked, kind_for
from nb_ddp.state.nodes import Node, walk

_ITSELF = None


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
    with_rows: dict[Node, list[Node]] = defaultdict(list)
    for child in on_the_way:
        for parent, index in parents.get(child, ()):
            if type(child.obj) is Chunk:
                with_rows[parent].append(child)
            elif parent.kind:
                slot = parent.kind.slot((parent.base or parent.seen).parts, index)
                step = edge(parent.uid, slot, child, parent.uid)
                is_in_list = type(parent.obj) is list
                edges.append(step._replace(marks=marks.as_agreed(child) if is_in_list else ()))
    return edges + [it for pair in with_rows.items() for it in _edges_to_rows(*pair)]


def _edges_to_rows(holder: Node, chunks: list[Node]) -> list[Edge]:
    shape = holder.base or holder.seen
    steps: dict[int, list[tuple[Hashable, int]]] = {chunk.uid: [] for chunk in chunks}
    if holder.kind is ROW:
        steps[chunks[0].uid].append((_ITSELF, shape.stamp))
    elif holder.kind and shape.rows:
        for index, code in zip(*shape.rows, strict=True):
            if code // ROWS in steps:
                steps[code // ROWS].append((holder.kind.slot(shape.parts, index), code % ROWS))
    return [
        Edge(
            holder.uid,
            tuple(slot for slot, _ in steps[chunk.uid]),
            chunk.uid,
            chunk.obj.cls.__name__,
            chunk.origin == holder.uid,
            (len(chunk.obj.rows), [row for _, row in steps[chunk.uid]]),
            marks.as_agreed(chunk) if type(holder.obj) is list else (),
        )
        for chunk in chunks
    ]


def filled_blanks(sent: packing.Packing) -> list[Edge]:
    edges = []
    for node in sent.patches:
        if isinstance(kind := node.kind, Keyed) and kind.has_blanks and node.base:
            was = dict(zip(*kind.split(node.base.parts), strict=True))
            for index, child in node.seen.links:
                slot = kind.slot(node.seen.parts, index)
                if isinstance(slot, tuple) and was.get(slot[1]) is BLANK and child.base is None:
                    edges.append(Edge(node.uid, slot[1], child.uid, type(child.obj).__name__, True))
    return edges


def own_tables(blanks: Iterable[Edge], found: dict[int, Any]) -> dict[int, Any]:
    """Finds the rank's own tables for these edges, since they may hold hooks that only it has."""
    held = ((it, raw.attributes(found.get(it.parent or 0)).get(str(it.slot))) for it in blanks)
    return {it.child: own for it, own in held if type(own).__name__ == it.type_name}


class Received(dict[int, Any]):
    """A rank's objects that have come from the kernel, by number."""

    _ids: set[int] | None = None

    def note(self, arrived: dict[int, Any], forgotten: Iterable[int] = ()) -> None:
        for uid in forgotten:
            self.pop(uid, None)
        self.update(arrived)
        self._ids = None

    def meant(self, own: Any, found: Any, inside: dict[Any, Any]) -> Any:
        """Chooses between `own`, which came from the kernel, and `found`, now at its old place.

        `found` wins if it wraps `own`, or is a new object that has replaced `own`.
        """
        if own is None or any(layer is own for layer in wrappers.layers(found)):
            return found
        if self._ids is None:
            chunks = (it.rows for it in self.values() if type(it) is Chunk)
            self._ids = {*map(id, chain(self.values(), *chunks))}
        has_moved = found is None or id(wrappers.layers(found)[-1]) in self._ids
        return own if has_moved or any(map(is_, inside.values(), repeat(own))) else found


def follow(edges: list[Edge], namespace: dict[str, Any], received: Received) -> dict[int, Any]:
    """Returns the objects that these edges lead to. Where routes disagree, the oldest one wins."""
    onward: dict[int | None, list[Edge]] = defaultdict(list)
    for edge in edges:
        onward[edge.parent].append(edge)
    found: dict[int, Any] = {}
    classifier, wrapper_types = kinds.Classifier(), wrappers.wrapper_types()
    first: deque[tuple[Edge, Any]] = deque()
    later: deque[tuple[Edge, Any]] = deque()

    def offer(parent: int | None, inside: dict[Any, Any]) -> None:
        by_content = marks.Finder(inside)
        for edge in onward[parent]:
            candidate = inside if edge.rows else inside.get(edge.slot)
            if edge.marks and edge.child not in received:
                candidate = by_content.find(edge)
            elif not edge.rows and (parent is not None or edge.slot in inside):
                candidate = received.meant(received.get(edge.child), candidate, inside)
            if candidate is not None:
                (first if edge.is_origin else later).append((edge, candidate))

    offer(None, namespace)
    while first or later:
        edge, candidate = (first or later).popleft()
        if edge.rows:
            if _find_rows(edge, candidate, found, received) and edge.child in onward:
                offer(edge.child, found[edge.child].kind.slots(found[edge.child]))
            continue
        for obj in wrappers.layers(candidate, wrapper_types):
            if edge.child not in found and wrappers.type_name(obj) == edge.type_name:
                found[edge.child] = obj
                if edge.child in onward:
                    offer(edge.child, slots(obj, classifier) | {_ITSELF: obj})
    return found


def _find_rows(
    edge: Edge, inside: dict[Any, Any], found: dict[int, Any], received: Received
) -> bool:
    """Adds rows to the rank's version of the edge's chunk. Returns whether any were new."""
    assert edge.rows and isinstance(edge.slot, tuple)
    has_gained, chunk, own = False, found.get(edge.child), received.get(edge.child)
    for index, row in zip(edge.rows[1], map(inside.get, edge.slot), strict=True):
        if own and own.rows[index] is not row:
            row = received.meant(own.rows[index], row, inside)
        if (cls := type(row)).__name__ == edge.type_name:
            if chunk is None:
                chunk = found[edge.child] = Chunk(kind_for(cls), cls, [None] * edge.rows[0])
            if chunk.rows[index] is None:
                chunk.rows[index], has_gained = row, True
    return has_gained


def lacking(delta: Delta, found: dict[int, Any]) -> list[int]:
    """Returns the missing objects, and those on the way to them, if the delta needs any of them."""
    partial = {uid for uid, it in found.items() if type(it) is Chunk}
    partial = {uid for uid in partial if any(row is None for row in found[uid].rows)}
    short = {
        code // ROWS
        for code in (delta.needed_rows if partial else ())
        if code // ROWS in partial and found[code // ROWS].rows[code % ROWS] is None
    }
    if not short and found.keys() >= set(delta.needs):
        return []
    expected = {edge.child for edge in delta.edges} | set(delta.needs)
    return list(expected - found.keys() | partial)


def slots(obj: Any, classifier: kinds.Classifier) -> dict[Hashable, Any]:
    try:
        kind = classifier.kind_of(obj)
        # The extra references keep empty tables from being captured as `BLANK`.
        _held = kind.has_blanks and [*vars(obj).values()]
        parts, _ = kind.capture(obj)
    except Exception:
        return {}
    if not isinstance(kind, Keyed):
        return dict(enumerate(parts))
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
    # The rank may have some of a chunk's rows already, so the chunk must be sent as a patch.
    holders |= {node for node in whole if node.base and isinstance(node.kind, Chunked)}
    return packing.Packing(graph, patched | holders, bindings | first.bindings, whole)
