"""Guards the files that a resumed cell hands to a library, which may write them in native code.

A file among a call's arguments that the first try has written is copied before the call. If the
call has changed it, the copy is put back like any other.
"""

import contextlib
import itertools
import os
import re
import stat
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from nb_ddp.base.rewritten import Call, Watcher
from nb_ddp.features.checkpoint.disk import changes
from nb_ddp.features.checkpoint.disk.copies import CHANGED_NATIVELY, NAMED, Copies
from nb_ddp.rank import python_events

_LONGEST_PATH, _MOST_WORDS, _MOST_IN_A_FOLDER = 4096, 64, 10_000
_CLOCKS_MAY_DIFFER = 60.0
_GUARDED_OTHERWISE = ".pt", ".pth", ".bin", ".ckpt", ".safetensors"
"""Such files are large, and `Guard` sees them written."""
_BETWEEN_WORDS = re.compile(r"""[\s=<>|;&'"]+""")


class NamedFiles:
    def __init__(self, copies: Copies, aside: changes.Aside, run_began: float) -> None:
        self._copies, self._aside, self._since = copies, aside, run_began - _CLOCKS_MAY_DIFFER
        self._cells = os.getpid(), threading.get_ident()
        self._named: list[tuple[Path, object]] = []
        self._in_folder: dict[str, list[Path]] = {}

    @contextlib.contextmanager
    def watching(self, watchers: list[Watcher]) -> Iterator[None]:
        watchers.insert(0, self)
        try:
            with python_events.listening(("subprocess.Popen", "os.system"), self._hear_command):
                yield
        finally:
            watchers.remove(self)

    def _hear_command(self, event: str, arguments: tuple[Any, ...]) -> None:
        command = arguments[event != "os.system"]
        for each in command if isinstance(command, list | tuple) else [command]:
            whole = os.fsdecode(each)
            for word in {whole, *_BETWEEN_WORDS.split(whole)[:_MOST_WORDS]}:
                self._name(word)

    def begin(self, call: Call) -> None:
        self.end()
        for each in call.arguments.values():
            self._name(each)

    def _name(self, argument: Any) -> None:
        is_cells = (os.getpid(), threading.get_ident()) == self._cells
        if issubclass(type(argument), str | Path) and is_cells:
            for file in self._written_at(str(argument)):
                self._keep(file, NAMED)
                self._named.append((file, _stamp(file)))

    def end(self) -> None:
        while self._named:
            file, stamp = self._named.pop()
            if _stamp(file) != stamp and self._copies.has(file):
                self._keep(file, CHANGED_NATIVELY)

    def _keep(self, file: Path, mark: str) -> None:
        if not self._copies.has(file, (mark,)):
            with contextlib.suppress(OSError):  # most such files are only read
                self._aside(lambda: self._copies.keep(file, mark))

    def _written_at(self, name: str) -> list[Path]:
        """A separator, such as `"/"` or `"."`, is not meant as a folder."""
        if len(name) > _LONGEST_PATH or not name.strip("./") or not os.path.lexists(name):
            return []
        if name not in self._in_folder:
            path = Path(os.path.realpath(name))
            inner = itertools.islice(_files_in(path), _MOST_IN_A_FOLDER)
            found = [path, *(it for it in inner if it.suffix not in _GUARDED_OTHERWISE)]
            self._in_folder[name] = [*filter(self._is_written, found)]
        return self._in_folder[name]

    def _is_written(self, path: Path) -> bool:
        with contextlib.suppress(OSError):
            is_new = stat.S_ISREG((it := os.lstat(path)).st_mode) and it.st_ctime > self._since
            return is_new and not changes.is_a_librarys(path)
        return False


def _files_in(folder: Path) -> Iterator[Path]:
    for parent, folders, names in os.walk(folder):
        folders[:] = [it for it in folders if not it.startswith(".")]
        yield from (Path(parent, it) for it in names)


def _stamp(file: Path) -> object:
    with contextlib.suppress(OSError):
        return (it := os.lstat(file)).st_ino, it.st_size, it.st_mtime_ns
    return None
