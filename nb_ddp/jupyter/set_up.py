"""Finds the imports and the assignments to modules in the cells that have run."""

import ast
import contextlib
import re
import sys
import types
from itertools import takewhile
from typing import Any

from nb_ddp.base import sources
from nb_ddp.compat import foreign_methods
from nb_ddp.model import writes
from nb_ddp.model.set_up import ModuleAttribute, SetUp

_CHANGES = frozenset({".", "[]", "append", "extend", "add", "update", "insert", "clear"})
_CELL_MAGIC = "get_ipython().run_cell_magic('ddp'"
# Assignments to these are not repeated: they are sent as settings, or belong to one process.
_NOT_FOLLOWED = ("sys.", "os.environ", "matplotlib.rcParams", "matplotlib.pyplot.rcParams", "pylab")


class SetUpReader:
    def __init__(self, shell: Any) -> None:
        self._shell = shell
        self._read = 0
        self._found = SetUp()
        self._imported: dict[str, ModuleAttribute] = {}

    def __call__(self) -> SetUp:
        cells = self._shell.history_manager.input_hist_parsed
        for source in cells[self._read :]:
            self._found.words.update(re.findall(r"\w+", source))
            with contextlib.suppress(SyntaxError, ValueError):
                if not source.startswith(_CELL_MAGIC):
                    self._take(ast.parse(source))
        self._read = max(0, len(cells) - 1)  # the last cell may still be running
        for cls, name in foreign_methods.found():
            self._found.assigned[ModuleAttribute(cls.__module__, (cls.__name__, name))] = None
        return self._found

    def _take(self, cell: ast.Module) -> None:
        for node in writes.statements(cell):
            match node:
                case ast.Import(aliases):
                    self._note_imports([it.name for it in aliases])
                case ast.ImportFrom(str(module), aliases, 0):
                    self._note_imports([module, *(f"{module}.{it.name}" for it in aliases)])
                    self._imported |= {
                        it.asname or it.name: ModuleAttribute(module, (it.name,)) for it in aliases
                    }
        # Include writes inside functions. If one has not run, the ranks just get the value they
        # have.
        for write in writes.writes(ast.walk(cell)):
            if write.how in _CHANGES and (place := self._place(write)):
                self._found.assigned.pop(place, None)  # move the latest write to the end
                self._found.assigned[place] = None

    def _note_imports(self, names: list[str]) -> None:
        self._found.imports |= {n: None for n in names if n in sys.modules and _is_for_ranks(n)}

    def _place(self, write: writes.Write) -> ModuleAttribute | None:
        """Returns the module attribute that the write changes, if it is one to repeat."""
        if (root := self._home(write.name)) is None:
            return None
        path = tuple(key for _, key in takewhile(lambda step: step[0] == ".", write.steps))
        place, rest = ModuleAttribute(root.module, root.path + path), write.steps[len(path) :]
        if rest:
            place = place._replace(key=(rest[0][1],))
        elif write.how == "." and write.keys:
            place = place._replace(path=place.path + write.keys)
        elif write.how == "[]" and write.keys:
            place = place._replace(key=write.keys)
        elif not (place.path and isinstance(_value(place), list | dict | set)):
            return None
        is_followed = str(place) == "sys.argv" or not str(place).startswith(_NOT_FOLLOWED)
        return place if is_followed and _is_for_ranks(place.module) else None

    def _home(self, name: str) -> ModuleAttribute | None:
        value = self._shell.user_global_ns.get(name)
        if isinstance(value, types.ModuleType):
            return ModuleAttribute(value.__name__, ())
        if isinstance(value, type):
            return ModuleAttribute(value.__module__, tuple(value.__qualname__.split(".")))
        place = self._imported.get(name)
        return place if place and value is not None and _value(place) is value else None


def _value(place: ModuleAttribute) -> Any:
    try:
        return place.read() if place.module in sys.modules else None
    except Exception:
        return None


def _is_for_ranks(module: str) -> bool:
    parts = module.split(".")
    return module != "__main__" and sources.KERNEL_ONLY.isdisjoint({parts[0], ".".join(parts[:2])})
