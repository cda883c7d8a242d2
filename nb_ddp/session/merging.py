"""Merges the ranks' values of a variable into one, when each rank has filled its own part."""

import copy
import sys
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from nb_ddp.state import content_digests

_BLANKS = (None, -1, 0, "", float("inf"), float("-inf"))
_ANY_BLANK_FROM = 8
"""An unusual value, such as -999, counts as unfilled only if at least this many elements differ."""


class Conflict(Exception):
    """Two ranks have different values in one place."""


@dataclass
class Merger:
    writers: set[int] = field(default_factory=set)
    """The ranks that contributed something that another rank lacked."""

    def merge(self, versions: dict[int, Any], place: str) -> Any:
        first = next(iter(versions.values()))
        if len({type(each) for each in versions.values()}) == 1:
            if isinstance(first, dict):
                return self._merge_keys(versions, place)
            if isinstance(first, list) and len(set(map(len, versions.values()))) == 1:
                keyed = {rank: dict(enumerate(each)) for rank, each in versions.items()}
                return list(self._merge_keys(keyed, place).values())
            if hasattr(type(first), "iloc"):
                return self._merge_frames(versions, place)
            if getattr(first, "ndim", 0):
                return self._merge_arrays(versions, place)
        filled = {rank: each for rank, each in versions.items() if not _is_blank(each)}
        if not _are_equal(list(filled.values())):
            raise Conflict(f"they have different values of `{place}`")
        self.writers.update(filled if len(filled) == 1 < len(versions) else ())
        return next(iter(filled.values()), first)

    def _merge_keys(self, versions: dict[int, Any], place: str) -> Any:
        merged = copy.copy(next(iter(versions.values())))
        for key in dict.fromkeys(key for each in versions.values() for key in each):
            found = {rank: each[key] for rank, each in versions.items() if key in each}
            if len(found) == 1 < len(versions):
                self.writers.update(found)
                (merged[key],) = found.values()
            else:
                merged[key] = self.merge(found, f"{place}[{key!r}]")
        return merged

    def _merge_frames(self, versions: dict[int, Any], place: str) -> Any:
        pandas, first = sys.modules["pandas"], next(iter(versions.values()))
        if not all(each.index.equals(first.index) for each in versions.values()):
            if not all(each.index.is_unique for each in versions.values()):
                raise Conflict(f"the rows of `{place}` differ, and their labels are not unique")
            rows = pandas.concat(versions.values()).index.unique()
            versions = {rank: each.reindex(rows) for rank, each in versions.items()}
            first = next(iter(versions.values()))
        if first.ndim == 2:
            return self._merge_keys(versions, place)
        if all(each.equals(first) for each in versions.values()):
            return first
        arrays = {r: it.to_numpy(object, na_value=None) for r, it in versions.items()}
        merged = pandas.Series(self._merge_arrays(arrays, place), first.index, name=first.name)
        is_one_kind = len({each.dtype for each in versions.values()}) == 1
        return merged.astype(first.dtype) if is_one_kind else merged.infer_objects()

    def _merge_arrays(self, versions: dict[int, Any], place: str) -> Any:
        """Uses only the operators that tensors and NumPy arrays have in common."""
        first, *others = versions.values()
        if any(each.shape != first.shape for each in others):
            raise Conflict(f"`{place}` has different shapes")
        differs = _count(~_equal(each, first) for each in others) > 0
        if not differs.any():
            return first
        candidates = [each[differs][:1].tolist()[0] for each in versions.values()]
        for blank in sorted(candidates, key=_unlikeliness):
            filled = {rank: differs & ~_equal(each, blank) for rank, each in versions.items()}
            is_usual = _unlikeliness(blank) < len(_BLANKS) or differs.sum() >= _ANY_BLANK_FROM
            if is_usual and (_count(filled.values()) <= 1).all():
                # Binary labels would pass the tests above, even if every rank wrote all of them.
                if len(set(first[~differs][:1000].tolist()) - {blank}) == 1 and _is_binary(first):
                    break
                merged = copy.deepcopy(first.detach() if hasattr(first, "detach") else first)
                for rank, where in filled.items():
                    merged[where] = versions[rank][where]
                    self.writers.update([rank] if where.any() else [])
                return merged
        raise Conflict(f"they have different values in the same places of `{place}`")


def _are_equal(values: list[Any]) -> bool:
    if all(isinstance(each, str | int | float) for each in values):
        return len(set(values)) <= 1
    return len(set(content_digests({str(i): it for i, it in enumerate(values)}).values())) <= 1


def _count(masks: Iterable[Any]) -> Any:
    return sum(each * 1 for each in masks)


def _equal(values: Any, other: Any) -> Any:
    """Compares element by element, with NaN equal to NaN."""
    return (values == other) | ((values != values) & (other != other))


def _is_binary(values: Any) -> bool:
    return len(set(values.reshape(-1)[:1000].tolist())) <= 2


def _is_blank(value: Any) -> bool:
    return value is None or (isinstance(value, float) and value != value)


def _unlikeliness(blank: Any) -> int:
    return 0 if _is_blank(blank) else [*_BLANKS, blank].index(blank)
