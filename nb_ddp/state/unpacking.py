"""Applies a delta: builds its new objects and updates the existing ones in place."""

import contextlib
import importlib
import pickle
import sys
from array import array
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from nb_ddp.base import collector, text
from nb_ddp.base.buffers import BufferReader
from nb_ddp.compat.accelerators import runtime
from nb_ddp.compat.training import optimizer_state
from nb_ddp.model import stored_names
from nb_ddp.model.delta import Delta, Refusals
from nb_ddp.state import graph, references
from nb_ddp.state.kinds.base import EVERY_PART, Content, Kind
from nb_ddp.state.kinds.chunks import ROWS, Chunked, require_all
from nb_ddp.state.kinds.classes import Class
from nb_ddp.state.kinds.code import Function
from nb_ddp.state.kinds.containers import Collection, Frozen, Mapping
from nb_ddp.state.receiver import Receiver
from nb_ddp.state.schedule import LATER, Schedule, Steps

_CONTAINERS = (Frozen, Collection, Mapping, Chunked)


def receiver_for(
    namespace: dict[str, Any], descriptors: Sequence[int], *, share: bool, gpu: str | None = None
) -> Receiver:
    """With `share`, large buffers stay in the delta's memory, which all ranks map."""
    return Receiver(namespace, BufferReader(descriptors, share), gpu, graph.alike)


class Record(NamedTuple):
    """One object's state. Where a part is a node, `parts` has None and `links` its number."""

    kind: Kind
    parts: tuple[Any, ...]
    links: list[tuple[int, int]]
    stamp: Any
    payload: Any
    removed: Any
    rows: tuple[Sequence[int], Sequence[int]] | None = None


@dataclass
class Unpacked:
    applied: dict[int, tuple[Kind, Content]] = field(default_factory=dict)
    refusals: Refusals = field(default_factory=Refusals)


@collector.paused()
def unpack(
    delta: Delta,
    objects: dict[int, Any],
    receiver: Receiver,
    binds: bool = True,
    known: Iterable[Any] = (),
) -> Unpacked:
    """`objects` has the receiver's existing objects by number, and gains the new ones.

    `known` has objects that the delta may not mention, such as an optimizer whose state it fills.
    """
    for name in delta.imports:
        if name not in sys.modules:
            with contextlib.suppress(Exception):
                importlib.import_module(name)
    builder = _Builder(delta, objects, receiver)
    refusals, namespace = builder.result.refusals, receiver.namespace
    for name in delta.unbound:
        namespace.pop(name, None)

    def build_and_bind(names: list[str]) -> None:
        for name in names:
            uid = delta.bindings[name]
            builder.build(uid)
            is_wanted = binds and not (name in delta.defaults and name in namespace)
            if (
                is_wanted
                and uid in objects
                and uid not in refusals.nodes
                and not receiver.wraps(namespace.get(name), objects[uid])
            ):
                namespace[name] = objects[uid]

    # A `__setstate__` of the notebook's may read globals, so the simplest are bound first.
    simple = dict.fromkeys(name for name, uid in delta.bindings.items() if builder.is_simple(uid))
    build_and_bind([*simple, *(name for name in delta.bindings if name not in simple)])
    for uid in delta.patches:
        builder.build(uid)
    builder.finish(known)
    for name, uid in delta.bindings.items():
        if uid in refusals.nodes:
            refusals.names[name] = refusals.nodes[uid]
    return builder.result


