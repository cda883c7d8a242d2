"""AMD: HIP numbers the GPUs, and the driver's files in sysfs describe the cards.

If amdsmi is installed, it adds the cards' names and numbers, and the processes that hold their
memory. amdsmi runs in another process, since torch must be the first to load its shared library.
"""

import importlib.util
import os
import re
import sys
import uuid as uuids
from collections.abc import Collection, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import Any

from nb_ddp.compat.accelerators import pci
from nb_ddp.compat.accelerators.base import Card, Gpu, Inventory, TorchBuild, Vendor, ask, ask_once

_HIP, _ROCR, _CUDA = "HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES"
_SCRIPT = str(Path(__file__).with_name("amd_census.py"))
_ARCHITECTURES = "import json, torch; print(json.dumps({'flags': torch._C._cuda_getArchFlags()}))"
_FIGURES = {
    "gpu": "gpu_busy_percent",
    "gpuUsed": "mem_info_vram_used",
    "gpuTotal": "mem_info_vram_total",
}
_ERRORS = {
    "out of memory": "HIP out of memory|HIP error: out of memory",
    "assert": "HSA_STATUS_ERROR_EXCEPTION|Device-side assertion .* failed",
    "unavailable": "HIP-capable device.* busy or unavailable",
    "no kernel": "hipErrorNoBinaryForGpu|HIP error: invalid device function",
}


class Amd(Vendor):
    name = "AMD"
    toolkit = "ROCm"
    runtime = "HIP"
    collectives = "RCCL"
    tool = "amd-smi"
    masks = variables = (_HIP, _ROCR, _CUDA)
    errors = _ERRORS

    def toolkit_of(self, build: TorchBuild) -> str | None:
        return build.hip and ".".join(build.hip.split(".")[:2])

    def built_architectures(self, torch_folder: str) -> tuple[str, ...]:
        """No file of a ROCm build lists the architectures, so a subprocess asks torch."""
        answer = ask_once(["-Pc", _ARCHITECTURES], _python_path(), torch_folder)
        return tuple(dict.fromkeys(re.findall(r"gfx[\w-]+", answer.get("flags") or "")))

    def inventory(self, devices: Sequence[pci.Device], build: TorchBuild | None) -> Inventory:
        described = _ask_amdsmi() if devices else {}
        cards = [self._card(n, it, described.get(it.address, {})) for n, it in enumerate(devices)]
        lost = tuple(card.index for card in cards if self.is_lost(card))
        gpus, error = _gpus(cards) if build and build.hip else ([], None)
        # HIP may go on listing a card that is lost.
        working = (gpu for gpu in gpus if not (gpu.card and gpu.card.index in lost))
        gpus = [replace(gpu, index=index) for index, gpu in enumerate(working)]
        cards = [card for card in cards if card.index not in lost]
        if build and not cards:  # integrated graphics will do, if torch has kernels for it
            gpus = [replace(it, is_spare=it.is_spare and not _has(build, it)) for it in gpus]
        if gpus or not cards:
            error = None
        elif not devices[0].driver:
            error = f"the AMD card at {devices[0].address} has no driver"
        elif not os.access(pci.ROOT / "dev/kfd", os.R_OK | os.W_OK):
            error = "this user may not open /dev/kfd (join the group `render`)"
        return Inventory(
            vendor=self.name, cards=tuple(cards), gpus=tuple(gpus), lost=lost, driver_error=error
        )

    def _card(self, number: int, device: pci.Device, known: dict[str, Any]) -> Card:
        holders = {int(pid): size for pid, size in known.get("holders", {}).items()}
        name = known.get("name") or device.name
        card = Card(known.get("index", number), device.address, name, holders=holders)
        usage = self.usage(card)
        return replace(card, memory=usage.get("gpuTotal", 0), used=usage.get("gpuUsed", 0))

    def driver_problem(self, found: Inventory, build: TorchBuild) -> str | None:
        return None  # torch bundles ROCm, and the driver reports no version to compare

    def architecture_advice(self, gpu: Gpu, build: TorchBuild) -> str | None:
        if _has(build, gpu):
            return None
        return (
            f"Install a torch built for {gpu.gfx}. Some Radeon cards run a close relative's "
            "kernels, if HSA_OVERRIDE_GFX_VERSION names it."
        )

    def masks_in_force(self, environment: Mapping[str, str]) -> list[str]:
        # HIP selects among the GPUs that ROCr shows, and reads CUDA's variable only if HIP's is
        # unset.
        return [n for n in (_ROCR, _HIP if _HIP in environment else _CUDA) if n in environment]

    def environment(self, gpus: Sequence[Gpu]) -> dict[str, str]:
        # The numbers are positions in ROCr's list of GPUs. vLLM refuses to run if HIP's and CUDA's
        # variables differ.
        mask = ",".join(gpu.uuid if gpu.ordinal is None else str(gpu.ordinal) for gpu in gpus)
        return {_HIP: mask, _CUDA: mask} | {k: v for k, v in os.environ.items() if k == _ROCR}

    def is_same(self, gpu: Gpu, uuid: str) -> bool:
        # The 16 bytes of HIP's UUID are the digits of the serial number, as text.
        serial = uuids.UUID(uuid).bytes.decode(errors="replace")
        return not gpu.uuid.startswith("GPU-") or gpu.uuid == f"GPU-{serial}"

    def usage(self, card: Card) -> dict[str, int]:
        figures = {name: pci.read(card.uuid, file) for name, file in _FIGURES.items()}
        return {name: int(value) for name, value in figures.items() if value.isdecimal()}

    def is_held_by(self, card: Card, pids: Collection[int]) -> bool:
        return any((pci.ROOT / f"sys/class/kfd/kfd/proc/{pid}").exists() for pid in pids)

    def is_lost(self, card: Card) -> bool:
        # Reading the PCI configuration would wake a suspended card.
        is_asleep = pci.read(card.uuid, "power/runtime_status") == "suspended"
        return not is_asleep and pci.has_fallen_off(card.uuid)


