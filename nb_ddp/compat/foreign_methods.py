"""Finds the methods that another library has put on Hugging Face's models and Trainer.

unsloth and Liger do that as they load a model, so importing them on a rank does not repeat it.
"""

import inspect
import sys
import types
from collections.abc import Iterator
from typing import Any

_HOMES = ("transformers.models.", "peft.")
_known: dict[type, tuple[Any, list[str]]] = {}
"""For each class: its main method when it was last looked at, and its foreign methods then."""
in_kernel: set[tuple[str, str]] | None = None
"""In a rank: the module and the name of each class of which the kernel has sent a method."""


def unknown_to_the_kernel(cls: type) -> str:
    """In a rank: the library that has changed this class, if it has not done so in the kernel."""
    if in_kernel is None or not _is_a_models(cls):
        return ""
    is_own = any(_of(cls, "forward")) and (cls.__module__, cls.__name__) not in in_kernel
    return _home(vars(cls)["forward"]) if is_own else ""


def found() -> Iterator[tuple[type, str]]:
    if trainer := getattr(sys.modules.get("transformers.trainer"), "Trainer", None):
        yield from _of(trainer, "training_step")
    todo = [sys.modules["torch"].nn.Module] if "transformers.modeling_utils" in sys.modules else []
    while todo:
        todo += type.__subclasses__(cls := todo.pop())
        if _is_a_models(cls):
            yield from _of(cls, "forward")


def _is_a_models(cls: type) -> bool:
    """A class that a function makes cannot be found by its name, and so not be changed either."""
    return cls.__module__.startswith(_HOMES) and "." not in cls.__qualname__


def _of(cls: type, main: str) -> Iterator[tuple[type, str]]:
    method = vars(cls).get(main)
    if cls not in _known or _known[cls][0] is not method:
        methods = vars(cls).items() if _is_foreign(method, cls) else ()
        _known[cls] = method, [name for name, it in methods if _is_foreign(it, cls)]
    return ((cls, name) for name in _known[cls][1])


def _home(method: Any) -> str:
    function = inspect.unwrap(method) if isinstance(method, types.FunctionType) else None
    return str(getattr(function, "__globals__", {}).get("__name__", "torch")).partition(".")[0]


def _is_foreign(method: Any, cls: type) -> bool:
    return _home(method) not in ("torch", "transformers", cls.__module__.partition(".")[0])
