"""Which environment variables belong to the launcher, to one machine, or to the notebook."""

import os
from functools import lru_cache

import psutil

from nb_ddp.compat import accelerators
from nb_ddp.compat.accelerators import nccl

LATE_THREADS = "NB_DDP_LATE_THREADS"
"""The number of threads that a forked rank must set, since its libraries were imported with one."""
# The launcher sets these. Stale values in the kernel must not reach the ranks, and the ranks'
# values must not come back to the kernel.
_LAUNCH_VARIABLES = frozenset(
    {"RANK", "LOCAL_RANK", "GROUP_RANK", "ROLE_RANK", "ROLE_NAME", "NODE_RANK", "WORLD_SIZE"}
    | {"LOCAL_WORLD_SIZE", "GROUP_WORLD_SIZE", "ROLE_WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT"}
    | {"GLOO_SOCKET_IFNAME", *accelerators.VISIBILITY_VARIABLES, *nccl.VARIABLES}
    | {LATE_THREADS, "PYTHON_EXEC", "TORCH_DISTRIBUTED_DEBUG", "JPY_PARENT_PID", "MPLBACKEND"}
    | {"WANDB_SERVICE"}  # the address of a helper that ends with the process that started it
)
_LAUNCH_PREFIXES = ("TORCHELASTIC_", "PET_")
# These describe one machine, and would break another.
_MACHINE_VARIABLES = frozenset(
    {"PATH", "LD_LIBRARY_PATH", "PYTHONPATH", "HOME", "PWD", "TMPDIR", "TORCHINDUCTOR_CACHE_DIR"}
)
_MACHINE_PREFIXES = ("SLURM", "SSH_")
_READ_ONCE = (
    *(*nccl.PREFIXES, *accelerators.VISIBILITY_VARIABLES, "OMP_", "MKL_NUM_THREADS"),
    *("PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_ALLOC_CONF", "CUDA_LAUNCH_BLOCKING"),
)
# torch's compiler sets TORCHINDUCTOR_CACHE_DIR itself, in any process that has made an optimizer.
_READ_AFTER_IMPORT = frozenset(
    {*accelerators.VISIBILITY_VARIABLES, "NCCL_P2P_DISABLE", "TORCH_FR_BUFFER_SIZE"}
    | {"TORCHINDUCTOR_CACHE_DIR"}
)


def current() -> dict[str, str]:
    """`os.environ` as a dict, cached until it changes. Decoding it for every cell would be slow."""
    return _decoded(tuple(getattr(os.environ, "_data", os.environ).items()))


@lru_cache(maxsize=1)
def _decoded(_raw: object) -> dict[str, str]:
    return dict(os.environ)


def is_launch_variable(name: str) -> bool:
    return name in _LAUNCH_VARIABLES or name.startswith(_LAUNCH_PREFIXES)


def travels(name: str, is_remote: bool) -> bool:
    is_machines = name in _MACHINE_VARIABLES or name.startswith(_MACHINE_PREFIXES)
    return not (is_launch_variable(name) or (is_remote and is_machines))


def at_import(ranks_own: dict[str, str]) -> dict[str, str]:
    """The fork server's environment: the ranks' own, without what may differ between pools."""
    found = {name: it for name, it in ranks_own.items() if name not in _READ_AFTER_IMPORT}
    if found.pop(LATE_THREADS, None):
        found["OMP_NUM_THREADS"] = "1"
    # Keep the kernel's GPUs visible, or an import that starts the driver could not be detected.
    return found | {k: v for k, v in current().items() if k in accelerators.VISIBILITY_VARIABLES}


def read_once() -> dict[str, str]:
    """The variables that a rank's libraries read as the rank starts, and never again."""
    return {name: value for name, value in current().items() if name.startswith(_READ_ONCE)}


def hash_seed() -> str:
    """One PYTHONHASHSEED for all ranks, so that sets iterate in the same order on each.

    It is the kernel's own, if the kernel started with one.
    """
    seeds = (each.get("PYTHONHASHSEED", "") for each in (psutil.Process().environ(), os.environ))
    return next(filter(str.isdecimal, seeds), "0")


def notebooks_variables() -> dict[str, str]:
    """The variables that were set since the kernel started, and that can go to another machine."""
    inherited = psutil.Process().environ()
    return {k: v for k, v in os.environ.items() if inherited.get(k) != v and travels(k, True)}