def _has(build: TorchBuild, gpu: Gpu) -> bool:
    """Whether the build has kernels for this GPU.

    True if its architectures are unknown. A generic target, such as `gfx11-generic`, covers a
    family of GPUs.
    """
    built = build.architectures
    families = tuple(re.sub("-|generic", "", it) for it in built if it.endswith("generic"))
    return not built or gpu.gfx in built or gpu.gfx.startswith(families)


def _gpus(cards: Sequence[Card]) -> tuple[list[Gpu], str | None]:
    """The GPUs that HIP would see in the kernel, and any error. Integrated ones count as spare."""
    hardware = [card.uuid for card in cards]
    settings = [os.environ.get(name) for name in (_ROCR, _HIP, _CUDA, "HSA_OVERRIDE_GFX_VERSION")]

    def census(changes: dict[str, None]) -> dict[str, Any]:
        return ask_once(["-IS", _SCRIPT, "hip", *_libraries()], changes, (hardware, settings))

    with ThreadPoolExecutor() as threads:
        seen, whole = threads.map(census, ({}, {_HIP: None, _CUDA: None}))
    everyone = whole.get("gpus") or seen.get("gpus", [])
    serials = [each["serial"] for each in everyone]
    gpus = []
    for index, each in enumerate(seen.get("gpus", ())):
        serial, address = each["serial"], each["address"]
        # Many Radeon cards have no serial number, and the partitions of one card may share it.
        is_unique = re.fullmatch("[0-9a-f]{16}", serial) and serials.count(serial) == 1
        card = next((it for it in cards if it.uuid[:-1] == address[:-1]), None)
        gpus.append(
            Gpu(
                *(index, f"GPU-{serial}" if is_unique else f"PCI-{address}", each["name"]),
                capability=tuple(each["capability"]),
                card=card,
                vendor=Amd.name,
                gfx=each["gfx"],
                ordinal=everyone.index(each) if each in whole.get("gpus", ()) else None,
                is_spare=each["is_integrated"] and card is None,
            )
        )
    return gpus, seen.get("error")


def _folder_of(package: str) -> str:
    spec = importlib.util.find_spec(package)
    return os.path.dirname(spec.origin) if spec and spec.origin else ""


def _libraries() -> list[str]:
    """The paths from which torch may load HIP: its own wheel, ROCm's wheels, or the system."""
    folders = [*filter(None, map(_folder_of, ("torch", "_rocm_sdk_core"))), sys.prefix]
    folders.append(os.environ.get("ROCM_PATH", "/opt/rocm"))
    files = [str(file) for it in folders for file in sorted(Path(it).glob("lib/libamdhip64.so*"))]
    return [*files, "libamdhip64.so", "libamdhip64.so.7", "libamdhip64.so.6"]


def _python_path() -> dict[str, str]:
    return {"PYTHONPATH": os.pathsep.join(filter(os.path.isabs, sys.path))}


def _ask_amdsmi() -> dict[str, dict[str, Any]]:
    """What amdsmi knows of each card, by PCI address. Empty if amdsmi is absent or fails."""
    if importlib.util.find_spec("amdsmi") is None:
        return {}
    return dict(ask(["-P", _SCRIPT, "amdsmi"], _python_path()).get("cards", {}))
