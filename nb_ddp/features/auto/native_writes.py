"""For a library's call with a path, which may write there in native code.

Rank 0 makes the call first. If it has changed the file, the others get a path of their own. If it
needs the others before it returns, as Python's `open` does, they go on with the true path. If it
writes a file that it does not name, each rank writes that, and none goes on before all have.
"""

import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from nb_ddp.base import files, system
from nb_ddp.base.rewritten import Call
from nb_ddp.features.auto.copies import Copies
from nb_ddp.features.auto.ranks import ranks
from nb_ddp.rank.rewriting.paths import PATH, QUOTED_PATH, Trials

_MOST_COPIED, _LONGEST_STATEMENT = 256 << 20, 4096
_STATEMENT = re.compile(r"\s*[A-Za-z]+\s")
_UNNAMED = "a file that is not named"
_Key = tuple[int | str, str]
"""An argument's position or keyword, and the part of it that is a path."""
_Outcome = tuple[dict[_Key, bool], bool]
"""Whether each named file that has changed was there before, and whether any other has changed."""


class _Sight(NamedTuple):
    stamps: dict[_Key, object]
    held: dict[_Key, int]
    """How often each is open for writing."""
    nearby: object


class NativeWrites:
    is_thorough = True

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
        self._trials = Trials()
        self._finish: Callable[[], None] | None = None

    def begin(self, call: Call) -> None:
        paths, is_tried = _paths_in(call), self._trials.is_due(call)
        if not (is_tried or self._opened.intersection(paths.values())):
            return
        if call.may_write and not paths:  # the library has the path already
            paths = {(_UNNAMED, ""): os.path.abspath(_UNNAMED)}
        if not (paths := {key: it for key, it in paths.items() if self._is_shared(it)}):
            return
        self.end()
        ranks.wait_for_all()  # the writer has done all that comes before, and so have the readers
        self.has_just_waited = True
        if not is_tried:
            return
        if self._is_writer(next(iter(paths.values()))):
            before = _look_at(paths, call)
            ranks.owed = lambda: self._agree(None, call, paths)
            self._finish = lambda: self._tell(before, call, paths)
        else:
            self._agree(None, call, paths, is_writer=False)

    def end(self) -> None:
        finish, self._finish, self.has_just_waited = self._finish, None, False
        if finish:
            finish()

    def _tell(self, before: _Sight, call: Call, paths: dict[_Key, str]) -> None:
        ranks.owed, now = None, _look_at(paths, call)
        written = {
            key: earlier is not None
            for key, earlier in before.stamps.items()
            if now.stamps[key] != earlier or now.held[key] > before.held[key]
        }
        self._agree((written, now.nearby != before.nearby), call, paths)
        self.end()

    def _agree(
        self, own: _Outcome | None, call: Call, paths: dict[_Key, str], is_writer: bool = True
    ) -> None:
        """`own` is None if the writer's call has not returned."""
        outcome: _Outcome | None = ranks.first_ranks(own)
        written, has_changed_others = outcome or ({}, False)
        self._finish = ranks.wait_for_all
        if not (outcome and (written or has_changed_others or call.may_write)):
            self._trials.end(call)
        for key, was_there in written.items():
            self._opened.add(path := paths[key])
            with ranks.apart():
                if not (is_writer or (was_there and _size(path) > _MOST_COPIED)):
                    other = self._copies.stand_in(path, was_there)
                    given = call.arguments[key[0]]
                    call.arguments[key[0]] = type(given)(_replaced(str(given), key[1], other))
        if outcome and not is_writer:  # the writer waits for the call's end, also if it raises
            ranks.owed, self._finish = ranks.wait_for_all, ranks.let_others_go


def _paths_in(call: Call) -> dict[_Key, str]:
    found: dict[_Key, str] = {}
    for key, value in call.arguments.items():
        is_text = type(value) is str and 0 < len(value) < 1024 and value.isprintable()
        is_statement = type(value) is str and _STATEMENT.match(value)
        if is_statement and (quoted := QUOTED_PATH.findall(value[:_LONGEST_STATEMENT])):
            found |= {(key, it): os.path.abspath(it) for it in quoted if it.isprintable()}
        elif isinstance(value, Path) or (is_text and (call.may_write or PATH.fullmatch(value))):
            found[key, str(value)] = os.path.abspath(value)
    return found


def _replaced(text: str, path: str, other: str) -> str:
    return (
        other if text == path else QUOTED_PATH.sub(lambda it: {path: other}.get(it[0], it[0]), text)
    )


def _size(path: str) -> int:
    return system.size_of_folder(Path(path)) if os.path.isdir(path) else os.lstat(path).st_size


def _look_at(paths: dict[_Key, str], call: Call) -> _Sight:
    """Anyone may add to a folder, so only its open files count."""
    with ranks.apart():
        real = {key: os.path.realpath(it) for key, it in paths.items() if key[1]}
        stamps = {key: os.path.isdir(it) or files.stamp(it) for key, it in real.items()}
        names = [it.path for it in files.open_for_writing()] if any(stamps.values()) else []
        names += map(os.path.dirname, [*names])
        folders = () if call.may_write else {os.getcwd(), *map(os.path.dirname, real.values())}
        held = {key: names.count(it) for key, it in real.items()}
        return _Sight(stamps, held, {it: files.stamps_in(it) for it in folders})
