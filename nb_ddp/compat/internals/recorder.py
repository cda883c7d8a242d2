"""Reads torch's flight recorder, which sees collectives that are issued from C++ too."""

import functools
import json
import os
import pickle
from typing import Any

import torch

from nb_ddp.compat.private import has_torch, uses

Entry = dict[str, Any]

_NATIVE = "torch._C._distributed_c10d"
_UNNAMED = "A report of a hang may not name DDP's own collectives, and a few hangs are not proven."
_native: Any = torch._C._distributed_c10d
_SPELLINGS = {"all_to_all_single": "all_to_all"}


def switch_on() -> None:
    if not has_torch("2.8"):  # the variable for the buffer's size had another name
        os.environ["TORCH_NCCL_TRACE_BUFFER_SIZE"] = os.environ["TORCH_FR_BUFFER_SIZE"]


@functools.cache
def sees_gloo() -> bool:
    return _of_backend(onlyActive=True) is not None


@uses(f"{_NATIVE}._dump_fr_trace_json", _UNNAMED, since="2.8")
def _of_backend(**options: Any) -> list[Entry] | None:
    return list(json.loads(_native._dump_fr_trace_json(**options)).get("entries", []))


@uses(f"{_NATIVE}._dump_nccl_trace_json", _UNNAMED)
def _of_first_nccl(**options: Any) -> list[Entry] | None:
    return list(json.loads(_native._dump_nccl_trace_json(**options)).get("entries", []))


def ends_batches_early() -> bool:
    """In torch 2.15, nccl2 records a batch of sends and receives as complete when it is issued."""
    return not has_torch("2.16")


def gloo() -> list[Entry]:
    """The latest collectives, oldest first."""
    entries = _of_backend() or []
    return [e for e in entries if not (e["is_p2p"] or e["profiling_name"].startswith("nccl"))]


def nccl(is_nccl2: bool, only_unfinished: bool) -> list[Entry] | None:
    """The latest operations, oldest first. None if there is no record.

    For the original NCCL backend, this queries the GPU about each one, and holds the GIL meanwhile.
    For nccl2, an operation is unfinished until a watchdog has seen it end, up to a second later.
    """
    read = functools.partial(_of_backend, backend="nccl2") if is_nccl2 else _of_first_nccl
    if (entries := read(onlyActive=only_unfinished)) is None:
        return None
    return [
        entry
        for entry in entries
        if entry["profiling_name"].startswith("nccl")
        # An uneven all_gather or reduce_scatter has an entry for each part. Those never end.
        and not entry["profiling_name"].endswith("_oop")
        and not (only_unfinished and entry["retired"])
    ]


def has_given_up(since_ns: int) -> bool:
    """For torch 2.6: whether the watchdog has dropped a running operation, after an error."""
    entries = [] if has_torch("2.7") else _of_first_nccl(onlyActive=True) or []
    return any(
        each["retired"] and each["state"] == "started" and each["time_created_ns"] > since_ns
        for each in entries
    )


@uses(
    f"{_NATIVE}._reset_fr_recording_nccl",
    "Capturing a CUDA graph may fail after an uneven all_gather.",
    since="2.10",
)
def forget_nccl() -> None:
    """Clears the record of NCCL operations.

    An entry that never ends holds CUDA events which torch reuses, even inside a graph capture.
    """
    _native._reset_fr_recording_nccl()


@uses(
    f"{_NATIVE}._dump_nccl_trace {_NATIVE}._dump_fr_trace",
    "A report of a hang may lack the line of one of DDP's own collectives.",
    lambda *_: [],
)
def stack_at(time_ns: int, is_nccl2: bool) -> list[tuple[str, int, str]]:
    """The stack of the unfinished NCCL operation issued at `time_ns`, innermost call first."""
    if is_nccl2:
        dumped = _native._dump_fr_trace(onlyActive=True, backend="nccl2")
    else:
        dumped = _native._dump_nccl_trace(onlyActive=True)
    entries = pickle.loads(dumped).get("entries", [])
    frames: Any = next((it["frames"] for it in entries if it["time_created_ns"] == time_ns), [])
    return [(frame["filename"], frame["line"], frame["name"]) for frame in frames]


def name_of(entry: Entry) -> str:
    name: str = entry["profiling_name"].partition(":")[2].removeprefix("all_reduce_")
    return _SPELLINGS.get(name, name)


def first_input(entry: Entry) -> tuple[tuple[int, ...], str] | None:
    """The first input's shape and dtype. The recorder says `Float` where Python says `float32`."""
    if not entry["input_sizes"]:
        return None
    recorded = entry["input_dtypes"][0]
    dtype = getattr(torch, recorded.lower(), None)
    name = str(dtype).removeprefix("torch.") if isinstance(dtype, torch.dtype) else recorded
    return tuple(entry["input_sizes"][0]), name
