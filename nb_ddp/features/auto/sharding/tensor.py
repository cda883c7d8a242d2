"""A tensor of which each rank holds a slice, and how an ordinary one becomes that in place."""

import copy
import gc
import re
import sys
import weakref
from typing import Any

import torch
from torch.nn import Parameter

from nb_ddp import state
from nb_ddp.base import interrupts
from nb_ddp.base.sources import OWN_FOLDER, is_users_file
from nb_ddp.compat.internals import dispatch, tensors
from nb_ddp.compat.slices import IS_PARAMETER, SHARDED_AS, Slice, is_sliced, slice_of
from nb_ddp.features.auto.ranks import ranks
from nb_ddp.features.auto.refusal import NotSplittable
from nb_ddp.features.auto.sharding import collectives, operators, saving

_torch = dispatch.require()
_DATA: Any = torch.Tensor.data
_PLAIN = (torch.Tensor, Parameter)
_LONG_VECTOR = 1 << 16
_COMPARE_ADDRESSES = re.compile(
    r"/(torch|transformers|accelerate|peft|trl|huggingface_hub|safetensors|diffusers|\w*lightning)/"
)
"""They ask for an address only to find tied weights."""
parameters: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
"""The parameters that have been sharded, by id."""


class Sharded(torch.Tensor):
    __torch_function__ = _torch.no_torch_function

    def __new__(cls, data: Any, requires_grad: bool = True, **_: Any) -> Any:
        """Libraries make a parameter's successor with `type(parameter)(data)`."""
        return Parameter(data, requires_grad)

    @classmethod
    def over(cls, piece: Slice, shape: Any, stride: Any = None, start: int = 0) -> Any:
        """A tensor whose elements are those of the ranks' slices."""
        flat = _torch.make_wrapper(cls, piece.shape, dtype=piece.dtype, device=piece.own.device)
        torch.Tensor.untyped_storage(flat).slice = piece  # type: ignore[attr-defined]
        with _torch.without_dispatch(), torch.no_grad():
            view = flat.view(shape) if stride is None else flat.as_strided(shape, stride, start)
            return tensors.as_subclass(cls, view.data)

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        return operators.apply(func, args, kwargs or {})

    @property
    def _is_param(self) -> bool:
        return IS_PARAMETER in vars(self)

    @_is_param.setter
    def _is_param(self, _: bool) -> None:
        vars(self)[IS_PARAMETER], parameters[id(self)] = True, self
        slice_of(self).is_weight = True

    def take_data(self: Any, value: Any) -> None:
        """`self.data = value`, which makes any leaf sharded or ordinary, as the value is."""
        if is_sliced(self) == is_sliced(value):
            _DATA.__set__(self, value)
            if is_sliced(self):
                slice_of(self).is_weight |= self._is_param
        else:
            _become(self, _view_like(value, slice_of(value)) if is_sliced(value) else value.data)

    def _whole(self, on_host: bool = False) -> Any:
        piece = slice_of(self)
        flat = None if on_host else collectives.gather(piece)
        made = collectives.on_host(self) if flat is None else collectives.in_shape_of(self, flat)
        if self._is_param:
            return Parameter(made, self.requires_grad)
        return made.requires_grad_(self.requires_grad)

    def tolist(self) -> Any:
        return collectives.on_host(self).tolist()

    def numpy(self, *, force: bool = False) -> Any:
        made = self._whole(on_host=self.is_cpu or force).numpy(force=force)
        if slice_of(self).is_weight:  # this is a copy, so a write would not reach the model
            made.flags.writeable = False
        return made

    def __repr__(self, **_: Any) -> str:  # type: ignore[override]
        return repr(self._whole()) if ranks.are_together() else f"<sharded {tuple(self.shape)}>"

    def __deepcopy__(self, memo: dict[Any, Any]) -> Any:
        collectives.require_all_ranks()
        if not self.is_leaf:
            return super().__deepcopy__(memo)  # type: ignore[no-untyped-call]  # which explains
        if not ranks.is_cells_thread():
            return self._whole()
        piece = slice_of(self)
        if id(piece) not in memo:
            memo[id(piece)] = Slice(piece.own.clone(), piece.start, piece.size)
        made = _view_like(self, memo[id(piece)]).requires_grad_(self.requires_grad)
        if self._is_param:
            made._is_param = True
        else:
            made.grad = copy.deepcopy(self.grad, memo)
        return made

    def __reduce_ex__(self, protocol: Any) -> Any:
        whole = self._whole(on_host=True)
        saving.mark_as_from(self.device, whole)
        return whole.__reduce_ex__(protocol)

    def set_(self, *args: Any, **kwargs: Any) -> Any:
        if len(args) != 1 or not torch.is_tensor(args[0]):
            return super().set_(*args, **kwargs)
        assign(self, args[0])
        return self

    def untyped_storage(self) -> Any:
        return slice_of(self).own.untyped_storage() if _asks_only_where() else self._storage()

    def _storage(self) -> Any:
        raise NotSplittable(
            f"{sys._getframe(2).f_globals.get('__name__')} works on a tensor's memory, but each "
            "rank has only a slice of this one. Use torch's own version of that layer or optimizer."
        )

    def data_ptr(self) -> int:
        if saving.is_reading_bytes(sys._getframe(1)):
            return saving.address_of_whole(self)
        if not _asks_only_where():
            self._storage()
        return int(slice_of(self).own.data_ptr() + self.storage_offset() * self.itemsize)


Slice.tensor_class = Sharded


def _asks_only_where() -> bool:
    file = sys._getframe(2).f_code.co_filename
    return bool(file.startswith(OWN_FOLDER) or _COMPARE_ADDRESSES.search(file)) or is_users_file(
        file
    )


