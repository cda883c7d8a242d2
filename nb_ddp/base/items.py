"""Pickles the items and results of `nb_ddp.map` one by one, and quickly."""

import io
import pickle
import sys
from types import FunctionType
from typing import Any

import cloudpickle


class Packer(cloudpickle.Pickler):  # type: ignore[misc]
    """The notebook's classes and functions go as places in `shared`, which both sides have."""

    def __init__(self, shared: list[Any], may_share_more: bool) -> None:
        self._file = io.BytesIO()
        super().__init__(self._file)
        self._shared, self._may_share_more = shared, may_share_more
        self._places = {id(each): place for place, each in enumerate(shared)}

    def pack(self, value: Any) -> bytes:
        self._file.seek(0)
        self._file.truncate()
        self.clear_memo()
        self.dump(value)
        return self._file.getvalue()

    def reducer_override(self, obj: Any) -> Any:
        if isinstance(obj, type | FunctionType) and obj.__module__ == "__main__":
            if id(obj) not in self._places and self._may_share_more:
                self._places[id(obj)] = len(self._shared)
                self._shared.append(obj)
            if id(obj) in self._places:
                return shared_object, (self._places[id(obj)],)
            if getattr(sys.modules["__main__"], obj.__qualname__, None) is obj:
                return NotImplemented  # by its name
        if (torch := sys.modules.get("torch")) and type(obj) is torch.Tensor:
            # A slice would take all of its storage along.
            own = obj.detach().to("cpu", copy=True).requires_grad_(obj.requires_grad)
            return own.__reduce_ex__(pickle.HIGHEST_PROTOCOL)
        return super().reducer_override(obj)


def shared_object(place: int) -> Any:
    raise LookupError("only `unpack` knows the shared objects")


def unpack(data: bytes, shared: list[Any]) -> Any:
    return _Unpacker(data, shared).load() if shared else pickle.loads(data)


class _Unpacker(pickle.Unpickler):
    def __init__(self, data: bytes, shared: list[Any]) -> None:
        super().__init__(io.BytesIO(data))
        self._shared = shared

    def find_class(self, module: str, name: str) -> Any:
        found = super().find_class(module, name)
        return self._shared.__getitem__ if found is shared_object else found
