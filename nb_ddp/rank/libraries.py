"""Starts each adapter's hooks when its library is imported, in the middle of a cell too."""

import contextlib
import functools
import sys
import traceback
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any

import wrapt

from nb_ddp.compat import adapters
from nb_ddp.compat.adapters.base import Hooks, RankInfo, mode
from nb_ddp.rank import launcher_variables


class Libraries(Hooks):
    def __init__(self, place: RankInfo) -> None:
        self._place = place
        self._active: list[Hooks] = []
        for adapter in adapters.ADAPTERS:
            for name, start in adapter.hooks.items():
                wrapt.register_post_import_hook(functools.partial(self._start, start), name)

    def _start(self, start: Callable[[Any, RankInfo], Hooks | None], module: ModuleType) -> None:
        try:
            if hooks := start(module, self._place):
                self._active.append(hooks)
                hooks.switch()
        except AttributeError as error:
            print(
                f"[ddp] nb_ddp does not know this version of {module.__name__} ({error}). It will "
                "behave as under plain torchrun, and a second run may need `--fresh`.",
                file=sys.stderr,
            )

    def begin_cell(self) -> None:
        mode.remarks.clear()
        for hooks in self._active:
            hooks.begin_cell()

    @property
    def remarks(self) -> list[str]:
        return list(mode.remarks)

    def set_mode(self, is_alone: bool, leave: Callable[[], None] = lambda: None) -> None:
        if is_alone or mode.is_alone:
            launcher_variables.read_again()
        mode.is_alone, mode.leave = is_alone, leave
        for hooks in self._active:
            hooks.switch()
        for hooks in self._active:
            hooks.follow_mode()

    @contextlib.contextmanager
    def with_the_group(self) -> Iterator[None]:
        self.set_mode(is_alone=False)
        yield

    def end_cell(self, failed: bool) -> None:
        for hooks in self._active:
            try:
                hooks.end_cell(failed)
            except Exception:  # the cell's results must still come back
                traceback.print_exc()

    def repair(self) -> None:
        for hooks in self._active:
            hooks.repair()
