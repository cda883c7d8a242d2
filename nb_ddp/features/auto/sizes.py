"""Notices the user's code testing the size of its batch, which a few rows could not show.

`if len(x) > 32` takes the same branch in every run of a trial, and another in the real call.
"""

import contextlib
import sys
from collections.abc import Iterator
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from nb_ddp.base.sources import is_users_file

_TESTS = ("eq", "ne", "lt", "le", "gt", "ge", "floordiv", "truediv", "mod")


class _Count(int):
    """A size that is equal to the number of rows."""

    tested: set[tuple[Any, int]]
    __hash__ = int.__hash__


def _noting(name: str) -> Any:
    def test(count: _Count, other: Any) -> Any:
        frame = sys._getframe(1)
        is_constant = type(other) in (int, float) and other not in (0, 1, int(count))
        if is_constant and is_users_file(frame.f_code.co_filename):
            count.tested.add((frame.f_code, frame.f_lasti))
        return getattr(int, name)(count, other)

    return test


for _name in _TESTS:
    setattr(_Count, f"__{_name}__", _noting(f"__{_name}__"))


class Sizes(TorchFunctionMode):
    def __init__(self, rows: int) -> None:
        self.tested: set[tuple[Any, int]] = set()
        """The places in the user's code that have tested such a size against a constant."""
        self._count = _Count(rows)
        self._count.tested = self.tested

    def _marked(self, size: int) -> int:
        return self._count if size == int(self._count) else size

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        if type(result) is torch.Size:
            return torch.Size([self._marked(each) for each in result])
        return self._marked(result) if func is torch.Tensor.size else result

    def _len(self, value: Any) -> int:
        return self._marked(len(value)) if isinstance(value, torch.Tensor) else len(value)

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        """The built-in `len` returns a plain number, so the notebook gets another for a while."""
        namespace = vars(sys.modules["__main__"])
        is_free = "len" not in namespace
        try:
            namespace.setdefault("len", self._len)
            with self:
                yield
        finally:
            if is_free:
                namespace.pop("len", None)
