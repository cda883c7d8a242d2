"""Spells a place in the user's code."""

import linecache
import os
import re
from collections.abc import Callable
from dataclasses import dataclass
from itertools import groupby

from nb_ddp.base.sources import OWN_FOLDER, is_users_file
from nb_ddp.model.protocol import Frame, Stack

_MOST_FRAMES = 20


@dataclass(frozen=True)
class Lines:
    cell_file: str
    cell_name: Callable[[str], str | None] = lambda file: None
    """`Cell In[3]` for a cell's file name."""

    def at(self, frame: Frame) -> str:
        """`line 4: loss.backward()`, with the cell or file where it is not the running cell."""
        cell = self.cell_name(frame.file)
        words = [] if frame.file == self.cell_file else [cell or _short(frame.file)]
        words.append(f"line {frame.line}")
        if frame.function != "<module>":
            words.append(f"in {frame.function}")
        is_cell = cell or frame.file == self.cell_file
        source = "" if is_cell else frame.source
        source = (source or linecache.getline(frame.file, frame.line)).strip()
        return ", ".join(words) + (f": {source[:200]}" if source else "")

    def innermost(self, stack: Stack) -> str:
        frame = user_frame(stack)
        return self.at(frame) if frame else "outside your code"

    def traceback(self, stack: Stack) -> list[str]:
        """Every frame of the user's. Of each stretch inside libraries, only the last."""
        rows = []
        for is_own, run in groupby(stack, lambda frame: is_users_file(frame.file)):
            frames = list(run)
            if is_own:
                rows += [self.at(frame) for frame in frames]
            else:
                more = f"({len(frames) - 1} more library frames) " if len(frames) > 2 else ""
                rows += [more + self.at(frame) for frame in frames[-1 if more else 0 :]]
        if len(rows) > _MOST_FRAMES:
            half = _MOST_FRAMES // 2
            rows[half:-half] = [f"({len(rows) - _MOST_FRAMES} more frames)"]
        return [f"  {row}" for row in rows]


def user_frame(stack: Stack) -> Frame | None:
    return next((frame for frame in reversed(stack) if is_users_file(frame.file)), None)


def parse_dump(dump: str) -> Stack | None:
    """The main thread's stack in the last of faulthandler's dumps, if it has been written."""
    for thread in reversed(re.split(r"^(?:Current thread|Thread|Stack) .*$", dump, flags=re.M)):
        found = re.findall(r'^  File "(.*)", line (\d+) in (.*)$', thread, flags=re.M)
        stack = [Frame(file, int(line), function) for file, line, function in reversed(found)]
        if any(frame.file.startswith(OWN_FOLDER) and frame.function == "serve" for frame in stack):
            return [
                f for f in stack if not f.file.startswith((OWN_FOLDER, "<frozen runpy", "<nb_ddp"))
            ]
    return None


def _short(file: str) -> str:
    _, found, inside = file.rpartition("-packages" + os.sep)
    return inside if found else file
