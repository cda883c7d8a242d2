"""Pauses training between two steps, for a look at its variables.

    Pause(None)    the rank will pause after its next step, and says which that is
    Pause(steps)   after that step instead: no rank has passed it
    Resume

Only rank 0 pauses, unless the value is sharded.
"""

import ast
import contextlib
from collections import ChainMap
from collections.abc import Callable
from types import FrameType
from typing import Any

from nb_ddp.base.sources import is_users_file
from nb_ddp.compat import wrappers
from nb_ddp.model import names, protocol
from nb_ddp.rank import stacks


class Pause:
    def __init__(
        self,
        namespace: dict[str, Any],
        serve_briefly: Callable[[], None],
        tell: Callable[[protocol.Message, protocol.Message], None],
    ) -> None:
        """`serve_briefly` serves one request from the kernel, if one arrives soon."""
        self._namespace, self._serve_briefly, self._tell = namespace, serve_briefly, tell
        self.order: protocol.Pause | None = None
        self._frame: FrameType | None = None

    def is_due(self, steps: int) -> bool:
        order = self.order
        return bool(order and order.steps is not None and steps >= order.steps)

    def stay(self, frame: FrameType, steps: int) -> None:
        told, self._frame = None, frame
        try:
            while (order := self.order) and self.is_due(steps):
                if order is not told and order.steps:
                    self._tell(told := order, protocol.Paused())
                self._serve_briefly()
        finally:
            self._frame = None
            self.look_at(None)

    def look_at(self, expression: str | None) -> None:
        """Binds the expression's value to a hidden variable, by which every rank finds its shards.

        The expression may use the local variables of the user's functions on the stack.
        """
        self._namespace.pop(names.PEEKED, None)
        if expression is not None:
            frames = (it for it in stacks.outward(self._frame) if _is_users_function(it))
            scope = ChainMap(*map(stacks.variables, frames), self._namespace)
            self._namespace[names.PEEKED] = _find(ast.parse(expression, mode="eval").body, scope)


def _is_users_function(frame: FrameType) -> bool:
    return is_users_file(frame.f_code.co_filename) and frame.f_code.co_name != "<module>"


def _find(node: ast.expr, scope: ChainMap[str, Any]) -> Any:
    match node:
        case ast.Attribute(inner, name):
            holder = _find(inner, scope)
            *outer, plain = wrappers.layers(holder, wrappers.wrapper_types())
            for each in outer:
                with contextlib.suppress(AttributeError):
                    return getattr(each, name)
            return getattr(plain, name)
        case ast.Subscript(inner, key):
            holder, item = _find(inner, scope), ast.literal_eval(key)
            if isinstance(holder, dict) and item not in holder:  # a defaultdict would add it
                raise KeyError(item)
            return holder[item]
        case ast.Name(name) if name in scope:
            return scope[name]
    raise NameError(f"there is no variable `{ast.unparse(node)}`")
