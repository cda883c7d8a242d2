"""Keeps the user's files from what a resumed cell does on its way back to the checkpoint.

That code opens logs anew, and after a loop that is cut short it may save a useless model.
"""

import contextlib
import os
import shutil
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from nb_ddp.base import files
from nb_ddp.base.rewritten import Watcher
from nb_ddp.compat import patches
from nb_ddp.features.checkpoint.disk import changes, copies, present
from nb_ddp.features.checkpoint.disk.changes import Aside, Change
from nb_ddp.features.checkpoint.disk.named_files import OnTheWayBack
from nb_ddp.features.checkpoint.disk.writers import Writers
from nb_ddp.features.checkpoint.store import Folder
from nb_ddp.rank import python_events


class Guard:
    def __init__(self, folder: Folder, aside: Aside) -> None:
        self.copies, self._aside = copies.Copies(folder, "files"), aside
        self._began = time.time()
        self.is_cut_short = False
        self._new: dict[Path, bool] = {}
        """The files that were not there, and whether each was written after a loop was cut."""

    @contextlib.contextmanager
    def watching(self, writers: Writers, watchers: list[Watcher], began: float) -> Iterator[None]:
        def hear_command(*facts: Any) -> None:
            if writers.is_cells_thread():
                named.hear_command(*facts)

        watchers.insert(0, named := OnTheWayBack(self._keep_named, self._aside, began))
        with contextlib.ExitStack() as stack:
            stack.callback(watchers.remove, named)
            for each in (
                changes.watching(
                    lambda *it: self._aside(lambda: self._keep(*it)), writers.is_users
                ),
                python_events.listening(("subprocess.Popen", "os.system"), hear_command),
                patches.MAKE_FOLDER.wrapped(_make_folder_again),
            ):
                stack.enter_context(each)
            yield

    def _keep_named(self, file: Path, mark: str) -> None:
        is_due = mark == copies.NAMED or (mark != copies.ABSENT and self.copies.has(file))
        if is_due and not self.copies.has(file, (mark,)):
            with contextlib.suppress(OSError):  # most such files are only read
                self._aside(lambda: self.copies.keep(file, mark))

    def _keep(self, path: Path, change: Change) -> None:
        if change != "remove" and not os.path.lexists(path):
            self._new.setdefault(path, self.is_cut_short and change == "write")
        elif path in self._new:
            return
        elif change != "make":
            self.copies.keep_all(path, change == "remove")
        else:
            self._make_way(path)

    def _make_way(self, path: Path) -> None:
        """The first try has made it. One that is newer may be another rank's lock."""
        with contextlib.suppress(FileNotFoundError):
            if path.lstat().st_ctime < self._began and (path.is_symlink() or path.is_file()):
                self.copies.keep_all(path, is_removed=True)
                path.unlink()

    def new_files(self) -> list[tuple[str, bool]]:
        """But for those that are still open."""
        held = {Path(it.path) for it in files.open_for_writing()}
        return [(str(k), v) for k, v in self._new.items() if k.is_file() and k not in held]

    def spare_open_ones(self) -> list[str]:
        """A file must not change under the native library that holds it open. Returns notices."""
        notices, held = [], {Path(it.path) for it in files.open_for_writing()}
        for file, copy in self.copies.marked(copies.CHANGED_NATIVELY).items():
            if file in held and not self.copies.has(file, (copies.CHANGED,)):
                with contextlib.suppress(FileNotFoundError):  # another rank holds it too
                    if file.stat().st_size < copy.stat().st_size:
                        shutil.copyfile(copy, spare := copies.free_name_beside(file))
                        notices.append(
                            f"The cell has made `{file.name}` anew, and a library holds it open. "
                            f"What the run had written there is in `{spare.name}`."
                        )
                self.copies.drop(file)
        return notices


def remove_wrong(
    new: list[tuple[str, bool]], listed: present.Present, accepts_changes: bool
) -> list[str]:
    """Removes what the run had removed. Returns the results of its training that are missing."""
    missing = []
    for name, may_be_useless in new:
        was_there = present.was_there(listed, Path(name))
        is_lost = was_there and may_be_useless and not accepts_changes
        if is_lost or was_there is False:
            Path(name).unlink(missing_ok=True)
        missing += [name] * bool(is_lost)
    return missing


def _make_folder_again(make: Any, path: Any, *args: Any, **kwargs: Any) -> None:
    try:
        make(path, *args, **kwargs)
    except FileExistsError:
        whole = Path(os.path.abspath(os.fsdecode(path)))
        if not os.path.isdir(path) or changes.is_a_librarys(whole):
            raise


def go_on_writing(put_back: list[Path], saved: list[tuple[Any, Any]]) -> None:
    """`saved` has the files among the variables, each with its name and position."""
    for each in files.open_for_writing():
        if Path(each.path) in put_back:
            os.lseek(each.fd, 0, os.SEEK_END)
    for file, facts in saved:
        is_same = facts and not file.closed and file.name == facts[0] and file.seekable()
        if is_same and os.fstat(file.fileno()).st_size >= facts[1]:
            file.seek(facts[1])
            file.truncate()
