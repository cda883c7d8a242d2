"""Lets code that was written for GPUs rehearse on CPU ranks: each GPU stands for the CPU."""

import os
from typing import Any

import torch

from nb_ddp.compat import patches
from nb_ddp.compat.accelerators.runtime import names_a_gpu

_CPU = torch.device("cpu")
_OF_DDP = ("device_ids", "output_device")
_is_on = _has_patched = False


def switch(on: bool) -> None:
    """The same pool may serve a `--cpus` cell next, in which such code must fail."""
    global _is_on, _has_patched
    _is_on = on
    if on and not _has_patched:
        _has_patched = True
        _patch()


def _on_cpu(device: Any) -> Any:
    is_gpu = type(device) is int or (isinstance(device, str | torch.device) and names_a_gpu(device))
    return _CPU if _is_on and is_gpu else device


def _make(make: Any, *args: Any, **kwargs: Any) -> Any:
    if "device" in kwargs:
        kwargs["device"] = _on_cpu(kwargs["device"])
    return make(*args, **kwargs)


def _without_devices(init: Any, wrapper: Any, module: Any, *args: Any, **kwargs: Any) -> None:
    if _is_on:
        args = (*(None for _ in args[: len(_OF_DDP)]), *args[len(_OF_DDP) :])
        kwargs = {key: value for key, value in kwargs.items() if key not in _OF_DDP}
    init(wrapper, module, *args, **kwargs)


def _load(load: Any, f: Any, map_location: Any = None, *args: Any, **kwargs: Any) -> Any:
    is_gpu = map_location is None or isinstance(map_location, dict)
    return load(f, _CPU if _is_on and is_gpu else _on_cpu(map_location), *args, **kwargs)


def _patch() -> None:
    patches.MOVES.wrap(lambda move, *args, **kwargs: _make(move, *map(_on_cpu, args), **kwargs))
    patches.TO_GPU.wrap(lambda move, it, *a, **k: it if _is_on else move(it, *a, **k))
    patches.GPU_CONTROLS.wrap(lambda call, *a, **k: None if _is_on else call(*a, **k))
    patches.CURRENT_GPU.wrap(lambda call: int(os.environ["LOCAL_RANK"]) if _is_on else call())
    patches.DDP_DEVICES.wrap(_without_devices)
    patches.LOAD.wrap(_load)
    patches.FACTORIES.wrap(_make)
    for holder, name in patches.FACTORIES.targets():
        # So that pickle finds it, and TorchScript still knows it.
        factory = getattr(holder, name)
        factory.__qualname__ = name
        torch.jit._builtins._register_builtin(factory, f"aten::{name}")
