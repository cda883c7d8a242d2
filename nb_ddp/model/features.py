"""The features, each of which is a folder in `nb_ddp/features`. Nothing else names them.

__init__.py   `FEATURE`, which says what it adds
kernel.py     with a flag: `Part`, a `model.parts.RunPart`. If it joins any run: `part_for(facts)`
rank.py       `Part`, a `rank.parts.RankPart`, or `install(tools)` for a pool's whole life
api.py        its functions
commands.py   with a command: `run(words)`
listing.py    if it stores runs: `entries()`, for `nb-ddp ls`
"""

import functools
import importlib
from collections.abc import Callable
from typing import Any, NamedTuple

REGISTERED = [
    "auto",
    "checkpoint",
    "collect",
    "map",
    "profile",
]


class Flag(NamedTuple):
    """The magic, the functions' keywords, completion and the help page are all made from this."""

    name: str
    help: str
    example: str = ""
    """The example value that the help page shows. Empty for a flag that takes no value."""
    convert: Callable[[str], Any] = str
    is_list: bool = False
    is_keyword: bool = False
    """Whether `nb_ddp.run` and the other functions accept it as a keyword too."""
    excludes: tuple[str, ...] = ()
    not_in_scripts: str = ""
    """Why a cell that uses this flag cannot be exported. Empty if it can."""


class Command(NamedTuple):
    """A subcommand of `%ddp`. It takes the pool's flags too."""

    name: str
    arguments: str
    help: str
    flags: tuple[str, ...]


class Feature(NamedTuple):
    flag: Flag | None = None
    functions: tuple[str, ...] = ()
    """The names of the feature's public functions, which become attributes of `nb_ddp`."""
    is_always_on: bool = False
    switches: tuple[Flag, ...] = ()
    """Flags with no value, which go only with `flag`. The cell's `switches` has those given."""
    command: Command | None = None
    joins_any_run: bool = False
    has_stored_runs: bool = False


def module(feature: str, part: str = "") -> Any:
    return importlib.import_module(f"nb_ddp.features.{feature}.{part}".rstrip("."))


@functools.cache
def declared() -> dict[str, Feature]:
    return {name: module(name).FEATURE for name in REGISTERED}
