"""Says which variables were sent, which came back, and which stayed on the ranks and why."""

import types
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

from nb_ddp.base import text
from nb_ddp.model.delta import Held, Results
from nb_ddp.state import Outgoing

_SIZE_FROM = 1 << 20


def describe(
    plan: Outgoing,
    results: Results | None,
    held: dict[str, Held],
    namespace: dict[str, Any],
    rank_names: list[str],
) -> list[str]:
    """`rank_names` are names such as `rank` that the notebook has and the cell also assigned."""
    trips = [("sent", plan.names, plan.size)]
    if results:
        trips.append(("back", [n for n in results.returned if n not in held], results.delta.size))
        trips.append(("deleted", results.delta.unbound, 0))
    parts = [
        f"{verb}: {text.listing(shown)}" + (f" ({text.size(size)})" if size >= _SIZE_FROM else "")
        for verb, names, size in trips
        if (shown := worth_naming(names, namespace))
    ]
    stayed: dict[str, list[str]] = defaultdict(list)
    for name, each in held.items():
        if each.is_news and not name.startswith("_"):
            stayed[each.reason].append(name)
    if rank_names:
        stayed["each rank has its own"] = rank_names
    lines = [f"stayed on the ranks: {_with_reason(names, why)}" for why, names in stayed.items()]
    return [" · ".join(parts), *lines] if parts else lines


def _with_reason(names: list[str], why: str) -> str:
    is_named = len(names) == 1 and why.startswith(f"{names[0]} (")
    return why if is_named else f"{text.listing(names)} ({why})"


def of_stored(values: Iterable[str], left: dict[str, str], namespace: dict[str, Any]) -> list[str]:
    """Returns the footer of a detached run. `left` has the variables that could not be stored."""
    back = text.listing(worth_naming(values, namespace))
    lost = text.listing([why for name, why in left.items() if not name.startswith("_")], 3)
    return [f"back: {back or 'nothing'}", *[f"could not be kept: {lost}"] * bool(lost)]


def only_on_ranks(held: dict[str, Held]) -> list[str]:
    return sorted(name for name in held if not name.startswith("_"))


def worth_naming(names: Iterable[str], namespace: dict[str, Any]) -> list[str]:
    """Returns the names without imports and private names."""

    def is_import(value: Any) -> bool:
        is_code = isinstance(value, type | types.FunctionType | types.BuiltinFunctionType)
        return isinstance(value, types.ModuleType) or (is_code and value.__module__ != "__main__")

    return [n for n in names if not n.startswith("_") and not is_import(namespace.get(n))]
