"""Mentions this notebook's detached runs that no kernel has collected."""

import functools
import os
import sys
import time

from nb_ddp.base.workspace import runs_folder

_FRESH_FOR = 2


def sentences() -> list[str]:
    return _sentences(int(time.monotonic() / _FRESH_FOR))


@functools.lru_cache(1)
def _sentences(_moment: int) -> list[str]:
    if all(os.path.exists(it.with_name("collected")) for it in runs_folder().glob("*/run.json")):
        return []
    from nb_ddp.keeper import listing  # it loads most of the package

    return [f"{it.sentence()} `%ddp attach {it.id}` takes it up." for it in listing.waiting()]


def mention() -> None:
    for words in sentences():
        print(f"[ddp] {words}", file=sys.stderr)
