"""Finds and replaces the tensors in a call's arguments or result, in whatever holds them."""

import copy
import enum
import types
from collections.abc import Iterable
from typing import Any

import torch

_DEEPEST = 7
_OPAQUE = (
    *(torch.nn.Module, torch.nn.utils.rnn.PackedSequence, type, enum.Enum),
    *(types.FunctionType, types.MethodType, types.ModuleType),
)
_NAMED = (str, torch.dtype, torch.device, torch.memory_format, enum.Enum)


def _parts(value: Any, widest: int) -> Iterable[tuple[Any, Any]] | None:
    """A container's items, or an object's attributes. None for what is not looked into."""
    if isinstance(value, _OPAQUE):
        return None
    if isinstance(value, list | tuple | dict):
        items = dict.items(value) if isinstance(value, dict) else enumerate(value)
        return items if len(value) <= widest else None
    return vars(value).items() if hasattr(value, "__dict__") else None


class Tree:
    """A value's distinct tensors, its numbers, and a hashable form of all the rest."""

    def __init__(self, value: Any, widest: int = 1024) -> None:
        """A container with more items than `widest` is not looked into."""
        self.value, self._widest = value, widest
        self.tensors: list[Any] = []
        self.numbers: list[Any] = []
        """With the strings in lists, which are data too."""
        self._places: dict[int, int] = {}
        self.form = self._describe(value, 0)

    def _describe(self, value: Any, depth: int) -> Any:
        kind = type(value)
        if isinstance(value, torch.Tensor):
            if id(value) not in self._places:
                self._places[id(value)] = len(self.tensors)
                self.tensors.append(value)
            return "tensor", self._places[id(value)]
        if value is None or value is ... or kind is bool or isinstance(value, _NAMED):
            return value
        if kind is int or kind is float:
            self.numbers.append(value)
            return kind
        if kind is slice:
            return kind, self._describe((value.start, value.stop, value.step), depth)
        if kind is list and value and type(value[0]) is str:
            self.numbers += [each for each in value if type(each) is str]
            value = [each for each in value if type(each) is not str]
        if depth == _DEEPEST or (parts := _parts(value, self._widest)) is None:
            return kind
        return kind, *[(key, self._describe(each, depth + 1)) for key, each in parts]

    def rebuilt(self, tensors: Iterable[Any], in_place: bool = False) -> Any:
        """The value with these tensors for its own. Their holders are copied, by default."""
        new = dict(zip(self._places, tensors, strict=True))
        return self._rebuild(self.value, new, in_place, 0)

    def _rebuild(self, value: Any, new: dict[int, Any], in_place: bool, depth: int) -> Any:
        if isinstance(value, torch.Tensor):
            return new.get(id(value), value)
        parts = None if depth == _DEEPEST else _parts(value, self._widest)
        pairs = [
            (key, old, self._rebuild(old, new, in_place, depth + 1)) for key, old in parts or ()
        ]
        if not (changes := {key: each for key, old, each in pairs if each is not old}):
            return value
        if isinstance(value, tuple):
            items = [each for _, _, each in pairs]
            return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
        made = value if in_place else copy.copy(value)
        for key, each in changes.items():
            (made if isinstance(made, list | dict) else vars(made))[key] = each
        if isinstance(value, dict) and hasattr(value, "__dict__"):  # items may be attributes
            vars(made).update(self._rebuild(vars(value), new, in_place, depth + 1))
        return made
