"""Tells the user's source files from libraries, and checks that two machines have equal copies."""

import ast
import contextlib
import importlib.util
import linecache
import os
import re
import sys
import sysconfig
from collections.abc import Iterator
from functools import lru_cache
from importlib.machinery import ModuleSpec
from itertools import islice
from pathlib import Path
from types import CodeType
from typing import Any

import xxhash

INSTALLED = b""
KERNEL_ONLY = frozenset(
    {"IPython", "IPKernelApp", "ipykernel", "ipywidgets", "anywidget", "comm", "traitlets"}
    | {"debugpy", "jupyter_client", "matplotlib_inline", "ipyparallel", "tornado", "nb_ddp"}
    | {"google.colab", "kaggle_secrets", "nest_asyncio", "antigravity", "this", "__future__"}
)
"""Packages whose set-up in the kernel is not repeated on the ranks."""
_MOST_FILES = 2000
_LIBRARY_FOLDERS = tuple(
    {sysconfig.get_path(key) + os.sep for key in ("stdlib", "purelib", "platlib")}
)
# A torch that was built from source, or installed with `--target`, can be in any folder.
_TORCH = importlib.util.find_spec("torch")
_LIBRARY_FOLDERS += (os.path.dirname(_TORCH.origin) + os.sep,) if _TORCH and _TORCH.origin else ()
# A frame may come from another host, whose Python is elsewhere.
_LIBRARY = re.compile(r"(site|dist)-packages|/lib(64)?/python3[.\dt]+(/|\.zip)")
_MAGIC = re.compile(r"^([ \t]*)[%!]", re.MULTILINE)
_TIMED = re.compile(r"^([ \t]*)%time +", re.MULTILINE)
FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda)
OWN_FOLDER = os.path.dirname(os.path.dirname(__file__)) + os.sep


@lru_cache(maxsize=4096)
def is_users_file(filename: str) -> bool:
    """Whether this is a cell, or a file that belongs to neither an installed library nor nb_ddp."""
    installed = filename.startswith((*_LIBRARY_FOLDERS, OWN_FOLDER, "<frozen", "<string>"))
    return not (installed or _LIBRARY.search(filename))


@lru_cache(maxsize=4096)
def is_users_module(module: str) -> bool:
    file = getattr(sys.modules.get(module), "__file__", None)
    return module == "__main__" or bool(file and is_users_file(file))


def cell_lines(filename: str) -> list[str] | None:
    """Returns the source lines of a cell, or None for a real file.

    Cells usually have no time stamp in `linecache`. IPython 7 gives them one, but lists them too.
    """
    entry: Any = linecache.cache.get(filename, ())
    if len(entry) == 4 and (
        entry[1] is None or filename in getattr(linecache, "_ipython_cache", ())
    ):
        return list(entry[2])
    return None


def remember_cell(filename: str, lines: list[str]) -> None:
    """Puts a cell into `linecache` without a time stamp, so Python never drops it as outdated."""
    linecache.cache[filename] = (sum(map(len, lines)), None, lines, filename)


@lru_cache(maxsize=64)
def parse(source: str) -> ast.Module:
    """Parses source, ignoring IPython's magics. The tree is empty if the text is not Python."""
    for attempt in source, _MAGIC.sub(r"\1pass #", _TIMED.sub(r"\1", source)):
        with contextlib.suppress(SyntaxError, ValueError):
            return ast.parse(attempt)
    return ast.Module([], [])


def tree_of(filename: str) -> ast.AST:
    return parse("".join(linecache.getlines(filename)))


def nodes_around(code: CodeType, offset: int) -> list[ast.AST]:
    """Returns the AST nodes that enclose an instruction, from the innermost out to its function."""
    return _around(code.co_filename, code, offset)


@lru_cache(maxsize=4096)
def _around(file: str, code: CodeType, offset: int) -> list[ast.AST]:
    line, last, column, end = next(islice(code.co_positions(), offset // 2, None))
    first, final = (line or 0, column or 0), (last or 0, end or 0)
    path: list[ast.AST] = [tree_of(file)]
    while inner := next((it for it in _children(path[-1]) if _spans(it, first, final)), None):
        path = [inner] if isinstance(inner, FUNCTIONS) else [*path, inner]
    return path[::-1]


def _children(node: ast.AST) -> Iterator[Any]:
    for child in ast.iter_child_nodes(node):
        yield from [child] if hasattr(child, "lineno") else _children(child)


def _spans(node: Any, first: tuple[int, int], final: tuple[int, int]) -> bool:
    begins, ends = (node.lineno, node.col_offset), (node.end_lineno, node.end_col_offset)
    return bool(begins <= first and final <= ends)


def statements_of(code: CodeType) -> list[ast.AST]:
    """Returns the child nodes of a function's definition, or nothing if its source is gone."""
    for node in ast.walk(tree_of(code.co_filename)):
        if isinstance(node, ast.FunctionDef | ast.Lambda):
            first = min(it.lineno for it in (node, *getattr(node, "decorator_list", ())))
            if (getattr(node, "name", "<lambda>"), first) == (code.co_name, code.co_firstlineno):
                return list(ast.iter_child_nodes(node))
    return []


def fingerprint(name: str) -> bytes | None:
    """Hashes a top-level module's source without importing it. Returns None if it is missing."""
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
            # nb_ddp's own import finder would mistake this search for an import.
            is_ours = type(finder).__module__.startswith("nb_ddp.")
            if not is_ours and (spec := finder.find_spec(name, None)):
                return spec
    return None
