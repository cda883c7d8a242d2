"""What a `Kind` needs from the receiving process while it rebuilds an object."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

from nb_ddp.base.buffers import BufferReader
from nb_ddp.compat import wrappers
from nb_ddp.model.delta import Pieces
from nb_ddp.state.placement import Placement


@dataclass
class Receiver:
    namespace: dict[str, Any]
    buffers: BufferReader
    gpu: str | None
    """Where the sender's GPU tensors land. None means the CPU."""
    alike: Callable[[Any, Any], bool]
    """Whether two objects have equal state."""
    placement: Placement = field(default_factory=Placement)
    wrapper_types: dict[type, str] = field(default_factory=wrappers.wrapper_types)
    pieces: Pieces = field(default_factory=dict)
    """The ranks' shards of each sharded tensor that arrives."""
    blanks: dict[int, Any] = field(default_factory=dict)
    """Objects to fill in place of new ones, by number."""

    def successor(self, old: Any, new: Any) -> Any:
        """Returns what to store in place of `old`: `new`, unless `old` is a wrapper around it."""
        if self.wraps(old, new):
            return old
        self.placement.follow(new, old)
        return new

    def wraps(self, outer: Any, inner: Any) -> bool:
        return any(layer is inner for layer in wrappers.layers(outer, self.wrapper_types)[1:])

    def rewrapped(self, old: Iterable[Any], new: list[Any]) -> list[Any]:
        """`new`, with the wrappers that `old` had around the same objects."""
        kinds = tuple(self.wrapper_types)
        outer = {
            id(inner): item
            for item in old
            if issubclass(type(item), kinds)
            for inner in wrappers.layers(item, self.wrapper_types)[1:]
        }
        for item in old if outer else ():
            outer.pop(id(item), None)
        return [outer.get(id(item), item) for item in new] if outer else new
