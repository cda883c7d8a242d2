"""The classes from which an adapter is made."""

import weakref
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar

ClassName = tuple[str, str]
"""A top-level package and a class in it. Subclasses count too."""
State = dict[str, Any]
View = Callable[[State], State]

SOURCE = "_nb_ddp_source"
"""The attribute in which a hook keeps the object from which a library built its per-rank copy."""
ONE_PROCESS = "it is set up for the process that made it"


@dataclass(frozen=True)
class RankInfo:
    """A rank, and the pool around it."""

    rank: int
    size: int
    devices: tuple[str, ...]
    """The devices of this host's ranks, as torch names them in this process."""

    @property
    def hosts(self) -> int:
        return self.size // len(self.devices)

    @property
    def local_rank(self) -> int:
        return self.rank % len(self.devices)

    @property
    def device(self) -> str:
        return self.devices[self.local_rank]

    @property
    def is_cpu(self) -> bool:
        return self.device == "cpu"


class Mode:
    """Whether the libraries in this rank see one device, as under `--auto`, or the whole pool."""

    is_alone = False
    remarks: ClassVar[dict[str, None]] = {}
    """Lines for the cell's footer."""
    wants_all_rows = False
    """True during a call from an ordinary cell, which sees only rank 0's result."""
    leave: Callable[[], None] = staticmethod(lambda: None)
    """Call this when the code turns out to be distributed. It ends `is_alone` for this cell."""


mode = Mode()


def note_batch(each: int, accumulated: int, ranks: int) -> None:
    if ranks > 1:
        steps = f", times {accumulated} accumulated" * (accumulated > 1)
        mode.remarks[
            f"a step takes {each * accumulated * ranks} samples: {each} on each of {ranks} "
            f"ranks{steps}. `--auto` keeps the batch of one device"
        ] = None


travellers: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
"""By id: the kernel's objects of the classes in `Adapter.for_one_device`, or a rank's copies."""


def travellers_of(name: str) -> list[Any]:
    found = list(travellers.values())
    return [it for it in found if any(base.__name__ == name for base in type(it).__mro__)]


class Hooks:
    """The hooks for one library in one rank. A subclass patches the library in its constructor."""

    def begin_cell(self) -> None:
        pass

    def switch(self) -> None:
        """Sets the library's own state for `mode`, as the user's code is about to run.

        It is called again if the mode changes during the cell.
        """

    def follow_mode(self) -> None:
        """Then fits the kernel's objects to it."""

    def end_cell(self, failed: bool) -> None:
        """Called before the cell's results are read. It must not communicate with other ranks."""

    def repair(self) -> None:
        """Called on every rank after a cell that any rank did not finish."""


@dataclass(frozen=True)
class Adapter:
    hooks: Mapping[str, Callable[[Any, RankInfo], Hooks | None]] = field(default_factory=dict)
    """By module: what to call in a rank as soon as that module has been imported."""
    in_kernel: Mapping[str, Callable[[Any], None]] = field(default_factory=dict)
    """The same for a kernel that has loaded the extension."""
    wrappers: Sequence[tuple[str, str, str]] = ()
    """(module, class, attribute): the kernel gets the attribute in place of the wrapper."""
    bound: Mapping[ClassName, str] = field(default_factory=dict)
    """Objects that stay in the process that made them, and why."""
    for_one_device: Collection[ClassName] = ()
    """Classes in `bound` whose instances travel if the kernel has made them, for its one device."""
    after_results: Callable[[], None] = lambda: None
    """Called in the kernel, to restore what a view has kept from coming back."""
    loose: Mapping[ClassName, Callable[[Any], bool]] = field(default_factory=dict)
    """An instance of a class in `bound` that passes this test still travels, as a plain object."""
    stand_ins: Mapping[ClassName, type] = field(default_factory=dict)
    """For the kernel's instance of a class in `bound`, a rank gets an instance of this class."""
    views: Mapping[ClassName, View] = field(default_factory=dict)
    """Reduces an object's attributes to those that travel. The others stay in each process."""


def without(state: State, names: Collection[str]) -> State:
    return {key: value for key, value in state.items() if key not in names}


def blanking(**blanks: Any) -> View:
    """A view in which these attributes always have these values."""
    return lambda state: state | {key: blanks[key] for key in blanks if key in state}


def source_of(obj: Any) -> Any:
    return getattr(obj, "__dict__", {}).get(SOURCE, obj)
