"""Tells the user early which modules run whole on every rank, why, and what that costs."""

import contextlib
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch

from nb_ddp.base import text
from nb_ddp.compat import wrappers
from nb_ddp.compat.accelerators import runtime
from nb_ddp.compat.internals import autograd
from nb_ddp.features.auto import trial
from nb_ddp.features.auto.ranks import ranks

_TIMED_CALLS = range(2, 5)
"""The first call is slow for other reasons, and any one may be disturbed."""
_WORTH_SAYING, _FROM_SECONDS = 0.25, 0.002
"""For the code between a model's split layers, which has no weights of its own."""
_NOTHING = contextlib.nullcontext()


@dataclass
class _Model:
    """An outermost module that is not split as a whole."""

    calls: int = 0
    costs: list[tuple[float, float]] = field(default_factory=list)
    """For each timed call: the seconds that ran whole, and their share on one device."""
    whole: dict[str, str] = field(default_factory=dict)
    """By name: why a module in it ran whole, with its weights."""
    is_told: bool = False


class WholeParts:
    def __init__(self, device: torch.device, notify: Callable[[str], None]) -> None:
        self._device, self._notify = device, notify
        self._models: defaultdict[tuple[type, str], _Model] = defaultdict(_Model)
        self._root: Any = None
        self._seconds: dict[str, float] | None = None
        self._said: set[str] = set()
        self.first_reason = ""

    def names(self) -> list[str]:
        return list({name: None for each in self._models.values() for name in each.whole})

    def say_uncompiled(self, module: Any, why: str) -> None:
        words = f"--auto: {_name(module, module)} is split, but runs uncompiled, because {why}."
        if words not in self._said:
            self._said.add(words)
            self._notify(words)

    def timing_a_split(self) -> Any:
        return _NOTHING if self._seconds is None else self._timing(self._seconds, "split")

    def timing_a_trial(self) -> Any:
        return _NOTHING if self._seconds is None else self._timing(self._seconds, "trial")

    @contextlib.contextmanager
    def _timing(self, seconds: dict[str, float], kind: str) -> Iterator[None]:
        runtime.synchronize(torch, self._device)
        began = time.perf_counter()
        yield
        runtime.synchronize(torch, self._device)
        seconds[kind] += time.perf_counter() - began

    @contextlib.contextmanager
    def running(self, module: Any, why: str, count_splits: Callable[[], int]) -> Iterator[None]:
        """`count_splits` gives the number of calls inside this one that were split."""
        is_root = self._root is None
        if is_root and not self.first_reason:
            self.first_reason = f"{_name(module, module)} {why}"
        if why in (trial.TOO_FEW, trial.NO_WEIGHTS_YET) or autograd.is_in_backward():
            yield
            return
        if is_root:
            self._root, self._model = module, self._models[type(module), why]
            self._model.calls += 1
            self._seconds = defaultdict(float) if self._model.calls in _TIMED_CALLS else None
        model, seconds = self._model, self._seconds if is_root else None
        try:
            with _NOTHING if seconds is None else self._timing(seconds, "all"):
                yield
            if model.calls < _TIMED_CALLS.stop and not count_splits():
                model.whole[_name(module, self._root)] = why
            if seconds is not None:
                whole, split = (
                    seconds["all"] - seconds["split"],
                    seconds["split"] - seconds["trial"],
                )
                model.costs.append((whole, whole / (whole + ranks.count * split)))
                self._tell(model, _name(module, module), why)
        finally:
            if is_root:
                self._root = self._seconds = None

    def _tell(self, model: _Model, root: str, why: str) -> None:
        seconds, share = min(model.costs)
        is_costly = share >= _WORTH_SAYING and seconds >= _FROM_SECONDS
        if model.is_told or not (model.whole or (is_costly and model.calls == _TIMED_CALLS[-1])):
            return
        model.is_told = True
        if model.whole:
            (name, why), *others = model.whole.items()
            also = (
                f", as {'do' if others[1:] else 'does'} {text.count(len(others), 'other module')}"
            )
            part = f"{name} runs whole on every rank{also * bool(others)}, because it {why}."
        else:
            part = (
                f"The layers of {root} are split, but the code between them runs whole on every "
                f"rank, because it {why}."
            )
        self._notify(
            f"--auto: {part} That is about {max(share, 0.01):.0%} of the model's forward pass, "
            "which more ranks do not speed up."
        )


def _name(module: Any, root: Any) -> str:
    root = wrappers.layers(root)[-1]
    path = next((f".{name}" for name, each in root.named_modules() if each is module), ".")
    return f"`{type(root).__name__}{path.removesuffix('.')}`"
