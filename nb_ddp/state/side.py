"""What the kernel and rank 0 have in common: a graph, and the variables agreed on."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Set
from dataclasses import dataclass
from typing import Any

from nb_ddp.base import collector
from nb_ddp.model.delta import Delta, Held, Refusals
from nb_ddp.state import kinds, unpacking
from nb_ddp.state.graph import Graph
from nb_ddp.state.nodes import Node
from nb_ddp.state.packing import Packing
from nb_ddp.state.receiver import Receiver


@dataclass(slots=True, eq=False)
class Variable:
    """What one side knows about one variable. Rank 0 uses only `agreed`."""

    agreed: Node | None = None
    """Its value, as both sides last agreed on it."""
    held: Held | None = None
    is_shadowed: bool = False
    """Whether a rank has assigned the variable, and the kernel did not get that value."""
    shadowed_value: Any = None
    """The kernel's own value at the time when the variable became shadowed."""
    is_rewritten: bool = False
    """Whether the kernel has assigned the variable since the last run."""
    is_owed: bool = False
    """Whether only some ranks assigned it, and the others still need the kernel's value."""
    must_unbind: bool = False

    def unshadow(self) -> None:
        self.is_shadowed, self.shadowed_value = False, None


class Side:
    on_arrival: Callable[[dict[int, Any]], None] | None = None
    """Called with the objects that a delta has created or changed, by number."""

    def __init__(self, namespace: dict[str, Any], *, on_rank: bool) -> None:
        self.namespace = namespace
        self.graph = Graph(on_rank=on_rank)
        self.variables: defaultdict[str, Variable] = defaultdict(Variable)

    @property
    def bound(self) -> dict[str, Node]:
        return {name: it.agreed for name, it in self.variables.items() if it.agreed}

    @collector.paused()
    def receive(self, delta: Delta, receiver: Receiver) -> Refusals:
        if not (
            delta.records or delta.bindings or delta.unbound or delta.forgotten or delta.imports
        ):
            return Refusals()
        nodes = self.graph.nodes
        values = [u for u in delta.bindings.values() if u in nodes and nodes[u].kind is kinds.VALUE]
        objects = {uid: nodes[uid].obj for uid in (*delta.needs, *values) if uid in nodes}
        known = (node.obj for node in nodes.values() if node.base)
        unpacked = unpacking.unpack(delta, objects, receiver, known=known)
        for name in delta.unbound:
            self.variables[name].agreed = None
        self._take_snapshots(delta, objects, unpacked)
        if self.on_arrival:
            self.on_arrival({uid: objects[uid] for uid in unpacked.applied})
        for uid in delta.forgotten:  # last, since the same delta may have patched it
            if uid in nodes:
                nodes[uid].base = None
        return unpacked.refusals

    def _take_snapshots(
        self, delta: Delta, objects: dict[int, Any], unpacked: unpacking.Unpacked
    ) -> None:
        graph = self.graph
        graph.begin_scan()
        arrived = []
        for uid, (kind, content) in unpacked.applied.items():
            if not kind.portable or (kind is kinds.VALUE and not graph.find(objects[uid])):
                node = graph.adopt(uid, objects[uid])
                node.kind = kinds.VALUE if kind.portable else node.kind or kind
                arrived.append((node, content))
        roots = {}
        for name, uid in delta.bindings.items():
            if name not in unpacked.refusals.names:
                roots[name] = self.variables[name].agreed = graph.node_for(objects[uid])
        keep_own_changes = {n for n, it in arrived if n.is_pending and it.removed is not None}
        for node, content in arrived:
            assert node.kind is not None
            node.writes = None
            graph.refresh(node, known=node.kind.known_capture(node.obj, content), arrived=content)
        graph.read_gpus()
        for node, _ in arrived:
            graph.changed.discard(node)
            if node not in keep_own_changes:
                node.base = node.seen
        fresh = [child for node, _ in arrived for _, child in node.seen.links]
        graph.scan([*roots.values(), *fresh], only_unseen=True)

    def still_needed(
        self,
        roots: Iterable[Node],
        sending: Packing | None = None,
        scanned: Set[Node] = frozenset(),
        pending: Iterable[Node] = (),
    ) -> set[Node]:
        """Returns the nodes reachable from `roots` on either side, once `sending` has arrived.

        `scanned` has all nodes that some of the roots reach on this side. Among those, only the
        `pending` ones can refer to different nodes on the other side.
        """
        todo = [*set(roots) - scanned, *filter(scanned.__contains__, pending)]
        kept = {*scanned, *todo}
        while todo:  # calling `walk` here would take a sixth of a cell's time
            node = todo.pop()
            links, base = node.seen.links, node.base
            if not (base is None or base is node.seen or (sending and node in sending)):
                links += base.links
            for _, child in links:
                if child not in kept:
                    kept.add(child)
                    todo.append(child)
        return kept

    def forgotten_without(self, kept: set[Node]) -> list[int]:
        return [node.uid for node in self.graph.others(kept) if node.base]

    def commit(self, sent: Packing, unbound: Iterable[str], refusals: Refusals) -> None:
        sent.commit(refusals.nodes)
        for name in (*unbound, *sent.bindings):
            self.variables[name].agreed = (
                None if name in refusals.names else sent.bindings.get(name)
            )
