"""Turns changed nodes into a delta."""

import io
import marshal
import re
import sys
import types
from array import array
from collections import ChainMap, defaultdict, deque
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import Any, ClassVar, NamedTuple

import cloudpickle

from nb_ddp.base import collector, text
from nb_ddp.base.buffers import BufferWriter
from nb_ddp.model.delta import Delta
from nb_ddp.state import folding
from nb_ddp.state.graph import Graph
from nb_ddp.state.kinds.base import CannotTravel, Keyed, Parts
from nb_ddp.state.kinds.chunks import ROW, ROWS, Chunked, RowPositions
from nb_ddp.state.kinds.code import Module
from nb_ddp.state.kinds.containers import text_size
from nb_ddp.state.kinds.memory import Memory
from nb_ddp.state.nodes import REWRITTEN, Links, Node, Shape

_BYTES_PER_PART = 8
_BESIDE = " -> another item of the same list -> "
FAULT = "nb_ddp failed to pack it"


class _RecordPickler(cloudpickle.Pickler):  # type: ignore[misc]
    # cloudpickle may replace a cell's file name, which tracebacks and `inspect` need.
    dispatch_table: ClassVar[Any] = ChainMap(
        {types.CodeType: lambda code: (marshal.loads, (marshal.dumps(code),))},
        cloudpickle.Pickler.dispatch_table,
    )


def _dumps(records: object) -> bytes:
    file = io.BytesIO()
    _RecordPickler(file).dump(records)
    return file.getvalue()


class Fault(Exception):
    """Packing failed for one object. It now counts as unable to travel, until the next scan."""

    def __init__(self, node: Node, error: Exception) -> None:
        node.problem = CannotTravel(f"{FAULT}, with {text.error(error)}")
        self.node = node


def is_described(node: Node) -> bool:
    """Whether a delta that mentions the node must carry its record."""
    return node.base is None or bool(node.kind and node.kind.portable)


def cost(nodes: Iterable[Node]) -> int:
    return sum(
        node.kind.size(node.seen.stamp) + _BYTES_PER_PART * len(node.seen.parts)
        for node in nodes
        if node.kind and not node.problem
    )


def blocked(graph: Graph) -> set[Node]:
    """Nodes whose record would need something that cannot travel."""
    broken = [node for node in graph.nodes.values() if node.problem]
    reached = graph.ancestors(broken, stop_at=lambda node: not is_described(node))
    return {node for node in reached if node.base is None or node.is_pending}


def explain(name: str, root: Node) -> str | None:
    """The path from a variable to the nearest thing in it that cannot travel, and why."""
    holders: dict[Node, tuple[Node, int] | None] = {root: None}
    queue = deque([root])
    while queue:
        node = queue.popleft()
        if node.problem:
            path = _tidy(name + _path_to(node, holders))
            return f"{path} ({type(node.obj).__name__}): {_reason(node.problem)}"
        for index, child in node.seen.links:
            if child not in holders and node.kind:
                holders[child] = node, index
                queue.append(child)
    return None


def _path_to(node: Node, holders: dict[Node, tuple[Node, int] | None]) -> str:
    path, code = "", 0
    while step := holders[node]:
        (node, index), rows = step, step[0].seen.rows
        assert node.kind is not None
        if index < 0 and rows and code in rows.codes:
            index = rows.indices[rows.codes.index(code)]
        is_beside = index < 0 or (node.kind is ROW and node.seen.stamp != code % ROWS)
        path = (_BESIDE if is_beside else node.kind.label(node.obj, node.seen.parts, index)) + path
        if isinstance(node.kind, Chunked):
            code = node.uid * ROWS + node.kind.row_at(node.seen.parts, max(0, index))
    return path


def _tidy(path: str) -> str:
    return re.sub(r"\.(?:_modules|__dict__)\['([^']*)'\]", r".\1", path)


def _reason(problem: Exception) -> str:
    if isinstance(problem, CannotTravel):
        return str(problem)
    is_plain = "pickle" in str(problem) and not isinstance(problem, AssertionError)
    return "it cannot be pickled" if is_plain else text.error(problem)


def submodules(nodes: Iterable[Node], words: Collection[str]) -> list[str]:
    """Returns the loaded submodules that code can reach from these modules, given its `words`."""
    found = [word for word in words if "." in word and word in sys.modules]
    todo = [node.seen.stamp for node in nodes if type(node.kind) is Module]
    while todo:
        package = todo.pop()
        inner = [name for word in words if (name := f"{package}.{word}") in sys.modules]
        found += inner
        todo += inner
    return found


class _Plan(NamedTuple):
    parts: Parts
    links: Links
    rows: RowPositions | None
    removed: Any = None

    @property
    def text_size(self) -> int:
        if self.rows and len(self.rows.indices) == len(self.parts):
            return 0
        # Measure the first part separately. In a chunk it is `bytes`, which would otherwise cost an
        # extra pass over all the other parts.
        if len(self.parts) > folding.MANY:
            return text_size(self.parts[:1]) + text_size(self.parts[1:])
        return text_size(self.parts)


