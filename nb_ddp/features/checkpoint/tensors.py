"""Restores tensors and arrays. The slices of `--shard` can go to any number of ranks."""

import pickle
import sys
from collections.abc import Callable
from typing import Any

from nb_ddp.compat.internals import tensors
from nb_ddp.compat.slices import Slice, is_sliced, slice_of
from nb_ddp.features.checkpoint import hooks, memory
from nb_ddp.features.checkpoint.capture import Record, Reference
from nb_ddp.features.checkpoint.kinds import Description
from nb_ddp.features.checkpoint.memory import Content
from nb_ddp.features.checkpoint.reading import Checkpoint, size_of

Give = Callable[[Any], Any]
_JOINED_ON_THE_GPU_BELOW = 256 << 20


class Tensors:
    KINDS = frozenset({"tensor", "dtensor", "rows", "storage", "slice", "array"})

    def __init__(
        self, checkpoint: Checkpoint, device: Any, is_final: bool, accepts_changes: bool = False
    ) -> None:
        """`device` is None in the kernel, which gets whole tensors on its CPU.

        Until `is_final`, the weights that are there keep their values.
        """
        self._checkpoint, self._device, self.is_final = checkpoint, device, is_final
        self._accepts_changes = accepts_changes
        self._torch: Any = sys.modules["torch"]

    def device(self, is_gpu: bool) -> Any:
        return self._device if is_gpu and self._device else self._torch.device("cpu")

    def match(self, record: Record, value: Any) -> bool:
        """For a value of another class than the record's, since only one of them is sharded."""
        if record.kind == "tensor":
            return issubclass(type(value), self._torch.Tensor)
        kinds = Slice, self._torch.UntypedStorage
        return record.kind in ("slice", "storage") and type(value) in kinds

    def can_update(self, record: Record, value: Any, found: Description) -> bool:
        if record.kind in ("tensor", "dtensor"):
            if found.kind != record.kind or not value.is_leaf:
                return False
            if self._is_sliced(record) and Slice.shard and record.data["is_parameter"]:
                Slice.shard(value)
                found.parts["data"] = slice_of(value) if is_sliced(value) else found.parts["data"]
            labels = ("is_parameter",) if record.data["is_parameter"] else ("shape", "is_parameter")
            return all(record.data[each] == found.data[each] for each in labels)
        if record.kind == "array":
            return bool(found.kind == "array" and found.data == record.data)
        if record.kind == "rows":
            return False
        own = value.size * value.dtype.itemsize if type(value) is Slice else value.nbytes()
        is_gpu = found.data[0] if type(value) is Slice else found.data
        saved_on_gpu = record.data[0] if record.kind == "slice" else record.data
        is_placed = is_gpu == (self.device(saved_on_gpu).type != "cpu")
        return bool(is_placed and own == self._whole_size(record))

    def _is_sliced(self, record: Record) -> bool:
        data = record.parts.get("data")
        return data is not None and self._checkpoint.record(data).kind == "slice"

    def _whole_size(self, record: Record) -> int:
        if record.kind != "slice":
            return size_of(record)
        return int(record.data[1] * getattr(self._torch, record.data[2]).itemsize)

    def has_already(self, record: Record, content: Content) -> bool:
        if type(record.content) is bytes:
            return content.size == len(record.content) and content.as_bytes() == record.content
        digest = record.content[0]
        if is_equal := digest == content.digest:
            self._checkpoint.given[digest] = content
        is_left_out = digest in self._checkpoint.manifest["left_out"]
        return is_equal or (is_left_out and (self._accepts_changes or not self.is_final))

    def give(self, saved: Reference, record: Record, old: Any, give: Give) -> Any:
        with self._torch.inference_mode(False), self._torch.no_grad():
            return getattr(self, f"_{record.kind}")(saved, record, old, give)

    def _array(self, _: Reference, record: Record, old: Any, _give: Give) -> Any:
        import numpy

        def content(array: Any) -> Content:
            return Content(numpy.ascontiguousarray(array).reshape(-1).view("B").data)

        if old is not None and self.has_already(record, content(old)):
            return old
        new = numpy.empty(record.data[1], record.data[0])
        content(new).overwrite(self._checkpoint.chunks(record))
        if old is None or not old.flags.writeable:
            return new
        old[...] = new
        return old

    def _storage(self, saved: Reference, record: Record, old: Any, _give: Give) -> Any:
        made = self._new_storage(record) if old is None else old
        is_slice = type(made) is Slice
        content = Content(made.own.view(self._torch.uint8) if is_slice else memory.flat(made))
        start = made.start * made.dtype.itemsize if is_slice else 0
        if old is not None and record.changes and not self.is_final:
            return old
        if record.kind == "slice":
            self._fill_from_slices(saved, content, start)
        elif old is None or record.changes or is_slice or not self.has_already(record, content):
            content.overwrite(self._checkpoint.chunks(record), -start)
        if is_slice:
            made.note_write()
        return made

    _slice = _storage

    def _new_storage(self, record: Record) -> Any:
        torch, size = self._torch, self._whole_size(record)
        device = self.device(record.data[0] if record.kind == "slice" else record.data)
        if record.kind == "slice" and Slice.blank:
            return Slice.blank(record.data[1], getattr(torch, record.data[2]), device)
        return torch.empty(size, dtype=torch.uint8, device=device).untyped_storage()

    def _fill_from_slices(self, saved: Reference, content: Content, start: int) -> None:
        own = self._checkpoint.record(saved)
        itemsize = getattr(self._torch, own.data[2]).itemsize
        length = -(-own.data[1] // len(self._checkpoint.ranks)) * itemsize
        for rank in range(start // length, -(-(start + content.size) // length)):
            other = self._checkpoint.of_rank(rank)
            content.overwrite(other.chunks(other.record(saved)), rank * length - start)

    def _tensor(self, _: Reference, record: Record, old: Any, give: Give) -> Any:
        facts, storage = record.data, give(record.parts["data"])
        form = facts["shape"], facts["stride"], facts["start"]
        dtype = getattr(self._torch, facts["dtype"])
        if old is not None:
            own = slice_of(old) if is_sliced(old) else old.untyped_storage()
            has_form = (old.shape, old.stride(), old.storage_offset(), old.dtype) == (*form, dtype)
            if own is storage and has_form:
                return self._complete(record, old, give)
        if type(storage) is Slice:
            new = Slice.tensor_class.over(storage, *form)
        else:
            new = self._torch.empty(0, dtype=dtype, device=storage.device)
            new.set_(storage, facts["start"], facts["shape"], facts["stride"])
        if old is None or not (facts["is_parameter"] or old.device == new.device):
            return self._complete(record, self._as_new(record, new), give)
        old.grad, old.data = None, new
        return self._complete(record, old, give)

    def _as_new(self, record: Record, new: Any) -> Any:
        return self._torch.nn.Parameter(new, False) if record.data["is_parameter"] else new

    def _complete(self, record: Record, tensor: Any, give: Give) -> Any:
        if tensor.requires_grad != record.data["learns"]:
            tensor.requires_grad_(record.data["learns"])
        if self._device and self.is_final:
            tensor.grad = give(record.parts.get("grad"))
            if record.data["learns"]:
                _give_hooks(tensor, record, give)
        return tensor

    def _rows(self, saved: Reference, record: Record, _old: Any, _give: Give) -> Any:
        rows = [self._of_rank(rank, saved, "own") for rank in self._checkpoint.ranks]
        whole = self._torch.cat(rows, record.data)
        own = self._checkpoint.record(record.parts["own"])
        is_gpu = self._checkpoint.record(own.parts["data"]).data
        return whole.to(self.device(is_gpu and whole.nbytes < _JOINED_ON_THE_GPU_BELOW))

    def _of_rank(self, rank: int, saved: Reference, label: str) -> Any:
        """That rank's part of a tensor, on the CPU."""
        other = self._checkpoint.of_rank(rank)
        reader = Tensors(other, None, is_final=True)

        def give(at: Reference) -> Any:
            return reader.give(at, other.record(at), None, give)

        return give(other.record(saved).parts[label])

    def _dtensor(self, saved: Reference, record: Record, old: Any, give: Give) -> Any:
        facts = record.data
        if self._device is None:
            whole = None
            for rank in self._checkpoint.ranks:
                part = self._of_rank(rank, saved, "local").detach()
                whole = part.new_empty(facts["shape"]) if whole is None else whole
                starts = self._checkpoint.of_rank(rank).record(saved).data["start"]
                places = zip(starts, part.shape, strict=True)
                whole[tuple(slice(first, first + size) for first, size in places)] = part
            return self._complete(record, self._as_new(record, whole), give)
        local = give(record.parts["local"])
        if old is None or tensors.local(old) is not local:
            from torch.distributed.tensor import DTensor

            layout = give(record.parts["mesh"]), pickle.loads(facts["placements"])
            form = {"shape": self._torch.Size(facts["shape"]), "stride": facts["stride"]}
            old = self._as_new(record, DTensor.from_local(local, *layout, **form))
        return self._complete(record, old, give)


def _give_hooks(tensor: Any, record: Record, give: Give) -> None:
    """A skipped step may have added, replaced or removed some."""
    own = hooks.of_the_user(tensor)
    adders = tensor.register_hook, tensor.register_post_accumulate_grad_hook
    for label in (it for it in record.parts if type(it) is tuple):
        if label in own:
            table, key = own.pop(label)
            table[key] = give(record.parts[label])
        else:
            adders[label[0]](give(record.parts[label]))
    for table, key in own.values():
        del table[key]
