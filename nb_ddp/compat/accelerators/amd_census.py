"""Prints what HIP or amdsmi sees. It runs as a script, so that neither starts in the kernel."""

import contextlib
import ctypes
import importlib
import json
import struct
import sys
from typing import Any

_NO_DEVICE = 100
# Offsets in hipDeviceProp_tR0600, whose layout is fixed by the function's name.
_SIZE, _NAME, _UUID, _CAPABILITY, _INTEGRATED, _GFX = 1472, 0, 256, 360, 396, 1160


def _load(libraries: list[str]) -> ctypes.CDLL | None:
    for library in libraries:
        with contextlib.suppress(OSError):
            return ctypes.CDLL(library)
    return None


def gpus(libraries: list[str]) -> dict[str, Any]:
    if (hip := _load(libraries)) is None:
        return {"error": "HIP's library (libamdhip64.so) cannot be loaded"}
    count = ctypes.c_int()
    if (status := hip.hipGetDeviceCount(ctypes.byref(count))) not in (0, _NO_DEVICE):
        hip.hipGetErrorString.restype = ctypes.c_char_p
        return {"error": f"{hip.hipGetErrorString(status).decode()} (HIP error {status})"}
    return {"gpus": [_describe(hip, index) for index in range(0 if status else count.value)]}


def _describe(hip: ctypes.CDLL, index: int) -> dict[str, Any]:
    properties, address = ctypes.create_string_buffer(_SIZE), ctypes.create_string_buffer(32)
    hip.hipGetDevicePropertiesR0600(properties, index)
    hip.hipDeviceGetPCIBusId(address, len(address), index)

    def text(offset: int, size: int = 256) -> str:
        return properties.raw[offset : offset + size].partition(b"\0")[0].decode(errors="replace")

    return {
        "name": text(_NAME),
        "serial": text(_UUID, 16),
        "address": address.value.decode(),
        "gfx": text(_GFX).partition(":")[0],  # features follow, as in gfx90a:sramecc+:xnack-
        "capability": struct.unpack_from("ii", properties, _CAPABILITY),
        "is_integrated": any(struct.unpack_from("i", properties, _INTEGRATED)),
    }


def cards() -> dict[str, Any]:
    smi = importlib.import_module("amdsmi")
    smi.amdsmi_init()
    found: dict[str, Any] = {}
    for index, handle in enumerate(smi.amdsmi_get_processor_handles()):
        # Each of these queries is unsupported or forbidden on some cards.
        with contextlib.suppress(smi.AmdSmiException):
            card = found.setdefault(smi.amdsmi_get_gpu_device_bdf(handle), {"index": index})
            with contextlib.suppress(smi.AmdSmiException):
                card["name"] = smi.amdsmi_get_gpu_asic_info(handle)["market_name"]
            running = smi.amdsmi_get_gpu_process_list(handle)
            sizes = {each["pid"]: each["memory_usage"]["vram_mem"] for each in running}
            card["holders"] = {pid: size for pid, size in sizes.items() if size}
    return {"cards": found}


if __name__ == "__main__":
    print(json.dumps(gpus(sys.argv[2:]) if sys.argv[1] == "hip" else cards()))
