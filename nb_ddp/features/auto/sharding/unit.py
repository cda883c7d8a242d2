"""FSDP2 gathers a model's weights for its calls and reduces their gradients, a unit at a time.

`fully_shard` gets modules of our own, which hold the weights' slices and run the model's calls. On
the user's modules it would replace the parameters, lose what a forward pass writes to them, and
free memory that a second derivative needs. Whatever FSDP does not have at hand is gathered by the
operator that needs it, so no order of calls can go wrong.
"""

import contextlib
import functools
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.distributed.fsdp

from nb_ddp.compat.internals import autograd, dispatch, tensors
from nb_ddp.compat.slices import Slice, is_sliced, slice_of
from nb_ddp.features.auto import gradients, joining, stand_ins
from nb_ddp.features.auto.ranks import ranks
from nb_ddp.features.auto.sharding import collectives
from nb_ddp.features.auto.sharding.tensor import Sharded
from nb_ddp.features.auto.trees import Tree

_torch = dispatch.require()
_ABOUT_THE_PARAMETER = frozenset(
    {"__get__", "__set__", "register_hook", "register_post_accumulate_grad_hook", "retain_grad"}
    | {"backward", "grad", "__hash__"}
)
_lent: dict[int, Any] = {}
"""By a parameter's id, during its unit's call: the tensor through which FSDP gets its gradient."""


class Pass:
    """The backward pass that is running."""

    fills_grad = False
    """False for `torch.autograd.grad`, and for gradients that must be differentiable."""
    gathered: "Unit | None" = None


