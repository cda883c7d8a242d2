"""Keeps the files that a cell hands to a library, which may write them in native code.

A file among a call's arguments that the run has written is copied before the call. If the call
has changed it or holds it open for writing, the copy is put back like any other.
"""

import contextlib
import itertools
import os
import re
import stat
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

from nb_ddp.base import files
from nb_ddp.base.rewritten import Call
from nb_ddp.features.checkpoint.disk import changes
from nb_ddp.features.checkpoint.disk.copies import ABSENT, CHANGED_NATIVELY, NAMED
from nb_ddp.rank.rewriting.paths import QUOTED_PATH, Trials

_LONGEST_PATH, _MOST_WORDS, _MOST_IN_A_FOLDER = 4096, 64, 10_000
_CLOCKS_MAY_DIFFER = 60.0
_GUARDED_OTHERWISE = ".pt", ".pth", ".bin", ".ckpt", ".safetensors"
"""Such files are large, and `changes.watching` sees them written."""
_BETWEEN_WORDS = re.compile(r"""[\s=<>|;&'"]+""")


class NamedFiles:
    is_thorough = True

    def __init__(self, keep: Callable[[Path, str], None], aside: changes.Aside, began: float):
        """`keep` gets a file and its mark. `began` is the time of the run's first try."""
        self._keep, self._aside, self._since = keep, aside, began - _CLOCKS_MAY_DIFFER
        self._stamps: dict[Path, object] = {}
        self._held: dict[str, int] | None = None

    def begin(self, call: Call) -> None:
        self.end()
        texts = [str(it) for it in call.arguments.values() if issubclass(type(it), str | Path)]
        self._name(
            [*texts, *(it for each in texts for it in QUOTED_PATH.findall(each[:_LONGEST_PATH]))]
        )

    def _name(self, names: Iterable[str]) -> None:
        """A separator, such as `"/"` or `"."`, is not meant as a folder."""
        likely = (it for it in names if len(it) < _LONGEST_PATH and it.isprintable())
        for file in (it for name in likely if name.strip("./") for it in self._files_at(name)):
            if self._is_written(file):
                self._keep(file, NAMED)
                if self._held is None:
                    self._held = self._aside(files.times_open_for_writing)
            elif os.path.lexists(file):
                continue
            self._stamps[file] = files.stamp(file)

    def _files_at(self, name: str) -> list[Path]:
        return [Path(os.path.realpath(name))]

    def _is_written(self, path: Path) -> bool:
        with contextlib.suppress(OSError):
            is_new = stat.S_ISREG((it := os.lstat(path)).st_mode) and it.st_ctime > self._since
            return is_new and not changes.is_a_librarys(path)
        return False

    def end(self) -> None:
        self._keep_changed()

    def _keep_changed(self) -> bool:
        stamps, before, self._stamps, self._held = self._stamps, self._held, {}, None
        held = {} if before is None else self._aside(files.times_open_for_writing)
        opened = {Path(name) for name, count in held.items() if count > (before or {}).get(name, 0)}
        changed = [it for it in stamps if it in opened or files.stamp(it) != stamps[it]]
        for file in changed:
            self._keep(file, CHANGED_NATIVELY if stamps[file] else ABSENT)
        return bool(changed)


class InTraining(NamedFiles):
    """It must be cheap, so it passes over a call that has changed nothing the first time."""

    def __init__(self, *facts: Any) -> None:
        super().__init__(*facts)
        self._trials = Trials()
        self._call: Call | None = None

    def begin(self, call: Call) -> None:
        if self._trials.is_due(call):
            super().begin(call)
            self._call = call

    def end(self) -> None:
        call, self._call = self._call, None
        if call and not self._keep_changed() and not call.may_write:
            self._trials.end(call)


class OnTheWayBack(NamedFiles):
    """It also looks into folders and commands, since these would get a useless model's results."""

    def __init__(self, *facts: Any) -> None:
        super().__init__(*facts)
        self._in_folder: dict[str, list[Path]] = {}

    def hear_command(self, event: str, arguments: tuple[Any, ...]) -> None:
        command = arguments[event != "os.system"]
        for each in map(os.fsdecode, command if isinstance(command, list | tuple) else [command]):
            self._name({each, *_BETWEEN_WORDS.split(each)[:_MOST_WORDS]})

    def _files_at(self, name: str) -> list[Path]:
        if name not in self._in_folder and os.path.lexists(name):
            path = Path(os.path.realpath(name))
            inner = itertools.islice(_files_in(path), _MOST_IN_A_FOLDER)
            found = [path, *(it for it in inner if it.suffix not in _GUARDED_OTHERWISE)]
            self._in_folder[name] = [*filter(self._is_written, found)]
        return self._in_folder.get(name, [])


def _files_in(folder: Path) -> Iterator[Path]:
    for parent, folders, names in os.walk(folder):
        folders[:] = [it for it in folders if not it.startswith(".")]
        yield from (Path(parent, it) for it in names)
