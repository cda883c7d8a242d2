"""Tells which of the user's functions train."""

import ast
import contextlib
import importlib.util
from collections.abc import Iterable

from nb_ddp.base.sources import is_users_file

SIGNS_OF_TRAINING = frozenset(
    {"backward", "zero_grad", "step", "train", "fit", "fit_one_cycle", "fine_tune", "learn"}
)


def training_names(uses: Iterable[tuple[str, Iterable[str]]]) -> frozenset[str]:
    """`uses` has each function's name, and the names that it mentions."""
    found, uses = {"backward", "zero_grad", "fit", "train"}, list(uses)
    while more := {name for name, it in uses if name not in found and found.intersection(it)}:
        found |= more
    return frozenset(found - {"__init__", "__call__", "forward"})


def users_imports(tree: ast.Module | None) -> set[str]:
    """The user's own packages that the code imports at its top level."""
    imports = [
        it for it in (tree.body if tree else ()) if isinstance(it, ast.Import | ast.ImportFrom)
    ]
    homes = {getattr(it, "module", None) or each.name for it in imports for each in it.names}
    return set(filter(_is_users_package, {each.partition(".")[0] for each in homes}))


def _is_users_package(name: str) -> bool:
    with contextlib.suppress(ValueError):
        spec = importlib.util.find_spec(name)
        return bool(spec and spec.has_location and is_users_file(spec.origin or ""))
    return False
