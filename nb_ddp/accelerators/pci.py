"""The accelerators on the PCI bus. Linux lists them with or without a driver."""

import os
from dataclasses import dataclass
from pathlib import Path

ROOT = Path("/")
_DISPLAY, _PROCESSING = 0x03, 0x12
# As JAX knows them. Google's other devices are disks and network cards.
_TPUS = {0x27, 0x56, 0x5E, 0x62, 0x63, 0x6F, 0x76, 0x7C, 0x83}
# AMD's integrated graphics and the old display chips of servers have numbers outside this.
_AMD_CARDS = range(0x6600, 0x9000)
_NODES = {
    "NVIDIA": ("nvidia[0-9]*",),
    "AMD": ("kfd",),
    "Intel": ("dri/renderD*",),
    "Habana": ("accel/accel*", "hl[0-9]*"),
    "Google": ("accel[0-9]*", "vfio/[0-9]*"),
}
_NAMES = {"Intel": "Intel GPU (XPU)", "Habana": "Intel Gaudi", "Google": "Google TPU"}


@dataclass(frozen=True)
class Device:
    vendor: str
    address: str
    driver: str
    """Empty if it has none."""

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
    """A read from a device that is gone gives all ones."""
    try:
        with open(_folder(address) / "config", "rb", buffering=0) as config:
            # A virtual function's identity, which comes first, is all ones anyway.
            return config.read(12) == b"\xff" * 12
    except OSError:
        return _folder("").is_dir() and not _folder(address).exists()


def accelerators() -> list[Device]:
    """Those that this process was given, by address. A container also lists its host's."""
    found = []
    for folder in sorted(_folder("").glob("*")):
        if vendor := _vendor(folder.name):
            driver = (folder / "driver").resolve().name if (folder / "driver").exists() else ""
            found.append(Device(vendor, folder.name, driver))
    return list(filter(_is_given, found))


def _vendor(address: str) -> str | None:
    """None for whatever is no accelerator, such as integrated graphics."""
    vendor, model, kind = (int(read(address, f) or "0", 16) for f in ("vendor", "device", "class"))
    match vendor:
        case 0x10DE if kind >> 16 == _DISPLAY:
            return "NVIDIA"
        case 0x1002 if kind >> 16 in (_DISPLAY, _PROCESSING) and model in _AMD_CARDS:
            return "AMD"
        case 0x8086 if kind >> 16 == _DISPLAY and not address.endswith(":00:02.0"):
            return None if read(address, "physfn/device") else "Intel"  # or a slice of that one
        case 0x1DA3:
            return "Habana"
        case 0x1AE0 if model in _TPUS:
            return "Google"
    return None


def _is_given(device: Device) -> bool:
    if device.driver in ("vfio-pci", "pci-stub") and device.vendor != "Google":
        return False  # it is kept for a virtual machine
    if device.driver == "radeon":
        return False  # it is older than ROCm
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
