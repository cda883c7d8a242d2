"""What Tab and Shift-Tab show of a rank's object."""

import ast
import contextlib
import inspect
from functools import cached_property
from typing import Any

import torch
import torch.distributed as dist

from nb_ddp.model.protocol import Describe, Described

_LONGEST = 2000
_CONTAINERS = (list, tuple, dict, torch.nn.Module)


def describe(question: Describe, namespace: dict[str, Any]) -> Described:
    try:
        value = _find(ast.parse(question.expression, mode="eval").body, namespace)
        if question.detail is None:
            return Described(type(value).__name__, dir(value))
        return Described(_text(question, value))
    except Exception:  # any of these steps may run the user's code
        return Described()


def _find(node: ast.expr, namespace: dict[str, Any]) -> Any:
    """Evaluates the expression without calling a property or loading a sample.

    Either might communicate with other ranks, or draw random numbers.
    """
    match node:
        case ast.Name(name):
            return namespace[name]
        case ast.Attribute(inner, name):
            holder = _find(inner, namespace)
            declared = inspect.getattr_static(holder, name, None)
            if not isinstance(declared, property | cached_property):
                return getattr(holder, name)
        case ast.Subscript(inner, key) if isinstance(it := _find(inner, namespace), _CONTAINERS):
            # A defaultdict would add the key.
            if not isinstance(it, dict) or ast.literal_eval(key) in it:
                return it[ast.literal_eval(key)]  # type: ignore[index]
    raise LookupError


def _text(question: Describe, value: Any) -> str:
    rows = {"On": f"rank {dist.get_rank()}", "Type": type(value).__name__}
    with contextlib.suppress(TypeError, ValueError):
        rows["Signature"] = f"{question.expression}{inspect.signature(value)}"
    if isinstance(value, torch.Tensor):
        rows["Shape"] = f"{tuple(value.shape)}, {value.dtype}, on {value.device}"
    if not (inspect.isroutine(value) or inspect.isclass(value)):
        rows["String form"] = repr(value)[:_LONGEST]
    rows["Docstring"] = inspect.getdoc(value) or "<no docstring>"
    if question.detail:
        with contextlib.suppress(TypeError, OSError):
            is_code = inspect.isroutine(value) or inspect.isclass(value)
            rows["Source"] = inspect.getsource(value if is_code else type(value))
    return "\n".join(_row(title, words) for title, words in rows.items())


def _row(title: str, words: str) -> str:
    gap = "\n" if "\n" in words else " " * (12 - len(title))
    return f"\x1b[31m{title}:\x1b[0m{gap}{words}"
