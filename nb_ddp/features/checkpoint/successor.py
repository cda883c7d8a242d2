"""Stands in for the kernel of a detached run that was killed after that kernel had gone.

It takes on the notebook as it was at the run's start, resumes the run under a new ID, and exits.
"""

import contextlib
import linecache
import os
import pickle
import shutil
import subprocess
import sys
from typing import Any

from nb_ddp.base import sources, text, workspace
from nb_ddp.base.buffers import BufferWriter
from nb_ddp.features.checkpoint.wishes import Wish
from nb_ddp.keeper import store as runs
from nb_ddp.model import names
from nb_ddp.model.parts import Facts
from nb_ddp.model.set_up import ModuleAttribute
from nb_ddp.state import ProcessSettings, pack_copy, unpack_copy

_SHARE_OF_FREE_SPACE = 0.25
"""The checkpoints need the rest."""


class Legacy:
    """What the kernel leaves in the detached run's folder."""

    def __init__(self, run: str) -> None:
        self._run = runs.Folder(workspace.runs_folder() / run)
        self._path = self._run.path / "notebook"

    def write(self, facts: Facts) -> None:
        self._path.mkdir(mode=0o700)
        room = int(shutil.disk_usage(self._path).free * _SHARE_OF_FREE_SPACE)

        def require_room(written: int) -> None:
            if written > room:
                raise OSError(f"its variables need more than {text.size(room)} of the disk")

        def new_file() -> int:
            return os.open(self._path / str(len(out.descriptors)), os.O_RDWR | os.O_CREAT, 0o600)

        read = facts.read.union(*(names.usage(it).words for it in facts.set_up_cells.values()))
        wanted = (it for it in read & facts.namespace.keys() if it not in facts.made_everywhere)
        values = {name: facts.namespace[name] for name in filter(names.may_travel, wanted)}
        (process := ProcessSettings()).imports = tuple((set_up := facts.read_set_up()).imports)
        with contextlib.closing(out := BufferWriter(require_room, new_file=new_file)):
            stored = {
                "variables": pack_copy("both", (values, set_up.variables()), out),
                "files": len(out.descriptors),
            }
        stored |= {
            "cells": {it: lines for it in [*linecache.cache] if (lines := sources.cell_lines(it))},
            "settings": facts.settings.trait_values(config=True),
            "process": process.changes(),
            "set-up": set_up,
            "set-up cells": [*facts.set_up_cells],
        }
        (self._path / "rest").write_bytes(pickle.dumps(stored, 5))

    def delete(self) -> None:
        shutil.rmtree(self._path, ignore_errors=True)

    def hand_on(self, wish: Wish) -> None:
        (self._path / "wish").write_bytes(pickle.dumps(wish, 5))
        with open(wish.folder.path / "successor.log", "ab") as log:
            subprocess.Popen(
                [sys.executable, "-Pm", __name__, self._run.id],
                env=os.environ | {"JPY_SESSION_NAME": wish.latest["notebook"]},
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )

    def take_on(self, shell: Any) -> None:
        from nb_ddp.features.checkpoint import commands

        try:
            wish: Wish = pickle.loads((self._path / "wish").read_bytes())
            self._rebuild_notebook(shell, pickle.loads((self._path / "rest").read_bytes()))
        finally:
            self.delete()
        wish.has_copied_inputs = True
        commands.resume(wish, ["--detach"])
        self._run.mark_collected()

    def _rebuild_notebook(self, shell: Any, stored: dict[str, Any]) -> None:
        from nb_ddp.jupyter import current

        ProcessSettings().apply(stored["process"], load=True)
        for file, lines in stored["cells"].items():
            sources.remember_cell(file, lines)
        shell.run_line_magic("load_ext", "nb_ddp")
        for name, value in stored["settings"].items():
            setattr(current.settings, name, value)
        current.session().pools.read_set_up = lambda: stored["set-up"]
        files = [os.open(self._path / str(at), os.O_RDWR) for at in range(stored["files"])]

        def bind() -> None:
            namespace = shell.user_global_ns
            values, assigned = unpack_copy(stored["variables"], namespace, files)["both"]
            namespace |= values
            for variable, value in assigned.items():
                ModuleAttribute.of(variable).write(value)

        bind()
        for source in stored["set-up cells"]:
            shell.run_cell_magic("ddp", "--everywhere", source)
        if stored["set-up cells"]:  # the stored values have had their changes already
            bind()


def main() -> None:
    from IPython.core.interactiveshell import InteractiveShell

    Legacy(sys.argv[1]).take_on(InteractiveShell.instance())
    os._exit(0)  # an orderly exit would stop the run


if __name__ == "__main__":
    main()
