"""Copies of rank 0's variables that need no earlier delta: for `peek`, and for a detached run."""

import contextlib
from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Any

from nb_ddp.base import collector
from nb_ddp.base.buffers import BufferReader, BufferWriter
from nb_ddp.model.delta import Standalone
from nb_ddp.model.names import RANK_NAMES, TRAINED
from nb_ddp.state import copies, packing, sharding, unpacking
from nb_ddp.state.graph import Graph
from nb_ddp.state.kinds.classes import Class
from nb_ddp.state.kinds.code import Function, find
from nb_ddp.state.nodes import Node, walk

_ASIDE = "\0"


@collector.paused()
def pack(
    namespace: dict[str, Any],
    names: Collection[str],
    out: BufferWriter,
    ask: sharding.Ask,
    known: Collection[str],
    spares: dict[str, Any],
) -> Standalone:
    """Packs the named variables, and the globals their code reads that are not already `known`.

    `spares` are models, which are added if no packed variable refers to them.
    """
    graph = Graph(on_rank=True)
    roots = {name: graph.node_for(namespace[name]) for name in names}
    unknown = {name: namespace[name] for name in namespace.keys() - {*known, *RANK_NAMES}}
    models = {key: graph.node_for(model) for key, model in spares.items()}
    words = copies.add_globals(graph, roots, unknown, models.values(), _own_name)
    sharded = sharding.conduct(graph, roots | models, ask)
    try:
        while True:
            with contextlib.suppress(packing.Fault):  # the next round leaves that object out
                copy = _write(graph, roots, set(names), [*models.values()], out, sharded)
                copy.delta.imports = packing.submodules(graph.visited, words)
                return copy
    finally:
        graph.keep_only(set())


def _is_definition(node: Node) -> bool:
    return isinstance(node.kind, Class | Function) and node.obj.__module__ == "__main__"


def _own_name(node: Node) -> list[str]:
    return [node.obj.__qualname__.partition(".")[0]] if _is_definition(node) else []


def _write(
    graph: Graph,
    roots: dict[str, Node],
    asked: set[str],
    spares: list[Node],
    out: BufferWriter,
    sharded: list[Node],
) -> Standalone:
    stuck = packing.blocked(graph)
    going = {name: node for name, node in roots.items() if node not in stuck}
    defaults, reached = going.keys() - asked, set(walk(going.values()))
    left = {name: packing.explain(name, roots[name]) or "" for name in sorted(asked - going.keys())}
    for node in (each for each in spares if each not in reached):
        name = TRAINED
        while name in going or name in left:
            name += "_"
        if node in stuck:
            left[name] = packing.explain(name, node) or ""
        else:
            going[name] = node
    sending = packing.Packing(graph, [], going)
    return Standalone(
        replace(sending.delta(out), defaults=defaults),
        {node.uid: node.obj.__qualname__ for node in sending if _is_definition(node)},
        left,
        [node.uid for node in sharded if node in sending],
    )


def unpack(
    copy: Standalone,
    namespace: dict[str, Any],
    descriptors: Sequence[int],
    outdated: Collection[str] = (),
) -> tuple[dict[str, Any], dict[str, str]]:
    """Returns the values, and the reason for each one that could not be rebuilt.

    It binds only the globals that their code needs and the namespace lacks. The namespace's classes
    and functions are used instead of copied ones of the same name, unless they are `outdated`.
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
