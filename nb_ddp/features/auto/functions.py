"""Applies torch's functions to a tensor that is not joined yet, and joins it only if they need it.

So a language model's logits can be reshaped, sliced and turned into a loss where they are.
"""

import functools
import math
import re
import sys
from typing import Any

import torch

from nb_ddp.base.sources import OWN_FOLDER
from nb_ddp.compat.internals import dispatch
from nb_ddp.features.auto import calls, joining
from nb_ddp.features.auto.joining import Pending
from nb_ddp.features.auto.ranks import Rows, ranks
from nb_ddp.features.auto.trees import Tree
from nb_ddp.rank import stacks

_torch = dispatch.require()
_HANDS_ON = re.compile(r"/auto/(functions|joining)\.py|/gpu_names\.py|/torch/overrides\.py")
_DATA_ATTRIBUTES = frozenset({"T", "mT", "H", "mH", "data", "real", "imag"})
_FORM = frozenset(
    {"size", "dim", "ndimension", "numel", "nelement", "element_size", "stride", "get_device"}
    | {"is_floating_point", "is_complex", "is_contiguous", "is_inference", "__len__", "__hash__"}
)
_FILLED = frozenset(
    f"{it}_like" for it in ("empty", "zeros", "ones", "full", "rand", "randn", "randint")
)
_NEED_ALL = frozenset({"cpu", "numpy", "tolist", "item", "__repr__", "__format__", "__array__"})
_NEED_THE_TENSOR = frozenset(
    {"backward", "grad", "retain_grad", "untyped_storage", "data_ptr", "__setitem__", "__set__"}
    | {"__deepcopy__", "__reduce_ex__", "__get__"}
    | {f"__i{it}__" for it in ("add", "sub", "mul", "div", "truediv", "floordiv", "mod", "pow")}
    | {f"__i{it}__" for it in ("and", "or", "xor", "lshift", "rshift")}
)


def apply(splitter: calls.Calls, func: Any, args: Any, kwargs: Any) -> Any:
    name = getattr(func, "__name__", "")
    is_attribute = name == "__get__" and func.__self__.__name__ not in _DATA_ATTRIBUTES
    if is_attribute or name in _FORM:
        with _torch.without_subclasses():
            return func(*args, **kwargs)
    if name in ("data_ptr", "untyped_storage") and not _may_be_users_call():
        return func(args[0].own)  # the rank is looking through the loop's variables
    if name == "register_hook":
        pending, hook = args
        pending.redo = None
        with _torch.without_subclasses():
            return func(pending, lambda it: hook(it.read() if type(it) is Pending else it))
    if (name in _FILLED or name.startswith("new_")) and args and type(args[0]) is Pending:
        form = torch.empty((), dtype=args[0].dtype, device=args[0].device).expand(args[0].shape)
        return func(form, *args[1:], **kwargs)
    arguments = Tree((args, kwargs), widest=sys.maxsize)
    pendings = [each for each in arguments.tensors if type(each) is Pending]
    is_in_place = name.endswith("_") and not name.endswith("__")
    is_in_place |= bool(kwargs.get("inplace")) or kwargs.get("out") is not None
    if not (is_in_place or name in _NEED_THE_TENSOR):
        may_split = name not in _NEED_ALL and all(map(joining.is_lazy, pendings)) and _may_split()
        split = _reshaped if name in ("view", "reshape") else splitter.call_function
        if may_split and (found := split(func, arguments)):
            return found[0]
        if found := _from_copies_of_views(func, arguments, pendings):
            return found[0]
    for each in pendings:
        if type(each) is Pending:
            each.become_ordinary()
    return func(*args, **kwargs)


def _may_be_users_call() -> bool:
    files = (each.f_code.co_filename for each in stacks.outward(sys._getframe()))
    return not next(it for it in files if not _HANDS_ON.search(it)).startswith(OWN_FOLDER)


def _may_split() -> bool:
    """When a checkpoint runs again, the tensor may be joined, and the shapes would differ."""
    files = (each.f_code.co_filename for each in stacks.outward(sys._getframe()))
    is_in_checkpoint = any(each.endswith("torch/utils/checkpoint.py") for each in files)
    return ranks.are_together() and calls.can_split_now() and not is_in_checkpoint


def _reshaped(func: Any, arguments: Tree) -> tuple[Any] | None:
    """The new shape names the whole batch's size, so no trial on a few rows could follow it."""
    args, kwargs = arguments.value
    whole = args[0] if args else None
    if type(whole) is not Pending or any(isinstance(each, torch.dtype) for each in args):
        return None
    shape = func(torch.empty(whole.shape, device="meta"), *args[1:], **kwargs).shape
    dim, sizes = whole.rows
    before, row = math.prod(whole.shape[:dim]), math.prod(whole.shape[dim + 1 :])
    for new, size in enumerate(shape):
        after = math.prod(shape[new + 1 :])
        if (
            size > 1
            and math.prod(shape[:new]) == before
            and not any(n * row % after for n in sizes)
        ):
            own = joining.split(whole, whole.rows).reshape(*shape[:new], -1, *shape[new + 1 :])
            rows = Rows(new, tuple(each * row // after for each in sizes))
            return (joining.view_of(whole, own, rows, functools.partial(func, *args, **kwargs)),)
    return None


def _from_copies_of_views(func: Any, arguments: Tree, pendings: list[Any]) -> tuple[Any] | None:
    """Reading a view joins only the view's own part. None if the result must be a view in turn."""
    for each in pendings:
        if type(each) is Pending and not each.redo:
            each.become_ordinary()
    copies = {id(each): each.read() for each in pendings if type(each) is Pending}
    if not copies:
        return None
    args, kwargs = arguments.rebuilt(copies.get(id(each), each) for each in arguments.tensors)
    result = func(*args, **kwargs)
    storages = {id(each.untyped_storage()) for each in copies.values()}
    made = (each for each in Tree(result).tensors if each.layout == torch.strided)
    return None if any(id(each.untyped_storage()) in storages for each in made) else (result,)
