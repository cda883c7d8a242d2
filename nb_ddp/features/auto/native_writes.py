"""For a library's call with a path, which may write there in native code.

Rank 0 makes the call first. If it has changed the file, the others get a path of their own. If it
needs the others before it returns, as Python's `open` does, they go on with the true path.
"""

import contextlib
import os
import re
import stat
from collections.abc import Callable
from pathlib import Path
from typing import Any

import psutil

from nb_ddp.base import system
from nb_ddp.base.rewritten import Call
from nb_ddp.features.auto.copies import Copies
from nb_ddp.features.auto.ranks import ranks
from nb_ddp.rank.rewriting.paths import PATH, WRITES

_READS = re.compile(r"(?i)read|load|^(from|scan)_")
_MOST_COPIED = 256 << 20
_Key = int | str


class NativeWrites:
    def __init__(
        self,
        copies: Copies,
        opened: set[str],
        is_shared: Callable[[str], bool],
        is_writer: Callable[[str], bool],
    ) -> None:
        """`opened` has the files that the writer may not have closed yet."""
        self._copies, self._opened = copies, opened
        self._is_shared, self._is_writer = is_shared, is_writer
        self.has_just_waited = False
        """Then a reader need not wait for the writer again."""
        self._harmless: set[object] = set()
        self._finish: Callable[[], None] | None = None

    def begin(self, call: Call) -> None:
        may_write = bool(WRITES.search(call.name))
        paths = _paths_in(call, may_write)
        options = (it for it in call.arguments.values() if type(it) is str and len(it) < 3)
        kind = call.place, call.name, *options  # such as the mode
        is_tried = kind not in self._harmless and (may_write or not _READS.search(call.name))
        if not (is_tried or self._opened.intersection(paths.values())):
            return
        if not (paths := {key: it for key, it in paths.items() if self._is_shared(it)}):
            return
        self.end()
        ranks.wait_for_all()  # the writer has done all that comes before, and so have the readers
        self.has_just_waited = True
        if not is_tried:
            return
        if self._is_writer(next(iter(paths.values()))):
            before = {key: _look_at(it) for key, it in paths.items()}
            ranks.owed = lambda: self._agree(None, kind, paths, None)
            self._finish = lambda: self._tell(before, paths, kind, may_write)
        else:
            self._agree(None, kind, paths, call, may_write)

    def end(self) -> None:
        finish, self._finish, self.has_just_waited = self._finish, None, False
        if finish:
            finish()

    def _tell(
        self, before: dict[_Key, Any], paths: dict[_Key, str], kind: object, may_write: bool
    ) -> None:
        ranks.owed, written = None, {}
        for key, path in paths.items():
            (stamp, held), (earlier, held_before) = _look_at(path), before[key]
            if stamp != earlier or held > held_before:
                written[key] = earlier is not None
        self._agree(written, kind, paths, None, may_write)
        self.end()

    def _agree(
        self,
        own: dict[_Key, bool] | None,
        kind: object,
        paths: dict[_Key, str],
        call: Call | None,
        may_write: bool = False,
    ) -> None:
        """`own` tells whether each file that the writer's call has changed was there before.

        It is None if that call has not returned. The other ranks pass `call`.
        """
        written: dict[_Key, bool] | None = ranks.first_ranks(own)
        self._finish = None if written == {} else ranks.wait_for_all
        if written is None or not (written or may_write):
            self._harmless.add(kind)
        for key, was_there in (written or {}).items():
            self._opened.add(path := paths[key])
            with ranks.apart():
                if call and not (was_there and _size(path) > _MOST_COPIED):
                    other = self._copies.stand_in(path, was_there)
                    call.arguments[key] = type(call.arguments[key])(other)
        if written and call:  # the writer waits for the call's end, also if it raises
            ranks.owed, self._finish = ranks.wait_for_all, ranks.let_others_go


def _paths_in(call: Call, may_write: bool) -> dict[_Key, str]:
    found = {}
    for key, value in call.arguments.items():
        is_text = type(value) is str and 0 < len(value) < 1024 and value.isprintable()
        if isinstance(value, Path) or (is_text and (may_write or PATH.fullmatch(value))):
            found[key] = os.path.abspath(value)
    return found


def _size(path: str) -> int:
    return system.size_of_folder(Path(path)) if os.path.isdir(path) else os.lstat(path).st_size


def _look_at(path: str) -> tuple[object, int]:
    """What tells of a change, and how often it is open for writing. Anyone may add to a folder."""
    with contextlib.suppress(OSError), ranks.apart():
        status, files = os.lstat(real := os.path.realpath(path)), psutil.Process().open_files()
        near = (it for it in files if real in (it.path, os.path.dirname(it.path)))
        held = sum(getattr(it, "mode", "r") != "r" for it in near)
        is_folder = stat.S_ISDIR(status.st_mode)
        return is_folder or (status.st_ino, status.st_size, status.st_mtime_ns), held
    return None, 0
