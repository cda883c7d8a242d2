"""What one side sends to bring the other up to date."""

import sys
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from nb_ddp.base.buffers import Blob
from nb_ddp.model import stored_names as stored_names  # every process must know its numbers

Box = tuple[tuple[int, int], ...]
"""A shard's start and size along each dimension."""
Pieces = dict[int, list[tuple[Box, memoryview]]]


class Edge(NamedTuple):
    """One step from a variable towards an object that the receiver should already have."""

    parent: int | None
    """None if `slot` is the name of a variable."""
    slot: Hashable
    child: int
    type_name: str
    is_origin: bool
    rows: tuple[int, list[int]] | None = None
    """If the child is a chunk: its length, and which rows the slots lead to. `slot` is a tuple."""
    marks: Sequence[int] = ()
    """In a list, a hash of the child's plain values, or one for each row of a chunk.

    A rank may have made its own in another order.
    """


@dataclass
class Delta:
    records: bytes = b""
    """The pickled records by number. Loading them may import torch, so it happens late."""
    patches: list[int] = field(default_factory=list)
    """Objects to update in place. Any other record is used only if the receiver lacks it."""
    bindings: dict[str, int] = field(default_factory=dict)
    defaults: set[str] = field(default_factory=set)
    """Bindings to make only where the name is missing."""
    unbound: list[str] = field(default_factory=list)
    forgotten: list[int] = field(default_factory=list)
    imports: list[str] = field(default_factory=list)
    """Submodules that the code reaches as attributes."""
    needs: list[int] = field(default_factory=list)
    """Existing objects that the delta patches or mentions."""
    edges: list[Edge] = field(default_factory=list)
    size: int = 0
    needed_rows: Sequence[int] = ()
    """The codes of the rows that it patches or mentions, for a rank that follows `edges`."""
    blanks: Sequence[Edge] = ()
    """Steps to a module's tables that were empty in the kernel. Such a rank fills its own."""


@dataclass
class Refusals:
    """What the receiver could not rebuild, with the reasons."""

    nodes: dict[int, str] = field(default_factory=dict)
    names: dict[str, str] = field(default_factory=dict)
    lacking: list[int] = field(default_factory=list)
    """Objects that it could not find. Then it has applied nothing."""


Why = Literal["asked", "size", "stuck", "damaged"]


@dataclass(frozen=True)
class Wanted:
    only: frozenset[str] | None = None
    """None: whatever the cell changed."""
    limit: int | None = None
    words: frozenset[str] = frozenset()
    never: frozenset[str] = frozenset()
    free_memory: int = sys.maxsize
    """The kernel's, where it is on another machine."""


@dataclass
class Held:
    """A variable whose newest value is on rank 0 alone."""

    why: Why
    detail: str = ""
    is_news: bool = True
    is_partial: bool = False
    """The kernel has the object, with every change that could travel."""
    reads: frozenset[str] = frozenset()
    """Globals that the notebook code inside it reads."""
    stale: list[int] = field(default_factory=list)
    """The kernel's objects that lack its changes."""
    is_rebound: bool = False
    """On the ranks, the name no longer leads to the object that the kernel has."""
    is_work: bool = True
    """False for what a cell makes anew in any pool, such as a process group."""

    @property
    def reason(self) -> str:
        if self.why == "size":
            return f"{self.detail}; fetched when a cell reads it"
        if self.why == "damaged":
            return "it may hold half a step; `%ddp pull` fetches it"
        return self.detail if self.why == "stuck" else "not asked for; `%ddp pull` fetches it"


@dataclass
class Results:
    delta: Delta
    returned: list[str]
    held: dict[str, Held]
    unknown: list[str]
    """Asked for by name, but rank 0 has no such variable."""
    sharded: list[int] = field(default_factory=list)
    """Objects of the delta whose bytes the ranks have in pieces."""
    settings: dict[str, Any] = field(default_factory=dict)
    """The process settings that changed."""
    unclaimed: dict[int, str] = field(default_factory=dict)
    """The classes of trained models that no variable can bring back, by their place in a list."""


@dataclass
class Standalone:
    """Variables for a receiver that has had no delta before. Its `defaults` are for their code."""

    delta: Delta
    definitions: dict[int, str] = field(default_factory=dict)
    """The notebook's classes and functions in it, with their qualified names."""
    left: dict[str, str] = field(default_factory=dict)
    """Variables that cannot travel, and why."""
    sharded: list[int] = field(default_factory=list)
    pieces: dict[int, list[tuple[Box, Blob]]] = field(default_factory=dict)
    files: int = 0
    """How many of the descriptors are the delta's. The rest hold the pieces."""


Path = tuple[Hashable, ...]
"""A variable's name, then the slots that lead to a DTensor."""


class Shard(NamedTuple):
    of: tuple[Any, ...]
    """The shape and the dtype of the whole."""
    box: Box | None
    """None if the rank has none of it."""
    digest: bytes


Findings = dict[int, Shard | str]
"""One rank's shard at the end of each path, or why it has none to give."""
