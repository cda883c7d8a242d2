"""Packs many small containers into one node, so a data set needs no Python call per record.

Each container is a row. It keeps its identity, and a holder names it by a code: its chunk's number,
and its index there. A chunk never gains or loses rows. Its parts are the rows' sizes, their class
unless that is built in, and then what each row holds.
"""

import bisect
import gc
from array import array
from collections import deque
from collections.abc import Collection, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import accumulate, chain, islice, pairwise, repeat
from operator import is_
from types import SimpleNamespace
from typing import Any, NamedTuple

from nb_ddp.base.raw import identities
from nb_ddp.state.kinds.base import Capture, Content, Kind, Parts
from nb_ddp.state.receiver import Receiver

ROWS = 1024
"""The maximum number of rows in one chunk."""
_HEAD = 2

Edit = tuple[Any, int] | None
"""A dict's changed keys, then its removed keys, and the count removed. None means the whole row."""
Written = dict[int, Collection[Any] | None]
"""The keys written in each row, even with an unchanged value. None means the whole row."""
_UNCHANGED: Edit = ((), 0)


@dataclass(slots=True, eq=False, repr=False)
class Chunk:
    kind: "Chunked"
    cls: type
    rows: list[Any]
    """On a rank other than 0, None stands for a row that the rank has not found."""
    flat: Parts | None = None
    """The chunk's capture, cached until its first scan, if the rows hold only immutable values."""


class RowPositions(NamedTuple):
    """The indices of a holder's parts that are rows, and those rows' codes."""

    indices: Sequence[int]
    codes: Sequence[int]


def exhaust(calls: Iterator[Any]) -> None:
    deque(calls, maxlen=0)


def _sizes(parts: Sequence[Any]) -> Sequence[int]:
    return memoryview(parts[0]).cast("Q")


@lru_cache(maxsize=4)
def _starts(sizes: bytes) -> list[int]:
    return list(accumulate(_sizes([sizes]), initial=_HEAD))


def split_rows(parts: Sequence[Any]) -> list[Any]:
    return [parts[start:end] for start, end in pairwise(_starts(parts[0]))]


