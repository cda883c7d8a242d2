"""Turns variables into tables of records, which are plain data.

A value is an atom, or a reference: the name of the variable that first led to the object, and its
place in that variable's table. So a variable that has not changed gives the same table again.
"""

from collections import deque
from collections.abc import Callable, Container, Iterator
from typing import Any, NamedTuple

from nb_ddp.base import collector
from nb_ddp.features.checkpoint import kinds
from nb_ddp.features.checkpoint.kinds import ATOMS, Description
from nb_ddp.features.checkpoint.memory import Content

Reference = tuple[str, int]
INLINE_BELOW = 4096
LEFT_OUT_FROM = 4 << 20
RUNNING = "for "
"""How the names of the iterators begin that running loops hold."""


class Record(NamedTuple):
    kind: str
    cls: tuple[str, str]
    data: Any
    parts: dict[Any, Any]
    content: Any
    """A `Content`. Once it is stored: the bytes themselves, or the digest of their blob."""
    changes: bool
    """Whether it belongs to a weight that learns, to a gradient, or to an optimizer."""


def holds_running(kind: str) -> bool:
    """Whether the iterators in an object of that kind are ones that only it can replace."""
    return kind in ("running", "frame", "pass")


def _no_pass(_: Any) -> None:
    return None


class Capture:
    def __init__(
        self,
        of_pass: Callable[[Any], Description | None] = _no_pass,
        revise: Callable[[Any, Description], Description] = lambda _, found: found,
    ) -> None:
        self.tables: dict[str, list[Record]] = {}
        self.roots: dict[str, Any] = {}
        self.objects: dict[Reference, Any] = {}
        self._references: dict[int, Reference] = {}
        self._of_pass, self._revise = of_pass, revise

    @collector.paused()
    def add(self, name: str, value: Any) -> None:
        table = self.tables[name] = []
        todo: deque[tuple[Any, bool, bool]] = deque()

        def refer(part: Any, changes: bool, is_running: bool) -> Any:
            if type(part) in ATOMS:
                return part
            if (found := self._references.get(id(part))) is None:
                found = self._references[id(part)] = name, len(table) + len(todo)
                self.objects[found] = part
                todo.append((part, changes, is_running))
            return found

        self.roots[name] = refer(value, False, name.startswith(RUNNING))
        while todo:
            value, changes, is_running = todo[0]
            kind, data, parts, content = self._revise(
                value, kinds.describe(value, is_running, self._of_pass)
            )
            changes = changes or (kind in ("tensor", "dtensor") and data["learns"])
            is_optimizer = "param_groups" in parts
            held = {
                label: refer(
                    each,
                    changes or (is_optimizer and label == "state"),
                    holds_running(kind),
                )
                for label, each in parts.items()
            }
            todo.popleft()
            table.append(Record(kind, kinds.path_of(type(value)), data, held, content, changes))

    def records(self) -> Iterator[tuple[str, Record]]:
        return ((name, each) for name, table in self.tables.items() for each in table)

    def drop_shared_contents(self) -> None:
        """For a rank whose values are those of rank 0, but for its slices and its rows."""
        own = {it.parts["own"] for _, it in self.records() if it.kind == "rows"}
        own = {self.tables[name][at].parts["data"] for name, at in own}
        for name, table in self.tables.items():
            for at, record in enumerate(table):
                if record.content and record.kind != "slice" and (name, at) not in own:
                    table[at] = record._replace(content=None)

    def to_copy(self, given: Container[str], is_stored: Callable[[str], bool]) -> list[Content]:
        """What must be written. `given` has the digests of what the earlier cells provide."""
        found = []
        for _, record in self.records():
            if (content := record.content) is None:
                continue
            if record.changes or content.size < INLINE_BELOW:
                found.append(content)
            elif content.size >= LEFT_OUT_FROM and content.digest in given:
                content.is_left_out = True
            elif not is_stored(content.digest):
                found.append(content)
        return found
