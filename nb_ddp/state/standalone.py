"""Copies of rank 0's variables that need no earlier delta: for `peek`, and for a detached run."""

import contextlib
from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Any

from nb_ddp.base import collector
from nb_ddp.base.buffers import BufferReader, BufferWriter
from nb_ddp.model.delta import Standalone
from nb_ddp.model.names import HOUSEKEEPING, RANK_NAMES, usage
from nb_ddp.state import packing, sharding, unpacking
from nb_ddp.state.graph import Graph, Node, walk
from nb_ddp.state.kinds.classes import Class
from nb_ddp.state.kinds.code import Function, find, reads_notebook

_ASIDE = "\0"


@collector.paused()
def pack(
    namespace: dict[str, Any],
    names: Collection[str],
    out: BufferWriter,
    ask: sharding.Ask,
    known: Collection[str] = (),
    spares: Sequence[Any] = (),
) -> Standalone:
    """The globals that their code reads go too, unless they are `known` to the receiver.

    `spares` are models, which go if no variable takes them along.
    """
    graph = Graph(on_rank=True)
    roots = {name: graph.node_for(namespace[name]) for name in names}
    todo, words = [*roots.values(), *map(graph.node_for, spares)], set[str]()
    unwanted = {*known, *HOUSEKEEPING, *RANK_NAMES}
    while todo:
        for node in graph.scan([todo.pop()]):
            needed = {node.obj.__qualname__.partition(".")[0]} if _is_definition(node) else set()
            if reads_notebook(node.obj):
                needed |= usage(node.obj.__code__).reads
                words |= usage(node.obj.__code__).words
            for name in sorted(needed & namespace.keys() - roots.keys() - unwanted):
                todo.append(roots.setdefault(name, graph.node_for(namespace[name])))
    sharded = sharding.conduct(graph, roots, ask)
    try:
        while True:
            with contextlib.suppress(packing.Fault):  # the next round leaves that object out
                copy = _write(graph, roots, set(names), spares, out, sharded)
                copy.delta.imports = packing.submodules(graph.visited, words)
                return copy
    finally:
        graph.keep_only(set())


def _is_definition(node: Node) -> bool:
    return isinstance(node.kind, Class | Function) and node.obj.__module__ == "__main__"


def _write(
    graph: Graph,
    roots: dict[str, Node],
    asked: set[str],
    spares: Sequence[Any],
    out: BufferWriter,
    sharded: list[Node],
) -> Standalone:
    stuck = packing.blocked(graph)
    going = {name: node for name, node in roots.items() if node not in stuck}
    defaults, reached = going.keys() - asked, set(walk(going.values()))
    for node in map(graph.node_for, spares):
        if node not in reached and node not in stuck:
            name = "trained_model"
            while name in going:
                name += "_"
            going[name] = node
    sending = packing.Packing(graph, [], going)
    return Standalone(
        replace(sending.delta(out), defaults=defaults),
        {node.uid: node.obj.__qualname__ for node in sending if _is_definition(node)},
        {name: packing.explain(name, roots[name]) or "" for name in sorted(asked - going.keys())},
        [node.uid for node in sharded if node in sending],
    )


def unpack(
    copy: Standalone,
    namespace: dict[str, Any],
    descriptors: Sequence[int],
    outdated: Collection[str] = (),
) -> tuple[dict[str, Any], dict[str, str]]:
    """The values, and why the others could not be rebuilt. It binds only what their code lacks.

    The namespace's classes and functions stand in for those of the same name, but the `outdated`.
    """
    objects = {}
    for uid, path in copy.definitions.items():
        name, _, rest = path.partition(".")
        with contextlib.suppress(KeyError, AttributeError):
            own = find(namespace[name], rest) if rest else namespace[name]
            if name not in outdated and (own.__module__, own.__qualname__) == ("__main__", path):
                objects[uid] = own
    receiver = unpacking.receiver_for(namespace, descriptors, share=False)
    shards = BufferReader(descriptors[copy.files :], share=False)
    receiver.pieces = {
        uid: [(box, shards.view(blob)) for box, blob in each] for uid, each in copy.pieces.items()
    }
    defaults = copy.delta.defaults
    bindings = {
        (name if name in defaults else _ASIDE + name): uid
        for name, uid in copy.delta.bindings.items()
        if not (name in defaults and name in namespace)
    }
    try:
        refused = unpacking.unpack(replace(copy.delta, bindings=bindings), objects, receiver)
    finally:
        aside = [name for name in bindings if name.startswith(_ASIDE) and name in namespace]
        values = {name.removeprefix(_ASIDE): namespace.pop(name) for name in aside}
    return values, {n.removeprefix(_ASIDE): why for n, why in refused.refusals.names.items()}