class Chunked(Kind):
    head = _HEAD

    def flatten(self, rows: list[Any], cls: type) -> tuple[Iterable[int], Iterable[Any]]:
        """How many parts each row has, and the parts."""
        return map(len, rows), chain.from_iterable(rows)

    def blank(self, cls: type, count: int) -> list[Any]:
        raise NotImplementedError

    def load(self, rows: list[Any], cls: type, sizes: Iterable[int], flat: Iterator[Any]) -> None:
        """Fills blank rows."""

    def edit(self, old: Parts, new: Parts, written: Collection[Any]) -> Edit:
        return None

    def rewrite(self, row: Any, cls: type, parts: list[Any], edit: Edit, to: Receiver) -> None:
        """Changes a row in place."""

    def step(self, row: Sequence[Any], offset: int) -> Hashable:
        """Like `slot`, but names a part within one row."""
        return offset

    def capture(self, obj: Chunk) -> Capture:
        return obj.flat or as_parts(obj.cls, *self.flatten(obj.rows, obj.cls)), None

    def same_parts(self, old: Parts, new: Parts) -> bool:
        return old[0] == new[0] and super().same_parts(old[1:], new[1:])

    def create(self, content: Content, receiver: Receiver) -> Chunk:
        cls = content.parts[1] or _CLASSES[type(self)]
        return Chunk(self, cls, self.blank(cls, len(_sizes(content.parts))))

    def fill(self, obj: Chunk, content: Content, receiver: Receiver) -> None:
        self.load(obj.rows, obj.cls, _sizes(content.parts), islice(content.parts, _HEAD, None))

    def changes(
        self, old: Parts | None, new: Parts, written: Written, in_full: bool
    ) -> tuple[Parts, dict[int, Edit]]:
        """Returns the parts of the changed rows, and an edit for each. With no `old`, all changed.

        `in_full` includes the unchanged rows too, for a rank that lacks some.
        """
        rows, edits = split_rows(new), dict[int, Edit]()
        for index, (before, now) in enumerate(zip(split_rows(old or new), rows, strict=True)):
            if old is None or (keys := written.get(index, ())) is None:
                edits[index] = None
            elif keys or len(before) != len(now) or not all(map(is_, before, now)):
                edits[index] = self.edit(before, now, keys)
            elif in_full:
                edits[index] = _UNCHANGED
        chosen = [rows[index] for index in edits]
        return as_parts(new[1], map(len, chosen), chain.from_iterable(chosen)), edits

    def add_missing(self, obj: Chunk, edits: dict[int, Edit]) -> bool:
        """Creates the missing rows empty, since their contents may refer back to them.

        Returns whether every row of the update now exists.
        """
        missing = [index for index in edits if obj.rows[index] is None]
        for index, row in zip(missing, self.blank(obj.cls, len(missing)), strict=True):
            obj.rows[index], edits[index] = row, None
        return all(obj.rows[index] is not None for index in missing)

    def update(self, obj: Chunk, content: Content, receiver: Receiver) -> Chunk:
        edits: Any = content.removed
        obj.cls = content.parts[1] or _CLASSES[type(self)]
        for (index, edit), parts in zip(edits.items(), split_rows(content.parts), strict=True):
            if obj.rows[index] is None:
                self.load(new := self.blank(obj.cls, 1), obj.cls, [len(parts)], iter(parts))
                obj.rows[index] = new[0]
            elif edit != _UNCHANGED:
                self.rewrite(obj.rows[index], obj.cls, parts, edit, receiver)
        return obj

    def row_at(self, parts: Parts, index: int) -> int:
        return bisect.bisect(_starts(parts[0]), index) - 1

    def slot(self, parts: Parts, index: int) -> Hashable:
        if index < _HEAD:
            return index
        row, starts = self.row_at(parts, index), _starts(parts[0])
        return row, self.step(parts[starts[row] : index + 1], index - starts[row])

    def slots(self, obj: Chunk) -> dict[Hashable, Any]:
        """Returns every part of the chunk by its slot, skipping the rows that this rank lacks."""
        found: dict[Hashable, Any] = {1: obj.cls}
        for index, row in enumerate(obj.rows):
            parts = () if row is None else tuple(self.flatten([row], obj.cls)[1])
            found |= {(index, self.step(parts, offset)): it for offset, it in enumerate(parts)}
        return found

    def label(self, obj: Any, parts: Parts, index: int) -> str:
        slot = self.slot(parts, index)
        step = slot[1] if isinstance(slot, tuple) else None
        return f"[{step[0] if isinstance(step, tuple) else step!r}]"


def as_parts(cls: type | None, sizes: Iterable[int], flat: Iterable[Any]) -> Parts:
    return array("Q", sizes).tobytes(), None if cls in BUILT_IN else cls, *flat


class Lists(Chunked):
    def glance(self, obj: Chunk) -> bytes:
        return identities(_joined(obj.rows)) + _lengths(obj.rows)

    def blank(self, cls: type, count: int) -> list[Any]:
        return [[] for _ in range(count)]

    def load(self, rows: list[Any], cls: type, sizes: Iterable[int], flat: Iterator[Any]) -> None:
        exhaust(map(list.extend, rows, map(islice, repeat(flat), sizes)))

    def rewrite(self, row: Any, cls: type, parts: list[Any], edit: Edit, to: Receiver) -> None:
        row[:] = to.rewrapped(row, parts)


class Sets(Lists):
    def capture(self, obj: Chunk) -> Capture:
        # The cached capture is not used, since each process orders a set differently.
        return as_parts(set, *self.flatten(obj.rows, set)), None

    def blank(self, cls: type, count: int) -> list[Any]:
        return [set() for _ in range(count)]

    def load(self, rows: list[Any], cls: type, sizes: Iterable[int], flat: Iterator[Any]) -> None:
        exhaust(map(set.update, rows, map(islice, repeat(flat), sizes)))

    def rewrite(self, row: Any, cls: type, parts: list[Any], edit: Edit, to: Receiver) -> None:
        parts = to.rewrapped(row, parts)
        row.clear()
        row.update(parts)


def _joined(rows: Iterable[Iterable[Any]]) -> list[Any]:
    exhaust(map((joined := list[Any]()).extend, rows))
    return joined


