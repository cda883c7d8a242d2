"""Splits a tensor into the ranks' rows, and joins them again, both differentiably.

A tensor that is the same on all ranks has its true gradient. A rank's own rows have N times
theirs, on N ranks. So the mean of the ranks' gradients is right for any parameter, whether it was
used on whole batches, on rows, or on both.

A large tensor is joined only when it is read. Until then it is a `Pending`.
"""

import sys
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch.autograd.graph import GradientEdge

from nb_ddp.compat.internals import dispatch
from nb_ddp.features.auto.ranks import Rows, ranks, resized
from nb_ddp.features.auto.refusal import NotSplittable
from nb_ddp.features.auto.trees import Tree
from nb_ddp.rank import stacks
from nb_ddp.rank.training import pause

LAZY_FROM = 256 << 10
"""The bytes from which a joined tensor waits to be read."""
_torch = dispatch.require()
_made = 0
_living: weakref.WeakValueDictionary[int, "Pending"] = weakref.WeakValueDictionary()
_ELSEWHERE = (
    "Under --auto, each rank holds some rows of this tensor until the cell's own thread reads it. "
    "Call `.cpu()` on it before you hand it to another thread or process, or `peek` at it."
)


class Pending(torch.Tensor):
    """Has the whole batch's shape, but holds only this rank's rows.

    The first function that needs its data turns it into an ordinary tensor, in place.
    """

    own: torch.Tensor
    rows: Rows
    scale: float
    """The tensor's value is that of the joined rows times this."""
    whole: torch.Tensor | None = None
    redo: Callable[[], torch.Tensor] | None = None
    """For a view of another `Pending`: makes the real view."""
    base: Any = None
    made_by: Any = None
    views: list[weakref.ref["Pending"]]
    handler: Any = None
    """Is called for every torch function that gets a `Pending`."""

    @staticmethod
    def __new__(cls, own: torch.Tensor, rows: Rows, scale: float) -> "Pending":
        shape = resized(own, rows.dim, sum(rows.sizes))
        made: Pending = _torch.make_wrapper(cls, shape, dtype=own.dtype, device=own.device)
        made.own, made.rows, made.scale, made.views = own, rows, scale, []
        return made

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return Pending.handler(func, args, kwargs or {})

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        """Reached from C++, as when autograd adds up two gradients."""
        lead: Any = next(filter(is_lazy, args), None)
        is_sum = func is torch.ops.aten.add.Tensor and lead is not None and not kwargs
        if is_sum and all(torch.is_tensor(it) and it.shape == lead.shape for it in args):
            first, second = (_own_rows(each, lead.rows, 1 / lead.scale) for each in args)
            return Pending(first + second, lead.rows, lead.scale)
        tree = Tree((args, kwargs or {}), widest=sys.maxsize)
        args, kwargs = tree.rebuilt(
            it.data_of_all() if type(it) is cls else it for it in tree.tensors
        )
        return func(*args, **kwargs)

    def data_of_all(self) -> torch.Tensor:
        if self.whole is None:
            files = (each.f_code.co_filename for each in stacks.outward(sys._getframe()))
            if not ranks.is_cells_thread() or pause.__file__ in files:
                raise NotSplittable(_ELSEWHERE)
            self.whole = _scaled(ranks.join(self.own, self.rows), self.scale)
        return self.whole

    def own_rows(self) -> tuple[torch.Tensor, int]:
        """For a checkpoint, which joins them itself: this rank's rows, and their dimension."""
        return _scaled(self.own.detach(), self.scale), self.rows.dim

    def read(self) -> torch.Tensor:
        """An ordinary tensor with this one's data and history."""
        with torch.inference_mode(self.is_inference()), torch.enable_grad():
            return _read(self)  # type: ignore[no-any-return]

    def become_ordinary(self) -> None:
        # An autograd.Function that returns a view gives it another history.
        is_view = self.redo and self.grad_fn is self.made_by
        if is_view and type(self.base) is Pending:
            self.base.become_ordinary()  # which comes back here
        if type(self) is not Pending:
            return
        with torch.inference_mode(self.is_inference()), torch.set_grad_enabled(self.requires_grad):
            plain = self.redo() if is_view and self.redo else self.read()
        views = self.views
        self.__class__, plain.__class__ = torch.Tensor, Pending  # type: ignore[assignment]
        self.__dict__, plain.__dict__ = {}, self.__dict__
        _torch.swap_contents(self, plain)
        for each in views:  # they must see changes to it from now on
            if type(view := each()) is Pending:
                view.become_ordinary()


def is_lazy(value: Any) -> bool:
    return type(value) is Pending and (value.whole is None or value.redo is not None)


