"""Implements `nb_ddp.peek`."""

import ast
import contextlib
from collections.abc import Callable
from typing import Any

from nb_ddp.base.channel import Delivery
from nb_ddp.errors import StateError, without_frames
from nb_ddp.keeper.connection import Gone
from nb_ddp.model import names
from nb_ddp.pool import copying
from nb_ddp.session.background import Background
from nb_ddp.session.pools import Pools
from nb_ddp.state import unpack_standalone


def require_path(expression: object) -> None:
    with contextlib.suppress(SyntaxError, ValueError):
        node = ast.parse(expression, mode="eval").body if isinstance(expression, str) else None
        while isinstance(node, ast.Attribute | ast.Subscript):
            if isinstance(node, ast.Subscript):
                ast.literal_eval(node.slice)
            node = node.value
        if isinstance(node, ast.Name):
            return
    raise TypeError('nb_ddp.peek takes a name, as in peek("model") or peek("trainer.model")')


def peek(expression: str, pools: Pools, run: Background | None, say: Callable[[str], None]) -> Any:
    namespace = pools.namespace
    try:
        with contextlib.suppress(Gone):
            if run:
                return _rebuild(run.peek(expression, frozenset(namespace), say), namespace, run)
        if run:
            run.has_ended.wait()
            if (stored := run.stored(namespace)) is not None:
                if names.root(expression) not in stored:
                    raise StateError(f"the run has left no `{names.root(expression)}`.")
                return eval(expression, stored)
        pool = pools.require()
        if not pool.is_ready:
            raise StateError("the ranks have run no cell yet.")
        reply = copying.peek(pool, expression, frozenset(namespace), lambda: True, lambda: True)
        assert reply
        return _rebuild(reply, namespace, run)
    except StateError as error:
        reason = str(error).replace(names.PEEKED, expression)
        raise StateError(f"cannot peek at `{expression}`: {reason}") from None
    except KeyboardInterrupt:
        raise without_frames(KeyboardInterrupt("only the peek was stopped.")) from None


def _rebuild(reply: Delivery, namespace: dict[str, Any], run: Background | None) -> Any:
    before, outdated = set(namespace), run.redefined if run else ()
    with contextlib.closing(reply):
        values, refused = unpack_standalone(reply.message, namespace, reply.descriptors, outdated)
    if run:
        run.kernel_edits.accept(namespace.keys() - before)
    if names.PEEKED not in values:
        raise StateError(f"{(reply.message.left | refused)[names.PEEKED]}.")
    return values[names.PEEKED]
