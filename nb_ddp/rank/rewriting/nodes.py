"""Makes the syntax that rewritten code gains."""

import ast
import re
from typing import Any

from nb_ddp.base import rewritten


def hook(name: str) -> ast.expr:
    """It imports the function, since the user may send the code to another process."""
    module = rewritten.__name__
    found: ast.expr = ast.Call(ast.Name("__import__", ast.Load()), [ast.Constant(module)], [])
    for each in *module.split(".")[1:], name:
        found = ast.Attribute(found, each, ast.Load())
    return ours(found)  # type: ignore[no-any-return]


def ours(node: Any) -> Any:
    node.is_ours = True
    return node


def has_ours(node: ast.AST) -> bool:
    return any(hasattr(each, "is_ours") for each in ast.walk(node))


def at(place: Any, node: Any) -> Any:
    """Puts the node on the first line of `place`."""
    node.lineno = node.end_lineno = place.lineno
    node.col_offset = node.end_col_offset = place.col_offset
    return node


def is_compiled(function: ast.FunctionDef) -> bool:
    return bool(re.search("compile|jit", "".join(map(ast.dump, function.decorator_list))))