def _scaled(tensor: torch.Tensor, scale: float) -> torch.Tensor:
    return tensor if abs(scale - 1) < 1e-12 else tensor * scale


def _own_rows(whole: Any, rows: Rows, scale: float) -> torch.Tensor:
    if is_lazy(whole) and whole.rows == rows:
        return _scaled(whole.own, scale * whole.scale)
    own = rows.own(whole.data_of_all() if type(whole) is Pending else whole)
    return _scaled(own.contiguous() if rows.dim else own, scale)


# `--profile` lists these classes as operators, under their names.
class SplitAmongRanks(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, whole: Any, rows: Rows, scale: float) -> Any:
        ctx.rows, ctx.scale, ctx.was_lazy = rows, scale, is_lazy(whole)
        return _own_rows(whole, rows, scale).detach()

    @staticmethod
    def backward(ctx: Any, own: Any) -> Any:
        scale = ctx.scale / ranks.count
        if ctx.was_lazy and not torch.is_grad_enabled():
            return Pending(own, ctx.rows, scale), None, None
        return _join(own, ctx.rows, scale, False), None, None


class JoinFromRanks(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, own: Any, rows: Rows, scale: float, waits: bool) -> Any:
        ctx.rows, ctx.scale = rows, scale
        return (
            Pending(own.detach(), rows, scale) if waits else _scaled(ranks.join(own, rows), scale)
        )

    @staticmethod
    def backward(ctx: Any, whole: Any) -> Any:
        return _split(whole, ctx.rows, ctx.scale * ranks.count), None, None, None


class ReadFromRanks(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, pending: Pending) -> Any:
        ctx.is_of_pending = True
        return pending.data_of_all().detach()

    @staticmethod
    def backward(ctx: Any, gradient: Any) -> Any:
        return gradient


class AverageOverRanks(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, own: Any) -> Any:
        return ranks.add_up(own / ranks.count).detach()

    @staticmethod
    def backward(ctx: Any, gradient: Any) -> Any:
        return _enter(gradient)


class SameOnRanks(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, same: Any) -> Any:
        return same.detach()

    @staticmethod
    def backward(ctx: Any, gradient: Any) -> Any:
        return _average(gradient)


_split: Any = SplitAmongRanks.apply
_join: Any = JoinFromRanks.apply
_read: Any = ReadFromRanks.apply
_average: Any = AverageOverRanks.apply
_enter: Any = SameOnRanks.apply


def split(whole: Any, rows: Rows) -> Any:
    return _split(whole, rows, 1.0) if whole.requires_grad else _own_rows(whole, rows, 1.0)


def join(own: Any, rows: Rows, must_wait: bool = False) -> Any:
    size = own.nbytes // rows.sizes[ranks.rank] * sum(rows.sizes)
    if not (must_wait or size >= LAZY_FROM):
        return _join(own, rows, 1.0, False)
    # If a rank has failed, no other goes on to drop the rows of an earlier output.
    ranks.wait_for_all()
    global _made
    _made += 1
    made = _living[_made] = _join(own, rows, 1.0, True)
    return made


def view_of(base: Any, own: Any, rows: Rows, redo: Callable[[], Any]) -> Any:
    made = join(own, rows, must_wait=True)
    made.base, made.redo, made.made_by = base, redo, made.grad_fn
    base.views.append(weakref.ref(made))
    return made


def average(own: Any) -> Any:
    """The mean over the ranks."""
    return _average(own)


def enter(same: Any) -> Any:
    """Lets a tensor that is the same on all ranks be used with each rank's own rows."""
    same = same.read() if type(same) is Pending else same
    return _enter(same) if same.requires_grad and torch.is_grad_enabled() else same


def origin(tensor: Any) -> Any:
    """Where to ask for a gradient, so that it includes the uses from before the tensor was read."""
    node: Any = getattr(tensor, "grad_fn", None)
    return GradientEdge(*node.next_functions[0]) if hasattr(node, "is_of_pending") else tensor


def waiting() -> dict[int, Pending]:
    return {serial: each for serial, each in list(_living.items()) if type(each) is Pending}


def join_all() -> None:
    """Joins the tensors that every rank still has. The others are garbage."""
    if _made:
        join_common(found := waiting(), ranks.share(list(found)))


def join_common(found: dict[int, Pending], of_each_rank: list[list[int]]) -> None:
    for serial in sorted(set(found).intersection(*of_each_rank)):
        if type(found[serial]) is Pending:
            found[serial].become_ordinary()


def join_any(value: Any) -> None:
    for each in Tree(value).tensors if _made else ():
        if type(each) is Pending:
            each.become_ordinary()


def begin_cell(handler: Any) -> None:
    global _made
    _made, Pending.handler = 0, handler
    _living.clear()
