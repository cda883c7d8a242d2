"""Notes what a run does to files after a checkpoint, so that a resume can take it back.

The steps that are repeated then find the files as they found them the first time. Only a flag
that the run has set or removed just before its end stays so, since it may tell of that end.
"""

import contextlib
import functools
import itertools
import os
import shutil
from collections.abc import Callable, Collection, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

from nb_ddp.base import threads
from nb_ddp.compat import patches
from nb_ddp.features.checkpoint.disk import appends, changes
from nb_ddp.features.checkpoint.disk.changes import Change
from nb_ddp.features.checkpoint.disk.copies import ABSENT, BEGUN, CHANGED, SETTLED, Copies
from nb_ddp.features.checkpoint.store import SINCE, Folder
from nb_ddp.rank import events
from nb_ddp.rank.events import Order

REPLAY = "replay"
"""In the place of a checkpoint's name, for what a resumed cell adds on its way back."""
_LONGEST_FLAG, _LAST_STEPS = 32, 2


class Changed(NamedTuple):
    since: str
    added: appends.Noted
    made: list[Path]
    """Files, links and folders that were not there, the innermost first."""
    begun: list[Path]
    late: set[Path]
    """What has changed only in the last steps, and may be a flag."""


class Since:
    def __init__(self, folder: Folder, kept: Callable[[], str]) -> None:
        """`kept` gives the name of the last whole checkpoint."""
        self._folder, self._kept = folder, kept
        self._taken = ""
        """The name of the checkpoint that was taken last, which may not be whole yet."""
        self._appends = appends.Appends(self._journals_for)
        self._thread = ThreadPoolExecutor(1, threads.PREFIX + "checkpoint")
        self._stack, self._hears_changes = contextlib.ExitStack(), False
        self._is_in_a_trainer = False
        self._ages: dict[Path, int] = {}
        """The steps since each file's first change, until it is settled."""
        self._settled: set[Path] = set()

    def aside(self, work: Callable[[], Any]) -> Any:
        return self._thread.submit(work).result()

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        with self._thread, self._appends.watching(), self._stack:
            yield

    def begin(self, name: str, known: Collection[Any] = (), is_in_a_trainer: bool = False) -> None:
        """`known` may have open files from before the cell. A trainer tidies its own folders."""
        self._appends.flush(known)
        self._taken, self._is_in_a_trainer = name, is_in_a_trainer
        self._settled.clear()
        if name not in ("", REPLAY) and not self._hears_changes:
            self._hears_changes = True
            counting = events.STEP_ENDS.subscribed(Order.CHECKPOINTS, self._count_step)
            self._counting = self._stack.enter_context(counting)
            self._stack.enter_context(changes.watching(self._before))

    def _count_step(self) -> None:
        due = [path for path, age in self._ages.items() if age + 1 == _LAST_STEPS]
        self._ages = {path: age + 1 for path, age in self._ages.items() if age + 1 < _LAST_STEPS}
        self._settled.update(due)
        self._counting.turn(bool(self._ages))
        for path, name in itertools.product(due, self._names()):
            with contextlib.suppress(OSError):
                self.aside(functools.partial(_settle, self._copies(name), path))

    def _copies(self, name: str) -> Copies:
        return Copies(self._folder, f"{SINCE}{name}.files")

    def _names(self) -> set[str]:
        return {self._kept(), self._taken} - {""}

    def _journals_for(self, file: Path) -> list[Path]:
        """A file that is put back whole needs no more."""
        names = (it for it in self._names() if not self._copies(it).has(file))
        return [appends.own_journal(self._folder, it) for it in names]

    def _before(self, path: Path, change: Change) -> None:
        is_there = os.path.lexists(path)
        if path not in self._settled:
            self._ages.setdefault(path, 0)
            self._counting.turn(True)
        is_news = change != "remove" if not is_there else change in ("write", "remove")
        if is_news and (change == "append" or not self._is_in_a_trainer):
            for copies in (it for it in map(self._copies, self._names()) if not it.has(path)):
                with contextlib.suppress(OSError):  # with no room for a copy, training goes on
                    self.aside(functools.partial(_keep, copies, path, change, is_there))

    def read(self, name: str) -> Changed:
        copies = self._copies(name)
        made, begun = sorted(copies.marked(ABSENT), reverse=True), [*copies.marked(BEGUN)]
        added, kept = appends.noted_since(self._folder, name), copies.marked(CHANGED)
        late = {*made, *kept, *map(Path, added)} - copies.marked(SETTLED).keys()
        late = {it for it in late if it not in kept or _is_a_flag(kept[it])}
        return Changed(name, added, made, begun, set() if name == REPLAY else late)

    def take_back(self, changed: Changed) -> list[str]:
        """For one rank of a host. Returns the files that have changed."""
        copies, flags = self._copies(changed.since), set(filter(_is_a_flag, changed.late))
        for flag in flags:
            copies.drop(flag)
        put_back = copies.put_back()
        for name, writes in changed.added.items():
            appends.take_out(name, set() if Path(name) in flags else writes)
        empty = [it for it in changed.begun if it.exists() and not it.stat().st_size]
        for path in *empty, *(it for it in changed.made if it not in flags):
            with contextlib.suppress(OSError):  # a folder has something else in it
                path.rmdir() if path.is_dir() and not path.is_symlink() else path.unlink()
        for notes in self._folder.path.glob(f"{SINCE}{changed.since}.*"):
            shutil.rmtree(notes) if notes.is_dir() else notes.unlink()
        return [*map(str, put_back), *changed.added]

    def allow_again(self, folders: list[Path]) -> None:
        """For folders that the repeated steps will make, and that could not be removed."""

        def make(plain: Any, path: Any, *args: Any, **kwargs: Any) -> None:
            if (whole := Path(os.path.abspath(os.fsdecode(path)))) in folders:
                folders.remove(whole)
            else:
                plain(path, *args, **kwargs)

        if folders:
            self._stack.enter_context(patches.MAKE_FOLDER.wrapped(make))


def _is_a_flag(path: Path) -> bool:
    """Nothing at all, an empty folder, or one short line."""
    if path.is_symlink() or not path.exists():
        return not path.is_symlink()
    if path.is_dir():
        return not any(path.iterdir())
    is_short = path.is_file() and path.stat().st_size <= _LONGEST_FLAG
    return is_short and len(path.read_bytes().splitlines()) < 2


def _settle(copies: Copies, path: Path) -> None:
    if _is_a_flag(path):
        copies.keep(path, SETTLED)


def _keep(copies: Copies, path: Path, change: Change, is_there: bool) -> None:
    if is_there:
        copies.keep_all(path, change == "remove")
    elif change == "append":
        copies.keep(path, BEGUN)
    elif change == "make" or path.is_relative_to(Path.cwd()):  # not of a library's cache
        copies.keep(path, ABSENT)
