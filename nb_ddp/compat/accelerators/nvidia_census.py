"""Prints the GPUs as CUDA numbers them. It runs as a script, so CUDA never starts in the kernel."""

import ctypes
import json
import uuid
from typing import Any

_CAPABILITY_MAJOR, _CAPABILITY_MINOR = 75, 76
_NO_DEVICE = 100


def census() -> dict[str, Any]:
    cuda = ctypes.CDLL("libcuda.so.1")

    def number(function: str, *arguments: int) -> int:
        value = ctypes.c_int()
        getattr(cuda, function)(ctypes.byref(value), *arguments)
        return value.value

    def identity(function: str, device: int) -> str:
        raw = ctypes.create_string_buffer(16)
        getattr(cuda, function, cuda.cuDeviceGetUuid)(raw, device)
        return str(uuid.UUID(bytes=raw.raw))

    report: dict[str, Any] = {"driver": number("cuDriverGetVersion"), "gpus": [], "error": None}
    if status := cuda.cuInit(0):
        reason = ctypes.c_char_p()
        cuda.cuGetErrorString(status, ctypes.byref(reason))
        if status != _NO_DEVICE:
            report["error"] = f"{(reason.value or b'unknown').decode()} (CUDA error {status})"
        return report
    for index in range(number("cuDeviceGetCount")):
        device = number("cuDeviceGet", index)
        name = ctypes.create_string_buffer(256)
        cuda.cuDeviceGetName(name, len(name), device)
        # For a MIG instance, cuDeviceGetUuid identifies the card, and its _v2 the instance.
        card, own = identity("cuDeviceGetUuid", device), identity("cuDeviceGetUuid_v2", device)
        attributes = (_CAPABILITY_MAJOR, _CAPABILITY_MINOR)
        report["gpus"].append(
            {
                "uuid": f"GPU-{own}" if own == card else f"MIG-{own}",
                "card": f"GPU-{card}",
                "name": name.value.decode(),
                "capability": [number("cuDeviceGetAttribute", a, device) for a in attributes],
            }
        )
    return report


if __name__ == "__main__":
    print(json.dumps(census()))
