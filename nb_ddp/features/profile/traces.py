"""Joins the ranks' traces on one clock, and sums them up."""

import json
import math
import os
import tempfile
import time
import zlib
from collections import Counter, defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from nb_ddp.features.profile.data import MARK, UNTRACED, Profile, Stretch, Trace
from nb_ddp.model.layout import Layout

Event = dict[str, Any]
_PHASES = {
    "enumerate(DataLoader)": "data",
    "autograd::engine::": "backward",
    "Optimizer.": "optimizer",
}
_OF_THE_HOST = {*_PHASES.values(), "forward and other"}
_EXCHANGES = ("gloo:", "nccl", "rccl")
_ON_GPU = ("kernel", "gpu_memcpy", "gpu_memset")
_ON_HOST = ("cpu_op", "user_annotation")
_MOST_OPERATORS = 8
_RESOLUTION = 1500


def join(traces: dict[int, Trace], layout: Layout, folder: str) -> Profile:
    events = {rank: _events(rank, traces, layout) for rank in sorted(traces)}
    spans = {rank: [it for it in own if _is_work(it)] for rank, own in events.items()}
    every = [it for own in events.values() for it in own if _is_work(it) or it["name"] == MARK]
    start = min((each["ts"] for each in every), default=0)
    length = max((each["ts"] + each["dur"] for each in every), default=0) - start
    for event in (each for own in events.values() for each in own if "ts" in each):
        event["ts"] = round(max(0, event["ts"] - start), 3)
    profile = Profile(min(each.steps for each in traces.values()))
    phases: dict[str, Counter[int]] = defaultdict(Counter)
    operators: dict[str, Counter[int]] = defaultdict(Counter)
    for rank, own in spans.items():
        per_step = 1000 * (traces[rank].steps or 1)
        for lane, stretches in _lanes(own).items():
            profile.lanes[rank, lane] = _merged(stretches, length / _RESOLUTION, 1000)
            for each in _merged(stretches, 0, per_step):
                phases[each.kind][rank] += each.end - each.start  # type: ignore[assignment]
        on_host = sum(phases[kind][rank] for kind in _OF_THE_HOST & phases.keys())
        if len(marks := [it["ts"] for it in events[rank] if it["name"] == MARK]) > 1:
            phases[UNTRACED][rank] = max(0, (max(marks) - min(marks)) / per_step - on_host)
        for name, spent in _own_times(own):
            operators[name][rank] += spent / per_step  # type: ignore[assignment]
    profile.phases, profile.operators = _by_cost(phases), _by_cost(operators, _MOST_OPERATORS)
    profile.file = _write([each for own in events.values() for each in own], folder)
    return profile


def _by_cost(table: dict[str, Counter[int]], most: int | None = None) -> dict[str, Any]:
    names = sorted(table, key=lambda name: -max(table[name].values()))
    return {name: dict(table[name]) for name in names[:most]}


def _events(rank: int, traces: dict[int, Trace], layout: Layout) -> list[Event]:
    """Returns a rank's events, with process and flow ids that no other rank uses."""
    trace = json.loads(zlib.decompress(traces[rank].content).decode(errors="replace"), strict=False)
    # Hosts' clocks may differ, but all got the cell at nearly the same moment.
    began = min(it.began for r, it in traces.items() if layout.host_of(r) == layout.host_of(rank))
    shift = (trace.get("baseTimeNanoseconds", 0) - int(began * 1e9)) / 1000
    events = [it for it in trace["traceEvents"] if isinstance(it.get("pid"), int)]
    busy = {it["pid"]: it["cat"] in _ON_GPU for it in events if _is_work(it)}
    numbers = {pid: 100 * (rank + 1) + place for place, pid in enumerate(busy)}
    kept = [
        {"ph": "M", "name": "process_name", "pid": numbers[pid], "args": {"name": name}}
        for pid, is_gpu in busy.items()
        for name in [f"rank {rank}" + " GPU" * is_gpu]
    ]
    for event in events:
        if event["pid"] in numbers and (event["ph"] != "M" or event["name"] == "thread_name"):
            event |= {"pid": numbers[event["pid"]], "ts": event.get("ts", 0) + shift}
            if isinstance(event.get("id"), int):
                event["id"] = event["id"] * layout.size + rank
            kept.append(event)
    return _ended_with_the_profile(kept)


