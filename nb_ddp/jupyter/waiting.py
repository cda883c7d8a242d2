"""Mentions this notebook's runs that no kernel has collected, or that can be resumed."""

import os

from nb_ddp.base.workspace import checkpoint_places, runs_folder


def sentences() -> list[str]:
    marks = (each.with_name("collected") for each in runs_folder().glob("*/run.json"))
    has_checkpoint = any(it for place in checkpoint_places() for it in place.glob("*"))
    if all(map(os.path.exists, marks)) and not has_checkpoint:
        return []
    from nb_ddp.keeper import listing  # imported late because it loads most of the package

    return [f"{each.sentence()} {each.advice}" for each in listing.waiting()]


def mention() -> None:
    for words in sentences():
        print(f"[ddp] {words}")
