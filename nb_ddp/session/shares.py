"""Tells the user which results the kernel has only rank 0's part of."""

import contextlib
import math
import os
import sys
import types
from collections.abc import Callable, Iterator
from typing import Any

from nb_ddp.base import text
from nb_ddp.compat import training
from nb_ddp.errors import StateError
from nb_ddp.model.report import DifferenceRules
from nb_ddp.session.merging import Conflict, Merger

_MOST_FETCHED = 256 << 20
"""The most bytes that are fetched from all ranks together to see whether a value can be merged."""
_MOST_ITEMS = 20_000
_MOST_TRIED = 8


def merge(name: str, versions: list[Any]) -> Any:
    try:
        return Merger().merge(dict(enumerate(versions)), name) if versions[1:] else versions[0]
    except Conflict as conflict:
        raise StateError(
            f"the ranks have not filled separate parts of `{name}`: {conflict}. "
            f'`nb_ddp.gather("{name}")` gives every rank\'s.'
        ) from None


def describe(
    rules: DifferenceRules,
    differing: dict[str, Any],
    ranks: int,
    size: int,
    fetch: Callable[[str], list[Any]],
) -> list[str]:
    """Returns footer lines. `differing` has rank 0's values, and `size` is its results' bytes."""
    results = {
        name: value
        for name, value in sorted(differing.items())
        if rules.is_wanted and not (name.startswith("_") or name in rules.scratch)
        if not (is_machinery(value) or (rules.skips_weights and training.holds_weights(value)))
    }
    small = [n for n, it in results.items() if _size(it, size) * ranks <= _MOST_FETCHED]
    in_parts = [name for name in small[:_MOST_TRIED] if _is_in_parts(name, fetch)]
    lines = []
    if in_parts:
        lines.append(
            f"each rank filled its own part of {text.listing(in_parts)}, and the kernel has "
            f'rank 0\'s: `{in_parts[0]} = nb_ddp.merge("{in_parts[0]}")` joins them'
        )
    if rest := [name for name in results if name not in in_parts]:
        lines.append(
            f"{text.listing((f'`{name}`' for name in rest), 5)} differ{'s' * (len(rest) == 1)} "
            "between ranks, and the kernel has rank 0's: "
            f'`nb_ddp.gather("{rest[0]}")` gives all'
        )
    return lines


def _size(value: Any, at_most: int) -> float:
    """Estimates the value's size in bytes. It is infinite for a value that is not worth merging."""
    if isinstance(value, dict | list):
        return at_most if len(value) <= _MOST_ITEMS else math.inf
    is_array = type(value).__module__.partition(".")[0] in ("torch", "numpy", "pandas")
    shape = getattr(value, "shape", ()) if is_array else ()
    return 8 * math.prod(shape) if shape else math.inf


def _is_in_parts(name: str, fetch: Callable[[str], list[Any]]) -> bool:
    merger = Merger()
    with contextlib.suppress(Exception):  # comparing runs the user's code, and this is only advice
        merger.merge(dict(enumerate(fetch(name))), name)
        return len(merger.writers) > 1
    return False


def is_machinery(value: Any) -> bool:
    """Whether each rank is meant to have its own such value, so nobody takes it for a result."""
    kinds: tuple[Any, ...] = (str, bytes, os.PathLike, type, types.FunctionType, Iterator)
    if torch := sys.modules.get("torch"):
        data, optim = torch.utils.data, torch.optim
        kinds += (data.DataLoader, data.Sampler, optim.Optimizer, optim.lr_scheduler.LRScheduler)
        kinds += (torch.Generator, torch.device)
    if type(value) in (dict, list, tuple) and 0 < len(value) <= _MOST_TRIED:
        held = value.values() if type(value) is dict else value
        return all(isinstance(each, kinds[2:]) for each in held)
    return isinstance(value, kinds)
