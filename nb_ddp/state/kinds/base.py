"""What the graph needs to know about one kind of object."""

import sys
from collections.abc import Hashable
from dataclasses import dataclass
from operator import is_
from typing import Any, ClassVar, NamedTuple

from nb_ddp.base.buffers import BufferWriter
from nb_ddp.state.receiver import Receiver

Parts = tuple[Any, ...]
Capture = tuple[Parts, Any]
EVERY_PART = sys.maxsize
FEW = 100
"""Up to this many parts, a loop in Python is faster than several passes in C."""
ON_GPU = "on a GPU"
"""`glance` returns this to have GPU objects captured together, since each capture synchronizes."""
BLANK = ...
"""Stands for an `nn.Module`'s hook table or the like that is empty and has no other reference."""


class CannotTravel(Exception):
    """An object cannot be sent to another process. The message tells the user why."""


class Bound(CannotTravel):
    """The object is tied to its process. Nobody expects it back, so staying there is not news."""


class Geometry(NamedTuple):
    """Where a tensor lies in its storage."""

    dtype: Any
    offset: int
    shape: tuple[int, ...]
    stride: tuple[int, ...]
    is_conjugated: bool
    is_negated: bool


@dataclass(slots=True)
class Content:
    """One object's state as it arrives."""

    parts: list[Any]
    stamp: Any
    payload: Any
    removed: Any = None
    """None if this is the whole state. Otherwise only changed keys came, and this is the number of
    removed keys at the end of `parts`. For a chunk, it holds the edits instead.
    """
    folded: Any = None
    """If the whole state came and includes rows: the links by number, and the rows' positions."""


class Kind:
    """An object is captured as `parts`, the objects that it holds, and a `stamp`, plain data."""

    head: ClassVar[int] = 0
    """How many leading parts `create` gets. The rest may lead back to the object."""
    needed: ClassVar[int] = EVERY_PART
    """How many of the `head` parts `create` really needs, if that is fewer."""
    portable: ClassVar[bool] = False
    """Whether the object means the same in every process. If so, every mention describes it."""
    copies_parts: ClassVar[bool] = False
    """Whether rebuilding may copy the object's parts, so that it is resent when a part changes."""
    counts_writes: ClassVar[bool] = False
    """Whether the object has torch's version counter. Its second part is then its storage."""
    has_blanks: ClassVar[bool] = False

    def capture(self, obj: Any) -> Capture:
        raise NotImplementedError

    def capture_all(self, objects: list[Any]) -> list[Capture]:
        return list(map(self.capture, objects))

    def glance(self, obj: Any) -> Any:
        """Returns a summary that is cheaper than a capture, or None if there is none.

        While the last capture's parts are alive, an equal summary means an equal capture.
        """
        return None

    def capture_after(self, obj: Any, glance: Any) -> Capture:
        """A capture that may use what the glance has just read."""
        return self.capture(obj)

    def same_parts(self, old: Parts, new: Parts) -> bool:
        return len(old) == len(new) and all(map(is_, old, new))

    def size(self, stamp: Any) -> int:
        """Returns the size of the object's payload in bytes."""
        return 0

    def payload(self, obj: Any, out: BufferWriter, is_new: bool) -> Any:
        return None

    def create(self, content: Content, receiver: Receiver) -> Any:
        raise NotImplementedError

    def fill(self, obj: Any, content: Content, receiver: Receiver) -> None:
        """Finish an object that `create` has just made."""

    def update(self, obj: Any, content: Content, receiver: Receiver) -> Any:
        """Change an existing object to match. Returns it, or else its replacement."""
        self.fill(obj, content, receiver)
        return obj

    def known_capture(self, obj: Any, content: Content) -> Capture | None:
        """The capture of an object just received, where that is known without reading it."""
        return None

    def slot(self, parts: Parts, index: int) -> Hashable:
        """Names a part in a way that also finds it in another rank's version of the object."""
        return index

    def label(self, obj: Any, parts: Parts, index: int) -> str:
        """A part's step in a path such as `cfg.log.lock`."""
        return ""


class Keyed(Kind):
    """A kind whose parts are the head, the keys, then the values. The last write wins per key."""

    def table(self, obj: Any) -> dict[Any, Any]:
        """The live mapping that holds the keys."""
        return vars(obj)  # type: ignore[no-any-return]

    def set_head(self, obj: Any, head: list[Any], receiver: Receiver) -> None:
        obj.__class__ = head[0]

    def split(self, parts: Parts) -> tuple[Parts, Parts]:
        middle = (len(parts) + self.head) // 2
        return parts[self.head : middle], parts[middle:]

    def fill(self, obj: Any, content: Content, receiver: Receiver) -> None:
        keys, values = self.split(tuple(content.parts))
        self.table(obj).update(zip(keys, values, strict=True))

    def update(self, obj: Any, content: Content, receiver: Receiver) -> Any:
        parts, table = content.parts, self.table(obj)
        if parts[0] is not None:
            self.set_head(obj, parts[: self.head], receiver)
        end = len(parts) - (content.removed or 0)
        keys, values = self.split(tuple(parts[:end]))
        fresh = [receiver.successor(table.get(k), v) for k, v in zip(keys, values, strict=True)]
        if content.removed is None:
            table.clear()
        for key in parts[end:]:
            table.pop(key, None)
        for key, value in zip(keys, fresh, strict=True):
            table[key] = value
        return obj

    def changes(self, old: Parts, new: Parts) -> tuple[Parts, int] | None:
        """The parts of a partial update and its count of removed keys; None if keys moved."""
        before = dict(zip(*self.split(old), strict=True))
        after = dict(zip(*self.split(new), strict=True))
        order = [key for key in before if key in after] + [k for k in after if k not in before]
        # Compare through a set, as dict keys are: `==` between two tensors has no truth value.
        if not all(a is b or a in {b} for a, b in zip(order, after, strict=True)):
            return None
        changed = [key for key in after if key not in before or before[key] is not after[key]]
        removed = [key for key in before if key not in after]
        head = new[: self.head]
        if self.same_parts(old[: self.head], head):
            head = (None,) * self.head
        return (*head, *changed, *(after[key] for key in changed), *removed), len(removed)

    def slot(self, parts: Parts, index: int) -> Hashable:
        middle = (len(parts) + self.head) // 2
        if index < middle:
            return index
        key = parts[self.head + index - middle]
        plain = all(type(k) in (str, int) for k in (key if type(key) is tuple else (key,)))
        return ("key", key) if plain else ("position", index - middle)

    def label(self, obj: Any, parts: Parts, index: int) -> str:
        slot = self.slot(parts, index)
        return f".{slot[1]}" if isinstance(slot, tuple) else ""
