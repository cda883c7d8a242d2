"""Pickles the items and results of `nb_ddp.map` one by one, and quickly."""

import io
import pickle
import sys
from types import FunctionType
from typing import Any

import cloudpickle
import xxhash

from nb_ddp.base.raw import bytes_at

_MANY_BYTES, _MANY_ENTRIES = 4096, 256
_TEXTS = (bytes, str)
_CONTAINERS = (list, tuple, dict, set)


class Packer(cloudpickle.Pickler):  # type: ignore[misc]
    """Pickles notebook classes and functions as indices into `shared`, which both sides have."""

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
                return NotImplemented  # pickle it by name
        if (torch := sys.modules.get("torch")) and type(obj) is torch.Tensor:
            # Copy the tensor, or a slice would take its whole storage along.
            own = obj.detach().to("cpu", copy=True).resolve_conj().requires_grad_(obj.requires_grad)
            if own.layout is not torch.strided or own.is_quantized or own.is_nested:
                return own.__reduce_ex__(pickle.HIGHEST_PROTOCOL)
            data = bytes(bytes_at(own.data_ptr(), own.nbytes)) if own.nbytes else b""
            return _tensor, (data, own.dtype, tuple(own.shape), own.stride(), own.requires_grad)
        return super().reducer_override(obj)


class ItemPacker(Packer):
    """Puts any large object that several items hold into `shared`, pickled.

    That way it is sent only once, and each item still gets a copy of its own.
    """

    def __init__(self, shared: list[Any]) -> None:
        super().__init__(shared, may_share_more=True)
        self._contents: dict[bytes, int | None] = {}
        """Each large object's index in `shared`, by digest. None until a second item has it."""
        self._containers: set[int] = set()
        self._in_item: dict[int, tuple[Any, object]] = {}
        self._inner = Packer(shared, may_share_more=True)
        self._inner._places = self._places

    def pack(self, value: Any) -> bytes:
        self._in_item = {}
        return super().pack(value)

    def persistent_id(self, obj: Any) -> object:
        cls = type(obj)
        if cls is pickle.PickleBuffer:
            is_big = memoryview(obj).nbytes >= _MANY_BYTES
        elif cls in _TEXTS or cls in _CONTAINERS:
            is_big = len(obj) >= (_MANY_BYTES if cls in _TEXTS else _MANY_ENTRIES)
        else:
            return None
        if is_big and id(obj) not in self._in_item:
            self._in_item[id(obj)] = obj, self._reference(obj)
        return self._in_item[id(obj)][1] if is_big else None

    def _reference(self, obj: Any) -> object:
        if type(obj) in _CONTAINERS and id(obj) not in self._containers:
            self._containers.add(id(obj))
            return None
        data = self._inner.pack(obj)
        if (digest := xxhash.xxh3_128_digest(data)) not in self._contents:
            self._contents[digest] = None
            return None
        if self._contents[digest] is None:
            self._contents[digest] = len(self._shared)
            self._shared.append(data)
        return self._contents[digest], len(self._in_item)


def _tensor(data: bytes, dtype: Any, shape: Any, stride: Any, requires_grad: bool) -> Any:
    import torch  # the kernel may not have imported it yet

    made = torch.empty_strided(shape, stride, dtype=dtype, device="cpu")
    if data:
        bytes_at(made.data_ptr(), len(data))[:] = data
    return made.requires_grad_(requires_grad)


def shared_object(place: int) -> Any:
    raise LookupError("only `unpack` knows the shared objects")


def unpack(data: bytes, shared: list[Any]) -> Any:
    return _Unpacker(data, shared).load() if shared else pickle.loads(data)


class _Unpacker(pickle.Unpickler):
    def __init__(self, data: bytes, shared: list[Any]) -> None:
        super().__init__(io.BytesIO(data))
        self._shared = shared
        self._loaded: dict[object, Any] = {}

    def persistent_load(self, reference: tuple[int, int]) -> Any:
        if reference not in self._loaded:
            self._loaded[reference] = unpack(self._shared[reference[0]], self._shared)
        return self._loaded[reference]

    def find_class(self, module: str, name: str) -> Any:
        found = super().find_class(module, name)
        return self._shared.__getitem__ if found is shared_object else found
