"""What one run sends to the ranks."""

from collections.abc import Iterator
from dataclasses import dataclass, field

from nb_ddp.base.buffers import SHARED_FROM
from nb_ddp.model.delta import Refusals
from nb_ddp.state import packing
from nb_ddp.state.kinds.code import Module, Named
from nb_ddp.state.nodes import Node


@dataclass
class Outgoing:
    packing: packing.Packing
    unbound: list[str]
    defaults: set[str]
    kept: set[Node]
    imports: list[str]
    read: set[str]
    """Every name that the cell may read, through the code that it calls too."""
    names: list[str]
    """Variables that go out, whole or in part."""
    overwritten: frozenset[str]
    """Names that the cell assigns before any line of its own reads them."""
    constants: set[str] = field(default_factory=set)
    notices: list[str] = field(default_factory=list)

    @property
    def size(self) -> int:
        return self.packing.size

    @property
    def private_size(self) -> int:
        """The bytes that each rank must copy: small buffers, and changes to existing buffers."""
        sizes = (packing.cost([node]) for node in self.packing if node.base is None)
        return self.size - sum(each for each in sizes if each >= SHARED_FROM)

    @property
    def new_names(self) -> set[str]:
        """Variables whose value no rank has yet, and every rank will get."""
        bindings = self.packing.bindings
        return {name for name, node in bindings.items() if node.base is None} - self.defaults

    def packages(self) -> Iterator[str]:
        """Yields the packages that a rank must import to rebuild these objects."""
        for node in self.packing:
            if isinstance(node.kind, Named):
                yield node.kind.address[0].partition(".")[0]
            elif isinstance(node.kind, Module) and node.seen.stamp:
                yield node.seen.stamp.partition(".")[0]

    def refused_whole(self, reason: str) -> Refusals:
        nodes = {node.uid: reason for node in self.packing}
        return Refusals(nodes, dict.fromkeys(self.packing.bindings, reason))
