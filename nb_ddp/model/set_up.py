"""The imports and module assignments that a notebook has made, which every pool must repeat."""

import ast
import contextlib
import importlib
import inspect
from dataclasses import dataclass, field
from functools import reduce
from typing import Any, NamedTuple

ASSIGNED = "_nb_ddp assigned "
"""An assigned module attribute travels as a variable named by this prefix and its location."""


class ModuleAttribute(NamedTuple):
    """An attribute of a module, or an item of such an attribute."""

    module: str
    path: tuple[str, ...]
    key: tuple[Any, ...] = ()

    @property
    def variable(self) -> str:
        return f"{ASSIGNED}{tuple(self)!r}"

    @classmethod
    def of(cls, variable: str) -> "ModuleAttribute":
        return cls(*ast.literal_eval(variable.removeprefix(ASSIGNED)))

    def __str__(self) -> str:
        return ".".join([self.module, *self.path]) + "".join(f"[{key!r}]" for key in self.key)

    def _holder(self) -> Any:
        steps = self.path if self.key else self.path[:-1]
        return reduce(getattr, steps, importlib.import_module(self.module))

    def read(self) -> Any:
        holder = self._holder()
        if self.key:
            return holder[self.key[0]]
        # From a class, `getattr` would unwrap a staticmethod, and bind a classmethod.
        read: Any = inspect.getattr_static if isinstance(holder, type) else getattr
        return read(holder, self.path[-1])

    def write(self, value: Any) -> None:
        if self.key:
            self._holder()[self.key[0]] = value
        else:
            setattr(self._holder(), self.path[-1], value)


@dataclass
class SetUp:
    imports: dict[str, None] = field(default_factory=dict)
    assigned: dict[ModuleAttribute, None] = field(default_factory=dict)
    words: set[str] = field(default_factory=set)
    """Every word that occurs in the source of the notebook's cells."""

    def variables(self) -> dict[str, Any]:
        found = {}
        for place in self.assigned:
            with contextlib.suppress(Exception):  # the assignment has not run, or was undone
                found[place.variable] = place.read()
        return found
