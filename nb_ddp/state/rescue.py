"""When rank 0 is lost, a survivor's replicas take the place of its results."""

import contextlib
import copy
import sys
import weakref
from collections.abc import Collection, Sequence
from typing import Any

from nb_ddp.base.buffers import BufferWriter
from nb_ddp.compat import training
from nb_ddp.model.delta import Delta
from nb_ddp.model.names import rescued
from nb_ddp.state import copies

_NAME = "replicas"


class Survivor:
    """The rescue on a rank other than 0. With no graph, it matches the kernel's objects by path."""

    def __init__(self, namespace: dict[str, Any]) -> None:
        self._namespace = namespace
        self._before: weakref.WeakValueDictionary[str, Any] = weakref.WeakValueDictionary()

    def note_kernels_objects(self) -> None:
        self._before = weakref.WeakValueDictionary(training.parts_of(self._namespace))

    def pack(
        self, models: list[Any], out: BufferWriter, by_name: Collection[str]
    ) -> tuple[Delta | None, frozenset[str]]:
        """Packs whatever holds these models' weights, and lists paths the cell did not assign."""
        replicated = {id(parameter) for model in models for parameter in model.parameters()}
        parts = {
            path: part
            for path, part in training.parts_of(self._namespace).items()
            if not replicated.isdisjoint(map(id, training.parameters_of(part)))
        }
        kept = frozenset(path for path, part in parts.items() if self._before.get(path) is part)
        return (copies.pack_copy(_NAME, parts, out, by_name) if parts else None), kept


def apply(
    delta: Delta, kept: Collection[str], namespace: dict[str, Any], descriptors: Sequence[int]
) -> list[str]:
    """Updates the kernel's objects in place, and binds the new ones. Returns their names."""
    arrived: dict[str, Any] = copies.unpack_copy(delta, namespace, descriptors)[_NAME]
    own = training.parts_of(namespace)
    twins: dict[int, Any] = {}
    names = []
    for path, part in arrived.items():
        if path in kept and type(own.get(path)) is type(part):
            with contextlib.suppress(RuntimeError, ValueError):  # the cell changed its layers
                twins |= _load(own[path], part)
                names.append(path)
    for path, part in arrived.items():
        if path not in names and (path.isidentifier() or id(part) not in twins):
            name = rescued(path)
            namespace[name] = copy.deepcopy(part, twins) if twins else part
            names.append(name)
    return names


def load_weights(own: Any, other: Any) -> bool:
    """Loads `other`'s state into the models, optimizers and schedulers in `own`, if they match."""
    ours, theirs = (training.parts_of({_NAME: each}) for each in (own, other))
    if not ours or ours.keys() != theirs.keys():
        return False
    try:
        for path, part in theirs.items():
            _load(ours[path], part)
    except (RuntimeError, ValueError):
        return False
    return True


def _load(own: Any, part: Any) -> dict[int, Any]:
    """Returns the kernel's version of each object in `part`."""
    if not isinstance(part, sys.modules["torch"].nn.Module):
        own.load_state_dict(part.state_dict())
        return {id(part): own}
    shapes = [{k: tuple(p.shape) for k, p in it.named_parameters()} for it in (own, part)]
    if shapes[0] != shapes[1]:
        raise ValueError
    own.load_state_dict(part.state_dict())
    own.zero_grad()
    pairs = [
        *zip(part.modules(), own.modules(), strict=False),
        *zip(part.parameters(), own.parameters(), strict=True),
    ]
    return {id(theirs): ours for theirs, ours in pairs}
