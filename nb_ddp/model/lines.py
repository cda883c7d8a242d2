"""Formats locations in the user's code for messages."""

import linecache
import os
import re
from collections.abc import Callable
from dataclasses import dataclass
from itertools import groupby
from typing import NamedTuple

from nb_ddp.base.sources import OWN_FOLDER, is_users_file
from nb_ddp.model.traffic import Frame, Stack

_MOST_FRAMES = 20


class Origin(NamedTuple):
    """The cell that some code was typed in."""

    number: int
    """The cell's execution count."""
    cell_id: str | None = None
    dropped: int = 0
    """The number of lines at the top of the cell that the compiled code does not count."""

    def __str__(self) -> str:
        return f"Cell In[{self.number}]"


@dataclass(frozen=True)
class Lines:
    cell_file: str
    origin: Callable[[str], Origin | None] = lambda file: None

    def at(self, frame: Frame) -> str:
        """`line 4: loss.backward()`, with the cell or file where it is not the running cell."""
        cell = self.origin(frame.file)
        words = [] if frame.file == self.cell_file else [str(cell or _short(frame.file))]
        words.append(f"line {self.number(frame)}")
        if frame.function != "<module>":
            words.append(f"in {frame.function}")
        source = self.source(frame)
        return ", ".join(words) + (f": {source}" if source else "")

    def number(self, frame: Frame) -> int:
        """Returns the frame's line number as the notebook editor shows it."""
        cell = self.origin(frame.file)
        return frame.line + (cell.dropped if cell else 0)

    def source(self, frame: Frame) -> str:
        is_cell = frame.file == self.cell_file or self.origin(frame.file)
        source = "" if is_cell else frame.source
        return (source or linecache.getline(frame.file, frame.line)).strip()[:200]

    def innermost(self, stack: Stack) -> str:
        frame = user_frame(stack)
        return self.at(frame) if frame else "outside your code"

    def traceback(self, stack: Stack) -> list[str]:
        """Formats all the user's frames, and only the last of each long run of library frames."""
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
