"""A pool's processes, on this machine or on others: what they can be told, and what they report."""

from collections.abc import Callable, Collection, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from nb_ddp.base.channel import Delivery
from nb_ddp.diagnose.cause import Death

Usage = dict[str, int]


class Arrived(NamedTuple):
    rank: int
    pid: int
    host: str


class Said(NamedTuple):
    rank: int
    message: Any


class Printed(NamedTuple):
    rank: int
    data: bytes


class Died(NamedTuple):
    rank: int
    death: Death


class Broke(NamedTuple):
    """Something that the ranks depend on is gone."""

    reason: str


class CardLost(NamedTuple):
    """That rank's GPU has fallen off the bus. This comes before any error that it causes."""

    rank: int


Report = Callable[[Delivery], None]
"""Takes one of the above, from any thread. It owns the descriptors."""


class Launcher(Protocol):
    folder: Path
    """A private folder on the kernel's machine, which goes away with the pool."""

    def tell(self, ranks: Collection[int], message: object, descriptors: Sequence[int]) -> None:
        """Never blocks. The caller still owns the descriptors."""

    def interrupt(self, rank: int) -> None: ...

    def kill(self, rank: int) -> None: ...

    def note_run(self) -> None:
        """What the out-of-memory killer did before now is not about this run."""

    def usage(self) -> dict[int, Usage]:
        """What each rank has used since the last call."""

    def free_memory(self) -> tuple[int, str]:
        """The least that any host has, and that host's name."""

    def holdups(self) -> dict[int, str]:
        """For each rank whose host has gone quiet or is in a long transfer: words that say so."""

    def log(self) -> str:
        """What was printed by the processes that start the ranks."""

    def suspend(self) -> None:
        """Ends its threads between two reports, so that it can go into a handover."""

    def resume(self) -> None:
        """Once it has come out of one."""

    def stop(self) -> None:
        """Returns once every process that can be reached is gone."""
