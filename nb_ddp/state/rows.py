"""Finds a row's code by its address.

Indexing a million addresses takes longer than creating the rows did. But records that were created
together lie together, so a chunk is indexed only when an address in its region is looked up.
"""

from array import array
from collections import defaultdict
from collections.abc import Collection, Sequence
from itertools import count, repeat
from typing import Any

from nb_ddp.base import interrupts
from nb_ddp.base.raw import addresses
from nb_ddp.state.kinds.chunks import ROWS, exhaust

_MOST_REGIONS = ROWS // 4
"""A chunk that is spread over more regions, as after a shuffle, is indexed at once."""
_MOST_NEIGHBOURS = 3


def _region(address: int) -> int:
    return address >> 16 & 0xFFFFFFFF


def _regions(places: "array[int]") -> set[int]:
    """Returns the set of `_region` values, by reading the four middle bytes of each address."""
    return set(memoryview(places).cast("B")[2:-2].cast("I")[::2]) if places else set()


class RowIndex:
    """Maps objects to their row codes. An object that is not a row has the code 0."""

    def __init__(self) -> None:
        self._codes: dict[int, int] = {}
        self._unlisted: dict[int, tuple[list[Any], set[int]]] = {}
        """The rows and regions of each chunk that is not indexed yet, by its number."""
        self._by_region: defaultdict[int, set[int]] = defaultdict(set)

    def add(self, uid: int, rows: list[Any]) -> None:
        self._unlisted[uid] = rows, (regions := _regions(addresses(rows)))
        if len(regions) > _MOST_REGIONS:
            regions.clear()
            self._list([uid])
        for region in regions:
            self._by_region[region].add(uid)

    def remove(self, uid: int, rows: list[Any]) -> None:
        if uid in self._unlisted:
            self._forget_regions(uid)
        elif self._codes:
            exhaust(map(self._codes.pop, addresses(rows), repeat(0)))

    def code(self, obj: Any) -> int:
        address = id(obj)
        if self._unlisted and (near := self._by_region.get(_region(address))):
            self._list(near)
        return self._codes.get(address, 0)

    def codes(self, objects: Sequence[Any]) -> list[int]:
        self._list(self._near(places := addresses(objects)))
        return list(map(self._codes.get, places, repeat(0)))

    def has_any(self, places: "array[int]", distinct: set[int]) -> bool:
        """Whether any is a row. Searching the last chunk or two is faster than indexing them."""
        if len(near := self._near(places)) > _MOST_NEIGHBOURS:
            self._list(near)
        elif not all(distinct.isdisjoint(addresses(self._unlisted[uid][0])) for uid in near):
            return True
        return not self._codes.keys().isdisjoint(distinct)

    def _near(self, places: "array[int]") -> set[int]:
        regions = _regions(places) if self._unlisted else ()
        return set().union(*filter(None, map(self._by_region.get, regions)))

    def _list(self, uids: Collection[int]) -> None:
        for uid in list(uids):
            with interrupts.delayed():
                self._codes.update(zip(addresses(self._unlisted[uid][0]), count(uid * ROWS)))
                self._forget_regions(uid)

    def _forget_regions(self, uid: int) -> None:
        for region in self._unlisted.pop(uid)[1]:
            self._by_region[region].discard(uid)
            if not self._by_region[region]:
                del self._by_region[region]
