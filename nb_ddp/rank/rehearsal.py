"""Lets code that was written for GPUs rehearse on CPU ranks: each GPU stands for the CPU."""

import contextlib
import os
from collections.abc import Iterator
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from nb_ddp.compat import patches
from nb_ddp.compat.accelerators.runtime import DEVICE_TYPE, names_a_gpu

_CPU = torch.device("cpu")


def _on_cpu(device: Any) -> Any:
    return _CPU if type(device) is int or names_a_gpu(device) else device


class Rehearsal(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self._is_on = self._has_patched = False

    def __torch_function__(self, call: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(call, "__name__", "")
        if name in (DEVICE_TYPE, "pin_memory"):
            return args[0]
        if name in ("to", "_parse_to"):
            args = tuple(map(_on_cpu, args))
        if kwargs and "device" in kwargs:
            kwargs = kwargs | {"device": _on_cpu(kwargs["device"])}
        if name == "device" and (type(args[0]) is int or names_a_gpu(args[0])):
            return _CPU
        return call(*args, **kwargs or {})

    @contextlib.contextmanager
    def during(self, is_on: bool) -> Iterator[None]:
        """The same pool may serve a `--cpus` cell next, in which such code must fail."""
        if is_on and not self._has_patched:
            self._has_patched = True
            self._patch()
        try:
            self._is_on = is_on
            with self if is_on else contextlib.nullcontext():
                yield
        finally:
            self._is_on = False

    def _patch(self) -> None:
        patches.GPU_CONTROLS.wrap(lambda own, *a, **k: None if self._is_on else own(*a, **k))
        patches.CURRENT_GPU.wrap(
            lambda own: int(os.environ["LOCAL_RANK"]) if self._is_on else own()
        )

        @patches.DDP_DEVICES.wrap
        def without_devices(init: Any, wrapper: Any, module: Any, *args: Any, **kwargs: Any) -> Any:
            if self._is_on:
                args = (*(None for _ in args[:2]), *args[2:])
                kwargs = {
                    k: v for k, v in kwargs.items() if k not in ("device_ids", "output_device")
                }
            return init(wrapper, module, *args, **kwargs)

        @patches.LOAD.wrap
        def onto_cpu(
            load: Any, file: Any, map_location: Any = None, *rest: Any, **more: Any
        ) -> Any:
            return load(file, _CPU if self._is_on else map_location, *rest, **more)
