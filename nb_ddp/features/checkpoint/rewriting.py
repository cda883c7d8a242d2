"""Makes the user's training loops report where they are, for as long as one cell runs.

with LOOPS.enter(key):
    for x in LOOPS.over(LOOPS.iter(loader)):
        if LOOPS.tick(): break
        ...
LOOPS.mark(key)
"""

import ast
import re
import types
from collections.abc import Collection, Iterable

from nb_ddp.base import sources
from nb_ddp.base.rewritten import LOOPS
from nb_ddp.features.checkpoint import reach
from nb_ddp.model import names, scratch
from nb_ddp.rank.rewriting import nodes

_SOUNDS_LIKE_TRAINING = re.compile(r"train|fit|epoch|step|learn|fine_tune")
"""For a loop at the top level, which may call what the cell has yet to import."""
_OF_A_STEP = frozenset({"backward", "zero_grad", "step"})
_DEFINITIONS = ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef | ast.ImportFrom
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
    holder = nodes.ours(ast.Name(LOOPS, ast.Load()))
    if method in ("enter", "mark"):  # this may be the first call in another process
        holder = ast.Call(nodes.hook("loops"), [], [])
    return ast.Call(ast.Attribute(holder, method, ast.Load()), [*arguments], [])


class _Rewriter(ast.NodeTransformer):
    def __init__(self, training: frozenset[str], tree: ast.Module) -> None:
        self._training = training
        self._name, self._first_line = "", tree.body[0].lineno if tree.body else 0

    def generic_visit(self, node: ast.AST) -> ast.AST:
        blocks = (getattr(node, it, None) for it in ("body", "orelse"))
        marked = [(it, self._to_mark(it)) for it in blocks if isinstance(it, list)]
        super().generic_visit(node)
        for block, places in marked:
            for at in sorted(places, reverse=True):
                key = ast.Constant(f"after {self._name}:{block[at].lineno - self._first_line}")
                block.insert(at + 1, nodes.at(block[at], ast.Expr(_hook("mark", key))))
        return node

    def _to_mark(self, block: list[ast.stmt]) -> set[int]:
        """Each training loop, and each statement from the first training to the last."""
        code = {at: it for at, it in enumerate(block) if not isinstance(it, _DEFINITIONS)}
        loops = {at for at, it in code.items() if isinstance(it, ast.For | ast.While)}
        loops = {at for at in loops if self._may_train(scratch.calls(code[at]))}
        calls = (
            at for at, it in code.items() if self._may_train({*scratch.calls(it)} - _OF_A_STEP)
        )
        places = {*loops, *calls}
        return loops | {at for at in code if places and min(places) <= at < max(places)}

    def _may_train(self, called: Collection[str]) -> bool:
        sounds_so = not self._name and any(map(_SOUNDS_LIKE_TRAINING.search, called))
        return sounds_so or not self._training.isdisjoint(called)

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
        may_train = self._may_train(scratch.calls(node))
        self.generic_visit(node)
        if not may_train:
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
