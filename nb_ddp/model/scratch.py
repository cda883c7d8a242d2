"""Finds a cell's temporary variables, which are not results: loop variables and clock readings."""

import ast
from collections.abc import Iterator

_SCOPES = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef, ast.Lambda)
_LOOPS = (ast.For, ast.AsyncFor, ast.While)
_CLOCKS = {"time", "perf_counter", "monotonic", "process_time", "now", "default_timer"}


def of(tree: ast.AST) -> frozenset[str]:
    scratch: set[str] = set()
    kept: set[str] = set()
    for node, is_in_batch_loop in _walk(tree, False):
        match node:
            case ast.For(target) | ast.AsyncFor(target):
                scratch |= _stored(target)
            case ast.AugAssign(ast.Name(name), _, value):
                is_part_of_step = is_in_batch_loop and name in scratch
                (scratch if is_part_of_step or calls(value) & _CLOCKS else kept).add(name)
        for target, value in _assignments(node):
            is_scratch = is_in_batch_loop or calls(value) & _CLOCKS
            (scratch if is_scratch else kept).update(_stored(target))
    return frozenset(scratch - kept)


def _assignments(node: ast.AST) -> list[tuple[ast.expr, ast.expr]]:
    match node:
        case ast.Assign([ast.Tuple(targets)], ast.Tuple(values)) if len(targets) == len(values):
            return list(zip(targets, values, strict=True))
        case ast.Assign(targets, value):
            return [(each, value) for each in targets]
        case ast.AnnAssign(target, _, ast.expr() as value) | ast.NamedExpr(target, value):
            return [(target, value)]
    return []


def _walk(node: ast.AST, is_in_batch_loop: bool) -> Iterator[tuple[ast.AST, bool]]:
    yield node, is_in_batch_loop
    if isinstance(node, _LOOPS):
        is_in_batch_loop = _is_over_batches(node)
    for child in () if isinstance(node, _SCOPES) else ast.iter_child_nodes(node):
        yield from _walk(child, is_in_batch_loop)


def _is_over_batches(loop: ast.For | ast.AsyncFor | ast.While) -> bool:
    """Tells loops over batches from loops over epochs, whose variables (accuracy) are results."""
    own = [each for each in loop.body if not isinstance(each, _LOOPS)]
    if any("backward" in calls(each) for each in own):
        return True
    return not isinstance(loop, ast.While) and not calls(loop.iter) & {"range", "trange"}


def calls(tree: ast.AST) -> set[str]:
    functions = [node.func for node in ast.walk(tree) if isinstance(node, ast.Call)]
    return {getattr(each, "attr", None) or getattr(each, "id", "") for each in functions}


def _stored(tree: ast.AST) -> set[str]:
    names = [node for node in ast.walk(tree) if isinstance(node, ast.Name)]
    return {each.id for each in names if isinstance(each.ctx, ast.Store)}
