"""The collectives of `--auto`, and whether the running code may take part in one.

Every rank runs the cell's code on the same values, so they all reach the same collectives. That
does not hold for other threads and processes, or for work that each rank does for itself.
"""

import contextlib
import os
import pickle
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from nb_ddp.base.raw import bytes_at
from nb_ddp.compat.internals import autograd, dispatch
from nb_ddp.rank.parts import Tools

_MOST_IN_EXCESS = 1 << 20
"""Each rank sends to each of its neighbours, which for more than two is more than gloo sends."""
_DISPATCH = dispatch.find()
_unrecorded = _DISPATCH.without_dispatch if _DISPATCH else contextlib.nullcontext


class Rows(NamedTuple):
    """How a tensor is divided: along which dimension, and how many rows each rank has."""

    dim: int
    sizes: tuple[int, ...]

    def own(self, whole: torch.Tensor) -> torch.Tensor:
        return whole.narrow(self.dim, sum(self.sizes[: ranks.rank]), self.sizes[ranks.rank])


class Ranks:
    rank, count, on_each_host = 0, 1, 1
    _pid = 0
    carrier = torch.device("cpu")
    is_apart = False
    """Whether each rank is doing work of its own, such as loading its samples."""
    owed: Callable[[], None] | None = None
    """The others are waiting for this rank to call it, before anything that they do together."""

    def begin_cell(self, tools: Tools) -> None:
        self.rank, self.count = dist.get_rank(), dist.get_world_size()
        self.on_each_host = int(os.environ["LOCAL_WORLD_SIZE"])
        self.carrier, self.is_apart, self.owed = tools.carrier, False, None
        self._neighbours, self._gather = tools.neighbours, tools.gather
        self._pid, self._thread = os.getpid(), threading.get_ident()

    def is_cells_thread(self) -> bool:
        """A GPU's backward pass has a thread of its own, for which the cell's thread waits."""
        is_own = threading.get_ident() == self._thread or autograd.is_in_backward()
        return is_own and self.is_in_cell()

    def is_in_cell(self) -> bool:
        """False in a loader's worker, and once the cell has ended."""
        return os.getpid() == self._pid

    def are_together(self) -> bool:
        """Whoever asks may go on to a collective, so ranks that wait for this one are let go."""
        if self.owed:
            self.let_others_go()
        return not self.is_apart and self.is_cells_thread()

    def let_others_go(self) -> None:
        if (owed := self.owed) and self.is_cells_thread():
            self.owed = None
            owed()

    def is_working_apart(self) -> bool:
        """Also true in a loader's worker, and false in a thread of the user's."""
        return os.getpid() != self._pid or (self.is_apart and self.is_cells_thread())

    def are_in_step(self) -> bool:
        """Not in a handler for an interrupt or a GPU's error, which may have hit only this rank."""
        is_stopping = isinstance(sys.exception(), KeyboardInterrupt | RuntimeError)
        return self.are_together() and not is_stopping

    def end_cell(self) -> None:
        self._pid, self.owed = 0, None

    @contextlib.contextmanager
    def once_more(self) -> Iterator[None]:
        """After the cell's end."""
        try:
            self._pid, self.is_apart = os.getpid(), False
            yield
        finally:
            self.end_cell()

    @contextlib.contextmanager
    def apart(self) -> Iterator[None]:
        was, self.is_apart = self.is_apart, True
        try:
            yield
        finally:
            self.is_apart = was

    def divide(self, rows: int) -> tuple[int, ...]:
        least, more = divmod(rows, self.count)
        return (least + 1,) * more + (least,) * (self.count - more)

    def _carried(self, tensor: torch.Tensor) -> torch.Tensor:
        self.let_others_go()
        carried = tensor if tensor.is_cpu else tensor.to(self.carrier)
        return carried.resolve_conj().resolve_neg().contiguous()

    def is_for_neighbours(self, tensor: torch.Tensor) -> bool:
        is_little = tensor.nbytes * (self.count - 2) <= _MOST_IN_EXCESS
        return is_little and tensor.is_cpu and tensor.numel() > 0 and self._neighbours.is_available

    def add_up(self, tensor: torch.Tensor) -> torch.Tensor:
        """The sum over the ranks. It overwrites `tensor`, if that is dense and on the carrier."""
        if not self.is_for_neighbours(carried := self._carried(tensor)):
            dist.all_reduce(carried)
            return carried.to(tensor.device)
        with _unrecorded():  # each rank adds with other operators, which a trial must not compare
            self._neighbours.add_up(carried.view(-1))
        return carried

    def stack(self, tensor: torch.Tensor) -> torch.Tensor:
        """Every rank's tensor, along a new first dimension. It travels as bytes, for any dtype."""
        if self.is_for_neighbours(carried := self._carried(tensor)):
            content = bytes_at(carried.data_ptr(), carried.nbytes)
            parts = self._neighbours.gather("all_gather", content, carried)
            flat = torch.stack([torch.frombuffer(it, dtype=carried.dtype) for it in parts])
            return flat.view(self.count, *carried.shape)
        own = as_bytes(carried)
        table = own.new_empty(self.count, len(own))
        if len(own):
            dist.all_gather(list(table), own)
        return table.view(-1).view(tensor.dtype).view(self.count, *tensor.shape).to(tensor.device)

    def share(self, value: Any) -> list[Any]:
        """Returns every rank's value of any picklable object."""
        self.let_others_go()
        if not self._neighbours.is_available:
            return self._gather.all_gather(value)
        own = memoryview(pickle.dumps(value, pickle.HIGHEST_PROTOCOL))
        return list(map(pickle.loads, self._neighbours.gather("all_gather_object", own)))

    def join(self, own: torch.Tensor, rows: Rows) -> torch.Tensor:
        """A new tensor with every rank's rows."""
        if missing := max(rows.sizes) - own.shape[rows.dim]:
            own = torch.cat([own, own.new_empty(resized(own, rows.dim, missing))], rows.dim)
        parts = zip(self.stack(own), rows.sizes, strict=True)
        return torch.cat(
            [it.narrow(rows.dim, 0, size) for it, size in parts], rows.dim
        ).contiguous()

    def wait_for_all(self) -> None:
        """On the CPU, so that it does not wait for the GPU."""
        self.add_up(torch.zeros(1, device="cpu"))

    def first_ranks(self, value: Any) -> Any:
        return self.share(None if self.rank else value)[0]


def as_bytes(dense: torch.Tensor) -> torch.Tensor:
    """A single number counts as contiguous with any stride, which `view` would refuse."""
    return dense.as_strided((dense.numel(),), (1,)).view(torch.uint8)


def resized(tensor: torch.Tensor, dim: int, size: int) -> tuple[int, ...]:
    return *tensor.shape[:dim], size, *tensor.shape[dim + 1 :]


ranks = Ranks()
