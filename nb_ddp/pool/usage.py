"""Measures the CPU, memory and GPU that each rank uses."""

import contextlib
from functools import cache
from typing import Any

import psutil


@cache
def _nvml() -> Any:
    import pynvml

    with contextlib.suppress(pynvml.NVMLError):
        pynvml.nvmlInit()
    return pynvml


def gpu_usage(uuid: str) -> dict[str, int]:
    """The whole card's `gpu` (percent), `gpuUsed` and `gpuTotal` (bytes), where NVML tells."""
    nvml, found = _nvml(), {}
    with contextlib.suppress(nvml.NVMLError):
        card = nvml.nvmlDeviceGetHandleByUUID(uuid)
        with contextlib.suppress(nvml.NVMLError):  # a card in MIG mode has no utilisation
            found["gpu"] = nvml.nvmlDeviceGetUtilizationRates(card).gpu
        memory = nvml.nvmlDeviceGetMemoryInfo(card, version=nvml.nvmlMemory_v2)
        found |= {"gpuUsed": memory.used, "gpuTotal": memory.total}
    return found


class Meter:
    def __init__(self, pid: int, gpu_uuid: str | None) -> None:
        self._gpu_uuid = gpu_uuid
        self._process: psutil.Process | None = None
        with contextlib.suppress(psutil.Error):
            self._process = psutil.Process(pid)
            self._process.cpu_percent()  # each reading is since the one before

    def sample(self) -> dict[str, int]:
        found = gpu_usage(self._gpu_uuid) if self._gpu_uuid else {}
        with contextlib.suppress(psutil.Error):
            if self._process:
                found["cpu"] = round(self._process.cpu_percent())
                found["ram"] = self._process.memory_info().rss
        return found
