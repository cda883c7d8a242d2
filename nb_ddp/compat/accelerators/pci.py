"""The accelerators on the PCI bus. Linux lists them with or without a driver."""

import os
from dataclasses import dataclass
from pathlib import Path

ROOT = Path("/")
_DISPLAY, _PROCESSING = 0x03, 0x12
# The TPUs' device ids, as JAX lists them. Google's other devices are disks and network cards.
_TPUS = {0x27, 0x56, 0x5E, 0x62, 0x63, 0x6F, 0x76, 0x7C, 0x83}
# These device ids leave out integrated graphics, and cards that are too old for any torch.
_NVIDIA_FROM = 0x1340  # Maxwell
_VEGAS = (range(0x66A0, 0x66B0), range(0x6860, 0x6880), range(0x69A0, 0x69B0))
_AMD_CARDS = (*_VEGAS, range(0x7310, 0x7800))
_NODES = {
    "NVIDIA": ("nvidia[0-9]*",),
    "AMD": ("kfd",),
    "Intel": ("dri/renderD*",),
    "Habana": ("accel/accel*", "hl[0-9]*"),
    "Google": ("accel[0-9]*", "vfio/[0-9]*"),
    "Amazon": ("neuron[0-9]*",),
    "Huawei": ("davinci[0-9]*",),
}
_NAMES = {
    "Intel": "Intel GPU (XPU)",
    "Habana": "Intel Gaudi",
    "Google": "Google TPU",
    "Amazon": "AWS Trainium or Inferentia",
    "Huawei": "Huawei Ascend",
}


@dataclass(frozen=True)
class Device:
    vendor: str
    address: str
    driver: str
    """Empty if the device has no driver."""

    @property
    def name(self) -> str:
        return read(self.address, "product_name") or _NAMES.get(self.vendor, f"{self.vendor} GPU")


def _folder(address: str) -> Path:
    return ROOT / "sys/bus/pci/devices" / address


def read(address: str, file: str) -> str:
    try:
        return (_folder(address) / file).read_text(errors="replace").strip()
    except OSError:
        return ""


def has_fallen_off(address: str) -> bool:
    """Whether the device is gone from the bus. Reading its configuration then gives all ones."""
    try:
        with open(_folder(address) / "config", "rb", buffering=0) as config:
            # Read past the ids at the start, which are all ones for a healthy virtual function too.
            return config.read(12) == b"\xff" * 12
    except OSError:
        return _folder("").is_dir() and not _folder(address).exists()


def accelerators() -> list[Device]:
    """The accelerators that this process may use, ordered by address.

    Inside a container, Linux also lists the host's other devices, so those are filtered out.
    """
    found = []
    for folder in sorted(_folder("").glob("*")):
        if vendor := _vendor(folder.name):
            driver = (folder / "driver").resolve().name if (folder / "driver").exists() else ""
            found.append(Device(vendor, folder.name, driver))
    return list(filter(_is_given, found))


def _vendor(address: str) -> str | None:
    """The vendor's name, or None if the device is no accelerator, such as integrated graphics."""
    vendor, model, kind = (int(read(address, f) or "0", 16) for f in ("vendor", "device", "class"))
    match vendor:
        case 0x10DE if kind >> 16 == _DISPLAY and model >= _NVIDIA_FROM:
            return "NVIDIA"
        case 0x1002 if kind >> 16 in (_DISPLAY, _PROCESSING) and any(
            model in r for r in _AMD_CARDS
        ):
            return "AMD"
        # Intel's integrated graphics has the address 00:02.
        case 0x8086 if kind >> 16 == _DISPLAY and ":00:02." not in address:
            return "Intel"
        case 0x1DA3:
            return "Habana"
        case 0x1AE0 if model in _TPUS:
            return "Google"
        case 0x1D0F if model >> 12 == 7:  # the others are disks, network cards and displays
            return "Amazon"
        case 0x19E5 if model >> 12 == 0xD:
            return "Huawei"
    return None


def _is_given(device: Device) -> bool:
    if device.driver in ("vfio-pci", "pci-stub") and device.vendor != "Google":
        return False  # the device is reserved for a virtual machine
    if device.driver in ("", "nouveau"):
        return not _is_in_container()
    nodes = [node for each in _NODES[device.vendor] for node in (ROOT / "dev").glob(each)]
    if "SLURM_JOB_ID" in os.environ:  # a job sees every device file, and may open only its own
        return any(os.access(node, os.R_OK) for node in nodes)
    return bool(nodes)


def _is_in_container() -> bool:
    marks = (".dockerenv", "run/.containerenv", ".singularity.d", "run/systemd/container")
    return any((ROOT / mark).exists() for mark in marks) or any(
        name in os.environ for name in ("container", "KUBERNETES_SERVICE_HOST")
    )
