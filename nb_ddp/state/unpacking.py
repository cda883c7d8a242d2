"""Applies a delta: builds its new objects and updates the existing ones in place."""

import contextlib
import importlib
import pickle
import sys
from array import array
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from nb_ddp.base import collector, text
from nb_ddp.base.buffers import BufferReader
from nb_ddp.compat.accelerators import runtime
from nb_ddp.compat.training import optimizer_state
from nb_ddp.model.delta import Delta, Refusals
from nb_ddp.state import graph, references
from nb_ddp.state.kinds.base import EVERY_PART, Content, Kind
from nb_ddp.state.kinds.batches import ROWS, Batched, require_all
from nb_ddp.state.kinds.classes import Class
from nb_ddp.state.kinds.code import Function
from nb_ddp.state.receiver import Receiver


def receiver_for(
    namespace: dict[str, Any], descriptors: Sequence[int], *, share: bool, gpu: str | None = None
) -> Receiver:
    """`share`: let big buffers live in the delta's memory, which all ranks have in common."""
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

    `known` has those that the delta may not mention, such as an optimizer whose state it fills.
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
    """Finishes what an object holds before the object, as pickle does, without recursion."""

    def __init__(self, delta: Delta, objects: dict[int, Any], receiver: Receiver) -> None:
        self.result = Unpacked()
        self._records: dict[int, Any] = {}
        self._why_absent = "the receiver no longer has an object that it holds"
        try:
            self._records = pickle.loads(delta.records) if delta.records else {}
        except Exception as error:
            self._why_absent = text.error(error)
        self._patches = set(delta.patches)
        self._objects = objects
        self._receiver = receiver
        self._failed = self.result.refusals.nodes
        self._started: set[int] = set()
        self._short_of_rows: set[int] = set()
        self._waiting: dict[int, list[tuple[int, Iterator[int | None]]]] = defaultdict(list)
        self._stack: list[tuple[int, Iterator[int | None]]] = []
        self._replaced: list[tuple[Any, Any]] = []

    def is_simple(self, uid: int) -> bool:
        kind = self._records[uid][0] if uid in self._records else None
        return kind is None or kind.portable or isinstance(kind, Function | Class)

    def build(self, uid: int) -> None:
        self._start(uid)
        stack = self._stack
        while stack:
            task = stack.pop()
            try:
                # A task yields a part to build first, or ~part to wait until that part exists.
                wish = next(task[1], "done")
            except Exception as error:
                self._fail(task[0], text.error(error))
                continue
            if isinstance(wish, int) and wish < 0:
                self._waiting[~wish].append(task)
            elif wish is None:
                stack.append(task)
                stack += self._waiting.pop(task[0], ())
            elif isinstance(wish, int):
                stack.append(task)
                self._start(wish)

    def _start(self, uid: int) -> None:
        if uid in self._started:
            return
        self._started.add(uid)
        if uid in self._patches or uid not in self._objects:
            if uid in self._records:
                self._stack.append((uid, self._steps(uid, Record(*self._records[uid]))))
            else:
                self._fail(uid, self._why_absent)

    def _steps(self, uid: int, record: Record) -> Iterator[int | None]:
        kind, objects = record.kind, self._objects
        parts = pickle.loads(record.parts[0]) if isinstance(kind, Batched) else record.parts
        content = Content(list(parts), record.stamp, record.payload, record.removed)
        is_new = uid not in objects
        if isinstance(kind, Batched) and not (
            is_new or kind.add_missing(objects[uid], record.removed)
        ):
            self._short_of_rows.add(uid)
        head, links = min(kind.head, kind.needed), record.links
        rows_wait = record.rows and head != EVERY_PART
        if rows_wait:  # they may lead back to the object
            links = sorted(links, key=lambda link: not 0 <= link[0] < head)
        for index, child in links:
            if is_new and uid not in objects and (index >= head or (index < 0 and rows_wait)):
                objects[uid] = self._create(uid, kind, content)
                yield None
            if child not in self._started:
                yield child
            is_ready = child in objects and child not in self._short_of_rows
            if not is_ready and child not in self._failed:
                yield ~child
            if child in self._failed and child not in self._patches:
                self._fail(uid, self._failed[child])
                return
            if index >= 0:
                content.parts[index] = objects[child]
            elif index == -1 and record.rows:
                self._place_rows(content.parts, *record.rows)
                content.folded = record.removed is None and (record.links, record.rows)
        if not is_new:
            old = objects[uid]
            objects[uid] = kind.update(old, content, self._receiver)
            if objects[uid] is not old:
                self._replaced.append((old, objects[uid]))
        else:
            if uid not in objects:
                objects[uid] = self._create(uid, kind, content)
            kind.fill(objects[uid], content, self._receiver)
        if isinstance(kind, Batched):  # its parts are not worth keeping twice
            content.parts = []
            self._short_of_rows.discard(uid)
            objects[uid].flat = None if record.links or record.removed is not None else parts
        self.result.applied[uid] = (kind, content)
        if uid in self._waiting:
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
        self._stack += self._waiting.pop(uid, ())

    def finish(self, known: Iterable[Any]) -> None:
        for tasks in self._waiting.values():
            for uid, _ in tasks:
                self._failed[uid] = "it holds itself in a way that cannot be rebuilt"
        self._refuse_holders()
        self._place_optimizer_state(known)
        if moved := self._receiver.placement.moved:
            for uid, obj in self._objects.items():
                self._objects[uid] = moved.get(id(obj), obj)
        references.swap(self._replaced, self._receiver.namespace)

    def _refuse_holders(self) -> None:
        """An object in a cycle can be finished before a part of it fails."""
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
