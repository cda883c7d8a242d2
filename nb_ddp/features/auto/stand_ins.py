"""Patches that last for one cell, and that also reach the notebook's own names for a function."""

import contextlib
import functools
import sys
from collections.abc import Callable
from types import FrameType
from typing import Any

from nb_ddp.compat.patching import Patch, StandIn, when_imported


def caller() -> FrameType:
    """For a wrapper: the frame that has called the stand-in."""
    return sys._getframe(3)


class StandIns(contextlib.ExitStack):
    def __init__(self, namespace: dict[str, Any]) -> None:
        super().__init__()
        self._namespace = namespace
        self._covered: list[tuple[Any, str, StandIn]] = []

    def __exit__(self, *error: Any) -> Any:
        """Another patch may have lain on top of one when this was first closed."""
        covered, self._covered = self._covered, []
        for each in covered:
            self._undo(*each)
        return super().__exit__(*error)

    def replace(self, patch: Patch, wrapper: Callable[..., Any]) -> None:
        """`wrapper` gets the original first. A library is patched as soon as it is imported."""
        for name in patch.module.split("|"):
            self.when_imported(name, functools.partial(self._apply, patch, name, wrapper))

    def when_imported(self, module: str, apply: Callable[[], None]) -> None:
        self.enter_context(when_imported(module, apply))

    def _apply(self, patch: Patch, module: str, wrapper: Callable[..., Any]) -> None:
        patch = patch.within(sys.modules[module])
        if any(isinstance(holder, type) for holder, _ in patch.targets()):
            self.enter_context(patch.wrapped(wrapper))
            return
        for holder, name in patch.targets():
            made = StandIn(wrapper, f"{holder.__name__}:{name}", getattr(holder, name))
            self.callback(self._undo, holder, name, made)
            setattr(holder, name, made)
            self._rebind(made.original, made)

    def _undo(self, holder: Any, name: str, made: StandIn) -> None:
        made.wrapper = None
        if getattr(holder, name) is made:
            setattr(holder, name, made.original)
        else:
            self._covered.append((holder, name, made))
        self._rebind(made, made.original)

    def _rebind(self, old: Any, new: Any) -> None:
        """As after `from time import time`."""
        self._namespace.update({name: new for name, it in self._namespace.items() if it is old})


def original(function: Any) -> Any:
    """For our own call of a function that a cell has replaced."""
    return function.original if type(function) is StandIn else function
