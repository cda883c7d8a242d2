"""A pool as the sidebar gets it. `labextension/src/snapshot.ts` has the same shapes."""

import re
import time
from typing import Any

from nb_ddp.base.sources import is_users_file
from nb_ddp.model.lines import Lines, user_frame
from nb_ddp.model.protocol import Frame
from nb_ddp.output.record import Output, PoolRecord, RankStatus, RunRecord
from nb_ddp.output.terminal import unstyled
from nb_ddp.views import status

_LAST_LINES = 8
_MOST_FRAMES = 16


def of_pool(pool: PoolRecord, last_run: RunRecord | None) -> dict[str, Any]:
    record = last_run if last_run and last_run.ranks is pool.ranks else None
    outputs = {each.rank: each for each in record.outputs} if record else {}
    awaited = {rank for each in pool.ranks for rank in each.waiting_for}
    lines = record.lines if record else Lines("")
    return {
        "label": str(pool.layout),
        "isRehearsal": pool.layout.is_rehearsal,
        "hosts": [each.name for each in pool.layout.hosts],
        "uptime": time.monotonic() - pool.started,
        "damage": pool.damage,
        "ranks": [
            {
                **_of_rank(each, outputs.get(each.rank), lines),
                "isStraggler": each.rank in awaited and each.state == "running",
                "usage": [] if each.state == "dead" else list(each.usage),
            }
            for each in pool.ranks
        ],
    }


def of_run(record: RunRecord, cell_id: str | None) -> dict[str, Any]:
    return {
        "cellId": cell_id,
        "count": _execution_count(record.lines, record.lines.cell_file),
        "seconds": time.monotonic() - record.started,
        "activity": record.activity,
    }


def _of_rank(rank: RankStatus, output: Output | None, lines: Lines) -> dict[str, Any]:
    stack = rank.stack
    innermost = user_frame(stack)
    last_lines = output.read(last=_LAST_LINES).lines if output else []
    return {
        "rank": rank.rank,
        "state": rank.state,
        "detail": "waits for your input" if output and output.prompt else rank.detail,
        "pid": rank.pid,
        "host": rank.host,
        "device": rank.device,
        "place": innermost and _of_frame(innermost, lines),
        "stack": [_of_frame(frame, lines) for frame in stack[-_MOST_FRAMES:]],
        "progress": status.progress(output) if output and stack else None,
        "output": [unstyled(line.text)[:200] for line in last_lines],
    }


def _of_frame(frame: Frame, lines: Lines) -> dict[str, Any]:
    return {
        "text": lines.at(frame),
        "line": frame.line,
        "count": _execution_count(lines, frame.file),
        "isUsers": is_users_file(frame.file),
    }


def _execution_count(lines: Lines, file: str) -> int | None:
    match = re.search(r"In ?\[(\d+)\]", lines.cell_name(file) or "")
    return int(match[1]) if match else None
