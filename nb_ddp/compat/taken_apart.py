"""Models that a library takes apart in place, as DeepSpeed and the first FSDP do.

Their earlier form is noted. The kernel sees that form, with the ranks' slices for weights, and it
is put back before anything wraps the model again.
"""

import contextlib
import math
import re
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

from nb_ddp.compat.slices import Slice

FLATTENED = "_fsdp_flattened"
"""The first FSDP's mark on a tensor of which each rank has a part. An optimizer may have it too."""
_FORM = "_nb_ddp_earlier_form"
_ADDED_LATER = ("ds_", "applied_pre_backward")
_TABLES = re.compile("_parameters|_modules|_.*_hooks.*")


@dataclass(eq=False)
class Weight:
    """A parameter as it was."""

    cls: type
    shape: Any
    attributes: dict[str, Any]
    is_born_apart: bool
    """DeepSpeed has loaded it in slices, since the model may not fit otherwise."""
    find: Callable[[], tuple[Any, int]] | None = None
    """Returns this rank's elements and where they start. None if it has them all."""
    _piece: Slice | None = None

    @property
    def piece(self) -> Slice:
        assert self.find
        own, start = self.find()
        self._piece = self._piece or Slice(own, start, math.prod(self.shape))
        self._piece.own, self._piece.is_weight = own.detach(), True
        return self._piece


@dataclass(eq=False)
class Layer:
    """A module as it was."""

    earlier: dict[str, Any]
    changed: set[str] = field(default_factory=set)
    """The attributes that the library has added or replaced."""
    children: dict[str, Any] = field(default_factory=dict)
    """As the library has left them. Any other is the user's doing."""
    release: Callable[[], None] | None = None
    """For the model's root: removes the library's hooks."""


def earlier_form(obj: Any) -> Any:
    """A parameter's `Weight`, a module's `Layer`, or None."""
    return getattr(obj, "__dict__", {}).get(_FORM)


def state_before(state: dict[str, Any]) -> dict[str, Any]:
    """A module's attributes, without the library's doing."""
    if (layer := state.get(_FORM)) is None:
        return state
    new = {key: it for key, it in state["_modules"].items() if layer.children.get(key) is not it}
    if layer.changed and new:
        layer.earlier["_modules"].update(new)
        layer.children.update(new)
    gone = {_FORM, *(layer.changed - layer.earlier.keys())}
    own = {key: layer.earlier[key] for key in layer.changed - gone}
    kept = (state | own).items()
    return {key: it for key, it in kept if not (key in gone or key.startswith(_ADDED_LATER))}


@contextlib.contextmanager
def noted(model: Any) -> Iterator[Layer]:
    """Surrounds the call that takes the model apart."""
    put_together(model)
    modules = [each for each in model.modules() if not earlier_form(each)]
    for each in model.parameters():
        is_born_apart = "ds_id" in vars(each)
        attributes = {} if is_born_apart else dict(vars(each))
        shape = vars(each).get("ds_shape", each.shape)
        if FLATTENED not in attributes:
            vars(each).setdefault(_FORM, Weight(type(each), shape, attributes, is_born_apart))
    for each in modules:
        layer = Layer(dict(state := vars(each)))
        tables = [
            key for key, it in state.items() if isinstance(it, dict) and _TABLES.fullmatch(key)
        ]
        state.update({key: state[key].copy() for key in tables})
        state[_FORM] = layer
    try:
        yield earlier_form(model)
    finally:
        for each in modules:
            layer, state = earlier_form(each), vars(each)
            layer.changed = {key for key in state if layer.earlier.get(key, each) is not state[key]}
            layer.changed.discard("training")
            layer.children = dict(state["_modules"])


def put_together(model: Any) -> None:
    """All ranks must call this. It does nothing unless a library has taken this very model."""
    if not ((root := earlier_form(model)) and root.release):
        return
    modules = list(_as_they_were(model))
    tables = (state_before(vars(each))["_parameters"].values() for each in modules)
    weights = {id(it): it for table in tables for it in table if earlier_form(it)}.values()
    due = [each for each in weights if not earlier_form(each).is_born_apart]
    wholes = [_whole(each) for each in due]
    root.release()
    for each, whole in zip(due, wholes, strict=True):
        form = earlier_form(each)
        each.__class__, each.__dict__ = form.cls, form.attributes
        each.grad, each.data = None, whole
    for each in modules:
        state = state_before(vars(each)).copy()
        vars(each).clear()
        vars(each).update(state)


def _as_they_were(module: Any) -> Iterator[Any]:
    yield module
    for child in state_before(vars(module))["_modules"].values():
        if earlier_form(child) and not earlier_form(child).release:
            yield from _as_they_were(child)


def _whole(parameter: Any) -> Any:
    """On the host, if it was in slices."""
    if (form := earlier_form(parameter)).find is None:
        return parameter.detach().clone()  # it may be a view of the library's buffer
    torch, piece = sys.modules["torch"], form.piece
    whole = piece.own.new_zeros(piece.size)
    whole[piece.start :][: len(piece.own)] = piece.own
    torch.distributed.all_reduce(whole)
    return whole.view(form.shape).cpu()
