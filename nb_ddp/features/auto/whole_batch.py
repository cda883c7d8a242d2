"""The functions that cover the whole batch even in a split call: BatchNorm, and torch's losses.

They are patched only during calls that use them, since TorchScript cannot compile a patch.
"""

import contextlib
import functools
import inspect
import sys
from collections.abc import Iterator
from typing import Any

import torch

from nb_ddp.compat import patches
from nb_ddp.compat.internals import autograd
from nb_ddp.features.auto import batch_norm, joining
from nb_ddp.features.auto.operators import MIXES, Recorder
from nb_ddp.features.auto.ranks import ranks
from nb_ddp.features.auto.refusal import Objection
from nb_ddp.rank import stacks

_OVER_TARGETS = ("cross_entropy", "nll_loss")
_recorder: Recorder | None = None
"""Set during a trial, which communicates nothing."""


def _normalize(plain: Any, given: dict[str, Any]) -> Any:
    values, weight, bias = given["input"], given["weight"], given["bias"]
    running = given["running_mean"], given["running_var"]
    if not _recorder:
        rest = *running, given["momentum"], given["eps"]
        return batch_norm.normalize(values, weight, bias, *rest)

    def statistics() -> tuple[Any, Any]:
        dtype = next(each.dtype for each in (running[0], weight, values) if each is not None)
        variance, mean = torch.var_mean(values.float(), batch_norm.across(values), correction=0)
        return mean.to(dtype), (variance + 0.01).to(dtype)  # a few rows may have hardly any

    return plain(values, *_recorder.of_whole_batch(statistics), weight, bias)


def _reduce(plain: Any, given: dict[str, Any]) -> Any:
    losses = plain(**given | {"reduction": "none"})
    exact = torch.promote_types(losses.dtype, torch.float32)

    def sums() -> Any:
        total, target = losses.sum(dtype=exact), given["target"]
        if plain.__name__ in _OVER_TARGETS and not target.is_floating_point():
            counts = target != given["ignore_index"]
            counts = (
                counts if given["weight"] is None else given["weight"][target * counts] * counts
            )
            return torch.stack([total, counts.sum(dtype=exact)])
        return torch.stack([total, total.new_full((), losses.numel())])

    if _recorder:
        total, count = _recorder.of_whole_batch(sums).clone()
    else:
        total, count = joining.enter(joining.average(sums())) * ranks.count
    return (total / count if given["reduction"] == "mean" else total.clone()).to(losses.dtype)


def _require_a_module_in_any_checkpoint() -> None:
    """When a checkpoint is run again, only a module's call shows that it works on own rows."""
    for frame in stacks.outward(sys._getframe()):
        if frame.f_code.co_filename == torch.nn.modules.module.__file__:
            return
        if frame.f_code.co_filename.endswith("torch/utils/checkpoint.py"):
            raise Objection("combines the batch's rows inside a checkpoint")


def _patch(plain: Any) -> Any:
    parameters = inspect.signature(plain).parameters
    defaults = {name: it.default for name, it in parameters.items() if it.default is not it.empty}

    @functools.wraps(plain)
    def patched(*args: Any, **kwargs: Any) -> Any:
        given = defaults | dict(zip(parameters, args, strict=False)) | kwargs
        is_old_style = given.get("size_average") is not None or given.get("reduce") is not None
        is_weighted = plain.__name__ in ("mse_loss", "l1_loss", "huber_loss")
        is_reduced = given.get("reduction") in ("mean", "sum") and not is_old_style
        is_reduced &= not (is_weighted and given.get("weight") is not None)
        if not (
            (is_reduced or given.get("training")) and ranks.is_apart and ranks.is_cells_thread()
        ):
            return plain(*args, **kwargs)
        if _recorder and not _recorder.has_rows(given["input"]):
            # As on standardized weights. Counting every rank's copy changes no mean or variance.
            if given.get("reduction") != "sum" and given.get("running_mean") is None:
                return plain(*args, **kwargs)
            raise _recorder.object(MIXES)
        if _recorder:
            _require_a_module_in_any_checkpoint()
        return (_reduce if is_reduced else _normalize)(plain, given)

    return autograd.uncompiled(patched)


@functools.cache
def _patches() -> dict[str, Any]:
    return {name: _patch(getattr(*it)) for it in patches.WHOLE_BATCH.targets() for name in it[1:]}


@contextlib.contextmanager
def for_a_cell() -> Iterator[None]:
    """An interrupt may come just as a patch is being taken off."""
    autograd.fix_compilers_rules()  # torch forgets them whenever a group is made
    table = vars(torch.nn.functional)
    before = {name: table[name] for name in _patches()}
    try:
        yield
    finally:
        table.update(before)


def current(function: Any) -> Any:
    """The patch, if this is a function that has one."""
    patched = _patches().get(getattr(function, "__name__", ""))
    return patched if patched and function.__module__ == "torch.nn.functional" else function


@contextlib.contextmanager
def patched(recorder: Recorder | None = None) -> Iterator[None]:
    global _recorder
    table, ours = vars(torch.nn.functional), _patches()
    before, _recorder = {name: table[name] for name in ours}, recorder
    try:
        table.update(ours)
        yield
    finally:
        table.update(before)
        _recorder = None
