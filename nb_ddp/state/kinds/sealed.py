"""Other libraries' objects whose state is not their attributes, pickled whole.

Their insides follow rules that we cannot see. pandas, for one, tracks who shares an array, so
keeping the sharing without the tracking would let one frame write into another.
"""

import io
import pickle
import sys
import types
from typing import Any

import cloudpickle
import xxhash

from nb_ddp.base.buffers import BufferWriter
from nb_ddp.state.kinds.base import EVERY_PART, Capture, Content, Kind
from nb_ddp.state.kinds.code import is_importable
from nb_ddp.state.receiver import Receiver


def _part(index: int) -> Any:
    raise NotImplementedError("the unpickler puts the parts in its place")


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Leaves notebook code and tensors to the graph."""

    def __init__(self, obj: Any) -> None:
        self.parts: list[Any] = []
        self.buffers: list[pickle.PickleBuffer] = []
        self.file = io.BytesIO()
        self._tensor = getattr(sys.modules.get("torch"), "Tensor", ())
        super().__init__(self.file, protocol=5, buffer_callback=self.buffers.append)
        self.dump(obj)
        self.clear_memo()

    def reducer_override(self, obj: Any) -> Any:
        is_code = isinstance(obj, type | types.FunctionType)
        if isinstance(obj, self._tensor) or (is_code and not is_importable(obj)):
            self.parts.append(obj)
            return _part, (len(self.parts) - 1,)
        return NotImplemented

    def views(self) -> list[memoryview]:
        return [self.file.getbuffer(), *(buffer.raw() for buffer in self.buffers)]


class Sealed(Kind):
    head = EVERY_PART
    copies_parts = True

    def capture(self, obj: Any) -> Capture:
        pickler = _Pickler(obj)
        views = pickler.views()
        digest = xxhash.xxh3_128()
        for view in views:
            digest.update(view)
        return tuple(pickler.parts), (sum(map(len, views)), digest.digest())

    def size(self, stamp: Any) -> int:
        return int(stamp[0])

    def payload(self, obj: Any, out: BufferWriter, is_new: bool) -> Any:
        stream, *buffers = _Pickler(obj).views()
        blobs = [out.put([view], len(view), lasting=True) for view in buffers]
        return out.put([stream], len(stream), lasting=False), blobs

    def create(self, content: Content, receiver: Receiver) -> Any:
        class Unpickler(pickle.Unpickler):
            def find_class(self, module: str, name: str) -> Any:
                if name == "_part" and module.startswith("nb_ddp."):
                    return content.parts.__getitem__
                return super().find_class(module, name)

        stream, blobs = content.payload
        reader = receiver.buffers
        buffers = [reader.lasting(blob) or bytearray(reader.view(blob)) for blob in blobs]
        return Unpickler(io.BytesIO(reader.view(stream)), buffers=buffers).load()

    def update(self, obj: Any, content: Content, receiver: Receiver) -> Any:
        return self.create(content, receiver)
