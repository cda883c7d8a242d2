"""Which files the working folder has at a checkpoint."""

import contextlib
import itertools
import os
from pathlib import Path

_MOST_FOLDERS, _MOST_NAMES = 200, 2000
Present = dict[str, set[str]]
"""The names in each folder. A large folder, such as a data set, is left out."""


def now() -> Present:
    found: Present = {}
    with contextlib.suppress(OSError):
        todo = [os.getcwd()]
        for folder in itertools.islice(todo, _MOST_FOLDERS):
            with contextlib.suppress(OSError), os.scandir(folder) as entries:
                if len(inside := [*itertools.islice(entries, _MOST_NAMES)]) < _MOST_NAMES:
                    found[folder] = {it.name for it in inside}
                    shown = (it for it in inside if not it.name.startswith("."))
                    todo += [it.path for it in shown if it.is_dir(follow_symlinks=False)]
    return found


def was_there(present: Present, file: Path) -> bool | None:
    """None if that is not known."""
    names = present.get(str(file.parent))
    return None if names is None else file.name in names
