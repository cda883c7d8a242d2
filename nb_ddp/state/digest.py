"""A hash of a value's content that is equal on two ranks when the values are."""

import re
import sys
from collections import OrderedDict
from collections.abc import Container, Iterable
from typing import Any

import xxhash

from nb_ddp.base import collector
from nb_ddp.compat.internals.tensors import BUFFER_TABLE
from nb_ddp.state import folding, kinds
from nb_ddp.state.graph import Graph
from nb_ddp.state.kinds.base import BLANK, Keyed
from nb_ddp.state.kinds.chunks import Chunk
from nb_ddp.state.nodes import Node, Shape

# Buffers and gradients differ between ranks even in correct code.
_RANK_LOCAL = (repr(("key", BUFFER_TABLE)), repr(("key", "grad")))
_TIME = re.compile(r"'(_\w*time\w*|\w*(time_?stamp|(start|last|end)_time|time_(start|last))\w*)'")
_TABLES = (dict, OrderedDict, set)


class _Summaries(Graph):
    """A graph for hashing. It makes no chunks, since a chunk's other rows may differ by rank."""

    opaque: Container[int] = ()

    def refresh(self, node: Node, *how: Any, **more: Any) -> None:
        if id(node.obj) in self.opaque:
            node.kind, node.seen = kinds.VALUE, Shape((), hex(id(node.obj)), ())
        elif digest := folding.plain_digest(node.obj, self.classifier):
            node.kind, node.seen = kinds.VALUE, Shape((), digest, ())
        else:
            super().refresh(node, *how, **more)

    def _fold(self, new: list[Any], is_plain: bool) -> Iterable[Chunk]:
        return ()


@collector.paused()
def content_digests(values: dict[str, Any], opaque: Container[int] = ()) -> dict[str, bytes]:
    """Hashes each value. Objects whose ids are in `opaque` are hashed by identity, not content."""
    graph = _Summaries(on_rank=True)
    graph.opaque = opaque
    roots = {name: graph.node_for(value) for name, value in values.items()}
    graph.scan(roots.values())
    digests = {name: _digest(root) for name, root in roots.items()}
    graph.keep_only(set())
    return digests


def tensor_digest(values: list[Any]) -> bytes:
    from nb_ddp.state.kinds import tensors

    return xxhash.xxh3_128_digest(b"".join(tensors.digests(map(tensors.compact, values))))


def _digest(root: Node) -> bytes:
    torch = sys.modules.get("torch")
    torch_types = (torch.nn.Module, torch.Tensor) if torch else ()
    digest = xxhash.xxh3_128()
    order = {root: 0}
    todo = [root]
    while todo:
        node = todo.pop()
        if node.problem or node.kind is None or isinstance(node.obj, type):
            digest.update(str(getattr(node.obj, "__qualname__", "")).encode())
            continue
        parts, children = node.seen.parts, dict(node.seen.links)
        places, slots = list(range(len(parts))), [""] * len(parts)
        if _is_table_of_hooks(node.obj):  # each process numbers its hooks differently
            places = places[-len(node.obj) :]
        elif isinstance(node.kind, Keyed):
            slots = [repr(node.kind.slot(parts, index)) for index in places]
            # Sort, since loading a state dict reorders keys. A plain key is hashed with its value.
            keys = range(node.kind.head, (len(parts) + node.kind.head) // 2)
            places = sorted(
                (i for i in places if i not in keys or type(parts[i]) not in (str, int)),
                key=slots.__getitem__,
            )
        words = []
        for index in places:
            if isinstance(node.obj, torch_types) and slots[index] in _RANK_LOCAL:
                continue
            child, part = children.get(index), parts[index]
            if _is_bookkeeping(node, slots[index], part):
                continue
            if node.kind.has_blanks and child and type(part) in _TABLES and not part:
                child, part = None, BLANK  # this rank's graph alone may hold the table
            if child and child not in order:
                order[child] = len(order)
                todo.append(child)
            word = f"#{order[child]}" if child else _spell(part)
            words.append(slots[index] + word)
        if isinstance(node.obj, set | frozenset):
            words.sort()
        own = _spell(node.obj) if node.kind.portable and node.seen.stamp.__class__ is int else ""
        digest.update(repr((words, node.seen.stamp, own)).encode(errors="replace"))
    return digest.digest()


def _is_table_of_hooks(obj: Any) -> bool:
    entries = obj.items() if type(obj) is OrderedDict and obj else [(None, None)]
    return all(type(key) is int and (it is True or callable(it)) for key, it in entries)


def _is_bookkeeping(node: Node, slot: str, part: Any) -> bool:
    """Whether the part is a time stamp or a hook's handle, which may differ between ranks."""
    is_time = type(part) is float and type(node.obj) is not dict and _TIME.search(slot)
    return bool(is_time) or type(part).__name__ == "RemovableHandle"


def _spell(atom: Any) -> str:
    if type(atom) is frozenset:
        return repr(sorted(map(_spell, atom)))
    if type(atom) is int:
        return hex(atom)  # converting to decimal has a length limit
    if type(atom).__name__ == "code":
        return str(atom.co_qualname)
    # Ignore a device's index, since each rank has its own GPU.
    return str(atom.type) if type(atom).__name__ == "device" else repr(atom)
