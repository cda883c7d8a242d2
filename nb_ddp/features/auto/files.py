"""One rank changes files and runs commands. The others wait for it, and get its result or error.

A rank's temporary files, and libraries' caches, stay each rank's own affair.
"""

import contextlib
import os
import pickle
import re
import shutil
import sys
import tempfile
import threading
from collections.abc import Callable
from pathlib import Path, PurePath
from typing import Any, Literal
from urllib.parse import quote, unquote, urlsplit

from nb_ddp.base import text, workspace
from nb_ddp.base.files import is_path
from nb_ddp.base.rewritten import Watcher
from nb_ddp.base.sources import OWN_FOLDER, is_users_file
from nb_ddp.compat import patches
from nb_ddp.compat.internals import autograd
from nb_ddp.compat.slices import Slice
from nb_ddp.features.auto import joining, stand_ins
from nb_ddp.features.auto.copies import Copies
from nb_ddp.features.auto.native_writes import NativeWrites
from nb_ddp.features.auto.ranks import ranks
from nb_ddp.features.auto.sharding import saving
from nb_ddp.features.auto.trees import Tree
from nb_ddp.rank import stacks
from nb_ddp.rank.notebook import helper

_HAS_OWN_LOCKS = re.compile(
    r"/(huggingface_hub(?!/(repocard|hub_mixin|serialization))|datasets/(builder|arrow_|load|utils)"
    r"|(filelock|triton|joblib|numba|wandb|mlflow|multiprocessing|torch/_inductor|torch/_dynamo)/)"
)
"""A rank that waited for the others while it held such a lock would wait for ever."""
_NO_FILE = re.compile(r"/proc/|/dev/(?!shm/)")
_WRITE_WHEN_DUE = ("/tensorboard/", "/tensorboardX/", "/logging/handlers.py")
"""These write at moments that differ between ranks."""
_TAKE_TWO_PATHS = frozenset(
    {"rename", "replace", "link", "symlink", "move", "unpack_archive"}
    | {"copy", "copy2", "copyfile", "copytree"}
)
_CHANGE = patches.FILE_CHANGES, patches.FILE_COPIES, patches.TENSORS_WRITE, *patches.NATIVE_WRITES
_Who = Literal["each", "one", "one at once"]


