"""A rank's slice of a tensor that `--shard` has divided, as far as the rest of nb_ddp must know it.

The tensor has its whole shape and no data. Its slice stands for its storage, so its views share it.
"""

import itertools
import math
import sys
import weakref
from collections.abc import Callable, Iterator
from typing import Any, ClassVar

IS_PARAMETER = "_is_param"
"""The attribute by which torch takes an instance of any subclass for an `nn.Parameter`."""
SHARDED_AS = "sharded_as"
"""The attribute of a storage that refers, weakly, to the slice that has taken its place."""


class Slice:
    # With slots, a trial does not take a change in here for one of the model's attributes.
    __slots__ = (
        *("own", "start", "size", "serial", "writes", "is_weight"),
        *("origin", "read_gathered", "reduced", "on_host", "__weakref__"),
    )
    tensor_class: ClassVar[Any] = None
    """Set once anything has been sharded in this process."""
    shard: ClassVar[Callable[[Any], None] | None] = None
    blank: ClassVar[Callable[[int, Any, Any], Any] | None] = None
    """If a cell can shard: these shard a weight, and make a slice of a size, dtype and device."""
    living: ClassVar[weakref.WeakValueDictionary[int, "Slice"]] = weakref.WeakValueDictionary()
    """By their serial numbers, which are the same on all ranks."""
    serials: ClassVar[Iterator[int]] = itertools.count()

    def __init__(self, own: Any, start: int, size: int) -> None:
        """`own` has the elements from `start` on, of a flat tensor that has `size`."""
        self.own, self.start, self.size = own, start, size
        self.serial, self.writes, self.is_weight = next(self.serials), 0, False
        self.living[self.serial] = self
        self.origin: weakref.ref[Any] | None = None
        """The storage from which it was cut, while it has that one's values."""
        self.read_gathered: Callable[[], Any] | None = None
        """Returns the whole, if FSDP has it at hand."""
        self.reduced: Any = None
        """For a gradient that FSDP has made: its own tensor, to which it can add the next one."""
        self.on_host: Any = None
        """The whole, in the rank that is writing it to a file."""

    @property
    def shape(self) -> tuple[int]:
        return (self.size,)

    @property
    def dtype(self) -> Any:
        return self.own.dtype

    def note_write(self) -> None:
        self.writes += 1
        self.origin = self.read_gathered = None

    def is_all_of(self, tensor: Any) -> bool:
        """Whether the tensor has each element once, and in their order."""
        is_alike = tensor.dtype == self.own.dtype and math.prod(tensor.shape) == self.size
        return is_alike and tensor.is_contiguous()


def is_sliced(value: Any) -> bool:
    return type(value) is Slice.tensor_class


def slice_of(tensor: Any) -> Slice:
    found: Slice = sys.modules["torch"].Tensor.untyped_storage(tensor).slice
    return found


def is_beside_weights(owner: Any) -> bool:
    """Whether it is a slice of something else, such as a gradient or an optimizer's moment."""
    return isinstance(owner, Slice) and not owner.is_weight
