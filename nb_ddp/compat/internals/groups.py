"""torch's tables of process groups, and the backends behind a group."""

import contextlib
import ctypes
import os
import time
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d

from nb_ddp.compat.private import has_torch, uses

_C10D = "torch.distributed.distributed_c10d"
_CPU, _CUDA = torch.device("cpu"), torch.device("cuda")
_NCCL_PUTS_OFF_FREEING = 22200
_LOG_LEVEL = "FLAGS_caffe2_log_level"
ONLY_FATAL = 3
_WATCHDOG_MAY_TAKE = 0.5
UNPROVEN = "Hangs are not proven: interrupt such a cell, or use `--timeout`."
NO_SUBGROUPS = "Hangs in subgroups are not proven, and after a stop they must be made again."
_WORLD = f"{_C10D}._world", f"{UNPROVEN} After a stop, subgroups must be made again."
_BACKEND = "torch.distributed.ProcessGroup._get_backend", UNPROVEN

USERS_NAMES = {
    "allreduce": "all_reduce",
    "allgather": "all_gather",
    "_allgather_base": "all_gather_into_tensor",
    "all_gather_single": "all_gather_into_tensor",
    "_reduce_scatter_base": "reduce_scatter_tensor",
    "reduce_scatter_single": "reduce_scatter_tensor",
    "alltoall": "all_to_all",
    "alltoall_base": "all_to_all",
    "all_to_all_single": "all_to_all",
    "gather_single": "gather",
    "allreduce_coalesced": "all_reduce_coalesced",
    "allgather_into_tensor_coalesced": "all_gather_coalesced",
    "all_gather_single_coalesced": "all_gather_coalesced",
    "reduce_scatter_tensor_coalesced": "reduce_scatter_coalesced",
    "reduce_scatter_single_coalesced": "reduce_scatter_coalesced",
}
"""ProcessGroup's methods, under the names that users know."""


@uses(*_WORLD)
def tables() -> Any:
    """torch's tables of process groups, or None if this release keeps them in an unknown place."""
    world: Any = c10d._world
    return world


def live() -> dict[str, Any]:
    if world := tables():
        return {name: group for group, name in list(world.pg_names.items())}
    return {each.group_name: each for each in [dist.group.WORLD] if each}


def name_of(group: Any) -> str | None:
    return world.pg_names.get(group) if (world := tables()) else None


def members(group: Any) -> tuple[int, ...]:
    try:
        return tuple(dist.get_process_group_ranks(group))
    except (KeyError, ValueError):  # the group is still being made, or has been destroyed
        return ()


def register(group: Any, backend: str, store: Any, ranks: tuple[int, ...]) -> None:
    """Enters a new group in torch's tables, a moment before torch itself would.

    `backend` is what `get_backend` will return for the group.
    """
    if world := tables():
        world.pg_map[group] = backend, store
        world.pg_group_ranks[group] = {rank: place for place, rank in enumerate(ranks)}


def made_so_far() -> int:
    """How many groups torch has counted so far. The next group is named after this count."""
    return int(world.group_count) if (world := tables()) else 0


def set_made_so_far(count: int) -> None:
    if world := tables():
        world.group_count = count


@uses(f"{_C10D}._new_process_group_helper", NO_SUBGROUPS)
def make(**recipe: Any) -> Any:
    return c10d._new_process_group_helper(**recipe)[0]


@uses(*_BACKEND)
def _backend(group: Any, device: torch.device) -> Any:
    with contextlib.suppress(RuntimeError):  # the group has no backend for that device
        return group._get_backend(device)


def nccl_backend(group: Any) -> Any:
    backend = _backend(group, _CUDA)
    backend = getattr(backend, "wrapped_pg", backend)
    return backend if type(backend).__name__.startswith("ProcessGroupNCCL") else None


def cpu_backend(group: Any) -> Any:
    return _backend(group, _CPU)


def is_nccl2(backend: Any) -> bool:
    """Whether this is the default backend since torch 2.15, which has a single communicator."""
    return type(backend).__name__ == "ProcessGroupNCCL2"


def has_failed(backend: Any) -> bool:
    """Whether torch's watchdog has seen an error of this NCCL backend. torch 2.6 does not say."""
    return hasattr(backend, "get_error") and backend.get_error().name == "COMM_ERROR"


def waits_at_a_future() -> bool:
    """In torch 2.15, asking for a collective's future makes the stream wait for it at once."""
    return has_torch("2.15") and not has_torch("2.16")


