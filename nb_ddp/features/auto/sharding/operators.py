"""Runs any operator that gets a sharded tensor.

A view shares its base's slice, and an operator that works element by element runs on the slices.
Any other gets the whole tensor for a moment. Autograd keeps only the sharded one.
"""

import enum
import functools
import weakref
from typing import Any

import torch

from nb_ddp.compat.internals import autograd, dispatch, tensors
from nb_ddp.compat.slices import Slice, is_sliced, slice_of
from nb_ddp.features.auto.ranks import ranks
from nb_ddp.features.auto.refusal import NotSplittable
from nb_ddp.features.auto.sharding import collectives

_torch = dispatch.require()
_ALSO_VIEWS = frozenset({"_unsafe_view", "unsafe_split", "unsafe_split_with_sizes"})
_FILLS = frozenset(f"{it}_like" for it in ("empty", "zeros", "ones", "full"))
_BY_ELEMENT = frozenset({"copy_", "zero_", "fill_", "lerp_", "clone", *_FILLS})
_UNSCALE = "_amp_foreach_non_finite_check_and_unscale_"
_OVER_LISTS = ("_foreach_", "_fused_adam", "_fused_sgd", "_fused_adagrad", _UNSCALE)
_COMBINE_ELEMENTS = frozenset({"_foreach_max", "_foreach_powsum", "_foreach_mm"})
_OVERWRITE = frozenset({"uniform_", "normal_"})


class _Kind(enum.Enum):
    VIEW = enum.auto()
    BY_ELEMENT = enum.auto()
    OVER_LISTS = enum.auto()
    NORM = enum.auto()
    CONVERSION = enum.auto()
    OTHER = enum.auto()


@functools.cache
def _study(func: Any) -> tuple[str, _Kind, list[tuple[int, str]]]:
    """The operator's name and kind, and the arguments that it writes to."""
    name, declared = func.overloadpacket.__name__, _torch.schema_of(func).arguments
    written = [
        (at, it.name) for at, it in enumerate(declared) if it.alias_info and it.alias_info.is_write
    ]
    is_random = torch.Tag.nondeterministic_seeded in func.tags
    if func.is_view or name in _ALSO_VIEWS or torch.Tag.inplace_view in func.tags:
        return name, _Kind.VIEW, written
    if name in ("linalg_vector_norm", "_foreach_norm") and not written:
        return name, _Kind.NORM, written
    if name.startswith(_OVER_LISTS) and name not in _COMBINE_ELEMENTS:
        return name, _Kind.OVER_LISTS, written
    if name in _BY_ELEMENT or (torch.Tag.pointwise in func.tags and not is_random):
        return name, _Kind.BY_ELEMENT, written
    return name, _Kind.CONVERSION if name == "_to_copy" else _Kind.OTHER, written


