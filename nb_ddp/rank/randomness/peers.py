"""Which ranks compute on the same data, as in tensor parallelism, and must draw the same noise."""

import weakref
from collections.abc import Callable, Set
from types import CodeType, FunctionType
from typing import Any

import torch
import wrapt
from torch.nn.modules.module import register_module_parameter_registration_hook

from nb_ddp.compat import patches, training
from nb_ddp.compat.internals import groups
from nb_ddp.model import names, randomness
from nb_ddp.rank import events
from nb_ddp.rank.events import Order


class Peers:
    def __init__(self, rank: int, namespace: dict[str, Any], on_change: Callable[[], None]) -> None:
        self._rank, self._namespace, self._on_change = rank, namespace, on_change
        self._split_models: weakref.WeakKeyDictionary[Any, int | None] = weakref.WeakKeyDictionary()
        """Models that are split across ranks, each with the number of this rank's replica.

        The number is None during a cell that uses the model.
        """
        self._is_split = False
        self._replica = 0
        """This rank's index among the ranks to which DDP or FSDP gives different data."""
        self.code: list[CodeType] = []
        """The cell's code, and the code of the notebook's functions that the cell can reach."""
        self._made: frozenset[str] = frozenset()
        register_module_parameter_registration_hook(self._note_parameter)
        events.DDP_INIT.subscribe(Order.RANDOMNESS, self._wrap)
        wrapt.register_post_import_hook(
            lambda _: patches.FULLY_SHARD.wrap(self._shard), patches.FULLY_SHARD.module
        )

    @property
    def number(self) -> int:
        """Ranks with the same number draw the same noise."""
        return self._replica if self._is_split else self._rank

    def begin_cell(self, code: CodeType) -> None:
        self.code, reads = self._follow(code)
        self._is_split = any(map(randomness.splits_a_model, self.code))
        self._made = names.usage(code).writes if self._is_split else frozenset()
        self._replica = 0
        read = self._models(reads) if self._split_models else []
        for layer in (it for each in read for it in each.modules() if it in self._split_models):
            self._is_split, self._replica = True, self._split_models[layer] or self._replica
            self._split_models[layer] = None

    def end_cell(self) -> None:
        used = [model for model, replica in self._split_models.items() if replica is None]
        self._split_models.update(dict.fromkeys([*used, *self._models(self._made)], self._replica))

    def _models(self, variables: Set[str]) -> list[Any]:
        known = self._namespace
        parts = training.parts_of({name: known[name] for name in variables & known.keys()})
        return [each for each in parts.values() if isinstance(each, torch.nn.Module)]

    def _follow(self, cell: CodeType) -> tuple[list[CodeType], set[str]]:
        """The code of the cell and of the functions that it reaches, and the globals they read."""
        found, reads = [cell], set[str]()
        for code in found:
            reads |= (new := names.usage(code).reads - reads)
            for value in map(self._namespace.get, new):
                owner = value if isinstance(value, type) else type(value)
                held = vars(owner).values() if owner.__module__ == "__main__" else [value]
                functions = (it for it in held if type(it) is FunctionType)
                found += (it.__code__ for it in functions if it.__globals__ is self._namespace)
        return found, reads

    def _note_parameter(self, module: Any, _name: str, parameter: Any) -> None:
        if type(parameter).__name__ == "DTensor":
            self._split_models[module] = None
            self._become(True, self._replica)

    def _wrap(self, init: Any, wrapper: Any, *args: Any, **kwargs: Any) -> None:
        init(wrapper, *args, **kwargs)
        self._become(self._is_split, groups.members(wrapper.process_group).index(self._rank))

    def _shard(self, shard: Any, module: Any, **options: Any) -> Any:
        sharded, mesh = shard(module, **options), options.get("mesh")
        place = self._rank if mesh is None else mesh.mesh.flatten().tolist().index(self._rank)
        self._become(self._is_split, place)
        return sharded

    def _become(self, is_split: bool, replica: int) -> None:
        before, self._is_split, self._replica = self.number, is_split, replica
        if self.number != before:
            self._on_change()
