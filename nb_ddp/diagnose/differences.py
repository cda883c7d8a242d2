"""Remembers values that differed between ranks, since a new pool gets only rank 0's."""

import sys
import types
from collections import defaultdict
from collections.abc import Collection, Iterable
from typing import Any, NamedTuple

from nb_ddp.base import text
from nb_ddp.compat import training
from nb_ddp.model.protocol import Inspected
from nb_ddp.state import Outgoing


class Origin(NamedTuple):
    cell: str
    is_certain: bool


class RankDifferences:
    def __init__(self) -> None:
        self._origins: dict[str, Origin] = {}
        self._copies: dict[str, Any] = {}
        """The kernel's value of each differing variable that has come back."""
        self._postponed: dict[str, str] = {}
        """The variables that stayed on the ranks uncompared, each with the cell that changed it."""
        self._recent: set[str] = set()

    def begin_pool(self) -> None:
        self._recent = set()

    def __contains__(self, name: str) -> bool:
        return name in self._origins

    def note(
        self,
        agreement: dict[str, bool | None],
        assigned: Collection[str],
        cell: str,
        namespace: dict[str, Any],
    ) -> None:
        """`agreement`: whether each changed variable is the same on all ranks, if that is known."""
        for name, is_same in agreement.items():
            self._postponed.pop(name, None)
            self._recent.add(name)
            if is_same or name.startswith("_"):
                self._origins.pop(name, None)
            elif is_same is None:
                if name in assigned and not _is_replicated(namespace.get(name)):
                    self._origins[name] = Origin(cell, is_certain=False)
            elif name in assigned or name not in self._origins:
                self._origins[name] = Origin(cell, is_certain=True)

    def of_pool(self) -> set[str]:
        """The variables that may differ between the ranks of the pool that is ending."""
        return self._origins.keys() & self._recent

    def postpone(self, names: Iterable[str], cell: str) -> None:
        self._postponed |= dict.fromkeys(names, cell)

    def take_postponed(self, names: Iterable[str]) -> dict[str, str]:
        return {name: self._postponed.pop(name) for name in names if name in self._postponed}

    def note_arrivals(self, names: Iterable[str], namespace: dict[str, Any]) -> None:
        self._copies |= {name: namespace.get(name) for name in names if name in self._origins}
        self.forget_replaced(namespace)

    def forget_replaced(self, namespace: dict[str, Any]) -> None:
        for name, value in list(self._copies.items()):
            if name not in self._origins or namespace.get(name) is not value:
                del self._copies[name]
                self._origins.pop(name, None)

    @property
    def sharded_loaders(self) -> dict[str, int]:
        """The sharded loaders that came back from rank 0, each with its number of shards."""
        return {n: parts for n, it in self._copies.items() if (parts := training.shards_of(it)) > 1}

    def warnings(self, plan: Outgoing, namespace: dict[str, Any]) -> list[str]:
        """Warns once about each differing variable that this plan sends to every rank."""
        self.forget_replaced(namespace)
        found: dict[Origin, list[str]] = defaultdict(list)
        for name in sorted(plan.new_names & self._copies.keys()) if self._copies else ():
            origin = self._origins.pop(name)
            if name not in plan.overwritten:
                found[origin].append(f"`{name}`")
        return [
            f"{text.listing(names)} {'differed' if is_certain else 'may have differed'} between "
            f"the ranks of an earlier pool, and every rank now has rank 0's. Run {cell} again to "
            "give each its own."
            for (cell, is_certain), names in found.items()
        ]


def agrees(name: str, reports: dict[int, Inspected], size: int) -> bool | None:
    digests = {each.digests[name] for each in reports.values() if name in each.digests}
    return len(digests) <= 1 and (len(reports) == size or None)


def _is_replicated(value: Any) -> bool:
    """Code and models are meant to be the same everywhere."""
    torch = sys.modules.get("torch")
    trained = (torch.nn.Module, torch.optim.Optimizer) if torch else ()
    return isinstance(value, (type, types.FunctionType, types.ModuleType, *trained))
