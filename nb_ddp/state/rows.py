"""Finds a row's code by its address."""

from collections.abc import Iterable, Iterator
from itertools import count, repeat
from operator import rshift
from typing import Any

from nb_ddp.state.kinds.batches import ROWS, exhaust

# No object starts within 32 bytes of a container. Without those bits, neighbours in memory are
# neighbours in the table, which halves its time.
_SPARE_BITS = 5


def _keys(objects: Iterable[Any]) -> Iterator[int]:
    return map(rshift, map(id, objects), repeat(_SPARE_BITS))


class RowIndex:
    """An object that is no row has the code 0."""

    def __init__(self) -> None:
        self._codes: dict[int, int] = {}

    def add(self, uid: int, rows: list[Any]) -> None:
        self._codes.update(zip(_keys(rows), count(uid * ROWS)))

    def remove(self, rows: list[Any]) -> None:
        if self._codes:
            exhaust(map(self._codes.pop, _keys(rows)))

    def clear(self) -> None:
        self._codes.clear()

    def code(self, obj: Any) -> int:
        return self._codes.get(id(obj) >> _SPARE_BITS, 0)

    def codes(self, objects: Iterable[Any]) -> list[int]:
        return list(map(self._codes.get, _keys(objects), repeat(0)))
