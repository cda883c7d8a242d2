"""Measures the CPU, memory and GPU that each rank uses."""

import contextlib

import psutil

from nb_ddp.compat.accelerators import vendor_of
from nb_ddp.compat.accelerators.base import Gpu


class Meter:
    def __init__(self, pid: int, gpu: Gpu | None) -> None:
        self._gpu = gpu
        self._process: psutil.Process | None = None
        with contextlib.suppress(psutil.Error):
            self._process = psutil.Process(pid)
            self._process.cpu_percent()  # each reading covers the time since the last one

    def sample(self) -> dict[str, int]:
        gpu = self._gpu
        found = vendor_of(gpu).usage(gpu.card) if gpu and gpu.card else {}
        with contextlib.suppress(psutil.Error):
            if self._process:
                found["cpu"] = round(self._process.cpu_percent())
                found["ram"] = self._process.memory_info().rss
        return found
