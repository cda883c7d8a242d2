"""Describes a pool for the sidebar. `labextension/src/snapshot.ts` defines the same types."""

import os
import time
from itertools import groupby
from typing import Any

from nb_ddp.base import text
from nb_ddp.base.sources import is_users_file
from nb_ddp.compat import notebooks
from nb_ddp.model.lines import Lines, user_frame
from nb_ddp.model.traffic import Frame, Stack
from nb_ddp.output.record import Output, PoolRecord, RankStatus, RunRecord
from nb_ddp.output.terminal import unstyled
from nb_ddp.views import status

_LAST_LINES = 8
_MOST_OF_A_LIBRARY = 6
_OLD_AFTER = 2.0


def of_pool(pool: PoolRecord, last_run: RunRecord | None) -> dict[str, Any]:
    record = last_run if last_run and last_run.ranks is pool.ranks else None
    outputs = {each.rank: each for each in record.outputs} if record else {}
    awaited = {rank for each in pool.ranks for rank in each.waiting_for}
    lines = record.lines if record else Lines("")
    return {
        "id": pool.started,
        "label": str(pool.layout),
        "isRehearsal": pool.layout.is_rehearsal,
        "hosts": [each.name for each in pool.layout.hosts],
        "uptime": time.monotonic() - pool.started,
        "damage": pool.damage,
        "ranks": [
            {
                **_of_rank(each, outputs.get(each.rank), lines),
                "isStraggler": (each.rank in awaited or each.slows_the_steps)
                and each.state == "running",
                "usage": [] if each.state == "dead" else list(each.usage),
            }
            for each in pool.ranks
        ],
    }


def of_run(record: RunRecord) -> dict[str, Any]:
    return {
        **_of_cell(record.lines, record.lines.cell_file),
        "seconds": time.monotonic() - record.started,
        "activity": record.activity,
        "whereabouts": status.whereabouts(record),
        "detachedAs": record.detached_as,
        "canLeave": record.offers_to_leave,
    }


def _of_rank(rank: RankStatus, output: Output | None, lines: Lines) -> dict[str, Any]:
    stack = rank.stack
    innermost = user_frame(stack)
    last_lines = output.read(last=_LAST_LINES).lines if output else []
    return {
        "rank": rank.rank,
        "state": rank.state,
        "detail": _detail(rank, output),
        "pid": rank.pid,
        "host": rank.host,
        "device": rank.device,
        "place": innermost and _of_frame(innermost, lines),
        "stack": _of_stack(stack, lines),
        "progress": status.progress(output) if output and stack else None,
        "pace": rank.pace and {"rate": text.rate(rank.pace.steps_a_second), **rank.pace._asdict()},
        "output": [unstyled(line.text)[:200] for line in last_lines],
    }


def _detail(rank: RankStatus, output: Output | None) -> str:
    if output and output.prompt:
        return "waits for your input"
    if rank.state == "running" and rank.silent_for > _OLD_AFTER:
        old = " Its line and stack are from before." * bool(rank.stack)
        return f"No answer for {rank.silent_for:.0f} s, as in a call that holds the GIL.{old}"
    return rank.detail


def _of_stack(stack: Stack, lines: Lines) -> list[dict[str, Any]]:
    """Lists each of the user's frames once, and the last few of each run of library frames."""
    frames: dict[object, dict[str, Any]] = {}
    before: Frame | None = None
    for is_users, run in groupby(stack, lambda frame: is_users_file(frame.file)):
        stretch = list(run)
        kept = stretch if is_users else stretch[-_MOST_OF_A_LIBRARY:]
        for index, frame in enumerate(kept):
            key = frame if is_users else (before, index)
            if key not in frames:
                above = 0 if index else len(stretch) - len(kept)
                frames[key] = _of_frame(frame, lines) | {"times": 0, "omittedAbove": above}
            frames[key]["times"] += 1
        before = stretch[-1]
    return list(frames.values())


def _of_frame(frame: Frame, lines: Lines) -> dict[str, Any]:
    words, file = lines.at(frame), None
    if is_users_file(frame.file) and not lines.origin(frame.file) and os.path.isfile(frame.file):
        # A whole path would push the line's number out of the row.
        words = words.replace(frame.file, os.path.basename(frame.file), 1)
        file = os.path.relpath(os.path.realpath(frame.file), notebooks.first_folder())
    return {
        **_of_cell(lines, frame.file),
        "file": file,
        "text": words,
        "line": lines.number(frame),
        "source": lines.source(frame),
        "isUsers": is_users_file(frame.file),
    }


def _of_cell(lines: Lines, file: str) -> dict[str, Any]:
    origin = lines.origin(file)
    return {"count": origin and origin.number, "cellId": origin and origin.cell_id}
