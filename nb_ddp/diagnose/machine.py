"""A snapshot of this machine, taken without importing torch or starting CUDA."""

import contextlib
import ctypes
import importlib.util
import json
import os
import re
import runpy
import shutil
import subprocess
import sys
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any

from nb_ddp import system


@dataclass(frozen=True)
class Card:
    """A physical GPU, as NVML and nvidia-smi number it."""

    index: int
    uuid: str
    name: str
    memory: int = 0
    used: int = 0
    holders: dict[int, int] = field(default_factory=dict)
    """Bytes by process id."""
    has_mig: bool = False


@dataclass(frozen=True)
class Gpu:
    """A GPU as the kernel's CUDA would number it."""

    index: int
    uuid: str
    name: str
    capability: tuple[int, int]
    card: Card | None = None


@dataclass(frozen=True)
class TorchBuild:
    version: str
    cuda: str | None
    architectures: tuple[str, ...] = ()
    """Such as `sm_90` and `compute_120`. Empty if unknown."""


@dataclass(frozen=True)
class Machine:
    torch: TorchBuild | None
    cores: int
    free_memory: int
    memory_limit: int | None = None
    shared_memory: int | None = None
    cards: tuple[Card, ...] = ()
    gpus: tuple[Gpu, ...] = ()
    driver_cuda: tuple[int, int] | None = None
    driver_error: str | None = None
    environment: dict[str, str] = field(default_factory=dict)
    kernel_pid: int | None = 0
    """None on another host."""


def snapshot(with_gpus: bool = True) -> Machine:
    cards, nvml_error = _cards() if with_gpus else ((), None)
    seen = (os.environ.get("CUDA_VISIBLE_DEVICES"), os.environ.get("CUDA_DEVICE_ORDER"))
    census = _census(seen) if with_gpus else {}
    if census.get("error"):
        _census.cache_clear()
    by_uuid = {card.uuid: card for card in cards}
    gpus = tuple(
        Gpu(index, gpu["uuid"], gpu["name"], tuple(gpu["capability"]), by_uuid.get(gpu["card"]))
        for index, gpu in enumerate(census.get("gpus", ()))
    )
    driver = census.get("driver")
    has_hardware = cards or nvml_error
    prefixes = ("CUDA_", "NCCL_", "SLURM_JOB_", "SLURM_STEP_GPUS", "SLURM_GPUS")
    return Machine(
        torch=_torch_build(),
        cores=system.usable_cores(),
        free_memory=system.free_memory(),
        memory_limit=system.memory_limit(),
        shared_memory=shutil.disk_usage("/dev/shm").total if os.path.isdir("/dev/shm") else None,
        cards=cards,
        gpus=gpus,
        driver_cuda=(driver // 1000, driver % 1000 // 10) if driver else None,
        driver_error=(census.get("error") or nvml_error) if has_hardware and not gpus else None,
        environment={k: v for k, v in os.environ.items() if k.startswith(prefixes)},
        kernel_pid=os.getpid(),
    )


def _torch_build() -> TorchBuild | None:
    spec = importlib.util.find_spec("torch")
    if spec is None or spec.origin is None:
        return None
    folder = Path(spec.origin).parent
    version = runpy.run_path(str(folder / "version.py"))
    flags = ""
    with contextlib.suppress(OSError):
        flags = (folder / "include/ATen/cuda/CUDAConfig.h").read_text()
    targets = ",".join(re.findall(r"code=([\w,\[\]]+)", flags))
    architectures = tuple(dict.fromkeys(re.findall(r"(?:sm|compute)_\d+[af]?", targets)))
    return TorchBuild(version["__version__"], version.get("cuda"), architectures)


@cache
def _census(_settings: tuple[str | None, ...]) -> dict[str, Any]:
    """CUDA's numbering depends on those settings, and only CUDA knows how."""
    try:
        ctypes.CDLL("libcuda.so.1")
    except OSError:
        return {}
    script = str(Path(__file__).with_name("cuda_census.py"))
    try:
        done = subprocess.run([sys.executable, "-IS", script], capture_output=True, timeout=60)
        return dict(json.loads(done.stdout))
    except subprocess.TimeoutExpired:
        return {"error": "the driver did not answer in 60 s"}
    except ValueError:
        return {"error": f"asking the driver failed with status {done.returncode}"}


def _cards() -> tuple[tuple[Card, ...], str | None]:
    import pynvml

    try:
        pynvml.nvmlInit()
    except (pynvml.NVMLError_LibraryNotFound, pynvml.NVMLError_DriverNotLoaded):
        return (), None
    except pynvml.NVMLError as error:
        return (), f"NVML: {error}"
    try:
        return tuple(_card(pynvml, index) for index in range(pynvml.nvmlDeviceGetCount())), None
    except pynvml.NVMLError as error:
        return (), f"NVML: {error}"
    finally:
        pynvml.nvmlShutdown()


def _card(nvml: Any, index: int) -> Card:
    handle = nvml.nvmlDeviceGetHandleByIndex(index)
    details: dict[str, Any] = {}
    # Each of these is unsupported or forbidden on some card.
    with contextlib.suppress(nvml.NVMLError):
        memory = nvml.nvmlDeviceGetMemoryInfo(handle, version=nvml.nvmlMemory_v2)
        details |= {"memory": memory.total, "used": memory.used}
    with contextlib.suppress(nvml.NVMLError):
        running = nvml.nvmlDeviceGetComputeRunningProcesses(handle)
        details["holders"] = {process.pid: process.usedGpuMemory or 0 for process in running}
    with contextlib.suppress(nvml.NVMLError):
        details["has_mig"] = nvml.nvmlDeviceGetMigMode(handle)[0] == nvml.NVML_DEVICE_MIG_ENABLE
    return Card(index, nvml.nvmlDeviceGetUUID(handle), nvml.nvmlDeviceGetName(handle), **details)
