"""A tracker gets one run, from rank 0, whether the run was made in the cell or in the kernel."""

import contextlib
import io
import os
import sys
import types
from typing import Any, NamedTuple

from nb_ddp.compat import patches
from nb_ddp.features.auto.stand_ins import StandIns

_SERVICE = "WANDB_SERVICE"


class WandbRun(NamedTuple):
    service: str
    """The address of the helper process to which the kernel sends its logs."""
    facts: dict[str, Any]


def kernels_wandb_run() -> WandbRun | None:
    if (run := getattr(sys.modules.get("wandb"), "run", None)) is None:
        return None
    facts = {"id": run.id, "name": run.name, "project": run.project, "config": run.config.as_dict()}
    return WandbRun("" if run.disabled else os.environ.get(_SERVICE, ""), facts)


def use_wandb_run(run: WandbRun, rank: int, patched: StandIns) -> None:
    """The other ranks get a run that has the same settings, and sends nothing."""
    wandb: Any = sys.modules["wandb"]
    if rank or not run.service:
        with contextlib.redirect_stderr(io.StringIO()):
            patched.callback(_disabled_run(wandb.init, reinit=True, **run.facts).finish)
    else:
        os.environ[_SERVICE] = run.service
        own = vars(wandb)["_attach"](run.facts["id"])  # as for a run that is unpickled in a child
        # A later `wandb.init` in this rank must not take it for its own.
        patched.callback(wandb.sdk.lib.module.unset_globals)
        patched.callback(getattr(wandb.setup(), "remove_active_run", id), own)


def _disabled_run(init: Any, *args: Any, **kwargs: Any) -> Any:
    """It still hooks the models that it is told to watch, since all ranks must have one program."""
    wandb, run = sys.modules["wandb"], init(*args, **kwargs | {"mode": "disabled"})
    vars(run).update(_torch_history=None, _log=lambda *_, **__: None)
    for name in "watch", "unwatch":
        method = types.MethodType(getattr(wandb.sdk.wandb_run.Run, name), run)
        vars(run)[name] = vars(wandb)[name] = method
    return run


class _Silent:
    """Stands for TensorBoard's `FileWriter`."""

    def __init__(self, log_dir: Any) -> None:
        self.get_logdir = lambda: log_dir

    def __getattr__(self, name: str) -> Any:
        return lambda *_, **__: None


def silence(patched: StandIns) -> None:
    """For every rank but the first."""
    patched.replace(patches.EVENT_FILE, lambda _, log_dir, *args, **kwargs: _Silent(log_dir))
    patched.replace(patches.WANDB_INIT, _disabled_run)
    # A message may read a tensor that is not joined yet, which takes all ranks.
    patched.replace(patches.LOG_FILE, lambda _, handler, record: handler.format(record))
