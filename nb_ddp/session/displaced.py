"""The results of `--auto` that have arrived on the CPU, until an ordinary cell wants the GPU."""

import sys
import types
import weakref
from collections.abc import Collection
from typing import Any

from nb_ddp import state
from nb_ddp.compat.accelerators import runtime
from nb_ddp.model import names


class Displaced:
    def __init__(self) -> None:
        self._tensors: list[weakref.ref[Any]] = []
        self._names: set[str] = set()

    def __bool__(self) -> bool:
        return bool(self._tensors)

    def note(self, tensors: list[weakref.ref[Any]], variables: Collection[str]) -> None:
        self._tensors = [each for each in (*self._tensors, *tensors) if each() is not None]
        self._names.update(variables)

    def before_cell(self, used: names.Usage, namespace: dict[str, Any]) -> str:
        """Moves them for a cell that uses one of them and the GPU. Returns any notice."""
        words = _words_within_reach(used, namespace)
        if self._names.isdisjoint(words):
            return ""
        wants_gpu = any(map(runtime.names_a_gpu, words))
        if not (wants_gpu or "cpu" in words):
            return ""
        # After `.cpu()`, which returns the tensor itself, the user counts on it staying there.
        tensors = [it for each in self._tensors if wants_gpu and (it := each()) is not None]
        self._tensors, self._names = [], set()
        try:
            if tensors:
                state.move(tensors, runtime.current_device(sys.modules["torch"]))
        except RuntimeError as error:
            return f"The results of --auto stay on the CPU: {str(error).splitlines()[0]}"
        return ""


def _words_within_reach(used: names.Usage, namespace: dict[str, Any]) -> set[str]:
    """The names and strings of a cell, and of the notebook's functions and classes that it uses."""
    todo, seen = {*used.words, *used.strings}, set[str]()
    while todo:
        seen.add(word := todo.pop())
        value = namespace.get(word)
        holder = value if issubclass(type(value), type) else type(value)
        for each in (value, *(vars(holder).values() if holder.__module__ == "__main__" else ())):
            if type(each) is types.FunctionType and each.__globals__ is namespace:
                found = names.usage(each.__code__)
                todo |= (found.words | found.strings) - seen
    return seen