class Files:
    def __init__(self, cell_id: int, folder: Path) -> None:
        self._cell_id, self._copies = cell_id, Copies(folder / f"copies{ranks.rank}")
        self._temporary: set[str] = set()
        self._opened: set[str] = set()
        self._writes_in: dict[str, bool] = {}
        self._writers_names: dict[str, str] = {}
        """A library may name a file by chance or by the time, and so otherwise on each rank."""
        self._native = NativeWrites(
            self._copies, self._opened, lambda it: self._who(it) == "one", self._is_writer
        )

    def install(self, patched: stand_ins.StandIns) -> None:
        patched.callback(self._copies.remove_unused)  # once the patches are off
        for each in (patches.OPEN, patches.IO_OPEN, patches.TAR_OPEN):
            patched.replace(each, self._open)
        for each in _CHANGE:
            patched.replace(each, self._change)
        patched.replace(patches.SQLITE_OPEN, self._open_sqlite)
        patched.replace(patches.HDF5_OPEN, self._open_hdf5)
        patched.replace(patches.FILE_STATUS, self._read)
        patched.replace(patches.TORCH_SAVE, self._save)
        patched.replace(patches.TEMPORARY_FILES, self._note_temporary)
        patched.replace(patches.COMMANDS, self._run_command)
        patched.replace(patches.INPUT, self._do_once)
        patched.replace(patches.GETPASS, self._do_once)
        patched.replace(patches.MLFLOW, self._do_once)
        patched.replace(patches.MLFLOW_EXIT, self._do_once)
        patched.enter_context(helper.around_shell(self._do_once))

    def watch_libraries(self, patched: stand_ins.StandIns, watchers: list[Watcher]) -> None:
        def stop(error: object, *_: object) -> None:
            watchers.remove(self._native)
            if error is None:
                self._native.end()

        watchers.append(self._native)
        patched.push(stop)

    def _who(self, path: str) -> _Who:
        """Who changes that file: each rank, one while the others wait, or one without waiting."""
        folders = PurePath(os.path.relpath(path)).parts[:-1] if path else ()
        if path and (_NO_FILE.match(path) or self._is_temporary(path)):
            return "each"
        is_hidden = any(each.startswith((".", "__")) and each != os.pardir for each in folders)
        is_hidden = is_hidden and not workspace.is_in_a_checkpoint(path)
        depth, is_due = 0, False
        for frame in stacks.outward(sys._getframe(1)):
            if is_users_file(file := frame.f_code.co_filename):
                break
            if file.startswith("<frozen importlib") or _HAS_OWN_LOCKS.search(file):
                return "each"
            is_due |= any(each in file for each in _WRITE_WHEN_DUE)
            is_installed = "/site-packages/" in file or "/dist-packages/" in file
            depth += is_installed and not file.startswith(OWN_FOLDER)
        else:
            if not is_due:
                return "each"
        if (
            (is_hidden and depth and not is_due)
            or ranks.is_working_apart()
            or autograd.is_in_backward()
        ):
            return "each"
        return "one" if ranks.are_in_step() and not is_due else "one at once"

    def _is_temporary(self, path: str) -> bool:
        return not self._temporary.isdisjoint((path, *map(str, PurePath(path).parents)))

    def _note_temporary(self, make: Any, *args: Any, **kwargs: Any) -> Any:
        with ranks.apart() if ranks.are_together() else contextlib.nullcontext():
            made = make(*args, **kwargs)
        name = made[1] if isinstance(made, tuple) else getattr(made, "name", made)
        self._temporary.add(_absolute(name))
        return made

    def _is_writer(self, path: str) -> bool:
        """Rank 0, and the first rank of any other host that does not share its folder."""
        if ranks.on_each_host == ranks.count or not path:
            return ranks.rank == 0
        folder = next(
            str(it) for it in PurePath(path).parents if ranks.first_ranks(os.path.isdir(it))
        )
        if folder not in self._writes_in:
            leaders = range(0, ranks.count, ranks.on_each_host)
            marks = {it: f"{folder}/.nb_ddp-{self._cell_id}-{it}" for it in leaders}
            own = marks.get(ranks.rank)
            with ranks.apart(), contextlib.suppress(OSError):
                os.close(os.open(own, os.O_CREAT | os.O_WRONLY)) if own else None
            ranks.wait_for_all()
            earlier = [mark for rank, mark in marks.items() if rank < ranks.rank]
            self._writes_in[folder] = bool(own) and not any(map(os.path.exists, earlier))
            ranks.wait_for_all()
            with ranks.apart(), contextlib.suppress(OSError):
                os.remove(own) if own else None
        return self._writes_in[folder]

    def _once(
        self, path: str, work: Callable[[], Any], instead: Callable[[], Any] | None = None
    ) -> Any:
        """The other ranks call `instead`. Without it, they return the writer's result."""
        ranks.let_others_go()
        if (who := self._who(path)) == "each":
            return work()
        if who == "one at once":
            is_writer = ranks.rank % ranks.on_each_host == 0
            with ranks.apart() if ranks.are_together() else contextlib.nullcontext():
                return work() if is_writer else instead and instead()
        is_writer, self._native.has_just_waited = self._is_writer(path), False
        ranks.wait_for_all()  # the others may still be looking at the files as they were
        result, failure = None, None
        try:
            with ranks.apart():
                result = work() if is_writer else instead and instead()
        except Exception as error:
            failure = error
        answers = ranks.share((*_picklable(None if instead else result, failure), path))
        if not is_writer and answers[0][2] != path:
            self._writers_names[path] = answers[0][2]
        if failure := failure or next((it for _, it, _ in answers if it is not None), None):
            raise failure
        return result if is_writer or instead else answers[0][0]

    def _do_once(self, call: Any, *args: Any, **kwargs: Any) -> Any:
        self._copies.forget_closed()
        return self._once("", lambda: call(*args, **kwargs))

    def _run_command(self, run: Any, *args: Any, **kwargs: Any) -> Any:
        files = (each.f_code.co_filename for each in stacks.outward(stand_ins.caller()))
        is_users = is_users_file(next(it for it in files if not it.endswith("/subprocess.py")))
        return self._do_once(run, *args, **kwargs) if is_users else run(*args, **kwargs)

    def _change(self, call: Any, *args: Any, **kwargs: Any) -> Any:
        """Of two paths, the second is the one that is made."""
        given = *args[:2], *kwargs.values()
        paths = [_absolute(it) for it in given if is_path(it)][:2]
        is_open = any(hasattr(type(it), "write") for it in given)  # and any text is an option
        is_open |= any(kwargs.get(it) is not None for it in ("dir_fd", "src_dir_fd"))
        if is_open or not paths:
            return call(*args, **kwargs)
        if call.__name__ not in _TAKE_TWO_PATHS:
            paths = paths[:1]
        joining.join_any((args, kwargs))
        is_moved = call.__name__ in ("rename", "replace", "move") and len(paths) == 2
        self._opened.update(paths[1:] if paths[0] in self._opened else ())
        self._copies.forget(paths[-1])
        with self._gathered(paths[-1], lambda: Tree((args, kwargs)).tensors):
            result = self._once(paths[-1], lambda: call(*args, **kwargs))
        if is_moved and self._is_temporary(paths[0]) and os.path.lexists(paths[0]):
            (shutil.rmtree if os.path.isdir(paths[0]) else os.remove)(paths[0])
        return result

    def _save(self, save: Any, obj: Any, f: Any, *args: Any, **kwargs: Any) -> None:
        if not is_path(f):
            save(obj, f, *args, **kwargs)
            return
        if ranks.are_in_step():
            joining.join_all()
        with self._gathered(path := _absolute(f), lambda: saving.tensors_in(obj)):
            self._once(path, lambda: save(obj, f, *args, **kwargs))

    def _gathered(self, path: str, find_tensors: Callable[[], list[Any]]) -> Any:
        is_due = Slice.living and ranks.are_together() and self._who(path) != "each"
        return saving.at_hand_for_the_writer(find_tensors()) if is_due else contextlib.nullcontext()

    def _open(self, plain: Any, file: Any, mode: str = "r", *args: Any, **kwargs: Any) -> Any:
        if not (isinstance(mode, str) and {*mode} & {*"wax+"}):
            return self._read(plain, file, mode, *args, **kwargs)
        if not is_path(file):
            return plain(file, mode, *args, **kwargs)
        path = _absolute(file)

        def open_a_scratch_file() -> Any:
            descriptor, name = tempfile.mkstemp()
            os.close(descriptor)
            if "+" in mode and "w" not in mode and os.path.isfile(path):
                shutil.copyfile(path, name)
            made = plain(name, mode.replace("x", "w"), *args, **kwargs)
            os.remove(name)
            buffered = getattr(made, "buffer", made)
            getattr(buffered, "raw", buffered).name = os.fspath(file)
            return made

        if self._who(path) != "each":
            self._opened.add(path)
            self._copies.forget(path)
        return self._once(path, lambda: plain(file, mode, *args, **kwargs), open_a_scratch_file)

    def _open_sqlite(self, connect: Any, database: Any, *args: Any, **kwargs: Any) -> Any:
        name, mark, options = os.fsdecode(database), "", ""
        if is_uri := name.startswith("file:") and kwargs.get("uri"):
            name, mark, options = name.partition("?")
            name = unquote(urlsplit(name).path)
        if name in ("", ":memory:") or "mode=memory" in options:
            return connect(database, *args, **kwargs)

        def open_at(path: str | None) -> Any:
            other = path and (f"file:{quote(path)}{mark}{options}" if is_uri else path)
            return connect(other or database, *args, **kwargs)

        return self._open_database(_absolute(name), open_at, "r" if "mode=ro" in options else "a")

    def _open_hdf5(
        self, init: Any, file: Any, name: Any, mode: str = "r", *args: Any, **kwargs: Any
    ) -> Any:
        def open_at(path: str | None) -> Any:
            return init(file, path or name, mode, *args, **kwargs)

        if not is_path(name):
            return open_at(None)
        return self._open_database(_absolute(name), open_at, mode)

    def _open_database(self, path: str, open_at: Callable[[str | None], Any], mode: str) -> Any:
        """Native code reads and changes such a file bit by bit, so the other ranks get a copy.

        `open_at` takes the copy's path, or None for the file itself.
        """
        is_read_only = mode == "r" or (os.path.exists(path) and not os.access(path, os.W_OK))
        if (who := self._who(path)) == "each":
            return open_at(None)
        if is_read_only:
            return self._read(lambda _: open_at(self._copies.find(path)), path)
        self._opened.add(path)
        is_writer = self._is_writer(path) if who == "one" else ranks.rank % ranks.on_each_host == 0
        if who == "one":
            ranks.wait_for_all()  # the writer has done all that comes before
        with ranks.apart() if ranks.are_together() else contextlib.nullcontext():
            copy = None if is_writer else self._copies.make(path, is_empty=mode == "w")
        return self._once(path, lambda: open_at(None), lambda: open_at(copy))

    def _read(self, read: Any, path: Any, *args: Any, **kwargs: Any) -> Any:
        """The writer may not have closed the file yet."""
        is_ours = self._opened and is_path(path) and (known := _absolute(path)) in self._opened
        if (
            is_ours
            and not self._native.has_just_waited
            and threading.current_thread() is threading.main_thread()
            and self._who(known) == "one"
        ):
            ranks.wait_for_all()
        if self._writers_names and is_path(path):
            path = self._writers_names.get(_absolute(path), path)
        return read(path, *args, **kwargs)


def _absolute(path: Any) -> str:
    return os.path.abspath(os.fsdecode(path))


def _picklable(result: Any, failure: Exception | None) -> tuple[Any, Exception | None]:
    try:
        pickle.loads(pickle.dumps((result, failure)))
    except Exception:
        return None, failure and RuntimeError(text.error(failure))
    return result, failure
