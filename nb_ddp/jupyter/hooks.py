"""Runs all our hooks around a cell, with interrupts held back.

IPython prints whatever a hook raises, even an interrupt, and then runs the cell. So a hook before
a cell that is interrupted, or raises one of our errors, has the cell replaced by that error.
"""

import ast
import contextlib
import functools
from collections.abc import Callable
from typing import Any

from nb_ddp.base import interrupts
from nb_ddp.errors import DDPError


class Hooks:
    def __init__(self, shell: Any) -> None:
        self._shell = shell
        self.before: list[Callable[[Any], None]] = []
        self.after: list[Callable[[Any], None]] = []
        shell.events.register("pre_run_cell", self._begin)
        shell.events.register("post_run_cell", self._end)

    def around(self, before: Callable[[Any], None], after: Callable[[Any], None]) -> None:
        self.before.append(before)
        self.after.append(after)

    def _begin(self, info: Any) -> None:
        try:
            with interrupts.guarded():
                for hook in self.before:
                    self._call(hook, info, self._refuse)
        except KeyboardInterrupt:
            self._refuse(interrupts.before_the_cell())

    def _end(self, result: Any) -> None:
        with contextlib.suppress(KeyboardInterrupt), interrupts.guarded():
            if self in self._shell.ast_transformers:
                self._shell.ast_transformers.remove(self)
            for hook in self.after:
                self._call(hook, result, lambda _: self._shell.showtraceback())

    def _call(
        self, hook: Callable[[Any], None], argument: Any, on_stop: Callable[[BaseException], None]
    ) -> None:
        try:
            hook(argument)
        except (DDPError, KeyboardInterrupt) as error:
            on_stop(error)
        except Exception:
            self._shell.showtraceback()

    def _refuse(self, error: BaseException) -> None:
        if self not in self._shell.ast_transformers:
            self._shell._nb_ddp_refusal = error
            self._shell.ast_transformers.append(self)

    def visit(self, tree: ast.Module) -> ast.Module:
        return ast.parse("raise vars(get_ipython()).pop('_nb_ddp_refusal')")


of = functools.cache(Hooks)
