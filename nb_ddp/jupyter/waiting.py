"""Mentions this notebook's detached runs that no kernel has collected."""

import os
import sys

from nb_ddp.base.workspace import runs_folder


def sentences() -> list[str]:
    if all(os.path.exists(it.with_name("collected")) for it in runs_folder().glob("*/run.json")):
        return []
    from nb_ddp.keeper import listing  # imported late because it loads most of the package

    return [f"{it.sentence()} `%ddp attach {it.id}` collects it." for it in listing.waiting()]


def mention() -> None:
    for words in sentences():
        print(f"[ddp] {words}", file=sys.stderr)
