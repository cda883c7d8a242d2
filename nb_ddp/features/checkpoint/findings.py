"""The small values that an earlier training has left, such as the scores of a sweep.

A resumed cell does not repeat that training, but its code may choose the next one by them.
"""

import collections
import contextlib
import io
import pickle
import sys
import time
import types
from typing import Any

import torch

from nb_ddp.compat.internals.autograd import may_use_tensors
from nb_ddp.features.checkpoint.kinds import ATOMS
from nb_ddp.features.checkpoint.variables import Variables
from nb_ddp.rank.rewriting.code import Rewriting

_LARGEST, _MOST_NUMBERS, _MOST_TENSORS = 64 << 10, 1024, 256
_FREE_SECONDS, _SHARE_OF_TIME = 0.1, 0.001
_CONTAINERS = {list, tuple, dict, set, frozenset, collections.deque}
_CONTAINERS |= {collections.defaultdict, collections.OrderedDict, collections.Counter}
_PLAIN = {*ATOMS, *_CONTAINERS, bytearray, torch.dtype, pickle.PickleBuffer}
_CODE = type, types.FunctionType, types.BuiltinFunctionType
_HOMES = "builtins", "collections", "numpy"
_Value = tuple[bytes, list[Any]]
"""A pickle, and the tensors in it."""


class Findings:
    def __init__(self, reached: Rewriting) -> None:
        self._reached, self._began, self._spent = reached, time.monotonic(), 0.0

    def read(self) -> dict[str, _Value]:
        """A loop that ends many times a second gets only some readings."""
        now = time.monotonic()
        if self._spent > _FREE_SECONDS + _SHARE_OF_TIME * (now - self._began):
            return {}
        values = Variables(self._reached).values
        found = {key: it for key, each in values.items() if (it := _Pickler().copy_of(each))}
        self._spent += time.monotonic() - now
        return found

    def write(self, saved: dict[str, _Value]) -> None:
        found, values = Variables(self._reached), {}
        for key, value in saved.items():
            own = _Pickler()
            if as_plain_data(own.copy_of(found.values.get(key, ...))) != value:
                with contextlib.suppress(IndexError):  # nothing can stand for one of its objects
                    values[key] = _Unpickler(*value, own.others).load()
        found.assign(values)


def as_plain_data(found: Any) -> Any:
    """Only this waits for the GPU, at a checkpoint."""
    if type(found) is torch.Tensor:
        return found.tolist(), found.dtype, found.device.type
    if type(found) is dict:
        return {key: as_plain_data(each) for key, each in found.items()}
    return found and (found[0], [it if type(it) is tuple else as_plain_data(it) for it in found[1]])


class _Small(io.BytesIO):
    def write(self, data: Any, /) -> int:
        if self.tell() + memoryview(data).nbytes > _LARGEST:
            raise pickle.PicklingError
        return super().write(data)


class _Pickler(pickle.Pickler):
    """Of any other object in a container, as of a model beside its score, it notes the class."""

    def __init__(self) -> None:
        self._file = _Small()
        super().__init__(self._file, 5)
        self.others: dict[str, list[Any]] = collections.defaultdict(list)
        self._tensors: list[torch.Tensor] = []

    def copy_of(self, value: Any) -> _Value | None:
        """None unless the value is small, and plain or a container."""
        with contextlib.suppress(Exception):  # it is too large, or holds what cannot be pickled
            if not callable(value) and _is_plain(value) and sys.getsizeof(value) < _LARGEST:
                self.dump(value)
                if len(self._tensors) <= _MOST_TENSORS:
                    return self._file.getvalue(), [it.clone() for it in self._tensors]
        return None

    def persistent_id(self, value: Any) -> int | str | None:
        if type(value) in _PLAIN:
            return None
        if not _is_plain(value):
            self.others[name := type(value).__qualname__].append(value)
            return name
        if type(value) is not torch.Tensor:
            return None
        self._tensors.append(value)
        return len(self._tensors) - 1


class _Unpickler(pickle.Unpickler):
    """The objects that the variable has now stand for those, until the checkpoint is reached."""

    def __init__(self, content: bytes, tensors: list[Any], others: dict[str, list[Any]]) -> None:
        super().__init__(io.BytesIO(content))
        self._tensors, self._others = tensors, others

    def persistent_load(self, name: int | str) -> Any:
        if isinstance(name, int):
            numbers, dtype, device = self._tensors[name]
            return torch.tensor(numbers, dtype=dtype, device=device)
        alike = self._others[name]
        return alike.pop(0) if len(alike) > 1 else alike[0]


def _is_plain(value: Any) -> bool:
    cls, numpy = type(value), sys.modules.get("numpy")
    if cls is torch.Tensor:
        is_dense = value.layout is torch.strided and not (value.is_meta or value.is_quantized)
        is_small = is_dense and value.numel() <= _MOST_NUMBERS
        return is_small and not value.requires_grad and may_use_tensors()
    if numpy and issubclass(cls, numpy.ndarray | numpy.generic | numpy.dtype):
        return not issubclass(cls, numpy.ndarray) or value.size <= _MOST_NUMBERS
    return cls in _PLAIN or (cls in _CODE and str(value.__module__).startswith(_HOMES))
