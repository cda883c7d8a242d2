"""Keeps a rank's copies of the user's own modules as new as their files."""

import ast
import contextlib
import importlib.util
import linecache
import os
import sys
import time

from nb_ddp.base import sources
from nb_ddp.base.sources import is_users_file


class LocalModules:
    def __init__(self) -> None:
        self._imported_at: dict[str, int] = {}
        self._versions: dict[str, tuple[str, int]] = {}
        self._old_objects: dict[object, object] = {}
        self._are_listings_old = False
        sys.meta_path.insert(0, self)

    def expect_new_files(self) -> None:
        """Invalidates Python's cached folder listings at the next import. Most cells have none."""
        self._are_listings_old = True

    def find_spec(self, name: str, path: object = None, target: object = None) -> None:
        """Notes each import.

        Code that a library loads by hand, as torch.compile does, is not seen.
        """
        self._imported_at[name] = time.time_ns()
        if self._are_listings_old:
            self._are_listings_old = False
            importlib.invalidate_caches()

    def versions(self) -> dict[str, tuple[str, int]]:
        """For each of the user's modules: its file, and the time of the version that is loaded."""
        # A module that is new since the last check may have been edited after its import.
        while self._imported_at:
            name, imported_at = self._imported_at.popitem()
            file = getattr(sys.modules.get(name), "__dict__", {}).get("__file__")
            is_new = isinstance(file, str) and self._versions.get(name, ("",))[0] != file
            if file and is_new and file.endswith(".py") and is_users_file(file):
                self._versions[name] = (file, min(_modified(file), imported_at))
        return self._versions

    def reload_edited(self) -> list[str]:
        """Reload each module whose file changed, updating the objects that were made from it."""
        edited = [
            name
            for name, (file, version) in self.versions().items()
            if name in sys.modules and _modified(file) not in (version, 0)
        ]
        stale = self._with_dependents(edited) if edited else []
        for name in stale:
            self._reload(name)
        return stale

    def _with_dependents(self, edited: list[str]) -> list[str]:
        """The edited modules and those that import them, each after the modules that it imports.

        An importer is stale too, because `from cfg import LR` has copied a value.
        """
        loaded = {name: file for name, (file, _) in self._versions.items() if name in sys.modules}
        needs = {name: _imports(name, file) & loaded.keys() for name, file in loaded.items()}
        stale = set(edited)
        while more := {name for name in loaded.keys() - stale if needs[name] & stale}:
            stale |= more
        order: dict[str, None] = {}

        def place(name: str) -> None:
            stale.remove(name)
            for each in sorted(needs[name]):
                if each in stale:
                    place(each)
            order[name] = None

        while stale:
            place(min(stale))
        return list(order)

    def _reload(self, name: str) -> None:
        from IPython.extensions.autoreload import superreload

        module, (file, _) = sys.modules[name], self._versions[name]
        version = _modified(file)
        # Bytecode caches compare whole seconds and size, so a quick edit can go unnoticed.
        with contextlib.suppress(OSError):
            os.remove(importlib.util.cache_from_source(file))
        linecache.cache.pop(file, None)
        superreload(module, importlib.reload, self._old_objects)
        self._versions[name] = (file, version)


def _imports(name: str, file: str) -> set[str]:
    found, package = set(), sys.modules[name].__package__
    linecache.checkcache(file)
    for node in ast.walk(sources.tree_of(file)):
        if isinstance(node, ast.Import):
            found |= {each.name for each in node.names}
        elif isinstance(node, ast.ImportFrom):
            with contextlib.suppress(ImportError):
                home = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
                found |= {home, *(f"{home}.{each.name}" for each in node.names)}
    return found


def _modified(file: str) -> int:
    try:
        return os.stat(file).st_mtime_ns
    except OSError:
        return 0