def _ended_with_the_profile(events: list[Event]) -> list[Event]:
    """The last optimizer's step is still open while the profiler stops and waits for the GPU."""
    end = max((it["ts"] for it in events if it["name"] == MARK), default=math.inf)
    for event in (it for it in events if it["ph"] == "X" and it.get("cat") in _ON_HOST):
        event["dur"] = 0 if event["name"] == MARK else max(0, min(event["dur"], end - event["ts"]))
    return events


def _is_work(event: Event) -> bool:
    return event["ph"] == "X" and event.get("cat") in (*_ON_HOST, *_ON_GPU) and event["dur"] > 0


def _is_exchange(event: Event) -> bool:
    """Whether the event is communication. NCCL's call on the host only queues it, so is not."""
    name = event["name"].lower()
    return bool(name.startswith(_EXCHANGES if event["cat"] in _ON_GPU else "gloo:"))


def _lanes(events: list[Event]) -> dict[str, list[Stretch]]:
    lanes: dict[str, list[Stretch]] = {"host": [], "GPU": [], "exchange": []}
    counted_until = 0.0  # so that no moment counts twice, in nested calls or in two threads
    for event in sorted(events, key=lambda each: (each["ts"], -each["dur"])):
        start, end, name = event["ts"], event["ts"] + event["dur"], event["name"]
        phase = next((it for key, it in _PHASES.items() if name.startswith(key)), None)
        if _is_exchange(event):
            lanes["exchange"].append(Stretch(start, end, "communication"))
        elif event["cat"] in _ON_GPU:
            lanes["GPU"].append(Stretch(start, end, "GPU kernels"))
        elif end > counted_until and (phase or event["cat"] == "cpu_op"):
            since, counted_until = max(start, counted_until), end
            lanes["host"].append(Stretch(since, end, phase or "forward and other"))
    return {name: stretches for name, stretches in lanes.items() if stretches}


def _merged(stretches: list[Stretch], gap: float, unit: float) -> list[Stretch]:
    merged: list[Stretch] = []
    last: dict[str, int] = {}
    for start, end, kind in stretches:
        if kind in last and start - (before := merged[last[kind]]).end <= gap:
            merged[last[kind]] = before._replace(end=max(before.end, end))
        else:
            last[kind] = len(merged)
            merged.append(Stretch(start, end, kind))
    return [Stretch(start / unit, end / unit, kind) for start, end, kind in merged]


def _own_times(events: list[Event]) -> Iterator[tuple[str, float]]:
    """Yields the time of each GPU kernel or, if there are none, each operator's self time."""
    chosen = [each for each in events if each["cat"] in _ON_GPU]
    chosen = chosen or [each for each in events if each["cat"] == "cpu_op" or _is_exchange(each)]
    outer: dict[object, list[Event]] = defaultdict(list)
    for event in sorted(chosen, key=lambda each: (each["ts"], -each["dur"])):
        stack = outer[event["pid"], event["tid"]]
        while stack and stack[-1]["ts"] + stack[-1]["dur"] <= event["ts"]:
            stack.pop()
        if stack and event["cat"] == "cpu_op":
            yield stack[-1]["name"], -event["dur"]
        yield event["name"], event["dur"]
        stack.append(event)


def _write(events: list[Event], folder: str) -> str:
    """Writes the trace to a new file, beside the notebook if that is possible."""
    name, content = time.strftime("profile-%Y%m%d-%H%M%S-"), json.dumps({"traceEvents": events})
    try:
        descriptor, path = tempfile.mkstemp(".json", name, folder)
    except OSError:
        descriptor, path = tempfile.mkstemp(".json", name)
    with os.fdopen(descriptor, "w") as file:
        file.write(content)
    return Path(path).name if Path(path).parent == Path(folder) else path
