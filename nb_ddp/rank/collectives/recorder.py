"""Reads torch's flight recorder, which sees collectives that are issued from C++ too."""

import json
import os
import pickle
from typing import Any

import torch

from nb_ddp.compat import internals
from nb_ddp.model.protocol import Operation

Entry = dict[str, Any]

# In these, every rank's first tensor has the same size.
EVEN = {"all_reduce", "broadcast", "reduce", "all_gather_into_tensor", "reduce_scatter_tensor"}
SEES_GLOO = hasattr(internals.native, "_dump_fr_trace_json")
"""Since torch 2.8."""


def switch_on() -> None:
    if not SEES_GLOO:  # its size had another name then
        os.environ["TORCH_NCCL_TRACE_BUFFER_SIZE"] = os.environ["TORCH_FR_BUFFER_SIZE"]


def gloo() -> list[Entry]:
    """The latest collectives, oldest first."""
    entries = _read("_dump_fr_trace_json")
    return [e for e in entries if not (e["is_p2p"] or e["profiling_name"].startswith("nccl:"))]


def nccl(only_unfinished: bool) -> list[Entry]:
    """The latest operations, oldest first.

    An uneven all_gather or reduce_scatter has an entry for each of its parts. Those never end.
    """
    return [
        entry
        for entry in _read("_dump_nccl_trace_json", onlyActive=only_unfinished)
        if entry["profiling_name"].startswith("nccl:")
        and not entry["profiling_name"].endswith("_oop")
        and not (only_unfinished and entry["retired"])
    ]


def forget_nccl() -> None:
    """An entry that never ends keeps events which torch lends out again, to a capture too."""
    if reset := getattr(internals.native, "_reset_fr_recording_nccl", None):
        reset()


def _read(name: str, **options: bool) -> list[Entry]:
    dump = getattr(internals.native, name, None)
    return json.loads(dump(**options)).get("entries", []) if dump else []


def stack_at(time_ns: int) -> list[tuple[str, int, str]]:
    """Where the unfinished NCCL operation of that moment was issued, innermost call first."""
    entries = pickle.loads(internals.native._dump_nccl_trace(onlyActive=True)).get("entries", [])
    frames: Any = next(
        (each["frames"] for each in entries if each["time_created_ns"] == time_ns), []
    )
    return [(frame["filename"], frame["line"], frame["name"]) for frame in frames]


def operation(entry: Entry, group: str, number: int) -> Operation:
    name = entry["profiling_name"].partition(":")[2].removeprefix("all_reduce_")
    if name in EVEN and entry["input_sizes"]:
        shape, dtype = tuple(entry["input_sizes"][0]), _dtype(entry["input_dtypes"][0])
        return Operation(group, number, name, shape, dtype)
    return Operation(group, number, name)


def _dtype(recorded: str) -> str:
    """The recorder says `Float` where Python says `float32`."""
    dtype = getattr(torch, recorded.lower(), None)
    return str(dtype).removeprefix("torch.") if isinstance(dtype, torch.dtype) else recorded
