"""Tells values that differ between the ranks from those that a GPU has only rounded otherwise.

Many of its kernels add with atomic operations, whose order varies from one run to the next.
"""

import collections
import contextlib
import itertools
import sys
from collections.abc import Callable, Iterator
from typing import Any

from nb_ddp.model.report import DifferenceRules

_MOST_LEAVES, _MOST_BYTES, _DEPTH = 100_000, 64 << 20, 5
_SLACK = {2: 1e-2}
"""By the size of a number, where it is not that of single precision. A float may come from one."""


def beyond(
    rules: DifferenceRules, differing: dict[str, Any], fetch: Callable[[str], list[Any]]
) -> dict[str, Any]:
    """Those of rank 0's values that differ by more than rounding, or are too large to compare."""
    if not rules.allows_rounding:
        return differing
    return {name: it for name, it in differing.items() if not _is_rounded(name, it, fetch)}


def _is_rounded(name: str, value: Any, fetch: Callable[[str], list[Any]]) -> bool:
    with contextlib.suppress(Exception):  # comparing runs the user's code
        own = list(itertools.islice(_leaves(value), _MOST_LEAVES))
        if len(own) < _MOST_LEAVES and sum(getattr(it, "nbytes", 0) for it in own) <= _MOST_BYTES:
            first, *others = (list(_leaves(each)) for each in fetch(name))
            pairs = [pair for each in others for pair in zip(first, each, strict=True)]
            return bool(pairs) and all(itertools.starmap(_is_close, pairs))
    return False


def _leaves(value: Any, depth: int = _DEPTH, is_a_librarys: bool = False) -> Iterator[Any]:
    """Of a library's object only the arrays count, since it may note times and draw names."""
    if isinstance(value, sys.modules["torch"].nn.Module):
        value = value.state_dict()
    elif type(value).__module__ in ("__main__", "types", "argparse"):
        value = getattr(value, "__dict__", value)
    elif hasattr(value, "__dict__") and not hasattr(type(value), "__len__"):
        yield type(value).__name__
        value, is_a_librarys = vars(value), True
    if isinstance(value, dict):
        value = list(itertools.chain(*value.items()))
    if depth and isinstance(value, list | tuple | collections.deque):
        for each in value:
            yield from _leaves(each, depth - 1, is_a_librarys)
    elif not is_a_librarys or hasattr(value, "dtype"):
        yield value


def _is_close(first: Any, other: Any) -> bool:
    if not (isinstance(first, float) or hasattr(first, "dtype")):
        return bool(first == other)
    torch = sys.modules["torch"]
    first, other = (torch.as_tensor(each, device="cpu").detach() for each in (first, other))
    if not first.is_floating_point() or first.shape != other.shape:
        return bool(torch.equal(first, other))
    slack = _SLACK.get(first.itemsize, 1e-5)
    gap = slack * float(first.nan_to_num(0, 0, 0).abs().mean())
    return bool(torch.allclose(first, other, rtol=slack, atol=gap, equal_nan=True))