def _lengths(rows: list[Any]) -> bytes:
    try:
        return bytes(map(len, rows))
    except ValueError:
        return array("Q", map(len, rows)).tobytes()


class _Probe:
    def __init__(self) -> None:
        self.attribute = _Probe


_probe = _Probe()
_SEES_VALUES = _Probe in gc.get_referents(vars(_probe))
"""False from Python 3.13, where `gc` finds attributes in an instance but not in its `__dict__`."""


class Dicts(Chunked):
    """Rows that are dicts. In the parts, each key is followed by its value."""

    def tables(self, rows: list[Any], cls: type) -> list[dict[Any, Any]]:
        return rows

    def glance(self, obj: Chunk) -> bytes:
        # `gc.get_referents` lists the values faster than Python code, but leaves out string keys.
        rows = self.tables(obj.rows, obj.cls)
        values = gc.get_referents(*rows) if _SEES_VALUES else _joined(map(dict.values, rows))
        return identities([*chain.from_iterable(rows)]) + identities(values) + _lengths(rows)

    def flatten(self, rows: list[Any], cls: type) -> tuple[Iterable[int], Iterable[Any]]:
        rows = self.tables(rows, cls)
        pairs = chain.from_iterable(map(dict.items, rows))
        return map((2).__mul__, map(len, rows)), chain.from_iterable(pairs)

    def blank(self, cls: type, count: int) -> list[Any]:
        return [{} for _ in range(count)]

    def load(self, rows: list[Any], cls: type, sizes: Iterable[int], flat: Iterator[Any]) -> None:
        pairs, counts = zip(flat, flat, strict=True), map((2).__rfloordiv__, sizes)
        exhaust(map(dict.update, rows, map(islice, repeat(pairs), counts)))

    def edit(self, old: Parts, new: Parts, written: Collection[Any]) -> Edit:
        if not {str, int}.issuperset(map(type, (*old[::2], *new[::2]))):
            return None
        before, after = (dict(zip(it[::2], it[1::2], strict=True)) for it in (old, new))
        kept = [key for key in before if key in after]
        if kept != list(new[: 2 * len(kept) : 2]):  # keys have moved
            return None
        changed = [k for k, it in after.items() if k in written or before.get(k, before) is not it]
        removed = [key for key in before if key not in after]
        return (*changed, *removed), len(removed)

    def rewrite(self, row: Any, cls: type, parts: list[Any], edit: Edit, to: Receiver) -> None:
        new = dict(zip(parts[::2], parts[1::2], strict=True))
        keys, removed = edit or (list(new), 0)
        changed = keys[: len(keys) - removed]
        new = {key: to.successor(row[key], new[key]) if key in row else new[key] for key in changed}
        if edit is None:
            row.clear()
        for key in keys[len(changed) :]:
            row.pop(key, None)
        row.update(new)

    def step(self, row: Sequence[Any], offset: int) -> Hashable:
        return (row[offset - 1],) if offset % 2 and type(row[offset - 1]) in (str, int) else offset


class Attributes(Dicts):
    """Rows that are SimpleNamespaces, whose `__dict__` cannot be replaced and so is not a row."""

    def tables(self, rows: list[Any], cls: type) -> list[dict[Any, Any]]:
        return list(map(vars, rows))

    def blank(self, cls: type, count: int) -> list[Any]:
        return [SimpleNamespace() for _ in range(count)]

    def load(self, rows: list[Any], cls: type, sizes: Iterable[int], flat: Iterator[Any]) -> None:
        super().load(self.tables(rows, cls), cls, sizes, flat)

    def rewrite(self, row: Any, cls: type, parts: list[Any], edit: Edit, to: Receiver) -> None:
        super().rewrite(vars(row), cls, parts, edit, to)

    def label(self, obj: Any, parts: Parts, index: int) -> str:
        return ".__dict__" + super().label(obj, parts, index)


