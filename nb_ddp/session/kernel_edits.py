"""Keeps both versions of a variable that the kernel and a background run have changed."""

import contextlib
from collections.abc import Collection, Iterator
from dataclasses import replace
from typing import Any

from nb_ddp.base import text
from nb_ddp.model import names
from nb_ddp.model.delta import Results
from nb_ddp.state import KernelState, content_digests, duplicate


class KernelEdits:
    def __init__(self, namespace: dict[str, Any], unsent: Collection[str] = ()) -> None:
        """`unsent` names variables that the run may replace, and the state graph does not track."""
        self._namespace = namespace
        self._ids = {name: id(value) for name, value in namespace.items()}
        self._digests = content_digests({n: namespace[n] for n in unsent if n in namespace})
        self.assigned: set[str] = set()
        """Names that ordinary cells have assigned. `n = 0` counts even if `n` was already 0."""
        self.remarks: list[str] = []

    def accept(self, added: Collection[str]) -> None:
        """Marks names that nb_ddp itself has added, so they do not count as the user's edits."""
        self._ids |= {name: id(self._namespace[name]) for name in added}

    def _changed(self) -> dict[str, Any]:
        present = {n: it for n, it in self._namespace.items() if not n.startswith("_")}
        digests = content_digests({n: present[n] for n in self._digests.keys() & present.keys()})
        return {
            name: value
            for name, value in present.items()
            if self._ids.get(name) != id(value)
            or name in self.assigned
            or digests.get(name) != self._digests.get(name)
        }

    def _keep(self, name: str, value: Any, suffix: str) -> str:
        other = f"{name}_{suffix}"
        while other in self._namespace:
            other += "_"
        self._namespace[other] = value
        return other

    def _prefer_kernel(self, mine: dict[str, Any], theirs: dict[str, Any]) -> None:
        others = {}
        for name, value in theirs.items():
            self._namespace[name] = mine.get(name, value)
            if name in mine and not _are_same(mine[name], value):
                others[name] = self._keep(name, value, "ddp")
        if others:
            self.remarks.append(
                f"The kernel has assigned {_listed(others)} during the run, and keeps its own. "
                f"The run's values are in {_listed(others.values())}."
            )

    @contextlib.contextmanager
    def around(self, state: KernelState, results: Results) -> Iterator[Results]:
        """Yields the results to apply, and then keeps what the kernel changed during the run."""
        namespace, mine = self._namespace, self._changed()
        arriving = {*results.returned, *(n for n, it in results.held.items() if it.is_news)}
        edited = sorted((state.changed_in_place() & arriving) - mine.keys() - {names.CALL})
        bound = state.bound
        earlier = duplicate({n: bound[n].obj for n in edited if n in namespace}, namespace)
        earlier |= {name: mine[name] for name in mine.keys() & arriving - {*results.returned}}
        own = state.settings.changes()
        yield replace(results, settings={k: v for k, v in results.settings.items() if k not in own})
        bound = state.bound
        self._prefer_kernel(mine, {n: bound[n].obj for n in results.returned if n in bound})
        namespace |= {name: mine[name] for name in mine.keys() & results.delta.unbound}
        if kept := [self._keep(name, value, "kernel") for name, value in earlier.items()]:
            self.remarks.append(
                f"The kernel has changed {_listed(earlier)} during the run, and the run's changes "
                f"were applied on top. The kernel's earlier values are in {_listed(kept)}."
            )

    def bind(self, values: dict[str, Any]) -> dict[str, Any]:
        """Assigns the results of another kernel's run. Returns the values that they replace."""
        mine = self._changed()
        older = {
            name: old
            for name, value in values.items()
            if (old := self._namespace.get(name, value)) is not value and name not in mine
        }
        self._prefer_kernel(mine, values)
        return older


def _are_same(first: Any, second: Any) -> bool:
    is_plain = type(first) is type(second) and type(first) in (int, float, str, bool)
    return first is second or (is_plain and first == second)


def _listed(variables: Collection[str]) -> str:
    return text.listing((f"`{name}`" for name in variables), 20)
