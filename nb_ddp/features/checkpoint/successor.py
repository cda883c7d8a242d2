"""Stands in for the kernel of a detached run whose Slurm allocation has reached its time limit.

It gets the cell's inputs from the run's folder, resumes the run in a new allocation, and exits.
"""

import linecache
import os
import pickle
import subprocess
import sys

from nb_ddp.base import sources
from nb_ddp.base.buffers import BufferWriter
from nb_ddp.features.checkpoint.store import Folder
from nb_ddp.model.delta import Delta
from nb_ddp.model.parts import Facts
from nb_ddp.state import pack_copy, unpack_copy


def leave_inputs(folder: Folder, facts: Facts) -> None:
    values = {name: facts.namespace[name] for name in facts.read & facts.namespace.keys()}
    stored = {
        "variables": vars(pack_copy("inputs", values, BufferWriter(inline=True))),
        "cells": {file: it for file in list(linecache.cache) if (it := sources.cell_lines(file))},
        "settings": facts.settings.trait_values(config=True),
        "path": sys.path,
    }
    folder.make()
    folder.require_room(len(content := pickle.dumps(stored, 5)))
    (folder.path / "inputs").write_bytes(content)


def start(folder: Folder, notebook: str) -> None:
    with open(folder.path / "successor.log", "ab") as log:
        subprocess.Popen(
            [sys.executable, "-Pm", __name__, folder.id],
            env=os.environ | {"JPY_SESSION_NAME": notebook},
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            start_new_session=True,
        )


def main() -> None:
    from IPython.core.interactiveshell import InteractiveShell

    from nb_ddp.jupyter import current

    folder, shell = Folder.at_home(sys.argv[1]), InteractiveShell.instance()
    stored = pickle.loads((folder.path / "inputs").read_bytes())
    sys.path[:] = stored["path"]
    for file, lines in stored["cells"].items():
        sources.remember_cell(file, lines)
    shell.run_line_magic("load_ext", "nb_ddp")
    for name, value in stored["settings"].items():
        setattr(current.settings, name, value)
    namespace = shell.user_global_ns
    namespace |= unpack_copy(Delta(**stored["variables"]), namespace)["inputs"]
    shell.run_line_magic("ddp", f"resume {folder.id} --detach --force")
    os._exit(0)  # an orderly exit would stop the run


if __name__ == "__main__":
    main()
