"""Finds the models and the parameters of a step. That slows it, so most steps do without."""

import threading
import warnings
from collections.abc import Mapping
from typing import Any

import torch

from nb_ddp.compat.internals.tensors import leaves as leaves_of
from nb_ddp.rank import events


class Watch:
    def __init__(self) -> None:
        self.models: dict[Any, None] = {}
        """The modules that were called from outside any other."""
        self._open: list[int] = []
        self._calls = 0
        self._thread = threading.get_ident()
        warnings.filterwarnings("ignore", r"Using `torch.compile\(module\)` when there are global")
        self.close = events.watch_modules(self._before, self._after)

    def _is_followed(self) -> bool:
        """A compiled model is seen from outside alone."""
        return not torch.compiler.is_compiling() and threading.get_ident() == self._thread

    def _before(self, module: Any, _inputs: Any) -> None:
        if self._is_followed():
            if not self._open:
                self.models[module] = None
            self._calls += 1
            self._open.append(self._calls)
            self.enter(module)

    def _after(self, module: Any, _inputs: Any, output: Any) -> None:
        if self._is_followed() and self._open:
            leaves = leaves_of(dict(output) if isinstance(output, Mapping) else output)
            tensors = [each for each in leaves if isinstance(each, torch.Tensor)]
            self.leave(module, self._open.pop(), tensors, not self._open)

    def enter(self, module: Any) -> None:
        pass

    def leave(self, module: Any, number: int, tensors: list[Any], is_outermost: bool) -> None:
        pass