class _Builder:
    """Builds a delta's objects, finishing an object's parts before the object itself."""

    def __init__(self, delta: Delta, objects: dict[int, Any], receiver: Receiver) -> None:
        self.result = Unpacked()
        self._records: dict[int, Any] = {}
        self._why_absent = "it refers to an object that the receiver no longer has"
        try:
            self._records = stored_names.loads(delta.records) if delta.records else {}
        except Exception as error:
            self._why_absent = text.error(error)
        self._patches = set(delta.patches)
        self._objects = objects
        self._receiver = receiver
        self._failed = self.result.refusals.nodes
        self._started: set[int] = set()
        self._short_of_rows: set[int] = set()
        self._schedule = Schedule()
        self._replaced: list[tuple[Any, Any]] = []

    def is_simple(self, uid: int) -> bool:
        kind = self._records[uid][0] if uid in self._records else None
        return kind is None or kind.portable or isinstance(kind, Function | Class)

    def build(self, uid: int) -> None:
        self._start(uid)
        self._schedule.run(self._start, lambda uid, error: self._fail(uid, text.error(error)))

    def _start(self, uid: int) -> None:
        if uid in self._started:
            return
        self._started.add(uid)
        if uid in self._patches or uid not in self._objects:
            if uid in self._records:
                self._schedule.add(uid, self._steps(uid, Record(*self._records[uid])))
            else:
                self._fail(uid, self._why_absent)

    def _steps(self, uid: int, record: Record) -> Steps:
        kind, objects, schedule = record.kind, self._objects, self._schedule
        parts = pickle.loads(record.parts[0]) if isinstance(kind, Chunked) else record.parts
        content = Content(list(parts), record.stamp, record.payload, record.removed)
        is_new = uid not in objects
        if isinstance(kind, Chunked) and not (
            is_new or kind.add_missing(objects[uid], record.removed)
        ):
            self._short_of_rows.add(uid)
        head, links = min(kind.head, kind.needed), record.links
        rows_wait = record.rows and record.rows[0][0] >= head
        if rows_wait:  # the rows may refer back to the object
            links = sorted(links, key=lambda link: not 0 <= link[0] < head)
        for index, child in links:
            if is_new and uid not in objects and (index >= head or (index < 0 and rows_wait)):
                objects[uid] = self._create(uid, kind, content)
                yield None
            if child not in self._started:
                yield child
            is_ready = child in objects and child not in self._short_of_rows
            if not is_ready and child not in self._failed:
                if isinstance(kind, _CONTAINERS) and uid in objects and uid not in schedule.stalled:
                    yield from (other for _, other in links if other not in self._started)
                    schedule.stall(uid)
                yield ~child
            if child in self._failed and child not in self._patches:
                self._fail(uid, self._failed[child])
                return
            if index >= 0:
                content.parts[index] = objects[child]
            elif index == -1 and record.rows:
                self._place_rows(content.parts, *record.rows)
                content.folded = record.removed is None and (record.links, record.rows)
        if schedule.unfinished and (kind.copies_parts or isinstance(kind, _CONTAINERS)):
            late = [index for index, child in links if child in schedule.unfinished]
            if late and head == EVERY_PART and not kind.copies_parts:
                schedule.unfinished[uid] = None
            elif late or uid in schedule.stalled:
                if uid not in objects:
                    objects[uid] = self._create(uid, kind, content)
                    yield None
                yield LATER
                # Its constructor may have copied a container that was still empty.
                is_new = is_new and not (kind.copies_parts and min(late) < head)
        if not is_new:
            old = objects[uid]
            objects[uid] = kind.update(old, content, self._receiver)
            if objects[uid] is not old:
                self._replaced.append((old, objects[uid]))
        else:
            if uid not in objects:
                objects[uid] = self._create(uid, kind, content)
            kind.fill(objects[uid], content, self._receiver)
        if isinstance(kind, Chunked):  # the rows hold the parts, so drop this second list
            content.parts = []
            self._short_of_rows.discard(uid)
            objects[uid].flat = None if record.links or record.removed is not None else parts
        self.result.applied[uid] = (kind, content)
        if uid in schedule.waiting:
            yield None

    def _create(self, uid: int, kind: Kind, content: Content) -> Any:
        blanks = self._receiver.blanks
        return blanks[uid] if uid in blanks else kind.create(content, self._receiver)

    def _place_rows(self, parts: list[Any], indices: Sequence[int], codes: Sequence[int]) -> None:
        objects, rows = self._objects, list[Any]()
        for start in range(0, len(codes), ROWS):
            run, first = codes[start : start + ROWS], codes[start]
            if not first % ROWS and run == array("q", range(first, first + len(run))):
                rows += objects[first // ROWS].rows[: len(run)]
            else:
                rows += [objects[code // ROWS].rows[code % ROWS] for code in run]
        if len(require_all(rows)) == len(parts):
            parts[:] = rows
        else:
            for index, row in zip(indices, rows, strict=True):
                parts[index] = row

    def _fail(self, uid: int, reason: str) -> None:
        self._failed[uid] = reason
        self._schedule.give_up(uid)

    def finish(self, known: Iterable[Any]) -> None:
        for tasks in self._schedule.waiting.values():
            for uid, _ in tasks:
                self._failed[uid] = "it has a circular reference that cannot be rebuilt"
        self._refuse_holders()
        self._place_optimizer_state(known)
        if moved := self._receiver.placement.moved:
            for uid, obj in self._objects.items():
                self._objects[uid] = moved.get(id(obj), obj)
        references.swap(self._replaced, self._receiver.namespace)

    def _refuse_holders(self) -> None:
        """Fails the holders of failed objects: in a cycle, one can be finished before its part
        fails.
        """
        grew = bool(self._failed)
        while grew:
            grew = False
            for uid in list(self.result.applied):
                for _, child in self._records[uid][2]:
                    if child in self._failed and child not in self._patches:
                        self._failed[uid] = self._failed[child]
                        grew = self.result.applied.pop(uid, None) is not None or grew

    def _place_optimizer_state(self, known: Iterable[Any]) -> None:
        torch = sys.modules.get("torch")
        if torch and runtime.is_started(torch) and self.result.applied:
            whole = [obj for uid, obj in self._objects.items() if uid not in self._failed]
            for obj in (*whole, *known):
                if issubclass(type(obj), torch.optim.Optimizer):
                    for tensor, parameter in optimizer_state(obj):
                        self._receiver.placement.follow(tensor, parameter)
