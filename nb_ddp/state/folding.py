"""Decides which containers of plain data may become rows of a chunk, and hashes plain data."""

import enum
import marshal
from collections.abc import Iterator, Sequence
from itertools import compress, count, repeat
from operator import is_
from typing import Any

import xxhash

from nb_ddp.state import kinds
from nb_ddp.state.kinds import chunks
from nb_ddp.state.kinds.chunks import BUILT_IN, ROWS, Chunk, Chunked

MANY = 128
"""If an object holds fewer containers than this, each gets its own node instead of a row."""
_DEEPEST = 8

_Layer = tuple[type, list[int], list[Any], Sequence[int]]
"""Containers of one class and depth: the class, sizes, parts, and the nested ones' indices."""


class _NotPlain(Exception):
    pass


def fold(new: list[Any], classifier: kinds.Classifier, is_plain: bool) -> Iterator[Chunk]:
    """Groups new containers into chunks.

    A chunk's rows travel together, so none may refer to something big, or that cannot travel.
    `is_plain` says that this has been checked already.
    """
    for cls, rows in _by_class(new).items():
        if len(rows) >= MANY // 8 and (kind := _kind_for(cls, rows, classifier)):
            chunk = Chunk(kind, cls, rows)
            try:
                if not is_plain or isinstance(kind, chunks.Tuples):
                    (_, sizes, parts, inner), *_ = _layers(kind, cls, rows, classifier)
                    if not inner and cls in BUILT_IN:
                        chunk.flat = chunks.as_parts(cls, sizes, parts)
            except _NotPlain:
                continue
            yield chunk


def plain_digest(obj: Any, classifier: kinds.Classifier) -> bytes | None:
    """Hashes a long list, tuple or dict that holds only plain data, or else returns None."""
    if type(obj) not in (list, tuple, dict) or len(obj) < MANY:
        return None
    if type(obj) is dict:  # the order of the keys must not affect the hash
        keys = sorted(obj) if set(map(type, obj)) in ({str}, {int}) else list(obj)
        obj = [*keys, *map(obj.__getitem__, keys)]
    digest = xxhash.xxh3_128()
    try:
        for start in range(0, len(obj), ROWS):
            piece = list(obj[start : start + ROWS])
            for cls, sizes, parts, inner in _layers(BUILT_IN[list], list, [piece], classifier, 1):
                if cls is set:  # a set's order must not affect the hash
                    return None
                if inner:
                    ids = list(map(id, map(parts.__getitem__, inner)))
                    numbers = dict(zip(ids, count()))
                    for index, key in zip(inner, ids, strict=True):
                        parts[index] = numbers[key]
                try:
                    digest.update(marshal.dumps((cls.__name__, sizes, parts, list(inner)), 2))
                except ValueError:  # such as a date
                    digest.update(ascii((cls.__name__, sizes, parts, list(inner))).encode())
    except (_NotPlain, ValueError):
        return None
    return digest.digest()


def _by_class(objects: list[Any]) -> dict[type, list[Any]]:
    types = list(map(type, objects))
    if len(classes := dict.fromkeys(types)) == 1:
        return {types[0]: objects}
    return {cls: list(compress(objects, map(is_, types, repeat(cls)))) for cls in classes}


def _kind_for(cls: type, rows: list[Any], classifier: kinds.Classifier) -> Chunked | None:
    if cls in BUILT_IN:
        return BUILT_IN[cls]
    if issubclass(cls, tuple):
        is_named = hasattr(cls, "_fields") and not cls.__dictoffset__
        return BUILT_IN[tuple] if is_named and kinds.pickles_as_usual(cls) else None
    # Check every instance of a library's class, since one may be a global of its module.
    asked = rows[:1] if cls.__module__ == "__main__" else rows
    try:
        usual = kinds.REDUCED if kinds.has_plain_slots(cls) else kinds.INSTANCE
        is_plain = all(classifier.kind_of(each) is usual for each in asked)
    except Exception:  # the scan reports the error
        return None
    return chunks.kind_for(cls) if is_plain else None


def _layers(
    kind: Chunked, cls: type, rows: list[Any], classifier: kinds.Classifier, rows_at: int = 0
) -> Iterator[_Layer]:
    """Yields the rows' content one depth at a time, and raises `_NotPlain` if it is not plain.

    Deeper than `rows_at`, only built-in containers and enum members count as plain. The caller may
    modify the layers.
    """
    level = [(kind, cls, rows)]
    for depth in range(_DEEPEST):
        below: list[Any] = []
        for kind, cls, rows in level:
            sizes, flat = kind.flatten(rows, cls)
            parts = list(flat)
            inner = classifier.mutable_indices(parts)
            held = list(map(parts.__getitem__, inner))
            # A chunk's tuples are all created at once, so none of them may hold another tuple.
            if depth == rows_at and issubclass(cls, tuple) and tuple in set(map(type, held)):
                raise _NotPlain
            below += held
            yield cls, list(sizes), parts, inner
        if not below:
            return
        level = []
        for cls, rows in _by_class(
            list(dict(zip(map(id, below), below, strict=True)).values())
        ).items():
            if issubclass(cls, enum.Enum):
                yield cls, [], [member._name_ or member._value_ for member in rows], ()
                continue
            found = _kind_for(cls, rows, classifier) if depth < rows_at else BUILT_IN.get(cls)
            if found is None:
                raise _NotPlain
            level.append((found, cls, rows))
    raise _NotPlain
