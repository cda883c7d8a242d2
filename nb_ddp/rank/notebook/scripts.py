"""Runs a script in a rank as torchrun would, and then keeps its globals as `%run` does."""

import contextlib
import functools
import importlib.machinery
import importlib.util
import linecache
import os
import sys
import types
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from nb_ddp.base.sources import is_users_file
from nb_ddp.compat import patches
from nb_ddp.model.names import HOUSEKEEPING, RANK_NAMES
from nb_ddp.rank.notebook import muting

Rewriter = Callable[[types.CodeType, dict[str, Any]], types.CodeType]
_rewriters: list[Rewriter] = [lambda code, _scope: code]


@contextlib.contextmanager
def rewritten_by(rewrite: Rewriter) -> Iterator[None]:
    _rewriters.append(rewrite)
    try:
        yield
    finally:
        _rewriters.pop()


def _refuse_own_ranks(script: str, *_: Any, **__: Any) -> None:
    raise RuntimeError(
        f"{script} starts ranks of its own, and it is already running on every rank. "
        "Call its worker function directly, with the rank from os.environ['RANK']. To run it "
        f"as it is, use `!python {script}` in an ordinary cell."
    )


def run(words: list[str]) -> None:
    """`words` are what would follow `python`."""
    if words[0] == "-m":
        spec, arguments, folder = _main_of(words[1]), words[2:], os.getcwd()
        file = name = str(spec.origin)
    else:
        spec, (name, *arguments) = None, words
        file = os.path.abspath(name)
        folder = os.path.dirname(os.path.realpath(file))
    linecache.cache.pop(file, None)
    code = compile(Path(file).read_bytes(), file, "exec", dont_inherit=True)
    main, notebook, argv = types.ModuleType("__main__"), sys.modules["__main__"], sys.argv
    vars(main).update(__file__=file, __spec__=spec, __package__=spec and spec.parent)
    _forget_namesakes(folder)
    sys.modules["__main__"], sys.argv = main, [name, *arguments]
    sys.path.insert(0, folder)
    refuse = functools.partial(_refuse_own_ranks, " ".join(words[: 1 + (spec is not None)]))
    try:
        with patches.START_PROCESSES.wrapped(refuse), muting.undone():
            exec(_rewriters[-1](code, vars(main)), vars(main))
    except SystemExit as ending:
        if ending.code:
            raise
    finally:
        sys.modules["__main__"], sys.argv = notebook, argv
        # The folder stays last on the path, so the kernel can rebuild objects from its modules.
        sys.path[:] = [each for each in sys.path if each != folder] + [folder]
        own = HOUSEKEEPING | RANK_NAMES | {"__file__"}
        vars(notebook).update({k: v for k, v in vars(main).items() if k not in own})


def _main_of(name: str) -> importlib.machinery.ModuleSpec:
    spec = importlib.util.find_spec(name)
    if spec and spec.submodule_search_locations is not None:
        name = f"{name}.__main__"
        spec = importlib.util.find_spec(name)
    if spec is None or not spec.has_location:
        raise ModuleNotFoundError(f"No module named {name}")
    return spec


def _forget_namesakes(folder: str) -> None:
    """Unloads the user's modules that would shadow this script's, such as another one's `utils`."""
    for name, module in list(sys.modules.items()):
        file = getattr(module, "__dict__", {}).get("__file__")
        if isinstance(file, str) and is_users_file(file) and not file.startswith(folder + os.sep):
            top = name.partition(".")[0]
            if any(Path(folder, it).exists() for it in (f"{top}.py", f"{top}/__init__.py")):
                del sys.modules[name]
