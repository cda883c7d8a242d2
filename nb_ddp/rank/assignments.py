"""Repeats the kernel's assignments to attributes of modules and of libraries' classes."""

import importlib
import sys
from functools import reduce
from typing import Any

from nb_ddp.base import text
from nb_ddp.model.set_up import ASSIGNED, spelled


class Assignments:
    def __init__(self, namespace: dict[str, Any]) -> None:
        self._namespace = namespace
        self._made: dict[str, Any] = {}

    def repeat(self, reloaded: list[str]) -> None:
        """Only new ones, so that a rank's own later assignment holds. A reload undoes them."""
        for name in [name for name in self._namespace if name.startswith(ASSIGNED)]:
            value, (module, path) = self._namespace[name], name.removeprefix(ASSIGNED).split(":")
            if self._made.get(name, self) is not value or module in reloaded:
                self._made[name] = value
                *above, last = path.split(".")
                try:
                    setattr(reduce(getattr, above, importlib.import_module(module)), last, value)
                except Exception as error:
                    print(f"[ddp] cannot set {spelled(name)}: {text.error(error)}", file=sys.stderr)
