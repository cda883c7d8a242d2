"""Calls torch's GPU functions. torch calls AMD's GPUs `cuda` too, so this is vendor-neutral.

`torch.accelerator` is used where the GPU is already initialized. It cannot tell whether a GPU is.
"""

import re
import struct
from dataclasses import dataclass
from typing import Any

from nb_ddp.compat.private import uses

DEVICE_TYPE = "cuda"
FIRST_GPU = f"{DEVICE_TYPE}:0"
BACKEND_FLAGS = (
    *("cudnn.enabled", "cudnn.benchmark", "cudnn.deterministic", "cudnn.allow_tf32"),
    "cuda.matmul.allow_fp16_reduced_precision_reduction",
    "cuda.matmul.allow_bf16_reduced_precision_reduction",
)
"""Switches under `torch.backends`."""
PRECISION_OWNERS = ("cuda.matmul.", "cudnn.", "cudnn.conv.", "cudnn.rnn.")
"""The objects under `torch.backends` that have an `fp32_precision` setting."""


def device_name(index: int) -> str:
    return f"{DEVICE_TYPE}:{index}"


def names_a_gpu(device: object) -> bool:
    kind = type(device)
    is_device = isinstance(device, str) or (kind.__module__, kind.__name__) == ("torch", "device")
    return is_device and bool(re.fullmatch(rf"{DEVICE_TYPE}(:\d+)?", str(device)))


def is_on_gpu(tensor: Any) -> bool:
    return bool(tensor.is_cuda)


def is_started(torch: Any) -> bool:
    return bool(torch.cuda.is_initialized())


@uses(
    "torch.cuda._is_in_bad_fork",
    "A pool may fail where an import has started CUDA.",
    lambda _: False,
)
def is_spoiled_by_fork(torch: Any) -> bool:
    return bool(torch.cuda._is_in_bad_fork())


def synchronize(torch: Any, device: Any) -> None:
    if device.type == DEVICE_TYPE:
        torch.accelerator.synchronize(device)


def uuid(torch: Any, device: Any) -> str:
    return str(torch.cuda.get_device_properties(device).uuid)


def release_memory(torch: Any) -> None:
    torch.cuda.empty_cache()


def memory_on_others(torch: Any, device: Any) -> dict[int, int]:
    """The bytes that this process holds on each GPU other than `device`."""
    others = set(range(torch.cuda.device_count())) - {device.index}
    return {index: torch.cuda.memory_reserved(index) for index in others}


def current_device(torch: Any) -> Any:
    """This initializes the GPU."""
    return torch.device(DEVICE_TYPE, torch.cuda.current_device())


def graph_class(torch: Any) -> Any:
    return torch.cuda.CUDAGraph


def is_capturing(torch: Any) -> bool:
    return bool(torch.cuda.is_current_stream_capturing())


def mark(torch: Any, device: Any) -> Any:
    """Records an event that completes when the work queued so far on the current stream does."""
    return torch.cuda.current_stream(device).record_event()


def timed_mark(torch: Any, device: Any) -> Any:
    return torch.cuda.current_stream(device).record_event(torch.cuda.Event(enable_timing=True))


def is_aside(torch: Any, device: Any) -> bool:
    return bool(torch.cuda.current_stream(device) != torch.cuda.default_stream(device))


def memory(torch: Any, device: Any) -> tuple[int, int, int, int]:
    """The GPU's free and total bytes, and those that this torch has reserved and allocated."""
    cuda = torch.cuda
    free, total = cuda.mem_get_info(device)
    return free, total, cuda.memory_reserved(device), cuda.memory_allocated(device)


def reserved_on(torch: Any, index: int) -> int:
    return int(torch.cuda.memory_reserved(index)) if torch and is_started(torch) else 0


@uses("torch.cuda._sleep", "The self-test's host does not run ahead of its GPU.")
def keep_busy(torch: Any, device: Any, seconds: float = 0.004) -> None:
    """Queues about `seconds` of work, if `device` is a GPU."""
    if device.type == DEVICE_TYPE:
        torch.cuda._sleep(int(seconds * 1e9))


def collectives_version(torch: Any, device: Any) -> str:
    """The version of NCCL or RCCL. Empty on a CPU."""
    has_one = device.type == DEVICE_TYPE and torch.distributed.is_nccl_available()
    return ".".join(map(str, torch.cuda.nccl.version())) if has_one else ""


_QUEUES = (
    "torch.cuda.{_lazy_seed_tracker,_queued_calls}",
    "A seed for the GPU alone does not travel until the GPU has been started.",
)


@uses(*_QUEUES, lambda torch: _seeded(torch.initial_seed()))
def random_state(torch: Any) -> bytes:
    """The state of the GPU's generator or, before the GPU is initialized, the state it will get.

    Initializing the GPU therefore does not look like a change of state.
    """
    if is_started(torch):
        return bytes(torch.cuda.get_rng_state().tolist())
    # Until the GPU is initialized, torch queues these calls, and runs the latest seeding last.
    seedings = filter(None, torch.cuda._lazy_seed_tracker.get_calls())
    for call, _ in reversed([*torch.cuda._queued_calls, *seedings]):
        if state := _state_after(call):
            return state
    # The generator would get an arbitrary seed. The CPU's seed is as good, and is known in advance.
    set_random_state(torch, _seeded(torch.initial_seed()))
    return _seeded(torch.initial_seed())


def generator(torch: Any) -> Any:
    return torch.cuda.default_generators[torch.cuda.current_device()]


def seed(torch: Any, number: int) -> None:
    if is_started(torch):
        generator(torch).manual_seed(number)


@uses(*_QUEUES)
def set_random_state(torch: Any, state: bytes) -> None:
    cuda, restore = torch.cuda, _Restore(torch, state)
    if is_started(torch):
        cuda.set_rng_state(restore.tensor())
        return
    # This state must override every queued one, and a later call of torch's must override it in
    # turn. So drop the queued seeds and states, and put this one at the end of the queue.
    cuda._lazy_seed_tracker.__init__()
    cuda._queued_calls[:] = [each for each in cuda._queued_calls if not _state_after(each[0])]
    cuda._queued_calls.append((restore, []))


@dataclass(frozen=True)
class _Restore:
    torch: Any
    state: bytes

    def tensor(self) -> Any:
        return self.torch.frombuffer(bytearray(self.state), dtype=self.torch.uint8)

    def __call__(self) -> None:
        # Any GPU may become the current device.
        for generator in self.torch.cuda.default_generators:
            generator.set_state(self.tensor())


def _seeded(seed: int) -> bytes:
    return struct.pack("Qq", seed % 2**64, 0)  # the seed, and how far the stream has been read


def _state_after(call: Any) -> bytes | None:
    """The state that a queued call will give the first GPU's generator, or None if it sets none."""
    if isinstance(call, _Restore):
        return call.state
    if getattr(call, "__module__", None) != "torch.cuda.random":
        return None
    cells = zip(call.__code__.co_freevars, call.__closure__ or (), strict=True)
    given = {name: cell.cell_contents for name, cell in cells}
    if "new_state" in given and not given["device"].index:
        return bytes(given["new_state"].tolist())
    return _seeded(given["seed"]) if "seed" in given else None
