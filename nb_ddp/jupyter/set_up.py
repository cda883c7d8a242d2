"""Reads from the cells that have run what they did to the process, and not to a variable."""

import ast
import contextlib
import sys
import types
from itertools import takewhile
from typing import Any

from nb_ddp.base import sources
from nb_ddp.model import writes
from nb_ddp.model.set_up import SetUp

_CHANGES = frozenset({".", "[]", "append", "extend", "add", "update", "insert", "clear"})
# These have a setting of their own, or belong to one process.
_NOT_FOLLOWED = ("sys.", "os.environ", "matplotlib.rcParams", "matplotlib.pyplot.rcParams")


class SetUpReader:
    def __init__(self, shell: Any) -> None:
        self._shell = shell
        self._read = 0
        self._found = SetUp()

    def __call__(self) -> SetUp:
        cells = self._shell.history_manager.input_hist_parsed
        for source in cells[self._read :]:
            with contextlib.suppress(SyntaxError, ValueError):
                self._take(list(writes.statements(ast.parse(source))))
        self._read = len(cells)
        return self._found

    def _take(self, statements: list[ast.AST]) -> None:
        for node in statements:
            match node:
                case ast.Import(aliases):
                    self._note_imports([it.name for it in aliases])
                case ast.ImportFrom(str(module), aliases, 0):
                    self._note_imports([module, *(f"{module}.{it.name}" for it in aliases)])
        for write in writes.writes(statements):
            if write.how in _CHANGES and (place := self._place(write)):
                self._found.assigned.pop(place, None)  # the latest goes last
                self._found.assigned[place] = None

    def _note_imports(self, names: list[str]) -> None:
        self._found.imports |= {n: None for n in names if n in sys.modules and _is_for_ranks(n)}

    def _place(self, write: writes.Write) -> tuple[str, str] | None:
        """The module and the attributes in it, if the write is to a module or a library's class."""
        root = self._shell.user_global_ns.get(write.name)
        path = [key for _, key in takewhile(lambda step: step[0] == ".", write.steps)]
        if write.how == "." and len(path) == len(write.steps):
            path += write.keys or ()
        if isinstance(root, types.ModuleType):
            module = root.__name__
        elif isinstance(root, type) and root.__module__ != "__main__":
            module, path = root.__module__, [root.__qualname__, *path]
        else:
            return None
        whole = ".".join([module, *path])
        is_followed = whole == "sys.argv" or not whole.startswith(_NOT_FOLLOWED)
        return (module, ".".join(path)) if path and is_followed and _is_for_ranks(module) else None


def _is_for_ranks(module: str) -> bool:
    parts = module.split(".")
    return module != "__main__" and sources.KERNEL_ONLY.isdisjoint({parts[0], ".".join(parts[:2])})
