"""The objects that a process has exchanged, each with a snapshot to tell what changed."""

from __future__ import annotations

import sys
from array import array
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import replace
from itertools import compress, filterfalse, repeat
from operator import floordiv, not_
from typing import Any

from nb_ddp.base import raw
from nb_ddp.compat import wrappers
from nb_ddp.compat.internals.tensors import as_plain_tensors
from nb_ddp.compat.internals.tensors import writes as writes_of
from nb_ddp.state import folding, kinds
from nb_ddp.state.kinds.base import ON_GPU, Capture, Content, Keyed, Kind, Parts
from nb_ddp.state.kinds.chunks import ROW, ROWS, Chunk, Dicts, Lists, RowPositions
from nb_ddp.state.likeness import Likeness
from nb_ddp.state.nodes import REWRITTEN, UNSEEN, Links, Node, Shape, walk
from nb_ddp.state.rows import RowIndex

Pulse = Callable[[int], None]
"""Called often during a scan, with the number of objects met so far."""
_PULSE_EVERY = 64


class Overwritten:
    """Replaces a value in a snapshot after a write. It equals nothing, so the key is sent again."""

    def __init__(self, earlier: Any) -> None:
        self.earlier: Any = earlier.earlier if type(earlier) is Overwritten else earlier


class Graph:
    def __init__(self, *, on_rank: bool = False, by_name: Collection[str] = ()) -> None:
        self.nodes: dict[int, Node] = {}
        self.changed: set[Node] = set()
        """The nodes that changed since the previous scan. Their consumer clears this set."""
        self.visited: set[Node] = set()
        self._by_id: dict[int, Node] = {}
        self._rows = RowIndex()
        self._parents: dict[Node, list[Node]] | None = None
        """A cache of each node's parents. It is dropped whenever a link changes."""
        self._next_uid = int(on_rank)  # the kernel gives out even numbers, a rank odd ones
        self._is_kernel = not on_rank
        self._by_name = by_name
        self.begin_scan()

    def begin_scan(self) -> None:
        self.visited = set()
        self._on_gpu: list[Node] = []
        self.classifier = kinds.Classifier(self._by_name)
        self._wrappers = wrappers.wrapper_types()

    def find(self, obj: Any) -> Node | None:
        node = self._by_id.get(id(obj))
        if node is None and (code := self._rows.code(obj)):
            node, chunk = self._add(obj), self.nodes[code // ROWS]
            node.kind, self._parents = ROW, None
            node.seen = Shape((chunk.obj,), code % ROWS, ((0, chunk),), glance=ROW.glance(obj))
        return node

    def node_for(self, obj: Any) -> Node:
        if node := self.find(obj):
            return node
        inner = obj if self._is_kernel else wrappers.unwrap_once(obj, self._wrappers)
        return self._add(obj) if inner is obj else self.node_for(inner)

    def _add(self, obj: Any) -> Node:
        self._next_uid += 2
        return self.adopt(self._next_uid, obj)

    def adopt(self, uid: int, obj: Any) -> Node:
        """Registers `obj` under the number `uid`, and returns its node."""
        node = self.nodes.get(uid)
        if node is not None and node.obj is not obj:
            self._unindex(node)
            node.obj = obj
        if node is None:
            node = self.nodes[uid] = Node(uid, obj)
            if type(obj) is Chunk:
                self._rows.add(uid, obj.rows)
        self._by_id[id(obj)] = node
        return node

    def _unindex(self, node: Node) -> None:
        if self._by_id.get(id(node.obj)) is node:
            del self._by_id[id(node.obj)]
        if type(node.obj) is Chunk:
            self._rows.remove(node.uid, node.obj.rows)

    def scan(
        self,
        start: Iterable[Node],
        only_unseen: bool = False,
        pulse: Pulse | None = None,
        is_last: bool = True,
    ) -> list[Node]:
        """Refreshes all nodes reachable from `start`, and returns those not yet visited in this
        scan.

        Unless `is_last` is true, storages on a GPU are left for a later call to read.
        """
        met, todo, visited = [], list(start), self.visited
        while todo:
            node = todo.pop()
            if node in visited or (only_unseen and node.seen is not UNSEEN):
                continue
            self.refresh(node)
            visited.add(node)
            met.append(node)
            for _, child in reversed(node.seen.links):
                if child not in visited:
                    todo.append(child)
            if pulse and not len(visited) % _PULSE_EVERY:
                pulse(len(visited))
        if is_last:
            self.read_gpus()
        return met

    def read_gpus(self) -> None:
        """Finishes refreshing the GPU storages that the scan put off, all in one batch."""
        nodes, self._on_gpu = self._on_gpu, []
        if nodes and (kind := nodes[0].kind):
            try:
                captures = kind.capture_all([node.obj for node in nodes])
            except Exception as problem:
                for node in nodes:
                    self._note_problem(node, problem)
            else:
                for node, capture in zip(nodes, captures, strict=True):
                    self.refresh(node, known=capture)

    def _note_problem(self, node: Node, problem: Exception) -> None:
        if node.seen is not UNSEEN and node.problem is None:
            self.changed.add(node)
        node.problem = problem.with_traceback(None)

    def others(self, than: set[Node]) -> list[Node]:
        return list(filterfalse(than.__contains__, self.nodes.values()))

    def pending(self) -> list[Node]:
        return [node for node in self.nodes.values() if node.is_pending]

    def finish_scan(self, pulse: Pulse | None = None) -> None:
        """Scans the rest of the exchanged objects, which can change through unscanned holders."""
        self.scan([node for node in self.others(self.visited) if node.base], pulse=pulse)
        if self.changed:
            # An object's pickling methods may copy its parts, so a changed part changes it too.
            for node in self.ancestors(self.changed, _hides_changes) - self.changed:
                if node.kind and node.kind.copies_parts and node.base and not node.problem:
                    self.refresh(node, force=True)
                    self.scan(node.children, pulse=pulse)

    def refresh(
        self,
        node: Node,
        force: bool = False,
        known: Capture | None = None,
        arrived: Content | None = None,
    ) -> None:
        old = node.seen
        try:
            kind = node.kind = node.kind or self.classifier.kind_of(node.obj)
            glance = None if known else kind.glance(node.obj)
            if glance is ON_GPU:
                self._on_gpu.append(node)
                return
            if glance is not None and glance == old.glance and not (node.problem or arrived):
                return
            if glance is None:
                parts, stamp = known or kind.capture(node.obj)
            else:
                parts, stamp = kind.capture_after(node.obj, glance)
            same = old is not UNSEEN and not force and stamp == old.stamp
            if same and not kind.same_parts(old.parts, parts):
                same = kind.copies_parts and (
                    self.likeness.same_shape(old, parts, parts, set())
                    or self.likeness.same_shape(old, parts, kind.capture(node.obj)[0], set())
                )
            if same:
                links, rows = old.links, old.rows
            elif type(node.obj) is Chunk and node.obj.flat:
                links, rows, node.obj.flat = (), None, None
            elif arrived and arrived.folded and Kind.same_parts(kind, (*arrived.parts,), parts):
                links, rows = self._link_as_sent(parts, *arrived.folded)
            else:
                links, rows = self.link(parts, old is UNSEEN and type(node.obj) is Chunk)
        except Exception as problem:
            self._note_problem(node, problem)
            return
        node.problem = None
        if not same:
            if old is not UNSEEN:
                self.changed.add(node)
            if self._parents is not None and links != old.links:
                self._parents = None
            node.seen = Shape(parts, stamp, links, rows)
        node.seen.glance = glance
        if self._is_kernel and kind.counts_writes:
            self._notice_rewrite(node)

    def link(self, parts: Parts, is_plain: bool = False) -> tuple[Links, RowPositions | None]:
        indices = self.classifier.mutable_indices(parts)
        if len(indices) < folding.MANY:
            return tuple([(index, self.node_for(parts[index])) for index in indices]), None
        held = parts if len(indices) == len(parts) else tuple(map(parts.__getitem__, indices))
        codes, uids = array("q"), set[int]()
        for start in range(0, len(held), ROWS):
            codes.extend(found := self._codes_for(held[start : start + ROWS], is_plain))
            uids.update(map(floordiv, found[:1] if type(found) is range else found, repeat(ROWS)))
        others = []
        if 0 in uids:
            others = [(it, self.node_for(parts[it])) for it in compress(indices, map(not_, codes))]
            indices, codes = array("q", compress(indices, codes)), array("q", filter(None, codes))
        chunks = [self.nodes[uid] for uid in sorted(uids - {0})]
        links = (*enumerate(chunks, -len(chunks)), *others)
        return links, RowPositions(indices, codes) if chunks else None

    def _link_as_sent(
        self, parts: Parts, sent: Any, rows: Any
    ) -> tuple[Links, RowPositions | None]:
        """Reuses the links that came with the delta, which saves looking up every row."""
        links = [(i, self.nodes[uid] if i < 0 else self.node_for(parts[i])) for i, uid in sent]
        return tuple(links), RowPositions(*rows)

    def _codes_for(self, objects: Parts, is_plain: bool) -> Sequence[int]:
        """Returns each object's row code, or 0 if it is not a row. New objects go into chunks."""
        new, places = list(objects), raw.addresses(objects)
        distinct = set(places)
        has_nodes = not self._by_id.keys().isdisjoint(distinct)
        if has_nodes or len(distinct) < len(new) or self._rows.has_any(places, distinct):
            if all(codes := self._rows.codes(objects)):
                return codes
            others = dict(compress(zip(places, objects, strict=True), map(not_, codes)))
            new = [it for place, it in others.items() if place not in self._by_id]
        for chunk in self._fold(new, is_plain):
            first = self._add(chunk).uid * ROWS
            if len(chunk.rows) == len(objects):
                return range(first, first + len(objects))
        return self._rows.codes(objects)

    def _fold(self, new: list[Any], is_plain: bool) -> Iterable[Chunk]:
        return folding.fold(new, self.classifier, is_plain)

    def note_write(self, obj: Any, keys: Collection[Any] | None) -> None:
        """Marks `obj` for sending even if the write changed nothing: a rank's value may differ."""
        node = self.find(obj)
        if node is None or (base := node.owner.base) is None or node.kind is None:
            return
        if node.kind is ROW and not isinstance(node.owner.kind, Dicts | Lists):
            self.note_write(raw.attributes(obj), keys)
        elif node.kind is ROW:
            written, row = base.written or {}, node.seen.stamp
            earlier = written.get(row, ())
            is_whole = keys is None or earlier is None or isinstance(node.owner.kind, Lists)
            both = None if is_whole else {*(earlier or ()), *(keys or ())}
            node.owner.base = replace(base, written=written | {row: both})
        elif keys is not None and isinstance(node.kind, Keyed):
            own, values = node.kind.split(base.parts)
            stale = [
                Overwritten(value) if self.classifier.is_atom(key) and key in keys else value
                for key, value in zip(own, values, strict=True)
            ]
            node.base = replace(base, parts=(*base.parts[: node.kind.head], *own, *stale))
        elif isinstance(obj, list | set | dict) or type(obj).__name__ == "ndarray":
            node.base = replace(base, stamp=REWRITTEN)

    def _notice_rewrite(self, tensor: Node) -> None:
        """Marks a tensor as changed after any in-place write, even one of the same values.

        Rank 0 has those values already, but the other ranks may not.
        """
        with as_plain_tensors():
            writes = 0 if tensor.obj.is_inference() else writes_of(tensor.obj)
        if tensor.writes not in (None, writes):
            storage = dict(tensor.seen.links)[1]
            if storage.seen is storage.base:
                self.changed.add(storage)
                storage.seen = Shape((), storage.seen.stamp, ())
        tensor.writes = writes

    @property
    def likeness(self) -> Likeness:
        return Likeness(self.classifier, self._knows, self._rows.code)

    def _knows(self, obj: Any) -> bool:
        return id(obj) in self._by_id or bool(self._rows.code(obj))

    def ancestors(
        self, start: Iterable[Node], stop_at: Callable[[Node], bool] = lambda node: False
    ) -> set[Node]:
        """These nodes and all that lead to them."""
        start = list(start)
        if not start:
            return set()
        if (parents := self._parents) is None:
            parents = defaultdict(list)
            for node in self.nodes.values():
                for _, child in node.seen.links:
                    parents[child].append(node)
            self._parents = parents
        return set(walk(start, lambda node: () if stop_at(node) else parents.get(node, ())))

    def keep_only(self, kept: set[Node]) -> None:
        if not kept:
            self._rows = RowIndex()
        for node in self.others(kept):
            if node.seen.links:
                self._parents = None
            del self.nodes[node.uid]
            self._unindex(node)
            self.changed.discard(node)
            # Nodes link in cycles, and the object must not wait for the collector.
            node.obj, node.seen, node.base = None, UNSEEN, None
        self.visited, self._on_gpu = set(), []


def alike(first: Any, second: Any) -> bool:
    """Whether two objects would pickle to the same state."""
    graph = Graph()
    node = graph.node_for(first)
    graph.scan([node])
    if node.kind is None or node.problem or type(first) is not type(second):
        return False
    parts, stamp = node.kind.capture(second)
    return bool(stamp == node.seen.stamp) and graph.likeness.same_shape(
        node.seen, parts, parts, set()
    )


def _hides_changes(node: Node) -> bool:
    """No pickling method copies a model, a parameter or code, so their holders need no resend."""
    torch = sys.modules.get("torch")
    anchors = (torch.nn.Module, torch.nn.Parameter, torch.optim.Optimizer) if torch else ()
    return issubclass(type(node.obj), (type, type(walk), *anchors))
