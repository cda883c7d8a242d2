"""Makes every GPU that code names stand for one device: the CPU in a rehearsal, or the rank's."""

import os
from typing import Any

import torch

from nb_ddp.compat import patches
from nb_ddp.compat.accelerators.runtime import names_a_gpu

_CPU = torch.device("cpu")
_OF_DDP = ("device_ids", "output_device")
_is_on = _has_patched = False
_own_gpu: torch.device | None = None


def switch(on: bool, own_gpu: torch.device | None) -> None:
    """The same pool may serve a `--cpus` cell next, in which such code must fail."""
    global _is_on, _has_patched, _own_gpu
    _is_on, _own_gpu = on, own_gpu
    if (on or own_gpu) and not _has_patched:
        _has_patched = True
        _patch()


def _stand_in(device: Any) -> Any:
    is_gpu = type(device) is int or (isinstance(device, str | torch.device) and names_a_gpu(device))
    return (_CPU if _is_on else _own_gpu or device) if is_gpu else device


def _make(make: Any, *args: Any, **kwargs: Any) -> Any:
    if "device" in kwargs:
        kwargs["device"] = _stand_in(kwargs["device"])
    return make(*args, **kwargs)


def _call(function: Any, *args: Any, **kwargs: Any) -> Any:
    return _make(function, *map(_stand_in, args), **kwargs)


def _without_devices(init: Any, wrapper: Any, module: Any, *args: Any, **kwargs: Any) -> None:
    if _is_on:
        args = (*(None for _ in args[: len(_OF_DDP)]), *args[len(_OF_DDP) :])
        kwargs = {key: value for key, value in kwargs.items() if key not in _OF_DDP}
    init(wrapper, module, *args, **kwargs)


def _load(load: Any, f: Any, map_location: Any = None, *args: Any, **kwargs: Any) -> Any:
    is_gpu = map_location is None or isinstance(map_location, dict)
    if _own_gpu and is_gpu:  # what was saved from any GPU
        map_location = lambda it, place: it.to(device=_own_gpu) if names_a_gpu(place) else None  # noqa: E731
    return load(f, _CPU if _is_on and is_gpu else _stand_in(map_location), *args, **kwargs)


def _patch() -> None:
    patches.MOVES.wrap(_call)
    patches.TO_GPU.wrap(lambda move, it, *a, **k: it if _is_on else _call(move, it, *a, **k))
    patches.GPU_CONTROLS.wrap(lambda call, *a, **k: None if _is_on else _call(call, *a, **k))
    patches.CURRENT_GPU.wrap(lambda call: int(os.environ["LOCAL_RANK"]) if _is_on else call())
    patches.DDP_DEVICES.wrap(_without_devices)
    patches.LOAD.wrap(_load)
    patches.FACTORIES.wrap(_make)
    for holder, name in patches.FACTORIES.targets():
        # So that pickle finds it, and TorchScript still knows it.
        factory = getattr(holder, name)
        factory.__qualname__ = name
        torch.jit._builtins._register_builtin(factory, f"aten::{name}")
