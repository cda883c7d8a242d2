"""Compares objects by content, since pickling methods make new containers for the same state."""

from collections.abc import Callable
from itertools import compress, count, repeat
from operator import is_not
from typing import Any, NamedTuple

from nb_ddp.state import kinds
from nb_ddp.state.kinds.base import Parts
from nb_ddp.state.nodes import Shape


class Likeness(NamedTuple):
    classifier: kinds.Classifier
    knows: Callable[[Any], bool]
    is_row: Callable[[Any], object]

    def same_shape(self, old: Shape, parts: Parts, echo: Parts, trail: set[int]) -> bool:
        """`__reduce__` builds new containers each time, so those are compared by content.

        `echo` is a second capture. A value that differs there too is changed by pickling itself,
        as a counter in a matplotlib figure is, and does not count.
        """
        if not len(old.parts) == len(parts) == len(echo):
            return False
        children = dict(old.links)
        for index in compress(count(), map(is_not, old.parts, parts)):
            before, now, again = old.parts[index], parts[index], echo[index]
            if id(now) in trail:
                continue
            child = children.get(index)
            if self.is_row(before):
                if not self._is_new_and_equal(before, now):
                    return False
                continue
            if child is None:
                is_steady = not self.classifier.is_atom(now) or _equal_atoms(now, again)
                if is_steady and not _equal_atoms(before, now):
                    return False
                continue
            if child.kind is None or self.knows(now) or type(now) is not type(before):
                return False
            inner, stamp = self.classifier.kind_of(now).capture(now)
            if stamp != child.seen.stamp or len(trail) > 100:
                return False
            inner_echo = inner if again is now else self.classifier.kind_of(again).capture(again)[0]
            if not self.same_shape(child.seen, inner, inner_echo, trail | {id(now)}):
                return False
        return True

    def _is_new_and_equal(self, row: Any, now: Any, depth: int = 0) -> bool:
        """A row has no snapshot, so this reads the row itself. Its chunk detects changes to it."""
        if row is now or self.classifier.is_atom(now):
            return row is now or _equal_atoms(row, now)
        if type(row) is not type(now) or self.knows(now) or depth > 100:
            return False
        (first, stamp), (second, other) = map(self.classifier.kind_of(now).capture, (row, now))
        are_alike = stamp == other and len(first) == len(second)
        return are_alike and all(map(self._is_new_and_equal, first, second, repeat(depth + 1)))


def _equal_atoms(first: Any, second: Any) -> bool:
    if type(first) is not type(second):
        return False
    if type(first) is tuple:
        return len(first) == len(second) and all(map(_equal_atoms, first, second))
    if isinstance(first, float | complex):
        return repr(first) == repr(second)
    return first is second or bool(first == second)
