"""Tells the user's own source files from libraries, and whether two machines have the same."""

import contextlib
import importlib.util
import linecache
import os
import re
import sys
import sysconfig
from functools import lru_cache
from importlib.machinery import ModuleSpec
from itertools import islice
from pathlib import Path
from typing import Any

import xxhash

INSTALLED = b""
KERNEL_ONLY = frozenset(
    {"IPython", "IPKernelApp", "ipykernel", "ipywidgets", "anywidget", "comm", "traitlets"}
    | {"debugpy", "jupyter_client", "matplotlib_inline", "ipyparallel", "tornado", "nb_ddp"}
    | {"google.colab", "kaggle_secrets", "nest_asyncio", "antigravity", "this", "__future__"}
)
"""Packages whose set-up is nothing to a rank."""
_MOST_FILES = 2000
_LIBRARY_FOLDERS = tuple(
    {sysconfig.get_path(key) + os.sep for key in ("stdlib", "purelib", "platlib")}
)
# A torch that was built from source, or installed with `--target`, is anywhere.
_TORCH = importlib.util.find_spec("torch")
_LIBRARY_FOLDERS += (os.path.dirname(_TORCH.origin) + os.sep,) if _TORCH and _TORCH.origin else ()
# A frame may come from another host, whose Python is elsewhere.
_LIBRARY = re.compile(r"(site|dist)-packages|/lib(64)?/python3[.\dt]+(/|\.zip)")
OWN_FOLDER = os.path.dirname(os.path.dirname(__file__)) + os.sep


@lru_cache(maxsize=4096)
def is_users_file(filename: str) -> bool:
    """A cell, or a file that is neither installed nor ours."""
    installed = filename.startswith((*_LIBRARY_FOLDERS, OWN_FOLDER, "<frozen", "<string>"))
    return not (installed or _LIBRARY.search(filename))


def cell_lines(filename: str) -> list[str] | None:
    """None for a real file. IPython 7 gives a cell a time stamp too, and keeps its own list."""
    entry: Any = linecache.cache.get(filename, ())
    if len(entry) == 4 and (
        entry[1] is None or filename in getattr(linecache, "_ipython_cache", ())
    ):
        return list(entry[2])
    return None


def remember_cell(filename: str, lines: list[str]) -> None:
    """With no time stamp, Python never drops it as out of date."""
    linecache.cache[filename] = (sum(map(len, lines)), None, lines, filename)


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
            is_ours = type(finder).__module__.startswith("nb_ddp.")
            if not is_ours and (spec := finder.find_spec(name, None)):
                return spec
    return None
