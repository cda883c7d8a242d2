"""Notes what a run does to files after a checkpoint, so that a resume can take it back.

The steps that are repeated then find the files as they found them the first time.
"""

import contextlib
import functools
import os
import shutil
import time
from collections.abc import Callable, Collection, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

from nb_ddp.base import threads
from nb_ddp.base.rewritten import Call, Watcher
from nb_ddp.compat import patches
from nb_ddp.features.checkpoint.disk import appends, changes, flags
from nb_ddp.features.checkpoint.disk.changes import Change
from nb_ddp.features.checkpoint.disk.copies import (
    ABSENT,
    BEGUN,
    CHANGED,
    CHANGED_NATIVELY,
    SETTLED,
    WHOLE,
    Copies,
    free_name_beside,
)
from nb_ddp.features.checkpoint.disk.named_files import InTraining
from nb_ddp.features.checkpoint.disk.writers import Writers
from nb_ddp.features.checkpoint.store import SINCE, Folder

REPLAY = "replay"
"""In the place of a checkpoint's name, for what a resumed cell adds on its way back."""
_THREADS_MAY_TAKE = 0.5


class Changed(NamedTuple):
    since: str
    added: appends.Noted
    made: list[Path]
    """Files, links and folders that were not there, the innermost first."""
    begun: list[Path]
    late: dict[Path, bytes | None]
    """What has changed only in the last steps, and may be a flag, with its earlier content."""