class Packing:
    """The records that some patches and bindings need. None counts as delivered until `commit`."""

    def __init__(
        self,
        graph: Graph,
        patches: Iterable[Node],
        bindings: dict[str, Node],
        whole: Collection[Node] = (),
        copies: dict[Node, Node] | None = None,
    ) -> None:
        """`whole`: nodes to describe in full although the other side should have them.

        `copies`: new storages that the other side can copy from one of its own.
        """
        self.graph = graph
        self.patches = list(patches)
        self.bindings = bindings
        self.needs: set[Node] = set(self.patches) | set(whole)
        self._shapes: dict[Node, Shape] = {}
        self._plans: dict[Node, _Plan] = {}
        todo = [*self.patches, *bindings.values()]
        patched = set(self.patches)
        while todo:
            node = todo.pop()
            if node in self._plans:
                continue
            if not (node in patched or node in whole or is_described(node)):
                self.needs.add(node)
                continue
            self._shapes[node] = node.seen
            try:
                plan = self._plans[node] = self._plan(node, in_full=node in whole)
            except Exception as error:
                raise Fault(node, error) from None
            todo += [child for _, child in plan.links]
        self._copies = {new: old for new, old in (copies or {}).items() if new in self._plans}
        self.needs.update(self._copies.values())
        self.size = cost(self._plans.keys() - self._copies.keys())
        self.size += sum(plan.text_size for plan in self._plans.values())

    def _plan(self, node: Node, in_full: bool) -> _Plan:
        kind, base, seen = node.kind, node.base, node.seen
        change: Any = None
        old = base.parts if base and base.stamp is not REWRITTEN else None
        if base and isinstance(kind, Chunked):
            change = kind.changes(old, seen.parts, base.written or {}, in_full)
        elif old and isinstance(kind, Keyed) and not in_full:
            change = kind.changes(old, seen.parts)
        if change:
            return _Plan(change[0], *self.graph.link(change[0]), change[1])
        return _Plan(seen.parts, seen.links, seen.rows)

    def needed_rows(self) -> Sequence[int]:
        codes = array("q")
        if any(isinstance(node.kind, Chunked) for node in self.needs):
            for node, plan in self._plans.items():
                codes.extend(plan.rows.codes if plan.rows else ())
                if node.kind is ROW:
                    codes.append(node.owner.uid * ROWS + node.seen.stamp)
                elif isinstance(node.kind, Chunked):
                    codes.extend(node.uid * ROWS + index for index in plan.removed or ())
        return codes

    def __contains__(self, node: Node) -> bool:
        return node in self._plans

    def __iter__(self) -> Iterator[Node]:
        return iter(self._plans)

    @collector.paused()
    def delta(self, out: BufferWriter) -> Delta:
        records = {}
        hosts = {new: (old, None) for new, old in self._copies.items()} | self._hosts()
        for node, (parts, links, rows, removed) in self._plans.items():
            assert node.kind is not None
            if node in hosts:
                host, payload = hosts[node]
                parts, links = (None,), ((0, host),)
            else:
                try:
                    payload = node.kind.payload(node.obj, out, is_new=node.base is None)
                except (OSError, MemoryError):
                    raise  # these errors are not caused by the object
                except Exception as error:
                    raise Fault(node, error) from None
            if rows and len(rows.indices) == len(parts):
                parts = (None,) * len(parts)
            elif links:
                plain = list(parts)
                for index in rows.indices if rows else ():
                    plain[index] = None
                for index, _ in links:
                    if index >= 0:
                        plain[index] = None
                parts = tuple(plain)
            numbers = [(index, child.uid) for index, child in links]
            if isinstance(node.kind, Chunked):  # pickle slows down as its memo grows
                parts = (_dumps(parts),)
            stamp, places = node.seen.stamp, rows and tuple(rows)
            records[node.uid] = (node.kind, parts, numbers, stamp, payload, removed, places)
        return Delta(
            records=self._pickled(records) if records else b"",
            patches=[node.uid for node in self.patches],
            bindings={name: node.uid for name, node in self.bindings.items()},
            needs=[node.uid for node in self.needs if not is_described(node)],
            size=self.size,
        )

    def _pickled(self, records: dict[int, Any]) -> bytes:
        try:
            return _dumps(records)
        except Exception:
            for uid, record in records.items():
                try:
                    _dumps(record)
                except Exception as error:
                    raise Fault(self.graph.nodes[uid], error) from None
            raise

    def _hosts(self) -> dict[Node, tuple[Node, int]]:
        """Finds new storages or arrays that lie inside another's memory: maps to (host, offset)."""
        if not any(isinstance(node.kind, Memory) and node.base is None for node in self._plans):
            return {}
        blocks = []
        for node in self.graph.nodes.values():
            kind = node.kind
            travels = node.base is not None or node in self._plans
            if travels and isinstance(kind, Memory) and not node.problem:
                start, size = kind.is_borrowed(node.obj) and kind.address(node.obj), cost([node])
                if start and size:
                    blocks.append((start, -size, node.base is None, node.uid, node))
        hosts = {}
        host, host_start, host_end = None, 0, 0
        for start, negative_size, is_new, _, node in sorted(blocks):
            if host is None or start - negative_size > host_end:
                host, host_start, host_end = node, start, start - negative_size
            elif is_new:
                hosts[node] = (host, start - host_start)
                if host not in self._plans:
                    self.needs.add(host)
        return hosts

    def commit(self, refused: Collection[int] = ()) -> None:
        for node, shape in self._shapes.items():
            if node.uid not in refused:
                node.base = shape


def parents_as_agreed(graph: Graph) -> dict[Node, list[tuple[Node, int]]]:
    """Each node's holders and its index there, as the other side last had them."""
    parents: dict[Node, list[tuple[Node, int]]] = defaultdict(list)
    for node in graph.nodes.values():
        for index, child in (node.base or node.seen).links:
            parents[child].append((node, index))
    return parents
