"""Joins the ranks' results of Lightning's `predict`."""

import sys
from typing import Any

_ADVICE = "So the ranks' results cannot be joined. Make the Trainer under `%%ddp --auto`."


def of_all_ranks(loaders: Any, own: list[Any]) -> list[Any]:
    """Every rank's rows in the data set's order, and in batches as on one device."""
    loaders = loaders if isinstance(loaders, list | tuple) else [loaders]
    return _joined(loaders[0], own) if len(loaders) == 1 else list(map(_joined, loaders, own))


def _joined(loader: Any, batches: list[Any]) -> list[Any]:
    indices = getattr(getattr(loader, "batch_sampler", None), "seen_batch_indices", [])
    dist = sys.modules["torch.distributed"]
    parts: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(parts, list(zip(indices, batches, strict=False)))
    if not (pairs := [pair for each in parts for pair in each]):
        raise ValueError(f"Lightning has kept no indices of this loader. {_ADVICE}")
    drawn = [index for numbers, _ in pairs for index in numbers]
    order = sorted(range(len(drawn)), key=drawn.__getitem__)
    size = getattr(loader.batch_sampler, "batch_size", None) or max(len(it) for it, _ in pairs)
    return _rebatched([each for _, each in pairs], order, size)


def _rebatched(batches: list[Any], order: list[int], size: int) -> list[Any]:
    torch, first = sys.modules["torch"], batches[0]
    if isinstance(first, dict):
        columns = [_rebatched([it[key] for it in batches], order, size) for key in first]
        return [dict(zip(first, each, strict=True)) for each in zip(*columns, strict=True)]
    if isinstance(first, tuple):
        columns = [_rebatched(list(it), order, size) for it in zip(*batches, strict=True)]
        return list(zip(*columns, strict=True))
    has_rows = isinstance(first, list) or bool(getattr(first, "shape", ()))
    if not has_rows or len(rows := [row for each in batches for row in each]) != len(order):
        raise ValueError(f"`predict_step` returns no row for each sample. {_ADVICE}")
    pieces = [[rows[it] for it in order[at : at + size]] for at in range(0, len(order), size)]
    if isinstance(first, list):
        return pieces
    return list(map((torch if torch.is_tensor(first) else sys.modules["numpy"]).stack, pieces))
