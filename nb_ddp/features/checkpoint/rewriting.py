"""Makes the user's training loops report where they are, for as long as one cell runs.

with HOOK.enter(key):
    for x in HOOK.over(HOOK.iter(loader)):
        if HOOK.tick(): break
        ...
"""

import ast
import re
import types
from collections.abc import Iterable

from nb_ddp.base import sources
from nb_ddp.features.checkpoint import reach
from nb_ddp.model import names, scratch
from nb_ddp.rank.rewriting import nodes

HOOK = "__nb_ddp_loops__"
_SOUNDS_LIKE_TRAINING = re.compile(r"train|fit|epoch|step|learn|fine_tune")
"""For a loop at the top level, which may call what the cell has yet to import."""
_OWN_SCOPES = (ast.Lambda, ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)


class TrainingLoops:
    training = frozenset[str]()
    """The names of the functions that train."""

    def learn(self, uses: Iterable[tuple[str, Iterable[str]]]) -> None:
        self.training = reach.training_names(uses)

    def applies_to(self, code: types.CodeType) -> bool:
        return not self.training.isdisjoint(names.usage(code).words)

    def change(self, tree: ast.Module) -> None:
        _Rewriter(self.training, tree).visit(tree)


def _hook(method: str, *arguments: ast.expr) -> ast.Call:
    holder = nodes.ours(ast.Name(HOOK, ast.Load()))
    return ast.Call(ast.Attribute(holder, method, ast.Load()), [*arguments], [])


class _Rewriter(ast.NodeTransformer):
    def __init__(self, training: frozenset[str], tree: ast.Module) -> None:
        self._training = training
        self._name, self._first_line = "", tree.body[0].lineno if tree.body else 0

    def visit_FunctionDef(self, node: ast.FunctionDef) -> ast.AST:
        is_generator = any(isinstance(it, ast.Yield | ast.YieldFrom) for it in ast.walk(node))
        if is_generator or nodes.is_compiled(node):
            return node
        outer = self._name, self._first_line
        self._name, self._first_line = node.name, node.lineno
        self.generic_visit(node)
        self._name, self._first_line = outer
        return node

    def visit_AsyncFunctionDef(self, node: ast.AsyncFunctionDef) -> ast.AST:
        return node

    def _loop(self, node: ast.For | ast.While) -> ast.AST:
        called = scratch.calls(node)
        may_train = not self._name and any(map(_SOUNDS_LIKE_TRAINING.search, called))
        self.generic_visit(node)
        if not may_train and self._training.isdisjoint(called):
            return node
        node.body.insert(0, nodes.at(node, ast.If(_hook("tick"), [ast.Break()], [])))
        if isinstance(node, ast.While):
            either = ast.BoolOp(ast.Or(), [_hook("is_resuming"), node.test])
            node.test = ast.copy_location(either, node.test)
        else:
            _note_bounds(node.iter)
            node.iter = ast.copy_location(_hook("over", _hook("iter", node.iter)), node)
        key = ast.Constant(f"{self._name}:{node.lineno - self._first_line}")
        return nodes.at(node, ast.With([ast.withitem(_hook("enter", key))], [node]))  # type: ignore[no-any-return]

    visit_For = visit_While = _loop


def _note_bounds(node: ast.AST) -> None:
    """In `range(step, total)`, the loop itself may have changed `step` by the checkpoint."""
    for child in () if isinstance(node, _OWN_SCOPES) else ast.iter_child_nodes(node):
        _note_bounds(child)
    if isinstance(node, ast.Call) and getattr(node.func, "id", "") in ("range", "trange"):
        node.args = [ast.Starred(_hook("bounds", *node.args), ast.Load())]


def holds_results_in_passing(frame: types.FrameType, training: frozenset[str]) -> bool:
    """Whether the frame's statement may hold an earlier training's result, in no variable."""
    for node in sources.nodes_around(frame.f_code, frame.f_lasti):
        if isinstance(node, _OWN_SCOPES[1:]):
            return True
        if isinstance(node, ast.stmt):
            inner = () if hasattr(node, "body") else ast.walk(node)
            calls = (it.func for it in inner if isinstance(it, ast.Call))
            own = [getattr(each, "attr", None) or getattr(each, "id", "") for each in calls]
            return sum(each in training for each in own) > 1
    return False