def _view_like(tensor: Any, piece: Slice) -> Any:
    return Sharded.over(piece, tensor.shape, tensor.stride(), tensor.storage_offset())


def is_worth_sharding(tensor: Any) -> bool:
    """Biases and norms' weights are a thousandth of a model, and stay whole."""
    if type(tensor) not in _PLAIN or tensor.layout is not torch.strided or tensor.is_meta:
        return False
    least = ranks.count**2 if tensor.ndim > 1 else _LONG_VECTOR  # then no slice is empty
    return tensor.is_floating_point() and tensor.numel() >= least and not tensor.is_inference()


def sharded(whole: Any, device: Any = None) -> Any:
    return Sharded.over(collectives.cut(whole, device), whole.shape)


def assign(target: Any, value: Any) -> None:
    """`target.data = value`, where either may be sharded."""
    if is_sliced(target) and is_worth_sharding(value):
        value = sharded(value)
    elif not (is_sliced(target) or (target.is_leaf and type(target) in _PLAIN)):
        value = collectives.in_shape_of(value, collectives.gather(slice_of(value)))
    Sharded.take_data(target, value)


@interrupts.delayed()
def _become(target: Any, new: Any) -> None:
    """Swaps the two objects' contents, so that all who hold `target` see the new one."""
    is_parameter, requires_grad = isinstance(target, Parameter), target.requires_grad
    gradient, hooks = target.grad if target.is_leaf else None, tensors.hooks(target)
    torch.clear_autocast_cache()  # its weak references would forbid the swap
    _torch.swap_contents(target, new)
    plain = Parameter if is_parameter else torch.Tensor
    target.__class__, new.__class__ = Sharded if is_sliced(new) else plain, type(target)
    vars(target).pop(IS_PARAMETER, None)
    if is_parameter and is_sliced(target):
        target._is_param = True
    target.requires_grad = requires_grad
    if gradient is not None and gradient.shape == target.shape:
        is_placed = (gradient.device, gradient.dtype) == (target.device, target.dtype)
        target.grad = gradient if is_placed else gradient.to(target.device, target.dtype)
    for name, table in zip(tensors.HOOK_TABLES, hooks, strict=True):
        if table:
            setattr(target, name, table)


def shard(whole: Any, device: Any = None, frees: bool = True) -> None:
    """Makes an ordinary tensor a sharded one. `frees` is needless for a tensor of the cell's."""
    storage = whole.untyped_storage()
    with torch.inference_mode(False):
        piece = collectives.cut(whole, device)
        if whole.nbytes == storage.nbytes() and whole.is_contiguous():
            piece.origin = weakref.ref(storage)
            if piece.own.device == storage.device:
                setattr(storage, SHARDED_AS, weakref.ref(piece))
        _become(whole, Sharded.over(piece, whole.shape))
    if frees:
        _empty_if_unused(storage)


def shares_memory(whole: Any) -> bool:
    return bool(_torch.count_users(whole.untyped_storage()) > 2)


def _empty_if_unused(storage: Any) -> None:
    """The record of what came from the kernel would keep its memory until the cell ends."""
    is_on_gpu = storage.device.type != "cpu" and storage.nbytes() and storage.resizable()
    if is_on_gpu and _torch.count_users(storage) == 1:
        state.free_storage(storage)


def shard_weights(weights: list[Any]) -> None:
    """Their gradients, and other tensors that share their memory, become sharded with them."""
    whole = {place for place, each in enumerate(weights) if is_worth_sharding(each)}
    # An interrupt may have left the ranks at different places in here.
    everywhere = whole.intersection(*(told := ranks.share(whole)))
    if not any(told):
        return
    collectives.equalize([weights[at] for at in sorted(everywhere) if weights[at].requires_grad])
    gc.collect()  # an earlier model may still take memory
    sharing: dict[Any, list[Any]] = {weights[at].untyped_storage(): [] for at in whole}
    for each in gc.get_objects():
        if type(each) in _PLAIN and each.is_leaf and tensors.has_storage(each):
            sharing.get(each.untyped_storage(), []).append(each)
    for weight in filter(is_worth_sharding, weights):
        if weight.grad is not None and is_worth_sharding(weight.grad):
            shard(weight.grad)
        storage, dtype = weight.untyped_storage(), weight.dtype
        is_all = weight.nbytes == storage.nbytes() and weight.is_contiguous()
        others = [it for it in sharing.pop(storage, ()) if is_all and it is not weight]
        with interrupts.delayed():
            shard(weight, frees=False)
            for each in others:
                if each.dtype == dtype:
                    _become(each, _view_like(each, slice_of(weight)))
            _empty_if_unused(storage)


def was_sharded(model: Any) -> bool:
    """A weight is whole again if the kernel has given it other data."""
    return any(id(each) in parameters for each in model.parameters())


def make_whole(parameter: Any) -> None:
    parameters.pop(id(parameter), None)
    for each in parameter.grad, parameter:
        if is_sliced(each):
            _become(each, collectives.in_shape_of(each, collectives.gather(slice_of(each))).data)


class Data:
    """Stands in for `Tensor.data`, which could leave an ordinary tensor with no memory."""

    def __init__(self, _original: Any) -> None:
        pass

    def __get__(self, tensor: Any, owner: Any = None) -> Any:
        return _DATA if tensor is None else _DATA.__get__(tensor)

    def __set__(self, tensor: Any, value: Any) -> None:
        if is_sliced(tensor) or is_sliced(value):
            assign(tensor, value)
        else:
            _DATA.__set__(tensor, value)
