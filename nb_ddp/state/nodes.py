"""One object in the graph, with its state as it was seen, and as the other side has it."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from nb_ddp.state.kinds.base import Kind, Parts
from nb_ddp.state.kinds.chunks import ROW, Chunk, RowPositions, Written

Links = tuple[tuple[int, "Node"], ...]


@dataclass(slots=True, eq=False)
class Shape:
    parts: Parts
    stamp: Any
    links: Links
    """The parts that are nodes, by index. The chunks of `rows` come first, at negative indices."""
    rows: RowPositions | None = None
    glance: Any = None
    written: Written | None = None


@dataclass(slots=True, eq=False, repr=False)
class Node:
    uid: int
    obj: Any
    kind: Kind | None = None
    seen: Shape = Shape((), None, ())  # noqa: RUF009
    """Its state at the last scan."""
    base: Shape | None = None
    """Its state as the other side has it. None if the other side does not have it."""
    problem: Exception | None = None
    """Why the last scan could not capture it."""
    origin: int | str | None = None
    """The node or the variable through which it was first reached."""
    writes: int | None = None

    @property
    def is_pending(self) -> bool:
        """Whether the other side has an older state of this object."""
        return self.base is not None and (self.seen is not self.base or self.problem is not None)

    @property
    def owner(self) -> Node:
        """The node that stores this object's state: the chunk for a row, and otherwise itself."""
        return self.seen.links[0][1] if self.kind is ROW else self

    @property
    def objects(self) -> Sequence[Any]:
        return self.obj.rows if type(self.obj) is Chunk else (self.obj,)

    @property
    def children(self) -> list[Node]:
        return [child for _, child in self.seen.links]


UNSEEN = Node(0, None).seen
REWRITTEN = "rewritten"
"""A `base` with this stamp makes the next delta describe the whole object."""


def walk(
    start: Iterable[Node], onward: Callable[[Node], Iterable[Node]] = lambda node: node.children
) -> Iterator[Node]:
    todo = list(start)
    met = set(todo)
    while todo:
        node = todo.pop()
        yield node
        for child in onward(node):
            if child not in met:
                met.add(child)
                todo.append(child)
