"""What can be seen of a file from outside, since no hook sees native code change one."""

import collections
import contextlib
import itertools
import os
from typing import Any

import psutil

_MOST_NAMES = 2000


def is_path(value: Any) -> bool:
    return isinstance(value, str | bytes | os.PathLike)


def stamp(file: str | os.PathLike[str]) -> object:
    """It changes with the file. It is None if there is none."""
    with contextlib.suppress(OSError):
        return (it := os.lstat(file)).st_ino, it.st_size, it.st_mtime_ns
    return None


def stamps_in(folder: str) -> dict[str, object]:
    with contextlib.suppress(OSError), os.scandir(folder) as entries:
        return {it.name: stamp(it) for it in itertools.islice(entries, _MOST_NAMES)}
    return {}


def open_for_writing() -> list[Any]:
    return [it for it in psutil.Process().open_files() if getattr(it, "mode", "w") != "r"]


def times_open_for_writing() -> collections.Counter[str]:
    return collections.Counter(it.path for it in open_for_writing())