def apply(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    collectives.require_all_ranks()
    name, kind, places = _study(func)
    # In inference mode, torch has not broken `linear` or `reshape` down.
    is_inference = torch.is_inference_mode_enabled()
    if is_inference and (parts := func.decompose(*args, **kwargs)) is not NotImplemented:
        return parts
    if kind is _Kind.VIEW:
        return _view(func, name, args, kwargs)
    given = [args[at] if at < len(args) else kwargs.get(key) for at, key in places]
    written = [it for each in given for it in (each if type(each) is list else [each])]
    found = None
    if not ranks.is_cells_thread():
        pass  # a new slice would get another serial number on each rank
    elif kind is _Kind.CONVERSION:
        found = _converted(func, args[0], kwargs)
    elif kind is _Kind.NORM:
        found = _norm(func, args, kwargs)
    elif kind is _Kind.OVER_LISTS:
        found = _over_lists(func, name, args, kwargs, written)
    elif kind is _Kind.BY_ELEMENT:
        found = _by_element(func, args, kwargs, written)
    elif name == "new_empty_strided" and autograd.is_in_backward():  # autograd copies a gradient
        found = _by_element(torch.empty_like, args[:1], {}, args[:1], makes_new=True)
    result = found[0] if found else _on_wholes(func, name, args, kwargs, written)
    for each in filter(is_sliced, written):
        slice_of(each).note_write()
    return result


def _view(func: Any, name: str, args: Any, kwargs: dict[str, Any]) -> Any:
    if name == "set_" or (name.startswith("resize") and list(args[0].shape) != args[1]):
        raise NotSplittable(f"`{name}` cannot work on a sharded tensor. Assign to `.data` instead.")
    with _torch.without_dispatch():
        made = func(*args, **kwargs)
    if made is args[0]:
        return made
    sharded = functools.partial(tensors.as_subclass, Slice.tensor_class)
    return sharded(made) if torch.is_tensor(made) else type(made)(map(sharded, made))


def _are_values_shared() -> bool:
    """Otherwise an ordinary tensor may hold this rank's own rows, or their gradient."""
    return not (ranks.is_apart or autograd.is_in_backward())


def _own_parts(operands: Any, written: Any) -> tuple[Any, list[Any]] | None:
    """A sharded operand if there is one, and what this rank needs of each operand."""
    if (lead := next(filter(is_sliced, operands), None)) is None:
        return None, operands
    shape, piece, may_mix, parts = lead.shape, slice_of(lead), _are_values_shared(), []
    if not (may_mix or written):
        return None
    for each in operands:
        if is_sliced(each):
            if each.shape != shape or not (other := slice_of(each)).is_all_of(each):
                return None
            each = other.own
        elif torch.is_tensor(each):
            if not (may_mix and each.layout is torch.strided and _broadcasts(each, shape)):
                return None
            if each.ndim:
                if any(each is it for it in written):
                    return None
                each = each.expand(shape).reshape(-1)[piece.start :][: len(piece.own)]
        parts.append(each)
    return lead, parts


def _broadcasts(tensor: Any, shape: Any) -> bool:
    pairs = zip(reversed(tensor.shape), reversed(shape), strict=False)
    return tensor.ndim <= len(shape) and all(own in (1, size) for own, size in pairs)


def _like(lead: Any, own: Any) -> Any:
    piece = slice_of(lead)
    return Slice.tensor_class.over(Slice(own, piece.start, piece.size), lead.shape)


def _by_element(
    func: Any, args: Any, kwargs: dict[str, Any], written: Any, makes_new: bool = False
) -> tuple[Any] | None:
    options = {key: each for key, each in kwargs.items() if key != "memory_format"}
    if not (found := _own_parts([*args, *options.values()], written)):
        return None
    lead, parts = found
    result = func(*parts[: len(args)], **dict(zip(options, parts[len(args) :], strict=True)))
    if written and not makes_new:
        return (written[0] if torch.is_tensor(result) else tuple(written),)
    if torch.is_tensor(result):
        return (_like(lead, result),)
    return (tuple(_like(lead, each) for each in result),)


def _over_lists(
    func: Any, name: str, args: Any, kwargs: dict[str, Any], written: Any
) -> tuple[Any] | None:
    """A list may have ordinary tensors too, such as the biases beside the sharded matrices."""
    columns = [at for at, each in enumerate(args) if type(each) is list and each]
    others = [each for at, each in enumerate(args) if at not in columns]
    if any(map(is_sliced, (*others, *tensors.leaves(kwargs)))):
        return None
    are_written, rows = set(map(id, written)), []
    for row in zip(*(args[at] for at in columns), strict=True):
        if not (found := _own_parts(row, [each for each in row if id(each) in are_written])):
            return None
        rows.append(found)
    own = list(args)
    for place, at in enumerate(columns):
        own[at] = [parts[place] for _, parts in rows]
    results = func(*own, **kwargs)
    if name == _UNSCALE:  # every rank must skip the step if one has found an overflow
        args[1].copy_(ranks.stack(args[1]).amax(0))
    if results is None:
        return (None,)
    pairs = zip(rows, results, strict=True)
    return ([each if lead is None else _like(lead, each) for (lead, _), each in pairs],)


def _norm(func: Any, args: Any, kwargs: dict[str, Any]) -> tuple[Any] | None:
    """The norm of the slices' norms."""
    is_list, order = type(args[0]) is list, args[1] if args[1:] else 2
    given = args[0] if is_list else [args[0]]
    places = [at for at, each in enumerate(given) if is_sliced(each)]
    are_whole = all(slice_of(given[at]).is_all_of(given[at]) for at in places)
    if not (order and are_whole) or (any(args[2:4]) and not is_list):
        return None
    own = [tensors.local(each) for each in given]
    found = func(own if is_list else own[0], *args[1:], **kwargs)
    norms = list(found) if is_list else [found]
    table = ranks.stack(torch.stack([norms[at] for at in places]))
    for at, total in zip(places, torch.linalg.vector_norm(table, order, 0), strict=True):
        norms[at] = total.to(norms[at].dtype, copy=True)
    return (norms if is_list else norms[0],)


def _converted(func: Any, tensor: Any, kwargs: dict[str, Any]) -> tuple[Any] | None:
    """Under autocast, a backward pass thus keeps only a slice of each weight's 16-bit copy."""
    piece, form = slice_of(tensor), kwargs.get("memory_format")
    keeps_strides = form in (None, torch.preserve_format) and tensor.ndim == 2
    is_dense = piece.is_all_of(tensor) or (keeps_strides and piece.is_all_of(tensor.t()))
    if not is_dense or str(kwargs.get("device")) == "meta":
        return None
    own = func(piece.own, **kwargs | {"memory_format": None})
    made = Slice(own, piece.start, piece.size)
    if own.dtype == piece.dtype:
        made.origin = piece.origin
    elif own.device == piece.own.device:
        source = weakref.ref(piece), piece.writes
        made.read_gathered = functools.partial(_read_converted, *source, own.dtype)
    return (Slice.tensor_class.over(made, tensor.shape, tensor.stride()),)


def _read_converted(source: weakref.ref[Slice], writes: int, dtype: torch.dtype) -> Any:
    piece = source()
    if not (piece and piece.writes == writes and piece.read_gathered):
        return None
    return None if (whole := piece.read_gathered()) is None else whole.to(dtype)


def _on_wholes(func: Any, name: str, args: Any, kwargs: dict[str, Any], written: Any) -> Any:
    if name.startswith("new_") or name.endswith("_like"):
        form = slice_of(args[0]).own.new_empty((), dtype=args[0].dtype).expand(args[0].shape)
        return func(form, *args[1:], **kwargs)
    changed: dict[Slice, Any] = {}
    for each in filter(is_sliced, written):
        if (piece := slice_of(each)) not in changed:
            is_overwritten = name in _OVERWRITE and piece.is_all_of(each)
            changed[piece] = (
                piece.own.new_empty(piece.size) if is_overwritten else collectives.gather(piece)
            )
    stood_for = {}

    def whole(value: Any) -> Any:
        if not is_sliced(value):
            return value
        if (flat := changed.get(slice_of(value))) is None:
            return collectives.read(value)
        made = collectives.in_shape_of(value, flat)
        stood_for[id(made)] = value, made
        return made

    def wholes(value: Any) -> Any:
        return list(map(whole, value)) if type(value) is list else whole(value)

    result = func(*map(wholes, args), **{key: wholes(each) for key, each in kwargs.items()})
    for piece, flat in changed.items():
        piece.own.copy_(flat[piece.start :][: len(piece.own)])
    if not changed:
        return result
    return tensors.map_only(torch.Tensor, lambda it: stood_for.get(id(it), [it])[0], result)
