"""Infers from the stack what a random draw is for. If that is unclear, all ranks draw the same."""

import functools
import os
import re
from collections.abc import Iterator
from inspect import CO_GENERATOR
from types import CodeType, FrameType
from typing import Literal

import torch

from nb_ddp.base.sources import is_users_file
from nb_ddp.rank.randomness import sites

Purpose = str
"""`shared`, `own`, or the place in the code of a random decision, such as whether to skip a layer.

Decisions are the same on all ranks too. Some ranks may make more of them than others, so each place
has its own stream.
"""
Kind = Literal["order", "sample", "one", "many"]
"""A permutation, a draw from given probabilities, one number, or any other."""
_Role = Literal["data", "stream", "set-up", "model", "sampling", "without gradients", "user", ""]

_TORCH = os.path.dirname(torch.__file__) + os.sep
_SETS_UP = re.compile(
    r"__(post_)?init__|from_pretrained|reset_\w*parameters|_next_index"
    r"|\w*(init\w*(weight|param)|(weight|param)\w*init)\w*"
)
_MODEL_CALLS = {"_call_impl", "forward", "generate", "training_step", "validation_step"}
_ROLES_IN_TORCH: dict[str, _Role] = {
    "nn/init.py": "set-up",
    "utils/data/sampler.py": "set-up",
    "optim/optimizer.py": "set-up",  # noise in an update must leave the replicas equal
    "utils/checkpoint.py": "model",
    "distributions/": "sampling",
    "utils/_contextlib.py": "without gradients",
}


@functools.lru_cache(maxsize=8192)
def _role(file: str, name: str) -> _Role:
    inside_torch = file.removeprefix(_TORCH)
    if name in ("__getitem__", "__getitems__") or inside_torch == "utils/data/_utils/fetch.py":
        return "stream" if name == "_IterableDatasetFetcher.fetch" else "data"
    for place, role in _ROLES_IN_TORCH.items():
        if inside_torch.startswith(place):
            return role
    if _SETS_UP.fullmatch(name):
        return "set-up"
    return "model" if name in _MODEL_CALLS else "user" if is_users_file(file) else ""


def _roles(frame: FrameType | None) -> Iterator[tuple[FrameType, _Role]]:
    while frame is not None:
        code = frame.f_code
        name = code.co_qualname if code.co_name == "fetch" else code.co_name
        if role := _role(code.co_filename, name):
            yield frame, role
        frame = None if code.co_name == "<module>" else frame.f_back


class Purposes:
    """An instance serves one cell, since its findings depend on what the cell's names refer to."""

    def __init__(self) -> None:
        self._uses: dict[tuple[str, CodeType, int], sites.Use] = {}
        self._comparisons: dict[tuple[str, CodeType, int], bool] = {}

    def of(self, frame: FrameType, kind: Kind) -> Purpose:
        frames = list(_roles(frame))
        roles = [role for _, role in frames]
        if "data" in roles or "stream" in roles:
            # An iterable data set may shuffle, and then take its rank's part.
            return "shared" if kind == "order" and "data" not in roles else "own"
        if not self._is_for_work(frames, kind):
            return "shared"
        is_decision = kind == "one" and self._is_compared(frame)
        return f"{frame.f_code.co_qualname} {frame.f_lasti}" if is_decision else "own"

    def _is_for_work(self, frames: list[tuple[FrameType, _Role]], kind: Kind) -> bool:
        is_sampling, inner = kind == "sample", None
        for frame, role in frames:
            if role in ("set-up", "model"):
                return role == "model"
            if role == "user":
                if (
                    kind == "order"
                    and inner is None
                    and not sites.is_cut_short(sites.around(frame))
                ):
                    return any(it == "model" for _, it in frames)
                if use := self._use(frame, inner):
                    return use == "work" or is_sampling
                inner = frame
            elif kind != "order":
                # With gradients off, a library's draw counts as sampling, as in a pipeline. A draw
                # in the user's own function does not, since that function may be initializing
                # weights.
                is_inference = not (inner or torch.is_grad_enabled())
                is_sampling |= role == "sampling" or is_inference
        return is_sampling

    def _use(self, frame: FrameType, inner: FrameType | None) -> sites.Use:
        if (key := _place(frame)) not in self._uses:
            is_from_generator = bool(inner and inner.f_code.co_flags & CO_GENERATOR)
            self._uses[key] = sites.use_of(frame, is_from_generator)
        return self._uses[key]

    def _is_compared(self, frame: FrameType) -> bool:
        if (key := _place(frame)) not in self._comparisons:
            self._comparisons[key] = sites.is_compared(sites.around(frame))
        return self._comparisons[key]


def _place(frame: FrameType) -> tuple[str, CodeType, int]:
    return frame.f_code.co_filename, frame.f_code, frame.f_lasti
