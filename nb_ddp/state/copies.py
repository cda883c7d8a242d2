"""One-off copies that are not kept in sync: for `gather`, exceptions and spawned workers."""

import contextlib
from collections.abc import Callable, Collection, Iterable, Sequence
from types import FunctionType
from typing import Any

from nb_ddp.base.buffers import BufferWriter
from nb_ddp.model.delta import Delta
from nb_ddp.model.names import HOUSEKEEPING, NOTHING, usage
from nb_ddp.state import packing, unpacking
from nb_ddp.state.graph import Graph
from nb_ddp.state.kinds.base import CannotTravel
from nb_ddp.state.kinds.code import reads_notebook
from nb_ddp.state.nodes import Node


def pack_copy(
    name: str,
    value: Any,
    out: BufferWriter,
    by_name: Collection[str] = (),
    globals_from: dict[str, Any] | None = None,
) -> Delta:
    """Packs a copy of `value`. With `globals_from`, the globals that its code reads go too.

    Globals that cannot travel are left out.
    """
    graph = Graph(on_rank=True, by_name=by_name)
    roots = {name: graph.node_for(value)}
    words = add_globals(graph, roots, globals_from or {})
    stuck = packing.blocked(graph)
    if roots[name] in stuck:
        raise CannotTravel(packing.explain(name, roots[name]))
    sendable = {key: node for key, node in roots.items() if node not in stuck}
    try:
        delta = packing.Packing(graph, [], sendable).delta(out)
    except packing.Fault as fault:
        raise CannotTravel(f"{name}: {fault.node.problem}") from None
    delta.imports = packing.submodules(graph.visited, words if globals_from else ())
    graph.keep_only(set())
    return delta


def add_globals(
    graph: Graph,
    roots: dict[str, Node],
    variables: dict[str, Any],
    spares: Iterable[Node] = (),
    needs: Callable[[Node], Collection[str]] = lambda node: (),
) -> set[str]:
    """Scans `roots` and adds the globals their code reads. Returns the names that code mentions."""
    todo, words = [*roots.values(), *spares], set[str]()
    while todo:
        for node in graph.scan([todo.pop()]):
            used = usage(node.obj.__code__) if reads_notebook(node.obj) else NOTHING
            words |= used.words
            for name in sorted({*used.reads, *needs(node)} - roots.keys() - HOUSEKEEPING):
                if name in variables:
                    todo.append(roots.setdefault(name, graph.node_for(variables[name])))
    return words


def duplicate(values: dict[str, Any], namespace: dict[str, Any]) -> dict[str, Any]:
    """Returns deep copies that share objects as the originals do. Classes are not copied."""
    graph = Graph(on_rank=True)
    roots = {name: graph.node_for(value) for name, value in values.items()}
    shared = {node.uid: node.obj for node in graph.scan(roots.values()) if _is_kept(node)}
    for node in graph.nodes.values():
        if node.uid in shared:
            node.base, node.problem = node.seen, None
    with contextlib.closing(BufferWriter(share=False)) as out:
        delta = packing.Packing(graph, [], roots).delta(out)
        graph.keep_only(set())
        receiver = unpacking.receiver_for(namespace, out.descriptors, share=False)
    unpacking.unpack(delta, shared, receiver, binds=False)
    return {name: shared[uid] for name, uid in delta.bindings.items() if uid in shared}


def _is_kept(node: Node) -> bool:
    return bool(node.problem) or isinstance(node.obj, type | FunctionType)


def can_travel(value: Any) -> bool:
    graph = Graph()
    graph.scan([graph.node_for(value)])
    is_whole = not packing.blocked(graph)
    graph.keep_only(set())
    return is_whole


def unpack_copy(
    delta: Delta, namespace: dict[str, Any], descriptors: Sequence[int] = ()
) -> dict[str, Any]:
    receiver = unpacking.receiver_for(namespace, descriptors, share=False)
    objects: dict[int, Any] = {}
    refusals = unpacking.unpack(delta, objects, receiver, binds=False).refusals
    for reason in refusals.names.values():
        raise CannotTravel(reason)
    return {name: objects[uid] for name, uid in delta.bindings.items()}
