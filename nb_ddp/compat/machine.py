"""A snapshot of this machine, taken without importing torch or starting a GPU."""

import importlib.util
import os
import platform
import runpy
import shutil
from dataclasses import dataclass, field, replace
from pathlib import Path

from nb_ddp.base import system
from nb_ddp.compat import accelerators
from nb_ddp.compat.accelerators.base import Inventory, TorchBuild


@dataclass(frozen=True)
class Machine(Inventory):
    torch: TorchBuild | None
    cores: int
    free_memory: int
    memory_limit: int | None = None
    shared_memory: int | None = None
    environment: dict[str, str] = field(default_factory=dict)
    kernel_pid: int | None = 0
    """None if this machine is not the one that runs the kernel."""
    is_mac: bool = False


def snapshot(with_gpus: bool = True) -> Machine:
    build = torch_build(with_architectures=with_gpus)
    prefixes = (*accelerators.PREFIXES, "SLURM_JOB_", "SLURM_STEP_GPUS", "SLURM_GPUS")
    return Machine(
        torch=build,
        cores=system.usable_cores(),
        free_memory=system.free_memory(),
        memory_limit=system.memory_limit(),
        shared_memory=shutil.disk_usage("/dev/shm").total if os.path.isdir("/dev/shm") else None,
        environment={k: v for k, v in os.environ.items() if k.startswith(prefixes)},
        kernel_pid=os.getpid(),
        is_mac=platform.system() == "Darwin",
        **(vars(accelerators.inventory(build)) if with_gpus else {}),
    )


def torch_build(with_architectures: bool = False) -> TorchBuild | None:
    spec = importlib.util.find_spec("torch")
    if spec is None or spec.origin is None:
        return None
    folder = Path(spec.origin).parent
    build = TorchBuild.of(runpy.run_path(str(folder / "version.py")))
    if with_architectures and (vendor := accelerators.of_build(build)):
        return replace(build, architectures=vendor.built_architectures(str(folder)))
    return build