class Since:
    is_thorough = False

    def __init__(self, folder: Folder, kept: Callable[[], str]) -> None:
        """`kept` gives the name of the last whole checkpoint."""
        self._folder, self._kept = folder, kept
        self._taken = ""
        """The name of the checkpoint that was taken last, which may not be whole yet."""
        self.run_began, self.writers = time.time(), Writers()
        self._appends = appends.Appends(self._journals_for)
        self._thread = ThreadPoolExecutor(1, threads.PREFIX + "checkpoint")
        self._stack, self._is_in_a_trainer = contextlib.ExitStack(), False
        self._named: InTraining | None = None
        self._flags = flags.Flags(self._settle)
        self._seen: set[Path] = set()
        """The files that Python itself has changed, which need no copy around a library's call."""

    def aside(self, work: Callable[[], Any]) -> Any:
        return self._thread.submit(work).result()

    @contextlib.contextmanager
    def watching(self, watchers: list[Watcher]) -> Iterator[None]:
        watchers.insert(0, self)
        self._stack.callback(watchers.remove, self)
        with self._thread, self._appends.watching(), self._flags.watching(), self._stack:
            try:
                yield
            finally:
                if self._named:  # a checkpoint may outlive the cell
                    self.writers.catch_up(_THREADS_MAY_TAKE)

    def begin(self, call: Call) -> None:
        if self._named and not self._is_in_a_trainer:
            self._named.begin(call)

    def end(self) -> None:
        if self._named:
            self._named.end()

    def note_for(
        self, name: str, known: Collection[Any] = (), is_in_a_trainer: bool = False
    ) -> None:
        """`known` may have open files from before the cell. A trainer tidies its own folders."""
        self.writers.catch_up(_THREADS_MAY_TAKE)
        self._appends.flush(known)
        self._taken, self._is_in_a_trainer = name, is_in_a_trainer
        self._flags.forget()
        self._seen.clear()
        if name not in ("", REPLAY) and not self._named:
            self._named = InTraining(self._keep_named, self.aside, self.run_began)
            self._stack.enter_context(changes.watching(self._before, self.writers.is_in_step))

    def _copies(self, name: str) -> Copies:
        return Copies(self._folder, f"{SINCE}{name}.files")

    def _names(self) -> set[str]:
        return {self._kept(), self._taken} - {""}

    def _names_without(self, file: Path) -> list[str]:
        """A file that is put back whole needs no more."""
        return [it for it in self._names() if not self._copies(it).has(file, WHOLE)]

    def _for_each(self, names: Collection[str], keep: Callable[..., None], *facts: Any) -> None:
        for name in names:
            with contextlib.suppress(OSError):  # with no room for a copy, training goes on
                self.aside(functools.partial(keep, self._copies(name), *facts))

    def _settle(self, path: Path) -> None:
        self._for_each(self._names(), Copies.keep, path, SETTLED)

    def _journals_for(self, file: str) -> list[Path]:
        if not (self.writers.is_in_step() and self._names()):
            return []
        self._seen.add(path := Path(file))
        return [appends.own_journal(self._folder, it) for it in self._names_without(path)]

    def _before(self, path: Path, change: Change) -> None:
        if path in self._flags.left:
            self.aside(lambda: self._flags.make_way(path, change))
        self._seen.add(path)
        self._flags.hear(path, self.writers.is_cells_thread())
        is_there = os.path.lexists(path)
        is_news = change != "remove" if not is_there else change in ("write", "remove")
        if is_news and (change == "append" or not self._is_in_a_trainer):
            self._for_each(self._names_without(path), _keep, path, change, is_there)

    def _keep_named(self, path: Path, mark: str) -> None:
        is_own = path.is_relative_to(Path.cwd()) and not changes.is_a_librarys(path)
        if path not in self._seen and (is_own or mark != ABSENT):
            self._for_each(self._names_without(path), Copies.keep, path, mark)

    def spare_later_changes(self, name: str, run_ended: float) -> list[str]:
        """Keeps what anything else has written since the run's end. Returns notices."""
        notices = []
        for file in self._copies(name).marked(*WHOLE):
            if file.is_file() and not file.is_symlink() and file.stat().st_mtime > run_ended:
                shutil.copyfile(file, spare := free_name_beside(file))
                notices.append(
                    f"`{file.name}` has changed since the run ended, and goes back to its state at "
                    f"the checkpoint. Its later content is in `{spare.name}`."
                )
        return notices

    def drop(self, name: str, file: Path) -> None:
        self._copies(name).drop(file)

    def read(self, name: str) -> Changed:
        copies = self._copies(name)
        made, begun = sorted(copies.marked(ABSENT), reverse=True), [*copies.marked(BEGUN)]
        added, kept = appends.noted_since(self._folder, name), copies.marked(CHANGED)
        recent = {*made, *kept, *map(Path, added)} - copies.marked(SETTLED, CHANGED_NATIVELY).keys()
        late = {
            it: kept[it].read_bytes() if it in kept else None
            for it in recent
            if name != REPLAY and (it not in kept or flags.could_be_one(kept[it]))
        }
        return Changed(name, added, made, begun, late)

    def take_back(self, changed: Changed) -> list[str]:
        """For one rank of a host. Returns the files that have changed."""
        copies, left = self._copies(changed.since), set(filter(flags.could_be_one, changed.late))
        for flag in left:
            copies.drop(flag)
        put_back = copies.put_back()
        for name, writes in changed.added.items():
            appends.take_out(name, set() if Path(name) in left else writes)
        empty = [it for it in changed.begun if it.exists() and not it.stat().st_size]
        for path in *empty, *(it for it in changed.made if it not in left):
            with contextlib.suppress(OSError):  # a folder has something else in it
                path.rmdir() if path.is_dir() and not path.is_symlink() else path.unlink()
        for notes in self._folder.path.glob(f"{SINCE}{changed.since}.*"):
            shutil.rmtree(notes) if notes.is_dir() else notes.unlink()
        return [*map(str, put_back), *changed.added]

    def allow_again(self, changed: Changed) -> None:
        """For the flags that were left, and for folders that could not be removed."""
        self._flags.left = {
            path: earlier
            for path, earlier in changed.late.items()
            if (path in changed.made if path.exists() else earlier is not None)
        }
        folders = [*filter(os.path.isdir, changed.made)]

        def make(plain: Any, path: Any, *args: Any, **kwargs: Any) -> None:
            if (whole := Path(os.path.abspath(os.fsdecode(path)))) in folders:
                folders.remove(whole)
            else:
                plain(path, *args, **kwargs)

        if folders:
            self._stack.enter_context(patches.MAKE_FOLDER.wrapped(make))


def _keep(copies: Copies, path: Path, change: Change, is_there: bool) -> None:
    if is_there:
        copies.keep_all(path, change == "remove")
    elif change == "append":
        copies.keep(path, BEGUN)
    elif change == "make" or path.is_relative_to(Path.cwd()):  # not of a library's cache
        copies.keep(path, ABSENT)
