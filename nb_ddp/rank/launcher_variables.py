"""The environment variables by which a library knows that it is one of several ranks."""

import ast
import contextlib
import functools
import os
import sys
from collections.abc import Iterator
from types import CodeType

from nb_ddp.base import raw, sources

_CONSTANTS = frozenset({"RANK", "LOCAL_RANK", "WORLD_SIZE"})
_ALL = (
    *_CONSTANTS,
    *("GROUP_RANK", "LOCAL_WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT", "TORCHELASTIC_RUN_ID"),
)


@contextlib.contextmanager
def hidden() -> Iterator[None]:
    before = {name: os.environ[name] for name in _ALL if name in os.environ}
    try:
        for name in before:
            del os.environ[name]
        yield
    finally:
        os.environ.update(before)


def read_again() -> None:
    """Updates constants such as `RANK = int(os.getenv("RANK", -1))`, and their imported copies."""
    scopes = [raw.attributes(it) for name, it in list(sys.modules.items()) if name != "__main__"]
    scopes = [each for each in scopes if not _CONSTANTS.isdisjoint(each)]
    for scope in scopes:
        package = str(scope.get("__name__")).partition(".")[0]
        for name, code in _definitions(str(scope.get("__file__"))).items():
            with contextlib.suppress(Exception):  # it has no default
                old, new = scope[name], eval(code, scope)
                for each in scopes:
                    is_kin = str(each.get("__name__")).partition(".")[0] == package
                    each.update({name: new} if is_kin and each.get(name) is old else {})


@functools.cache
def _definitions(file: str) -> dict[str, CodeType]:
    found = {}
    for statement in ast.iter_child_nodes(sources.tree_of(file)):
        match statement:
            case ast.Assign([ast.Name(name)], value) if name in _CONSTANTS:
                if any(word in ast.dump(value) for word in ("'environ'", "'getenv'")):
                    found[name] = compile(ast.Expression(value), file, "eval")
    return found
