"""For one cell, redirects every GPU that code names to the rank's device (in a rehearsal, the CPU).

A torch function mode changes the arguments. torch's functions stay the same objects, because its
own contexts and compilers know them by identity.
"""

import contextlib
import functools
import os
import sys
import threading
import zipfile
from collections.abc import Iterator
from typing import Any

import torch
from torch.overrides import TorchFunctionMode, handle_torch_function, has_torch_function

from nb_ddp.base import threads
from nb_ddp.compat import patches
from nb_ddp.compat.accelerators.runtime import DEVICE_TYPE
from nb_ddp.compat.internals import autograd
from nb_ddp.rank import events
from nb_ddp.rank.events import Order

_OF_DDP = ("device_ids", "output_device")
_TO, _TO_GPU, _PIN = torch.Tensor.to, getattr(torch.Tensor, DEVICE_TYPE), torch.Tensor.pin_memory
_parse_move: Any = None
_BEFORE_TORCHS_OWN = 0


class _Redirect(TorchFunctionMode):
    """`torch.compile` traces this class, so it must stay plain Python."""

    target: torch.device | None = None
    """None between cells, since a thread may keep the mode."""

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs, target = kwargs or {}, self.target
        if "device" in kwargs:
            kwargs = {**kwargs, "device": _stand_in(kwargs["device"])}
        # Older releases of dynamo can trace neither a set of functions, nor every function's name.
        if func is _TO_GPU and target is not None:
            options = {key: value for key, value in kwargs.items() if key != "device"}
            return args[0].to(target, None, *args[2:], **options)
        if func is _PIN and target is not None and target.type == "cpu":
            return args[0]
        if func is torch.device and target is not None and target.type == "cpu" and args:
            return target if _stand_in(args[0]) is target else func(*args, **kwargs)
        if func is _TO or func is _parse_move:
            args = [_stand_in(each) for each in args]
        return func(*args, **kwargs)


_mode: Any = _Redirect()
_paused: dict[int, bool] = {}
"""For each thread that is inside an optimizer's step: whether the mode was on before the step."""


def _stand_in(device: Any) -> Any:
    if isinstance(device, str):
        is_gpu = device == DEVICE_TYPE or device.startswith(f"{DEVICE_TYPE}:")
    else:
        is_gpu = device.type == DEVICE_TYPE if type(device) is torch.device else type(device) is int
    return _mode.target if is_gpu and _mode.target is not None else device


@contextlib.contextmanager
def redirected_to(target: torch.device) -> Iterator[None]:
    global _parse_move
    _parse_move = autograd.parser_of_moves()
    _hook_loading()
    with contextlib.ExitStack() as stack:
        for each in (
            patches.DEFAULT_DEVICE.wrapped(_with_stand_ins),
            patches.GPU_CONTROLS.wrapped(_ignore if target.type == "cpu" else _with_stand_ins),
            patches.FAST_PATHS.wrapped(_keep_fast_path),
            events.BACKWARD.subscribed(Order.DEVICES, _with_mode),
            events.BEFORE_STEP.subscribed(Order.DEVICES, _before_update),
            events.AFTER_STEP.subscribed(Order.DEVICES, lambda *_: _resume()),
            _in_new_threads(),
        ):
            stack.enter_context(each)
        if hasattr(torch.jit, "load"):  # torch 2.16 has no TorchScript
            stack.enter_context(patches.SCRIPT_LOAD.wrapped(_load_script))
        if target.type == "cpu":
            place = int(os.environ["LOCAL_RANK"])
            stack.enter_context(patches.CURRENT_GPU.wrapped(lambda _: place))
            stack.enter_context(events.DDP_INIT.subscribed(Order.DEVICES, _without_devices))
        else:  # `mem_get_info` would create a CUDA context on the GPU that it is given
            stack.enter_context(patches.FREE_MEMORY.wrapped(_with_stand_ins))
        try:
            _mode.target = target
            _mode.__enter__()
            yield
        finally:
            _mode.target = None
            _paused.clear()
            autograd.remove_function_mode(_mode)


def _with_stand_ins(call: Any, *args: Any, **kwargs: Any) -> Any:
    return call(*map(_stand_in, args), **{key: _stand_in(it) for key, it in kwargs.items()})


def _ignore(*_: Any, **__: Any) -> None:
    pass


def _without_devices(init: Any, wrapper: Any, module: Any, *args: Any, **kwargs: Any) -> None:
    args = (*(None for _ in args[: len(_OF_DDP)]), *args[len(_OF_DDP) :])
    init(wrapper, module, *args, **{key: it for key, it in kwargs.items() if key not in _OF_DDP})


@functools.cache
def _hook_loading() -> None:
    def place(storage: Any, location: str) -> Any:
        """Returning None lets torch choose the device."""
        device = _stand_in(location)
        return None if device is location else storage.to(device=device)

    torch.serialization.register_package(_BEFORE_TORCHS_OWN, lambda _: None, place)


def _load_script(load: Any, f: Any, map_location: Any = None, *args: Any, **kwargs: Any) -> Any:
    """TorchScript's loader has no hook, and goes to the GPU that the file names."""
    if map_location is None and isinstance(f, str | os.PathLike) and zipfile.is_zipfile(f):
        with zipfile.ZipFile(f) as file:
            pickles = (file.read(it) for it in file.namelist() if it.endswith("/data.pkl"))
            is_for_gpu = any(f"{DEVICE_TYPE}:".encode() in each for each in pickles)
        map_location = DEVICE_TYPE if is_for_gpu else None
    return load(f, _stand_in(map_location), *args, **kwargs)


def _keep_fast_path(_: Any, module: Any, *args: Any, **kwargs: Any) -> Any:
    """Runs attention layers with the mode off, since any mode disables their fused path.

    The fused path gives different values.
    """
    call = torch.nn.Module.__call__  # with any hook that has been added since
    if not (module.training or torch.compiler.is_compiling()) and has_torch_function((module,)):
        layers = module.modules()
        if all(type(each).__module__.startswith("torch.nn.") for each in layers):
            # This makes the mode call the layer, and torch turns a mode off during its own calls.
            return handle_torch_function(call, (), module, *args, **kwargs)
    return call(module, *args, **kwargs)


def _with_mode(run: Any, *args: Any, **kwargs: Any) -> Any:
    """Turns the mode back on inside `backward()`, where hooks and checkpointed layers run."""
    with _mode:
        return run(*args, **kwargs)


def _before_update(optimizer: Any, args: Any, kwargs: Any) -> None:
    """Pauses the mode for torch's own optimizers. They name no GPU, and it slows them by half."""
    has_closure = len(args) > 1 or kwargs.get("closure")
    is_torchs = type(optimizer).__module__.startswith("torch.optim.")
    if is_torchs and not has_closure:
        _paused.setdefault(threading.get_ident(), autograd.remove_function_mode(_mode))


def _resume() -> None:
    if _paused.pop(threading.get_ident(), False):
        _mode.__enter__()


@contextlib.contextmanager
def _in_new_threads() -> Iterator[None]:
    """Turns the mode on in new threads too, since a mode applies to only one thread.

    The profile function is Python's hook for the start of a thread.
    """
    earlier = threading.getprofile()

    def enter(*_: object) -> None:
        sys.setprofile(earlier)
        if not threading.current_thread().name.startswith(threads.PREFIX):
            _mode.__enter__()

    threading.setprofile(enter)
    try:
        yield
    finally:
        threading.setprofile(earlier)
