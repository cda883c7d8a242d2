"""Finds the methods that one library has put on the model classes of another.

unsloth and Liger do that as they load a model, so importing them on a rank does not repeat it.
"""

import inspect
import sys
import types
from collections.abc import Iterator
from typing import Any

_HOMES = ("transformers.models.", "peft.")
_known: dict[type, tuple[Any, list[str]]] = {}
"""For each class: its `forward` when it was last looked at, and its foreign methods then."""


def of_models() -> Iterator[tuple[type, str]]:
    if "transformers.modeling_utils" not in sys.modules:
        return
    todo = [sys.modules["torch"].nn.Module]
    while todo:
        todo += type.__subclasses__(cls := todo.pop())
        if cls.__module__.startswith(_HOMES) and (forward := vars(cls).get("forward")):
            if _known.get(cls, (None,))[0] is not forward:
                methods = vars(cls).items() if _is_foreign(forward, cls) else ()
                _known[cls] = forward, [name for name, it in methods if _is_foreign(it, cls)]
            yield from ((cls, name) for name in _known[cls][1])


def _is_foreign(method: Any, cls: type) -> bool:
    function = inspect.unwrap(method) if isinstance(method, types.FunctionType) else None
    home = str(getattr(function, "__globals__", {}).get("__name__", "torch")).partition(".")[0]
    return home not in ("torch", "transformers", cls.__module__.partition(".")[0])
