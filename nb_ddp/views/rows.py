"""Chooses the rows of output that fit a budget, and merges the rows of several ranks."""

import json
from collections import Counter, deque
from collections.abc import Callable, Iterable, Mapping
from typing import NamedTuple

from nb_ddp.base import text
from nb_ddp.output.record import MOST_RICH_OUTPUT_BYTES, MOST_RICH_OUTPUTS, Output, RichOutput
from nb_ddp.output.terminal import Line

_ROW_OVERHEAD = 100
_FIRST_LINES = 50
# Rows that arrived within this many seconds of each other are ordered by rank.
_SAME_MOMENT = 0.25


class Omission(NamedTuple):
    text: str


class Row(NamedTuple):
    time: float
    content: str | Omission | RichOutput
    key: str = ""
    """Identifies the row, and stays the same while its content changes."""
    is_moving: bool = False
    """Marks a progress bar. Merged live, it would keep joining and leaving other ranks' bars."""


def omission(count: int) -> str:
    return f"... {count:,} line{'s' * (count != 1)} not shown: see `%ddp logs`"


def _dropped(count: int) -> str:
    limits = f"{MOST_RICH_OUTPUTS}, up to {text.size(MOST_RICH_OUTPUT_BYTES)}"
    return f"... {text.count(count, 'display')} not shown: a rank keeps its newest {limits}"


def cost(words: str, spell: Callable[[str], str]) -> int:
    """The bytes that a line takes in a notebook."""
    return len(json.dumps(spell(words))) + _ROW_OVERHEAD


def fitting(lines: Iterable[Line], budget: int, spell: Callable[[str], str]) -> list[Line]:
    """Returns as many of the first lines as fit into `budget` bytes of a notebook."""
    chosen = []
    for line in lines:
        budget -= cost(line.text, spell)
        if budget < 0:
            break
        chosen.append(line)
    return chosen


def window(output: Output, budget: int, spell: Callable[[str], str]) -> list[Row]:
    """The beginning and the end of a rank's text, and all of its displays."""
    screen = output.read(first=_FIRST_LINES, last=budget // _ROW_OVERHEAD)
    lines = fitting(screen.lines, budget, spell)
    if len(lines) < len(screen.lines):
        lines = fitting(screen.lines[:_FIRST_LINES], budget // 5, spell)
        lines += fitting(screen.lines[len(lines) :][::-1], budget * 4 // 5, spell)[::-1]
    rows: list[Row] = []
    if output.dropped_rich_outputs:
        rows.append(Row(0, Omission(_dropped(output.dropped_rich_outputs)), "dropped"))
    expected = screen.top
    # The sort is stable, so a display stays above the line of the same number.
    items: list[Line | RichOutput] = [*screen.rich_outputs, *lines]
    for item in sorted(items, key=lambda each: each.number):
        if item.number > expected:
            rows.append(Row(item.time, Omission(omission(item.number - expected)), f"{expected}+"))
        if isinstance(item, Line):
            rows.append(Row(item.time, item.text, str(item.number), item.is_redrawn))
        else:
            rows.append(Row(item.time, item, f"display {item.key}"))
        expected = item.number + isinstance(item, Line)
    if screen.lines and (missing := screen.lines[-1].number + 1 - expected) > 0:
        rows.append(Row(screen.lines[-1].time, Omission(omission(missing)), f"{expected}+"))
    return rows


def merge(by_rank: Mapping[int, list[Row]], is_live: bool = False) -> list[tuple[list[int], Row]]:
    """Merges the rows by time, keeping each rank's order, and showing equal rows only once."""
    queues = {
        rank: deque(_keyed(rows, rank if is_live else None))
        for rank, rows in by_rank.items()
        if rows
    }
    holders = Counter(key for queue in queues.values() for key, _ in queue)
    merged = []
    while queues:
        fronts: dict[object, list[int]] = {}
        for rank, queue in queues.items():
            fronts.setdefault(queue[0][0], []).append(rank)
        # A row waits until it is at the front of every rank that has it, unless all rows wait.
        ready = [key for key, ranks in fronts.items() if len(ranks) == holders[key]] or list(fronts)
        times = {key: queues[fronts[key][0]][0][1].time for key in ready}
        soonest = min(times.values())
        key = next(key for key in ready if times[key] <= soonest + _SAME_MOMENT)
        merged.append((fronts[key], queues[fronts[key][0]][0][1]))
        holders[key] -= len(fronts[key])
        for rank in fronts[key]:
            queues[rank].popleft()
            if not queues[rank]:
                del queues[rank]
    return merged


def _keyed(rows: list[Row], owner: int | None) -> Iterable[tuple[object, Row]]:
    """Keys rows by content and count, so that one rank's third `done` matches another's third."""
    seen: Counter[object] = Counter()
    for row in rows:
        content = row.content.digest if isinstance(row.content, RichOutput) else row.content
        key = (content, owner if row.is_moving else None)
        seen[key] += 1
        yield (key, seen[key]), row
