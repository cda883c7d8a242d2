"""Repeats the kernel's assignments to attributes of modules and of libraries' classes."""

import sys
from typing import Any

from nb_ddp.base import text
from nb_ddp.compat import foreign_methods
from nb_ddp.model.set_up import ASSIGNED, ModuleAttribute


class Assignments:
    def __init__(self, namespace: dict[str, Any]) -> None:
        self._namespace = namespace
        self._made: dict[str, Any] = {}
        self._holders = foreign_methods.in_kernel = set()

    def __contains__(self, value: object) -> bool:
        return any(each is value for each in self._made.values())

    def repeat(self, reloaded: list[str]) -> None:
        """Repeats only new assignments, so that a rank's own later assignment is kept.

        Reloading a module undoes its assignments, so those are repeated too.
        """
        for name in [name for name in self._namespace if name.startswith(ASSIGNED)]:
            value, place = self._namespace[name], ModuleAttribute.of(name)
            if self._made.get(name, self) is not value or place.module in reloaded:
                self._made[name] = value
                self._holders.add((place.module, place.path[0]))
                try:
                    place.write(value)
                except Exception as error:
                    print(f"[ddp] cannot set {place}: {text.error(error)}", file=sys.stderr)
