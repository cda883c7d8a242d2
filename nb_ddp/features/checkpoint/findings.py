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
from nb_ddp.features.checkpoint.variables import Variables

_LARGEST, _MOST_NUMBERS = 64 << 10, 1024
_FREE_SECONDS, _SHARE_OF_TIME = 0.1, 0.001
_PLAIN = {functools.partial, torch.dtype, range, complex}
_PLAIN |= {collections.defaultdict, collections.OrderedDict, collections.Counter, collections.deque}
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
        found = {key: it for key, each in values.items() if (it := _dumps(each))}
        self._spent += time.monotonic() - now
        return found

    def write(self, saved: dict[str, bytes]) -> None:
        found = Variables(self._words)
        absent = object()
        changed = (k for k, it in saved.items() if it != _dumps(found.values.get(k, absent)))
        found.assign({key: pickle.loads(saved[key]) for key in changed})


class _Small(io.BytesIO):
    def write(self, data: Any, /) -> int:
        if self.tell() + memoryview(data).nbytes > _LARGEST:
            raise pickle.PicklingError
        return super().write(data)


class _Pickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        cls, numpy = type(value), sys.modules.get("numpy")
        is_small = cls is torch.Tensor and value.numel() <= _MOST_NUMBERS
        if is_small and not value.requires_grad and may_use_tensors():
            make = functools.partial(torch.tensor, dtype=value.dtype, device=value.device.type)
            return make, (value.tolist(),)
        is_array = numpy and cls is numpy.ndarray and value.size <= _MOST_NUMBERS
        is_number = numpy and issubclass(cls, numpy.generic | numpy.dtype)
        home = str(value.__module__ if cls in _CODE else "").partition(".")[0]
        if is_array or is_number or cls in _PLAIN or home in _HOMES:
            return NotImplemented
        raise pickle.PicklingError


def _dumps(value: Any) -> bytes:
    """Empty unless the value is small and plain."""
    with contextlib.suppress(Exception):
        if not callable(value) and sys.getsizeof(value) < _LARGEST:
            _Pickler(file := _Small(), 5).dump(value)
            return file.getvalue()
    return b""
