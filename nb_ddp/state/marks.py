"""Identifies a list's item by a hash of its plain values, since each rank's order may differ."""

import contextlib
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from typing import Any

import xxhash

from nb_ddp.base import raw
from nb_ddp.model.delta import Edge
from nb_ddp.state.graph import Overwritten
from nb_ddp.state.kinds.base import Keyed
from nb_ddp.state.kinds.chunks import ROWS, Chunked, Dicts, Instances, split_rows
from nb_ddp.state.kinds.reduced import Reduced
from nb_ddp.state.nodes import Node

_PLAIN = {str, int, float}
Pairs = Iterable[tuple[Any, Any]]


def _mark(pairs: Pairs) -> int:
    plain = [(key, it) for key, it in pairs if type(it) in _PLAIN and type(key) in _PLAIN]
    return xxhash.xxh3_64_intdigest(repr(plain).encode(errors="replace"))


def as_agreed(node: Node) -> Sequence[int]:
    """Returns the node's mark as of before the kernel's edits, or one for each row of a chunk."""
    is_made_on_a_rank = node.uid % 2
    return [*map(_mark, _records(node))] if is_made_on_a_rank else ()


def _records(node: Node) -> Iterator[Pairs]:
    kind, base = node.kind, node.base
    if base is None:
        return
    if isinstance(kind, Instances):  # their attributes are rows of other chunks, or nodes
        links = dict(base.links)
        tables = {it.uid: [*_records(it)] for it in links.values()}
        codes = dict(zip(*base.rows, strict=True)) if base.rows else {}
        index = kind.head
        for row in split_rows(base.parts):
            uid, place = divmod(codes[index], ROWS) if index in codes else (links[index].uid, 0)
            yield tables[uid][place] if tables[uid] else ()
            index += len(row)
    elif isinstance(kind, Chunked):
        for row in split_rows(base.parts):
            is_keyed = isinstance(kind, Dicts)
            yield [*zip(row[::2], row[1::2], strict=True)] if is_keyed else [*enumerate(row)]
    elif isinstance(kind, Keyed):
        keys, values = kind.split(base.parts)
        earlier = [it.earlier if type(it) is Overwritten else it for it in values]
        yield [*zip(keys, earlier, strict=True)]
    elif type(node.obj) in (list, tuple):
        yield [*enumerate(base.parts)]
    elif isinstance(kind, Reduced):
        match base.parts[2]:
            case (None, dict(slots)) | dict(slots):
                yield [*slots.items()]


def _of(record: Any) -> int | None:
    with contextlib.suppress(Exception):
        if isinstance(record, dict | list | tuple):
            return _mark(record.items() if isinstance(record, dict) else enumerate(record))
        return _mark((raw.attributes(record) or object.__getstate__(record)[1]).items())  # type: ignore[index]
    return None


class Finder:
    """Finds the items of one list on a rank by their marks."""

    def __init__(self, items: dict[Any, Any]) -> None:
        self._items = items

    @cached_property
    def _by_mark(self) -> dict[int | None, Any]:
        """The items by their marks. A mark that several items share maps to None."""
        found: dict[int | None, Any] = {}
        for item in self._items.values():
            mark = _of(item)
            found[mark] = None if mark in found else item
        return found

    def find(self, edge: Edge) -> Any:
        """The edge's child, or for a chunk, its rows by their slots."""
        if not edge.rows:
            return self._item(edge.slot, edge.marks[0])
        assert isinstance(edge.slot, tuple)
        places = zip(edge.slot, edge.rows[1], strict=True)
        return {slot: self._item(slot, edge.marks[row]) for slot, row in places}

    def _item(self, slot: Any, mark: int) -> Any:
        """Returns the only item with that mark, or else the item at the same position."""
        there = self._items.get(slot)
        match = None if _of(there) == mark else self._by_mark.get(mark)
        return there if match is None else match
