"""What a notebook has done to its process, which every pool must do too."""

import inspect
import re
import sys
from dataclasses import dataclass, field
from functools import reduce
from typing import Any

ASSIGNED = "_nb_ddp assigned "
"""A module's attribute travels as a variable named this, the module, a colon and the attribute."""


@dataclass
class SetUp:
    imports: dict[str, None] = field(default_factory=dict)
    assigned: dict[tuple[str, str], None] = field(default_factory=dict)
    """A module, and a dotted path in it."""

    def variables(self) -> dict[str, Any]:
        found = {}
        for module, path in self.assigned:
            *above, last = path.split(".")
            try:
                holder = reduce(getattr, above, sys.modules[module])
                # From a class, `getattr` would unwrap a staticmethod, and bind a classmethod.
                read: Any = inspect.getattr_static if isinstance(holder, type) else getattr
                found[f"{ASSIGNED}{module}:{path}"] = read(holder, last)
            except Exception:  # the assignment did not run, or has been undone
                continue
        return found

    def forget(self, variable: str) -> None:
        module, path = variable.removeprefix(ASSIGNED).split(":")
        del self.assigned[module, path]


def spelled(text: str) -> str:
    return re.sub(rf"{ASSIGNED}([\w.]+):", r"\1.", text)