class Slots(Attributes):
    """Rows with `__slots__`. Their tables are copies, with `__class__` if it is not the chunk's."""

    def tables(self, rows: list[Any], cls: type) -> list[dict[Any, Any]]:
        states: Iterable[Any] = map(object.__getstate__, rows)
        tables: list[dict[Any, Any]] = [state[1] if state else {} for state in states]
        if set(map(type, rows)) != {cls}:
            for table, own in zip(tables, map(type, rows), strict=True):
                table.update({} if own is cls else {"__class__": own})
        return tables

    def blank(self, cls: type, count: int) -> list[Any]:
        return INSTANCES.blank(cls, count)

    def load(self, rows: list[Any], cls: type, sizes: Iterable[int], flat: Iterator[Any]) -> None:
        owners = chain.from_iterable(map(repeat, rows, map((2).__rfloordiv__, sizes)))
        exhaust(map(object.__setattr__, owners, flat, flat))

    def rewrite(self, row: Any, cls: type, parts: list[Any], edit: Edit, to: Receiver) -> None:
        had = set(table := self.tables([row], cls)[0])
        BUILT_IN[dict].rewrite(table, cls, parts, edit, to)
        table.setdefault("__class__", cls)
        for name in had.difference(table):
            object.__delattr__(row, name)
        exhaust(map(object.__setattr__, repeat(row), table, table.values()))


class Tuples(Chunked):
    """Rows that are tuples or named tuples. A row is None until all of its parts exist."""

    head = needed = Kind.needed

    def glance(self, obj: Chunk) -> bytes:
        return b"immutable"

    def blank(self, cls: type, count: int) -> list[Any]:
        return [None] * count

    def load(self, rows: list[Any], cls: type, sizes: Iterable[int], flat: Iterator[Any]) -> None:
        rows[:] = map(tuple.__new__, repeat(cls), map(islice, repeat(flat), sizes))


class Instances(Chunked):
    """Rows that are instances. A row's parts are its `__dict__`, and its class if that changed."""

    def glance(self, obj: Chunk) -> bytes:
        return identities([*map(vars, obj.rows), *map(type, obj.rows)])

    def flatten(self, rows: list[Any], cls: type) -> tuple[Iterable[int], Iterable[Any]]:
        held = [(vars(it),) if type(it) is cls else (vars(it), type(it)) for it in rows]
        return super().flatten(held, cls)

    def blank(self, cls: type, count: int) -> list[Any]:
        return list(map(object.__new__, repeat(cls, count)))

    def load(self, rows: list[Any], cls: type, sizes: Iterable[int], flat: Iterator[Any]) -> None:
        for row, size in zip(rows, sizes, strict=True):
            _become(row, next(flat), next(flat) if size > 1 else cls)

    def rewrite(self, row: Any, cls: type, parts: list[Any], edit: Edit, to: Receiver) -> None:
        _become(row, parts[0], parts[1] if len(parts) > 1 else cls)

    def label(self, obj: Any, parts: Parts, index: int) -> str:
        return ".__dict__"


def _become(row: Any, state: dict[str, Any], cls: type) -> None:
    object.__setattr__(row, "__dict__", state)
    if type(row) is not cls:
        object.__setattr__(row, "__class__", cls)


class Row(Kind):
    """A row that a variable or small container refers to. Its part is its chunk, and its stamp is
    its index there.
    """

    head = 1
    portable = True

    def create(self, content: Content, receiver: Receiver) -> Any:
        return require_all([content.parts[0].rows[content.stamp]])[0]

    def glance(self, obj: Any) -> bytes:
        return b"immutable"


def require_all(rows: list[Any]) -> list[Any]:
    if any(map(is_, rows, repeat(None))):
        raise LookupError("it refers to an object that the receiver no longer has")
    return rows


def kind_for(cls: type) -> Chunked:
    """Returns the kind of chunk that holds objects of this class as rows."""
    own = INSTANCES if cls.__dictoffset__ else SLOTS
    return BUILT_IN.get(tuple if issubclass(cls, tuple) else cls, own)


ROW, INSTANCES, SLOTS = Row(), Instances(), Slots()
BUILT_IN: dict[type | None, Chunked] = {
    dict: Dicts(),
    list: Lists(),
    set: Sets(),
    tuple: Tuples(),
    SimpleNamespace: Attributes(),
}
_CLASSES: dict[type, Any] = {type(kind): cls for cls, kind in BUILT_IN.items()}
