"""The interface to a pool's processes, on this machine or others, and the reports they send."""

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
    """The rank's GPU has fallen off the bus. This is reported before any error that it causes."""

    rank: int


Report = Callable[[Delivery], None]
"""Receives one of the reports above, from any thread, and takes ownership of its descriptors."""


class Launcher(Protocol):
    folder: Path
    """A private folder on the kernel's machine, which goes away with the pool."""

    def tell(self, ranks: Collection[int], message: object, descriptors: Sequence[int]) -> None:
        """Sends a message to the ranks without blocking. The caller still owns the descriptors."""

    def interrupt(self, rank: int) -> None: ...

    def kill(self, rank: int) -> None: ...

    def note_run(self) -> None:
        """Marks the start of a run, so that earlier out-of-memory kills are not blamed on it."""

    def usage(self) -> dict[int, Usage]:
        """Returns each rank's use of CPU, memory and GPU since the last call."""

    def free_memory(self) -> tuple[int, str]:
        """Returns the free memory of the host that has the least, and that host's name."""

    def holdups(self) -> dict[int, str]:
        """Returns a status line for each rank whose host is silent or is in a long transfer."""

    def log(self) -> str:
        """Returns the output of the processes that start the ranks."""

    def suspend(self) -> None:
        """Stops the reader threads between two reports, so that another process can take over."""

    def resume(self) -> None:
        """Starts the reader threads again, in the process that has taken the launcher over."""

    def stop(self) -> None:
        """Returns once every process that can be reached is gone."""
