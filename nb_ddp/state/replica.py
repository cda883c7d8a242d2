"""What the kernel and rank 0 have in common: a graph, and the variables agreed on."""

from collections.abc import Iterable
from typing import Any

from nb_ddp.state import collector, kinds, unpacking
from nb_ddp.state.graph import Graph, Node
from nb_ddp.state.packing import Packing
from nb_ddp.state.parcel import Parcel, Refusals
from nb_ddp.state.site import Site


class Replica:
    def __init__(self, namespace: dict[str, Any], *, on_rank: bool) -> None:
        self.namespace = namespace
        self.graph = Graph(on_rank=on_rank)
        self.bound: dict[str, Node] = {}
        """Each variable's value, as both sides last agreed on it."""

    @collector.paused()
    def receive(self, parcel: Parcel, site: Site) -> Refusals:
        nodes = self.graph.nodes
        for uid in parcel.forgotten:
            if uid in nodes:
                nodes[uid].base = None
        values = [
            u for u in parcel.bindings.values() if u in nodes and nodes[u].kind is kinds.VALUE
        ]
        objects = {uid: nodes[uid].obj for uid in (*parcel.needs, *values) if uid in nodes}
        known = (node.obj for node in nodes.values() if node.base)
        unpacked = unpacking.unpack(parcel, objects, site, known=known)
        for name in parcel.unbound:
            self.bound.pop(name, None)
        self._take_snapshots(parcel, objects, unpacked)
        return unpacked.refusals

    def _take_snapshots(
        self, parcel: Parcel, objects: dict[int, Any], unpacked: unpacking.Unpacked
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
        for name, uid in parcel.bindings.items():
            if name not in unpacked.refusals.names:
                roots[name] = self.bound[name] = graph.node_for(objects[uid])
        for node, content in arrived:
            assert node.kind is not None
            keeps_own_changes = node.is_pending and content.removed is not None
            node.writes = None
            graph.refresh(node, known=node.kind.known_capture(node.obj, content))
            graph.changed.discard(node)
            if not keeps_own_changes:
                node.base = node.seen
        fresh = [child for node, _ in arrived for _, child in node.seen.links]
        graph.scan([*roots.values(), *fresh], only_unseen=True)

    def still_needed(self, roots: Iterable[Node], sending: Packing | None = None) -> set[Node]:
        """What these lead to on either side, once `sending` has arrived."""
        kept = set(roots)
        todo = list(kept)
        while todo:  # not `walk`, whose calls would be a sixth of a cell's time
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
        return [uid for uid, node in self.graph.nodes.items() if node.base and node not in kept]

    def commit(self, sent: Packing, unbound: Iterable[str], refusals: Refusals) -> None:
        sent.commit(refusals.nodes)
        for name in (*unbound, *sent.bindings):
            self.bound.pop(name, None)
        self.bound |= {k: node for k, node in sent.bindings.items() if k not in refusals.names}