def _use_lent(cls: Any, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
    if joining.Pending in types:
        return NotImplemented
    name = getattr(func, "__name__", "")
    is_in_place = name.endswith("_") and not name.endswith("__")
    is_transposed = name == "__get__" and func.__self__.__name__ in ("T", "mT")
    is_read = is_transposed or name not in _ABOUT_THE_PARAMETER
    is_traced = torch.is_grad_enabled() and not _torch.count_modes() and ranks.is_cells_thread()
    if is_read and not is_in_place and is_traced:
        args = [_lent.get(id(each), each) for each in args]
        kwargs = kwargs and {key: _lent.get(id(each), each) for key, each in kwargs.items()}
    with _torch.without_subclasses():
        return func(*args, **kwargs or {})


@contextlib.contextmanager
def _lending(lent: dict[int, Any]) -> Iterator[None]:
    """At other times the class has no `__torch_function__`, which would turn fused layers off."""
    cls: Any = Sharded
    try:
        if lent and not _lent:
            cls.__torch_function__ = classmethod(_use_lent)
        _lent.update(lent)
        yield
    finally:
        for key in lent:
            _lent.pop(key, None)
        if lent and not _lent:
            cls.__torch_function__ = _torch.no_torch_function


class LendWeights(torch.autograd.Function):
    """Gives each weight's gradient to FSDP or, where FSDP cannot serve, to the weight itself.

    FSDP reduces a unit's gradients when its input has got one. `token` is that input.
    """

    @staticmethod
    def forward(ctx: Any, unit: "Unit", places: list[int], token: Any, *both: Any) -> Any:
        ctx.unit, ctx.places = unit, places
        ctx.set_materialize_grads(False)
        return tuple(each.detach() for each in both[: len(places)])

    @staticmethod
    def backward(ctx: Any, *found: Any) -> Any:
        pairs = zip(ctx.places, found, strict=True)
        taken = [None if it is None else ctx.unit.take(place, it) for place, it in pairs]
        left = [each if flat is None else None for each, flat in zip(found, taken, strict=True)]
        return None, None, None, *left, *taken


_lend: Any = LendWeights.apply


class _Holder(torch.nn.Module):
    def forward(self, token: Any, work: Callable[[Any], Any]) -> Any:
        return work(token)


class Unit:
    """Weights of one dtype that are gathered together."""

    def __init__(self, weights: list[Any], mesh: Any, inner: list["Unit"] | None = None) -> None:
        """A unit with `inner` ones has no weights. It is their root for FSDP."""
        self._weights, self._inner = [weakref.ref(each) for each in weights], inner or []
        self.is_open = self.is_retired = False
        self._holder: Any = _Holder()
        self._holder.inner = torch.nn.ModuleList(each._holder for each in self._inner)
        for place, each in enumerate(weights):
            size = collectives.length_of_slices(each.numel()) * ranks.count
            self._holder.register_parameter(str(place), torch.nn.Parameter(each.new_empty(size)))
        fully_shard = stand_ins.original(torch.distributed.fsdp.fully_shard)
        fully_shard(self._holder, mesh=mesh, reshard_after_forward=True)
        self._token = torch.empty(0, device=mesh.device_type, requires_grad=True)
        self._shards = list(self._holder.parameters(recurse=False))
        pairs = zip(self._shards, map(slice_of, weights), strict=True)
        self._slots = [tensors.local(it).detach()[: len(piece.own)] for it, piece in pairs]
        self._sizes = [each.numel() for each in weights]
        self._owners: dict[int, weakref.ref[Slice]] = {}
        self._claim()

    def _claim(self) -> bool:
        """Moves each weight's slice into FSDP's memory. False if one is no longer of that form."""
        for place, (reference, slot) in enumerate(zip(self._weights, self._slots, strict=True)):
            if not (is_sliced(weight := reference()) and slice_of(weight).is_all_of(weight)):
                return False
            piece = slice_of(weight)
            if piece.own is not slot:  # as after `weight.data = other`
                form = piece.size, piece.dtype, piece.own.device
                if form != (self._sizes[place], slot.dtype, slot.device):
                    return False
                earlier = self._owners[place]() if place in self._owners else None
                if earlier and earlier.own is slot:
                    earlier.own, earlier.read_gathered = slot.clone(), None
                self._owners[place] = weakref.ref(piece)
                piece.own = slot.copy_(piece.own)
            piece.read_gathered = functools.partial(self._read, place)
        return True

    def retire(self) -> None:
        """The slices keep their memory, and FSDP's other state goes."""
        self.is_retired, self._holder, self._shards, self._slots = True, None, [], []
        for each in self._inner:
            each.retire()

    def _gathered(self, place: int) -> Any:
        found = getattr(self._holder, str(place))
        return None if found is self._shards[place] else found

    def _read(self, place: int) -> Any:
        if self.is_retired or not (self.is_open or autograd.is_in_backward()):
            return None
        if autograd.is_in_backward():
            # FSDP would keep a frozen unit until the pass ends.
            if Pass.gathered is not self:
                free_gathered()
                Pass.gathered = self
            if self._gathered(place) is None:
                self._holder.unshard()
        whole = self._gathered(place)
        return None if whole is None else whole.detach()[: self._sizes[place]]

    def free(self) -> None:
        if not (self.is_retired or self.is_open):
            self._holder.reshard()

    def run(self, call: Any, work: Callable[[], Any]) -> Any:
        """`call` calls a module with no further event."""
        if self.is_open or self.is_retired or (self._inner and autograd.is_in_backward()):
            return work()
        has_grad, is_inference = torch.is_grad_enabled(), torch.is_inference_mode_enabled()
        results, errors = list[Any](), list[BaseException]()

        def inside(token: Any) -> list[Any]:
            """Returns the tensors whose gradients make FSDP gather the unit again."""
            # In a checkpoint's second run, FSDP does not watch the token, and would never reduce.
            is_watched = token.grad_fn is not None
            try:
                self.is_open, token = True, token.clone()
                with (
                    _lending(self._lend(token) if is_watched else {}),
                    torch.inference_mode(is_inference),
                    torch.set_grad_enabled(has_grad),
                ):
                    results.append(work())
                return [token, *_outputs(results[0])] if has_grad and self._weights else []
            except BaseException as error:  # FSDP must end its call, as a checkpoint raises too
                errors.append(error)
                return []
            finally:
                self.is_open = False

        with torch.inference_mode(False), torch.set_grad_enabled(has_grad):
            if all(each._claim() for each in self._inner):
                call(self._holder, self._token, inside)
        if errors:
            raise errors.pop()
        if not results:
            self.retire()
            return work()
        return results.pop()

    def _lend(self, token: Any) -> dict[int, Any]:
        weights: list[Any] = [each() for each in self._weights]
        places = [
            place
            for place, each in enumerate(weights)
            if is_sliced(each) and each.requires_grad and each.numel() == self._sizes[place]
            if self._gathered(place) is not None
        ]
        own = [weights[place] for place in places]
        lent = _lend(self, places, token, *own, *map(self._gathered, places)) if own else ()
        return dict(zip(map(id, own), lent, strict=True))

    def take(self, place: int, gradient: Any) -> Any:
        """The gradient in the form of FSDP's parameter, or None if the weight must get it."""
        weight: Any = self._weights[place]()
        if self.is_retired or not (Pass.fills_grad and is_sliced(weight)):
            return None
        shard = self._shards[place]
        if gradients.is_hooked(tensors.hooks(weight)) or gradient.dtype != shard.dtype:
            return None
        if shard.grad is None and is_sliced(weight.grad):  # so that FSDP adds to it in place
            shard.grad = slice_of(weight.grad).reduced
        if gradient.is_sparse or type(gradient) is not torch.Tensor:
            return None
        return collectives.padded(gradient.reshape(-1), shard.numel())

    def hand_over_gradients(self) -> None:
        for reference, shard, slot in zip(self._weights, self._shards, self._slots, strict=False):
            weight, reduced, shard.grad = reference(), shard.grad, None
            if reduced is None or weight is None:
                continue
            own = tensors.local(reduced)[: len(slot)]
            if is_sliced(weight.grad) and slice_of(weight.grad).own.data_ptr() == own.data_ptr():
                slice_of(weight.grad).note_write()
                continue
            piece = Slice(own, slice_of(weight).start, weight.numel())
            piece.reduced = reduced
            if weight.grad is None:
                weight.grad = Sharded.over(piece, weight.shape)
            else:
                weight.grad.add_(Sharded.over(piece, weight.shape))


def free_gathered() -> None:
    if Pass.gathered:
        Pass.gathered.free()
    Pass.gathered = None


def _outputs(result: Any) -> list[Any]:
    """A hook on a view would be lost if the view were changed in place."""
    found = (tensors.base_of(it) for it in Tree(result).tensors if type(it) is torch.Tensor)
    return [each for each in found if type(each) is torch.Tensor and each.grad_fn is not None]
