"""Safe multi-GPU PyTorch in Jupyter: `%load_ext nb_ddp`, then `%%ddp --gpus 4`."""

import importlib
from typing import TYPE_CHECKING, Any

from nb_ddp.errors import DDPError, HangError, PreflightError, RankError, StateError

if TYPE_CHECKING:
    from nb_ddp.api import (
        collect,
        gather,
        history,
        load_ipython_extension,
        log,
        map,
        merge,
        peek,
        run,
        unload_ipython_extension,
    )
    from nb_ddp.launcher import notebook_launcher

__all__ = [
    "DDPError",
    "HangError",
    "PreflightError",
    "RankError",
    "StateError",
    "collect",
    "gather",
    "history",
    "load_ipython_extension",
    "log",
    "map",
    "merge",
    "notebook_launcher",
    "peek",
    "run",
    "unload_ipython_extension",
]


def __getattr__(name: str) -> Any:
    """Every process of a pool imports this file, and none of them needs the kernel's side."""
    if name in ("api", "launcher"):
        return importlib.import_module(f"nb_ddp.{name}")
    if name not in __all__:
        raise AttributeError(f"module 'nb_ddp' has no attribute {name!r}")
    globals()[name] = getattr(__getattr__("launcher" if "launcher" in name else "api"), name)
    return globals()[name]


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
