"""NVIDIA: CUDA numbers the GPUs, and NVML knows the cards."""

import contextlib
import ctypes
import itertools
import os
import re
from collections.abc import Collection, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from itertools import takewhile
from pathlib import Path
from typing import Any

from nb_ddp.compat.accelerators.base import Card, Gpu, Inventory, TorchBuild, Vendor, ask_once
from nb_ddp.compat.accelerators.pci import Device

_MASK, _ORDER = "CUDA_VISIBLE_DEVICES", "CUDA_DEVICE_ORDER"
# The first CUDA release that knew each architecture.
_FIRST_CUDA = {(8, 0): "11.0", (8, 6): "11.1", (8, 9): "11.8", (9, 0): "11.8", (10, 0): "12.8"}
_FIRST_CUDA |= {(10, 3): "12.9", (11, 0): "13.0", (12, 0): "12.8", (12, 1): "12.9"}
_ERRORS = {
    "out of memory": "CUDA out of memory|CUDA error: out of memory",
    "assert": "device-side assert triggered",
    "unavailable": "busy or unavailable",
    "no kernel": "no kernel image is available|invalid device function",
}


class Nvidia(Vendor):
    name = "NVIDIA"
    toolkit = runtime = "CUDA"
    collectives = "NCCL"
    tool = "nvidia-smi"
    masks = (_MASK,)
    variables = (_MASK, _ORDER)
    errors = _ERRORS

    def toolkit_of(self, build: TorchBuild) -> str | None:
        return build.cuda

    def built_architectures(self, torch_folder: str) -> tuple[str, ...]:
        flags = ""
        with contextlib.suppress(OSError):
            flags = Path(torch_folder, "include/ATen/cuda/CUDAConfig.h").read_text()
        targets = ",".join(re.findall(r"code=([\w,\[\]]+)", flags))
        return tuple(dict.fromkeys(re.findall(r"(?:sm|compute)_\d+[af]?", targets)))

    def inventory(self, devices: Sequence[Device], build: TorchBuild | None) -> Inventory:
        cards, lost, error = _cards()
        seen, ordinals = _numberings(cards, lost)
        by_uuid = {card.uuid: card for card in cards}
        gpus = tuple(
            Gpu(
                *(index, gpu["uuid"], gpu["name"], tuple(gpu["capability"])),
                card=by_uuid.get(gpu["card"]),
                ordinal=ordinals.get(gpu["uuid"]),
            )
            for index, gpu in enumerate(seen.get("gpus", ()))
        )
        if gpus:
            error = None
        elif cards or error:
            error = seen.get("error") or error or (None if seen else "libcuda.so.1 is missing")
        elif devices and not lost:
            error = _why_unseen(devices[0])
        driver = seen.get("driver")
        version = (driver // 1000, driver % 1000 // 10) if driver else None
        return Inventory(cards=cards, gpus=gpus, lost=lost, driver_cuda=version, driver_error=error)

    def driver_problem(self, found: Inventory, build: TorchBuild) -> str | None:
        # Within one major version, a runtime works on an older driver.
        if (
            build.cuda
            and found.driver_cuda
            and int(build.cuda.split(".")[0]) > found.driver_cuda[0]
        ):
            major, minor = found.driver_cuda
            return (
                f"torch {build.version} needs CUDA {build.cuda}, and the driver supports "
                f"{major}.{minor}. Update the driver, or install a torch built for CUDA {major}."
            )
        return None

    def architecture_advice(self, gpu: Gpu, build: TorchBuild) -> str | None:
        targets = [_target(name) for name in build.architectures]
        if any(_runs_on(gpu.capability, *target) for target in targets):
            return None
        if gpu.capability < min(version for _, version, _ in targets):
            return "Install an older torch, or its build for an older CUDA."
        cuda = _FIRST_CUDA.get(gpu.capability)
        return f"Install a torch built for {f'CUDA {cuda} or newer' if cuda else 'a newer CUDA'}."

    def masks_in_force(self, environment: Mapping[str, str]) -> list[str]:
        return [_MASK] * (_MASK in environment)

    def environment(self, gpus: Sequence[Gpu]) -> dict[str, str]:
        # DeepSpeed and vLLM expect integers in the mask. CUDA accepts numbers or UUIDs, not a mix.
        has_numbers = all(gpu.ordinal is not None for gpu in gpus)
        names = [str(gpu.ordinal) if has_numbers else gpu.uuid for gpu in gpus]
        return {_MASK: ",".join(names), _ORDER: "PCI_BUS_ID"}

    def is_same(self, gpu: Gpu, uuid: str) -> bool:
        return self.is_slice(gpu.uuid) or gpu.uuid == f"GPU-{uuid}"

    def is_slice(self, name: str) -> bool:
        return name.strip().startswith("MIG-")

    def connection_problem(self, gpus: Sequence[Gpu]) -> str | None:
        has_slices = len(gpus) > 1 and any(self.is_slice(gpu.uuid) for gpu in gpus)
        return "NCCL cannot connect MIG instances." if has_slices else None

    def remarks(self, found: Inventory) -> list[str]:
        has_mig = any(card.has_mig for card in found.cards)
        return ["MIG is on, and a process sees only some of the instances."] * has_mig

    def usage(self, card: Card) -> dict[str, int]:
        nvml, found = _nvml(), {}
        with contextlib.suppress(nvml.NVMLError):
            handle = nvml.nvmlDeviceGetHandleByUUID(card.uuid)
            with contextlib.suppress(nvml.NVMLError):  # a card in MIG mode has no utilisation
                found["gpu"] = nvml.nvmlDeviceGetUtilizationRates(handle).gpu
            memory = nvml.nvmlDeviceGetMemoryInfo(handle, version=nvml.nvmlMemory_v2)
            found |= {"gpuUsed": memory.used, "gpuTotal": memory.total}
        return found

    def is_held_by(self, card: Card, pids: Collection[int]) -> bool:
        return not self.holders(card).keys().isdisjoint(pids)

    def holders(self, card: Card) -> dict[int, int]:
        nvml = _nvml()
        with contextlib.suppress(nvml.NVMLError):
            handle = nvml.nvmlDeviceGetHandleByUUID(card.uuid)
            running = nvml.nvmlDeviceGetComputeRunningProcesses(handle)
            return {each.pid: each.usedGpuMemory or 0 for each in running}
        return {}

    def link(self, gpus: Sequence[Gpu]) -> str | None:
        nvml = _nvml()
        with contextlib.suppress(nvml.NVMLError):
            handles = [nvml.nvmlDeviceGetHandleByUUID(each.uuid) for each in gpus]
            if all(
                nvml.nvmlDeviceGetP2PStatus(*pair, nvml.NVML_P2P_CAPS_INDEX_NVLINK)
                == nvml.NVML_P2P_STATUS_OK
                for pair in itertools.combinations(handles, 2)
            ):
                return "NVLink"
            generation = min(map(nvml.nvmlDeviceGetMaxPcieLinkGeneration, handles))
            return f"PCIe {generation}.0 x{min(map(nvml.nvmlDeviceGetCurrPcieLinkWidth, handles))}"
        return None

    def is_lost(self, card: Card) -> bool:
        nvml = _nvml()
        try:
            handle = nvml.nvmlDeviceGetHandleByUUID(card.uuid)
            nvml.nvmlDeviceGetMemoryInfo(handle, version=nvml.nvmlMemory_v2)
        except nvml.NVMLError as error:
            return isinstance(error, nvml.NVMLError_GpuIsLost)
        return False


def _why_unseen(device: Device) -> str:
    card = f"the NVIDIA card at {device.address}"
    if device.driver == "nvidia":
        return f"{card} has a driver, but its libraries (libcuda.so.1) are not installed here"
    return f"{card} has {f'the {device.driver}' if device.driver else 'no'} driver"


def _numberings(
    cards: Sequence[Card], lost: Sequence[int]
) -> tuple[dict[str, Any], dict[str, int]]:
    """What CUDA would see in the kernel, and each whole GPU's number when all GPUs are visible.

    Both must come from CUDA itself, because it does not always number the GPUs as NVML does.
    """
    try:
        ctypes.CDLL("libcuda.so.1")
    except OSError:
        return {}, {}

    def census(mask: str | None, order: str | None) -> dict[str, Any]:
        script = str(Path(__file__).with_name("nvidia_census.py"))
        hardware = [(card.uuid, card.has_mig) for card in cards]
        return ask_once(["-IS", script], {_MASK: mask, _ORDER: order}, hardware)

    mask, order = os.environ.get(_MASK), os.environ.get(_ORDER)
    with ThreadPoolExecutor() as threads:
        seen, whole = threads.map(census, (mask, None), (order, "PCI_BUS_ID"))
    if lost and not seen.get("gpus"):  # one lost card can keep CUDA from starting on any
        seen = census(_without_lost(mask, cards), order)
    uuids = [gpu["uuid"] for gpu in whole.get("gpus", ())]
    has_mig = any(card.has_mig for card in cards) or any(it.startswith("MIG-") for it in uuids)
    return seen, {} if has_mig else {uuid: number for number, uuid in enumerate(uuids)}


def _without_lost(mask: str | None, cards: Sequence[Card]) -> str:
    if mask is None:
        return ",".join(card.uuid for card in cards)
    entries = takewhile(re.compile(r"\d+$|GPU-").match, map(str.strip, mask.split(",")))
    return ",".join(
        card.uuid
        for entry in entries
        for card in cards
        if entry == str(card.index) or card.uuid.startswith(entry)
    )


@cache
def _nvml() -> Any:
    import pynvml

    with contextlib.suppress(pynvml.NVMLError):
        pynvml.nvmlInit()
    return pynvml


def _cards() -> tuple[tuple[Card, ...], tuple[int, ...], str | None]:
    """The cards that respond, the numbers of the lost cards, and any other NVML error."""
    import pynvml

    try:
        pynvml.nvmlInit()
    except (pynvml.NVMLError_LibraryNotFound, pynvml.NVMLError_DriverNotLoaded):
        return (), (), None
    except pynvml.NVMLError as error:
        return (), (), f"NVML: {error}"
    cards, lost, trouble = [], [], None
    try:
        for index in range(pynvml.nvmlDeviceGetCount()):
            try:
                cards.append(_card(pynvml, index))
            # Once a card is lost, a new process gets "Unknown Error" for the card's handle.
            except (pynvml.NVMLError_GpuIsLost, pynvml.NVMLError_Unknown):
                lost.append(index)
            except pynvml.NVMLError as error:
                trouble = f"NVML: {error}"
    except pynvml.NVMLError as error:
        trouble = f"NVML: {error}"
    finally:
        pynvml.nvmlShutdown()
    return tuple(cards), tuple(lost), trouble


def _card(nvml: Any, index: int) -> Card:
    handle = nvml.nvmlDeviceGetHandleByIndex(index)
    details: dict[str, Any] = {}
    # Each of these queries is unsupported or forbidden on some cards.
    try:
        memory = nvml.nvmlDeviceGetMemoryInfo(handle, version=nvml.nvmlMemory_v2)
        details |= {"memory": memory.total, "used": memory.used}
    except nvml.NVMLError as error:
        if isinstance(error, nvml.NVMLError_GpuIsLost):
            raise
    with contextlib.suppress(nvml.NVMLError):
        running = nvml.nvmlDeviceGetComputeRunningProcesses(handle)
        details["holders"] = {process.pid: process.usedGpuMemory or 0 for process in running}
    with contextlib.suppress(nvml.NVMLError):
        details["has_mig"] = nvml.nvmlDeviceGetMigMode(handle)[0] == nvml.NVML_DEVICE_MIG_ENABLE
    with contextlib.suppress(nvml.NVMLError):
        limits = {nvml.NVML_COMPUTEMODE_EXCLUSIVE_PROCESS: 1, nvml.NVML_COMPUTEMODE_PROHIBITED: 0}
        details["most_processes"] = limits.get(nvml.nvmlDeviceGetComputeMode(handle))
    return Card(index, nvml.nvmlDeviceGetUUID(handle), nvml.nvmlDeviceGetName(handle), **details)


def _target(name: str) -> tuple[str, tuple[int, int], str]:
    form, number, suffix = re.findall(r"(\w+)_(\d+)([af]?)", name)[0]
    return form, divmod(int(number), 10), suffix


def _runs_on(capability: tuple[int, int], form: str, version: tuple[int, int], suffix: str) -> bool:
    """Whether code that was compiled for this target runs on a GPU with that capability.

    Machine code also runs on later minor versions, PTX on every later GPU, and a target with the
    suffix `a` only on exactly its own version.
    """
    if suffix == "a":
        return capability == version
    return capability >= version and (
        capability[0] == version[0] or (form, suffix) == ("compute", "")
    )
