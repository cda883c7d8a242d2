"""Tells whether two machines have a module, and the same source for it."""

import contextlib
import sys
from importlib.machinery import ModuleSpec
from itertools import islice
from pathlib import Path

import xxhash

from nb_ddp.state.local_modules import LocalModules, is_users_file

INSTALLED = b""
_MOST_FILES = 2000


def fingerprint(name: str) -> bytes | None:
    """Of a top-level module, without importing it. None if it is missing."""
    spec = _find(name)
    if spec is None:
        return None
    places = spec.submodule_search_locations or [spec.origin or ""] * spec.has_location
    own = [Path(place) for place in places if place and is_users_file(f"{place}/")]
    digest = xxhash.xxh3_128()
    for place in own:
        files = sorted(islice(place.rglob("*.py"), _MOST_FILES)) if place.is_dir() else [place]
        for file in files:
            with contextlib.suppress(OSError):
                digest.update(file.read_bytes())
    return digest.digest() if own else INSTALLED


def _find(name: str) -> ModuleSpec | None:
    for finder in sys.meta_path:
        with contextlib.suppress(Exception):
            # Our own finder would take the search for an import.
            if not isinstance(finder, LocalModules) and (spec := finder.find_spec(name, None)):
                return spec
    return None
