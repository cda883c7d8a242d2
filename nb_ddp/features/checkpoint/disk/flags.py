"""A small file that the run has set or removed just before its end may tell of that end.

A resume leaves such a flag as it is, or a cell that notes its own crash would crash for ever.
"""

import contextlib
import math
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from nb_ddp.features.checkpoint.disk.changes import Change
from nb_ddp.rank import events
from nb_ddp.rank.events import Order

_LONGEST, _LAST_STEPS = 32, 2


class Flags:
    def __init__(self, settle: Callable[[Path], None]) -> None:
        """`settle` notes that a file is no flag."""
        self._settle, self._first_step = settle, math.inf
        self._ages: dict[Path, int] = {}
        """The steps since each file's first change, until it is settled."""
        self._settled: set[Path] = set()
        self.left: dict[Path, bytes | None] = {}
        """The flags that a resume has left, each with its content at the checkpoint."""

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        with events.STEP_ENDS.subscribed(Order.CHECKPOINTS, self._count_step) as self._counting:
            yield

    def forget(self) -> None:
        self._settled.clear()

    def hear(self, path: Path, is_by_the_cells_thread: bool) -> None:
        """A file that the training changes again and again, such as a counter, is no flag."""
        if path in self._settled or path in self._ages:
            return
        if is_by_the_cells_thread and not self._has_changed_in_training(path):
            self._ages[path] = 0
            self._counting.turn(True)
        else:
            self._settled.add(path)
            self._settle(path)

    def _has_changed_in_training(self, path: Path) -> bool:
        with contextlib.suppress(OSError):
            return path.lstat().st_mtime > self._first_step
        return False

    def _count_step(self) -> None:
        self._first_step = min(self._first_step, time.time())
        due = [path for path, age in self._ages.items() if age + 1 == _LAST_STEPS]
        self._ages = {path: age + 1 for path, age in self._ages.items() if age + 1 < _LAST_STEPS}
        self._settled.update(due)
        self._counting.turn(bool(self._ages))
        for path in due:
            self._settle(path)

    def make_way(self, path: Path, change: Change) -> None:
        """A repeated step must not fail because it finds its own change."""
        if (content := self.left.pop(path)) is None:
            if change == "make" and path.is_file():
                path.unlink()
        elif change in ("write", "remove") and not path.exists():
            path.write_bytes(content)


def could_be_one(path: Path) -> bool:
    """Nothing at all, an empty folder, or one short line."""
    if path.is_symlink() or not path.exists():
        return not path.is_symlink()
    if path.is_dir():
        return not any(path.iterdir())
    is_short = path.is_file() and path.stat().st_size <= _LONGEST
    return is_short and len(path.read_bytes().splitlines()) < 2
