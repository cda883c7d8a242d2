"""What one side sends to bring the other up to date."""

import sys
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from nb_ddp.base.buffers import Blob
from nb_ddp.model import stored_names as stored_names  # every process must register these

Box = tuple[tuple[int, int], ...]
"""A shard's start and size along each dimension."""
Pieces = dict[int, list[tuple[Box, memoryview]]]


class Edge(NamedTuple):
    """One step from a variable towards an object that the receiver should already have."""

    parent: int | None
    """The number of the object that holds the child, or None if `slot` is a variable's name."""
    slot: Hashable
    child: int
    type_name: str
    is_origin: bool
    rows: tuple[int, list[int]] | None = None
    """If the child is a chunk: its length, and the row for each slot in `slot` (then a tuple)."""
    marks: Sequence[int] = ()
    """If the parent is a list: a hash of the child's plain values, or one per row of a chunk.

    The hash identifies the item even if a rank has built its own list in another order.
    """


@dataclass
class Delta:
    records: bytes = b""
    """The pickled records, by object number. Loading may import torch, so it is done late."""
    patches: list[int] = field(default_factory=list)
    """Objects to update in place. Any other record is used only if the receiver lacks it."""
    bindings: dict[str, int] = field(default_factory=dict)
    defaults: set[str] = field(default_factory=set)
    """The names in `bindings` that are bound only if the receiver does not have them yet."""
    unbound: list[str] = field(default_factory=list)
    forgotten: list[int] = field(default_factory=list)
    imports: list[str] = field(default_factory=list)
    """Submodules that the code reaches as attributes."""
    needs: list[int] = field(default_factory=list)
    """Existing objects that the delta patches or mentions."""
    edges: list[Edge] = field(default_factory=list)
    size: int = 0
    needed_rows: Sequence[int] = ()
    """The codes of the rows that the delta patches or mentions, for a rank that follows `edges`."""
    blanks: Sequence[Edge] = ()
    """Edges to an `nn.Module`'s hook tables and the like that were empty in the kernel.

    A rank that follows `edges` fills its existing tables instead of replacing them.
    """


@dataclass
class Refusals:
    """What the receiver could not rebuild, with the reasons."""

    nodes: dict[int, str] = field(default_factory=dict)
    names: dict[str, str] = field(default_factory=dict)
    lacking: list[int] = field(default_factory=list)
    """Objects that the receiver could not find. If there are any, it has applied nothing."""


Why = Literal["asked", "size", "stuck", "damaged"]


@dataclass(frozen=True)
class Wanted:
    only: frozenset[str] | None = None
    """The variables to bring back. None means all that the cell changed."""
    limit: int | None = None
    words: frozenset[str] = frozenset()
    never: frozenset[str] = frozenset()
    free_memory: int = sys.maxsize
    """The kernel's free memory, if the kernel is on another machine than rank 0."""


@dataclass
class Held:
    """A variable whose newest value is on rank 0 alone."""

    why: Why
    detail: str = ""
    is_news: bool = True
    is_partial: bool = False
    """The kernel has the object, with every change that could travel."""
    reads: frozenset[str] = frozenset()
    """The globals that notebook functions inside the value read."""
    stale: list[int] = field(default_factory=list)
    """The numbers of the kernel's objects that lack rank 0's changes to this value."""
    replaced: list[int] = field(default_factory=list)
    """The numbers of the kernel's objects inside this value that rank 0 no longer has in it."""
    is_rebound: bool = False
    """On the ranks, the name no longer leads to the object that the kernel has."""
    is_work: bool = True
    """False if losing it loses no work: a cell recreates it in any pool, like a process group."""
    type_name: str = "object"
    identity: int = 0
    """Stays the same while the variable leads to the same object."""
    is_sharded: bool = False
    holds_a_model: bool = False
    is_model: bool = False
    """Whether it is an `nn.Module`, or a method of one."""

    @property
    def reason(self) -> str:
        if self.why == "size":
            return f"{self.detail}; fetched when a cell reads it"
        if self.why == "damaged":
            return "an optimizer step may be only half applied to it; `%ddp pull` fetches it"
        return self.detail if self.why == "stuck" else "not asked for; `%ddp pull` fetches it"


@dataclass
class Results:
    delta: Delta
    returned: list[str]
    held: dict[str, Held]
    unknown: list[str]
    """Names that were asked for, but that rank 0 has no variable for."""
    sharded: list[int] = field(default_factory=list)
    """The delta's objects whose bytes are sharded across the ranks."""
    without_work: list[str] = field(default_factory=list)
    """The returned variables that may end with the pool, if the kernel cannot rebuild them."""
    settings: dict[str, Any] = field(default_factory=dict)
    """The process settings that changed."""
    unclaimed: dict[int, str] = field(default_factory=dict)
    """The class names of trained models that no variable can bring back.

    The key is the model's index in the rank's list of trained models.
    """
    sharded_models: list[str] = field(default_factory=list)
    """The variables whose model has DTensors for weights on the ranks."""
    sharded_state: int = 0
    """The bytes that `--shard` has divided and that are no weights: gradients, moments, copies."""


@dataclass
class Standalone:
    """A copy of variables that needs no earlier delta.

    The delta's `defaults` are the globals that the copied code reads.
    """

    delta: Delta
    definitions: dict[int, str] = field(default_factory=dict)
    """The qualified names of the notebook's classes and functions in the copy, by number."""
    left: dict[str, str] = field(default_factory=dict)
    """Variables that cannot travel, and why."""
    sharded: list[int] = field(default_factory=list)
    pieces: dict[int, list[tuple[Box, Blob]]] = field(default_factory=dict)
    files: int = 0
    """How many of the file descriptors belong to the delta. The rest hold `pieces`."""


Path = tuple[Hashable, ...]
"""A variable's name, then the slots that lead to a DTensor."""


class Shard(NamedTuple):
    of: tuple[Any, ...]
    """The shape and the dtype of the whole tensor."""
    box: Box | None
    """Where the shard lies in the whole tensor. None if the rank has no part of it."""
    digest: bytes


Findings = dict[int, Shard | str]
"""One rank's shard at the end of each path, or why it has none to give."""
