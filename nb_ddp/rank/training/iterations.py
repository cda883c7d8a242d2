"""Calls back at the start of a training loop's next iteration."""

import sys
from collections.abc import Callable
from types import FrameType
from typing import Any

from nb_ddp.rank import stacks


class NextIteration:
    """Use this only from the main thread."""

    def __init__(self) -> None:
        self._callbacks: dict[Callable[[FrameType], None], None] = {}

    def call_at_next(self, caller: FrameType, callback: Callable[[FrameType], None]) -> None:
        """Calls `callback` when `caller`, or a frame that called it, next jumps backwards.

        The first frame to do so holds the training loop. Under a debugger, this does nothing.
        """
        if not self._callbacks:
            if sys.gettrace() is not None:
                return
            for frame in stacks.outward(caller):
                frame.f_trace = self._watch_for_jump(frame.f_lasti)
            sys.settrace(lambda *_: None)  # without it, no frame's own `f_trace` is called
        self._callbacks[callback] = None

    def _watch_for_jump(self, position: int) -> Any:
        def trace(frame: FrameType, event: str, _: object) -> Any:
            if event == "line" and frame.f_lasti < position:
                for callback in self.forget():
                    callback(frame)
            return trace

        return trace

    def forget(self) -> list[Callable[[FrameType], None]]:
        callbacks, self._callbacks = list(self._callbacks), {}
        if callbacks:
            sys.settrace(None)
        return callbacks
