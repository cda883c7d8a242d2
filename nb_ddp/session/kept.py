"""Each rank's own values of variables, kept in the kernel after their pool has ended."""

from collections import deque
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from types import FunctionType, ModuleType
from typing import Any

from nb_ddp.base import text
from nb_ddp.errors import StateError
from nb_ddp.model.names import CALL
from nb_ddp.state import content_digests, duplicate, load_weights, reach

_ABSENT, _WHOLE = object(), object()
_CODE = (type, FunctionType, ModuleType)
_MOST_KEYS = 20_000


@dataclass
class Versions:
    """The values that the ranks had for one variable."""

    size: int
    """The number of ranks in the pool."""
    own: dict[int, Any] = field(default_factory=dict)
    """The values that differ from the kernel's, by rank."""
    absent: set[int] = field(default_factory=set)
    lost: set[int] = field(default_factory=set)
    is_unsound: bool = False
    """Whether rank 0's value may hold half a step. If so, only `pull` gives it."""
    in_kernel: Any = _ABSENT
    digests: dict[Any, bytes] = field(default_factory=dict)
    """Hashes of the kernel's value, without the objects that the ranks' values share with it."""
    shared: dict[int, Any] = field(default_factory=dict)

    def note(self, in_kernel: Any) -> None:
        theirs = reach((), {}, also=self.own.values(), without=_CODE)[1]
        ours = reach((), {}, also=[in_kernel], without=_CODE)[1]
        self.shared = {key: ours[key] for key in ours.keys() & theirs.keys()}
        del ours, theirs  # an object's hash changes if something else holds its `__dict__`
        self.in_kernel, self.digests = in_kernel, self._digests(in_kernel)

    def _digests(self, value: Any) -> dict[Any, bytes]:
        table = _table(value)
        entries = {_WHOLE: value} if table is None or len(table) > _MOST_KEYS else table
        numbered = {str(place): each for place, each in enumerate(entries.values())}
        return dict(zip(entries, content_digests(numbered, self.shared).values(), strict=True))

    def follow_kernel(self) -> bool:
        """Copies the keys that the kernel has changed into each rank's value.

        Returns False if the value has changed and cannot be compared key by key.
        """
        if self.is_unsound or self.in_kernel is _ABSENT:
            return True
        before, self.digests = self.digests, self._digests(self.in_kernel)
        changed = {key for key, _ in before.items() ^ self.digests.items()}
        if _WHOLE in changed:
            return False
        own = _table(self.in_kernel) or {}
        for table in (it for it in map(_table, self.own.values()) if it is not None):
            table.update({key: own[key] for key in changed & own.keys()})
            for key in changed - own.keys():
                table.pop(key, None)
        return True


def _table(value: Any) -> dict[Any, Any] | None:
    """Returns the value's keys or attributes if each can be updated separately, or else None."""
    if isinstance(value, dict):
        return value
    is_whole = isinstance(value, (*_CODE, list, set, deque)) or hasattr(type(value), "__array__")
    return None if is_whole else getattr(value, "__dict__", None)


class Kept:
    """The kept values of all variables. As on live ranks, the last assignment wins."""

    def __init__(self, namespace: dict[str, Any]) -> None:
        self._namespace = namespace
        self._versions: dict[str, Versions] = {}
        self.size = 0
        """The number of ranks in the last pool that has ended."""

    def __bool__(self) -> bool:
        return bool(self._versions)

    def add(self, versions: dict[str, Versions]) -> None:
        for name, each in versions.items():
            each.note(self._namespace.get(name, _ABSENT))
        self._versions |= versions

    def drop(self, assigned: Iterable[str] = ()) -> None:
        """Forgets the `assigned` variables, and any that the kernel has replaced or deleted."""
        for name, each in list(self._versions.items()):
            is_replaced = self._namespace.get(name, _ABSENT) is not each.in_kernel
            # A call's arguments leave the namespace when it ends, which is not a deletion by the
            # user.
            if name in assigned or (is_replaced and name != CALL):
                del self._versions[name]

    def _current(self, names: Collection[str]) -> dict[str, Versions]:
        self.drop()
        self.drop([n for n, it in self._versions.items() if n in names and not it.follow_kernel()])
        return {name: each for name, each in self._versions.items() if name in names}

    def due(self, read: Collection[str], size: int) -> dict[str, Versions]:
        """Returns the values to give back to a pool of that size before a cell reads `read`.

        If the cell reads any of them, all go back, since several variables may share an object.
        """
        whole = (n for n, it in self._versions.items() if not (it.is_unsound or it.lost))
        fitting = [name for name in whole if self._versions[name].size == size]
        return self._current(fitting) if self._current(set(fitting).intersection(read)) else {}

    def gather(self, name: str, has_pool: bool) -> list[Any] | None:
        """Returns a copy of every rank's kept value, or None if the live pool should be asked."""
        each = self._current([name]).get(name)
        if each is None or each.is_unsound:
            if has_pool or not (self.size and name in self._namespace):
                return None
            each = Versions(self.size, in_kernel=self._namespace[name])
        if each.lost:
            raise StateError(f"`{name}` of {text.ranks(each.lost)} was lost with its pool.")
        if each.absent:
            raise StateError(f"there is no variable `{name}` on {text.ranks(each.absent)}.")
        values = (each.own.get(rank, each.in_kernel) for rank in range(each.size))
        return [duplicate({name: value}, self._namespace)[name] for value in values]

    @property
    def pullable(self) -> list[str]:
        """The variables for which rank 0's value is kept here, and is not the kernel's."""
        self.drop()
        return [name for name, each in self._versions.items() if 0 in each.own]

    def pull(self, names: Collection[str]) -> list[str]:
        came = [name for name in self.pullable if name in names]
        for name, each in self._versions.items():
            # only other ranks had this variable
            if name in names and 0 in each.absent and each.own:
                each.own[0] = each.own[min(each.own)]
                came.append(name)
        pulled = {name: self._versions.pop(name) for name in came}
        for name, each in pulled.items():
            value = each.own.pop(0)
            # Load the weights in place, so that an optimizer still refers to its model.
            if not (each.is_unsound and load_weights(each.in_kernel, value)):
                self._namespace[name] = value
        self.add({name: each for name, each in pulled.items() if not each.is_unsound})
        return came
