"""Safe multi-GPU PyTorch in Jupyter: `%load_ext nb_ddp`, then `%%ddp --gpus 4`."""

import importlib
from typing import TYPE_CHECKING, Any

from nb_ddp.errors import DDPError, HangError, PreflightError, RankError, StateError
from nb_ddp.model import features as _features

if TYPE_CHECKING:
    from nb_ddp.api import (
        gather,
        history,
        load_ipython_extension,
        log,
        merge,
        peek,
        run,
        unload_ipython_extension,
    )
    from nb_ddp.features.collect.api import collect as collect
    from nb_ddp.features.map.api import map as map
    from nb_ddp.launcher import notebook_launcher

__all__ = [
    "DDPError",
    "HangError",
    "PreflightError",
    "RankError",
    "StateError",
    "gather",
    "history",
    "load_ipython_extension",
    "log",
    "merge",
    "notebook_launcher",
    "peek",
    "run",
    "unload_ipython_extension",
]
_HOMES = {
    function: f"features.{name}.api"
    for name, feature in _features.declared().items()
    for function in feature.functions
}
__all__ += _HOMES
_HOMES["notebook_launcher"] = "launcher"


def __getattr__(name: str) -> Any:
    """Imports lazily: a pool's processes import this file, and need none of the kernel's code."""
    if name in ("api", "launcher"):
        return importlib.import_module(f"nb_ddp.{name}")
    if name not in __all__:
        raise AttributeError(f"module 'nb_ddp' has no attribute {name!r}")
    globals()[name] = getattr(importlib.import_module(f"nb_ddp.{_HOMES.get(name, 'api')}"), name)
    return globals()[name]


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