@uses("torch._C._distributed_c10d.Backend._get_sequence_number_for_group", UNPROVEN)
def operations_issued(backend: Any) -> int | None:
    """The backend's count of operations, even those from C++.

    gloo counts sends and receives too.
    """
    try:
        return int(backend._get_sequence_number_for_group())
    except RuntimeError:
        return 0


def can_count(world: Any) -> bool:
    backend = cpu_backend(world)
    return bool(backend and name_of(world)) and operations_issued(backend) is not None


@uses(
    "torch.distributed.ProcessGroup._enable_collectives_timing",
    "On GPUs, a report of a hang may not name DDP's own collectives.",
    lambda _: False,
)
def time_collectives(group: Any) -> bool:
    """Turns timing on, so the flight recorder can tell a started kernel from a queued one."""
    group._enable_collectives_timing()
    return True


@uses("torch.distributed.ProcessGroup._end_coalescing", UNPROVEN)
def close_batch(group: Any, device: torch.device) -> None:
    if world := tables():
        world.pg_coalesce_state.pop(group, None)
    group._end_coalescing(device)


@uses(
    "torch.distributed.ProcessGroupNCCL._comm_ptr",
    "A stop can crash a rank whose GPU is a thousand launches behind.",
    lambda _: False,
    since="2.8",
)
def end_kernels(backend: Any) -> bool:
    """Makes the backend's NCCL kernels give up, and frees nothing. Returns False if it cannot.

    No thread may be inside NCCL when a communicator is freed. After ncclGroupStart, ncclCommAbort
    only sets the flag that the kernels watch, and leaves the rest to ncclGroupEnd. That is never
    called here, so call this from a thread that is not used again, and `backend.abort()` later.
    """
    version = ctypes.c_int()
    try:
        # This finds the NCCL that torch itself uses.
        nccl = ctypes.CDLL("libtorch_cuda.so", os.RTLD_NOLOAD)
        if not hasattr(nccl, "ncclGetVersion") or nccl.ncclGetVersion(ctypes.byref(version)):
            return False
        communicator = ctypes.c_void_p(backend._comm_ptr())
    except (OSError, RuntimeError):
        return False
    is_safe = bool(communicator) and version.value >= _NCCL_PUTS_OFF_FREEING
    return is_safe and not (nccl.ncclGroupStart() or nccl.ncclCommAbort(communicator))


def aborts_one_by_one() -> bool:
    """Before torch 2.8, a backend aborts its communicators in turn, and a hung one blocks that."""
    return not has_torch("2.8")


def sibling_backend(group: Any, store: Any, timeout: timedelta) -> Any:
    """Another NCCL backend with the group's name and ranks. Only releases before 2.8 need one."""
    backend: Any = dist.ProcessGroupNCCL
    options = backend.Options()
    options.group_name, options._timeout = group.group_name, timeout
    holder: Any = dist.ProcessGroup(store, group.rank(), group.size())
    sibling = backend(store, group.rank(), group.size(), options)
    holder._register_backend(_CUDA, holder.BackendType.NCCL, sibling)
    holder._enable_collectives_timing()
    return sibling


def barrier_ignores_gpu() -> bool:
    """In torch 2.6, a group with two backends gives its barrier to gloo."""
    return not has_torch("2.7")


def events_end_with_their_thread() -> bool:
    """In torch 2.6, a collective's events return to a cache that is freed when its thread ends."""
    return not has_torch("2.7")


def forget_failed_collectives() -> None:
    """Resets torch's count of pending collectives, so that a graph capture can begin.

    In torch 2.6, a capture waits until the watchdog has seen every collective end, even one that
    raised.
    """
    if has_torch("2.7"):
        return
    library = ctypes.CDLL("libtorch_cuda.so", os.RTLD_NOLOAD)
    pending, forget = (
        getattr(library, f"_ZN2at4cuda9CUDAGraph25{verb}_pending_event_queriesEv")
        for verb in ("num", "dec")
    )
    if pending():
        torch.cuda.synchronize()
        time.sleep(_WATCHDOG_MAY_TAKE)
        for _ in range(pending()):
            forget()


def set_log_level(level: int) -> int:
    """Sets the log level of torch's C++ code, and returns the previous level.

    If torch lacks the flag, the only loss is that a stop prints more.
    """
    try:
        flag = ctypes.c_int.in_dll(ctypes.CDLL("libc10.so", os.RTLD_NOLOAD), _LOG_LEVEL)
    except (OSError, ValueError):
        return level
    before, flag.value = flag.value, level
    return before
