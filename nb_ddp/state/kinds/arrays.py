"""NumPy arrays. A view travels as a position in the array or tensor that it is a view of."""

import sys
from typing import Any

import numpy as np

from nb_ddp.base.buffers import BufferWriter
from nb_ddp.state.kinds.base import Capture, Content, Kind, Parts
from nb_ddp.state.kinds.memory import Memory, hash_of
from nb_ddp.state.receiver import Receiver


def kind_of(array: Any) -> Kind | None:
    if array.dtype.hasobject or array.dtype.kind == "T":
        return _OBJECTS if array.dtype == object and type(array) is np.ndarray else None
    root = _root(array)
    if isinstance(root, np.memmap) and root.filename and root.mode != "c":
        return _MAPPED if root is array else _VIEW
    if type(array) is not np.ndarray:
        return None
    is_view = root is not array and type(root) is np.ndarray and _is_dense(root)
    return _VIEW if array.size and (is_view or _tensor_under(root) is not None) else _ARRAY


def flat_bytes(owner: Any) -> Any:
    """A uint8 array over a dense array or a CPU storage, which it keeps alive."""
    if isinstance(owner, np.ndarray):
        return _in_memory_order(owner).reshape(-1).view(np.uint8)
    torch = sys.modules["torch"]
    return torch.empty(0, dtype=torch.uint8, device="cpu").set_(owner).numpy()


def _root(array: Any) -> Any:
    while True:
        # Stride tricks put a carrier object between a view and its array.
        base = array.base if isinstance(array.base, np.ndarray) else getattr(array.base, "base", 0)
        if not isinstance(base, np.ndarray):
            return array
        array = base


def _tensor_under(root: Any) -> Any:
    torch = sys.modules.get("torch")
    return root.base if torch and isinstance(root.base, torch.Tensor) else None


def _in_memory_order(array: Any) -> Any:
    if array.flags.c_contiguous:
        return array
    return array.transpose(np.argsort([-stride for stride in array.strides], kind="stable"))


def _is_dense(array: Any) -> bool:
    return bool(_in_memory_order(array).flags.c_contiguous)


def _address(array: Any) -> int:
    return int(array.__array_interface__["data"][0])


class Array(Memory):
    def capture(self, obj: Any) -> Capture:
        strides = obj.strides if obj.size and _is_dense(obj) else None
        details = (obj.shape, obj.dtype, strides, obj.flags.writeable)
        return (), (obj.nbytes, hash_of(self._bytes(obj)), details)

    def _bytes(self, obj: Any) -> memoryview:
        if not obj.nbytes:
            return memoryview(b"")
        return memoryview(flat_bytes(obj if _is_dense(obj) else np.ascontiguousarray(obj)))

    def address(self, obj: Any) -> int | None:
        return _address(obj) if _is_dense(obj) else None

    def is_borrowed(self, obj: Any) -> bool:
        return True

    def payload(self, obj: Any, out: BufferWriter, is_new: bool) -> Any:
        return out.put([self._bytes(obj)], obj.nbytes, lasting=is_new)

    def create(self, content: Content, receiver: Receiver) -> Any:
        size, _, (shape, dtype, strides, writeable) = content.stamp
        if content.parts:
            memory = flat_bytes(content.parts[0])[content.payload :]
        else:
            memory = receiver.buffers.lasting(content.payload)
        array = np.ndarray(shape, dtype, buffer=memory, strides=strides)
        if memory is None and size:
            self._bytes(array)[:] = receiver.buffers.view(content.payload)
        array.flags.writeable = writeable
        return array

    def update(self, obj: Any, content: Content, receiver: Receiver) -> Any:
        size, _, (shape, dtype, strides, writeable) = content.stamp
        if (obj.shape, obj.dtype) != (shape, dtype):
            return self.create(content, receiver)
        try:
            obj.flags.writeable = True
        except ValueError:
            return self.create(content, receiver)
        if size:
            obj[...] = np.ndarray(shape, dtype, receiver.buffers.view(content.payload), 0, strides)
        obj.flags.writeable = writeable
        return obj


class View(Kind):
    head = 1

    def capture(self, obj: Any) -> Capture:
        root = _root(obj)
        if (tensor := _tensor_under(root)) is not None:
            owner = tensor.untyped_storage()
            start = owner.data_ptr()
        else:
            owner, start = root, _address(root)
        place = (obj.shape, obj.dtype, _address(obj) - start, obj.strides, obj.flags.writeable)
        return (owner,), place

    def create(self, content: Content, receiver: Receiver) -> Any:
        shape, dtype, offset, strides, writeable = content.stamp
        view = np.ndarray(shape, dtype, flat_bytes(content.parts[0]), offset, strides)
        view.flags.writeable = writeable and view.flags.writeable
        return view

    def update(self, obj: Any, content: Content, receiver: Receiver) -> Any:
        return self.create(content, receiver)


class MappedFile(Kind):
    """A memmap, which the receiver rebuilds by opening the same file."""

    portable = True

    def capture(self, obj: Any) -> Capture:
        mode = "r" if obj.mode == "r" else "r+"
        order = "C" if obj.flags.c_contiguous else "F"
        return (), (str(obj.filename), obj.dtype, mode, obj.offset, obj.shape, order)

    def create(self, content: Content, receiver: Receiver) -> Any:
        return np.memmap(*content.stamp)


class ObjectArray(Kind):
    def capture(self, obj: Any) -> Capture:
        return tuple(obj.flat), obj.shape

    def create(self, content: Content, receiver: Receiver) -> Any:
        return np.empty(content.stamp, object)

    def fill(self, obj: Any, content: Content, receiver: Receiver) -> None:
        obj.flat[:] = np.fromiter(content.parts, object, len(content.parts))

    def update(self, obj: Any, content: Content, receiver: Receiver) -> Any:
        target = obj if obj.shape == content.stamp else self.create(content, receiver)
        return super().update(target, content, receiver)

    def label(self, obj: Any, parts: Parts, index: int) -> str:
        return f".flat[{index}]"


_ARRAY, _VIEW, _MAPPED, _OBJECTS = Array(), View(), MappedFile(), ObjectArray()
