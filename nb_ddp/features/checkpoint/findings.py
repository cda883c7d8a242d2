"""The small values that an earlier training has left, such as the scores of a sweep.

A resumed cell does not repeat that training, but its code may choose the next one by them.
"""

import collections
import contextlib
import functools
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

_LARGEST, _MOST_NUMBERS = 64 << 10, 1024
_FREE_SECONDS, _SHARE_OF_TIME = 0.1, 0.001
_CONTAINERS = {list, tuple, dict, set, frozenset, collections.deque}
_CONTAINERS |= {collections.defaultdict, collections.OrderedDict, collections.Counter}
_PLAIN = {*ATOMS, *_CONTAINERS, bytearray, functools.partial, torch.dtype, pickle.PickleBuffer}
_CODE = type, types.FunctionType, types.BuiltinFunctionType
_HOMES = "builtins", "collections", "functools", "numpy", "torch"


class Findings:
    def __init__(self, words: set[str]) -> None:
        self._words, self._began, self._spent = words, time.monotonic(), 0.0

    def read(self) -> dict[str, bytes]:
        """A loop that ends many times a second gets only some readings."""
        now = time.monotonic()
        if self._spent > _FREE_SECONDS + _SHARE_OF_TIME * (now - self._began):
            return {}
        values = Variables(self._words).values
        found = {key: it for key, each in values.items() if (it := _Pickler().bytes_of(each))}
        self._spent += time.monotonic() - now
        return found

    def write(self, saved: dict[str, bytes]) -> None:
        found, values = Variables(self._words), {}
        for key, content in saved.items():
            own = _Pickler()
            if own.bytes_of(found.values.get(key, ...)) != content:
                with contextlib.suppress(IndexError):  # nothing can stand for one of its objects
                    values[key] = _Unpickler(content, own.others).load()
        found.assign(values)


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

    def bytes_of(self, value: Any) -> bytes:
        """Empty unless the value is small, and plain or a container."""
        with contextlib.suppress(Exception):  # it is too large, or holds what cannot be pickled
            if not callable(value) and _is_plain(value) and sys.getsizeof(value) < _LARGEST:
                self.dump(value)
                return self._file.getvalue()
        return b""

    def persistent_id(self, value: Any) -> str | None:
        if type(value) in _PLAIN or _is_plain(value):
            return None
        self.others[name := type(value).__qualname__].append(value)
        return name

    def reducer_override(self, value: Any) -> Any:
        if type(value) is not torch.Tensor:
            return NotImplemented
        make = functools.partial(torch.tensor, dtype=value.dtype, device=value.device.type)
        return make, (value.tolist(),)


class _Unpickler(pickle.Unpickler):
    """The objects that the variable has now stand for those, until the checkpoint is reached."""

    def __init__(self, content: bytes, others: dict[str, list[Any]]) -> None:
        super().__init__(io.BytesIO(content))
        self._others = others

    def persistent_load(self, name: str) -> Any:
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
