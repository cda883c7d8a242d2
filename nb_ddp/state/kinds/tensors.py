"""Tensors, their storages, modules and optimizers."""

import importlib
import sys
from collections import OrderedDict, defaultdict
from collections.abc import Iterable, Iterator
from functools import cache, lru_cache, partial
from itertools import filterfalse, islice
from operator import not_
from typing import Any

import torch
import xxhash

from nb_ddp.base.buffers import CHUNK, Blob, BufferWriter
from nb_ddp.base.raw import bytes_at, identities
from nb_ddp.compat import adapters, foreign_methods, training
from nb_ddp.compat.adapters.sharding import is_sharding_hook, plain_class
from nb_ddp.compat.internals import tensors as internals
from nb_ddp.compat.slices import IS_PARAMETER, Slice, is_sliced, slice_of
from nb_ddp.compat.taken_apart import FLATTENED, earlier_form
from nb_ddp.state.kinds.adapted import Adapted
from nb_ddp.state.kinds.base import (
    BLANK,
    ON_GPU,
    CannotTravel,
    Capture,
    Content,
    Geometry,
    Keyed,
    Kind,
    Parts,
)
from nb_ddp.state.kinds.containers import Instance
from nb_ddp.state.kinds.memory import Memory, copy_to, hash_of
from nb_ddp.state.receiver import Receiver

_FIELDS = ("requires_grad", "grad", *internals.HOOK_TABLES)
_AS_IT_WAS = "stamp_before_it_was_emptied"
_HASH_WORDS = 1 << 20
_CPU = torch.device("cpu")
_PLAIN = (torch.Tensor, torch.nn.Parameter)
_TABLES = {
    name: type(value)
    for name, value in vars(torch.nn.Module()).items()
    if type(value) in (dict, OrderedDict, set)
}


def kind_of(tensor: torch.Tensor) -> Kind | None:
    """Returns None for tensors that torch's own pickling must describe: sparse, quantized, meta."""
    cls = type(tensor)
    if cls.__name__ == "ShardedTensor":
        raise CannotTravel("it is sharded, and this rank has only its own shard")
    if cls.__name__ == "AsyncCollectiveTensor" and not tensor.completed:  # type: ignore[attr-defined]
        raise CannotTravel("its collective may not have finished; `wait()` gives the tensor")
    if is_sliced(tensor):
        return TENSOR
    if cls.__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
        return None
    with internals.as_plain_tensors():
        ordinary = tensor.layout is torch.strided and not (tensor.is_quantized or tensor.is_nested)
        return TENSOR if ordinary and not tensor.is_meta else None


def _refuse_flattened(obj: Any) -> None:
    if vars(obj).get(FLATTENED):
        raise CannotTravel("FSDP or DeepSpeed has flattened it, and each rank holds a part")


def empty_for_good(storage: Any) -> None:
    """Frees a GPU storage that no tensor uses. A graph may hold it, and must see no change."""
    setattr(storage, _AS_IT_WAS, STORAGE.capture(storage)[1])
    storage.resize_(0)


def is_plain_module(cls: type) -> bool:
    """Whether the class's pickling methods can be bypassed.

    torch's own methods only upgrade old checkpoints and drop a compiled call.
    """
    methods = ("__getstate__", "__setstate__", "__reduce__", "__reduce_ex__")
    owners = [base for base in cls.__mro__[:-1] if any(name in vars(base) for name in methods)]
    plain = ("torch.nn.modules", "torch.nn.utils.parametrize", "torch.optim", "abc")
    return all(base.__module__.startswith(plain) or adapters.is_viewed(base) for base in owners)


def as_bytes(storage: torch.UntypedStorage) -> torch.Tensor:
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)


def digest(storage: torch.UntypedStorage) -> bytes:
    return digests([storage])[0]


def digests(storages: Iterable[torch.UntypedStorage]) -> list[bytes]:
    """Hashes the storages, synchronizing only once with each GPU that holds any of them."""
    found: list[bytes] = []
    sums: dict[torch.device, dict[int, torch.Tensor]] = defaultdict(dict)
    storages = list(storages)
    most = min(_HASH_WORDS, max((it.nbytes() for it in storages), default=0) // 4 + 1)
    weights = cache(partial(_hash_weights, most))
    for storage in storages:
        if (device := storage.device) == _CPU:
            found.append(hash_of(bytes_at(storage.data_ptr(), storage.nbytes())))
        else:
            sums[device][len(found)] = _sums(storage, weights(device))
            found.append(b"")
    for by_place in sums.values():
        values = iter(torch.cat(list(by_place.values())).tolist())
        for place, each in by_place.items():
            found[place] = xxhash.xxh3_128_digest(repr([*islice(values, len(each))]).encode())
    return found


def _sums(storage: torch.UntypedStorage, weights: torch.Tensor) -> torch.Tensor:
    """Sums the storage's words with random 64-bit weights, so that only the sums leave the GPU."""
    raw, size = as_bytes(storage), storage.nbytes()
    whole = size - size % 4
    words = raw[:whole].view(torch.int32)
    sums = torch.stack([(it * weights[: len(it)]).sum() for it in words.split(_HASH_WORDS)])
    return torch.cat([sums, raw[whole:].long()]) if whole < size else sums


def have_same_bytes(first: Any, second: Any) -> bool:
    """Whether these are two storages of equal content, on whatever devices."""
    if {type(first), type(second)} != {torch.UntypedStorage} or first.nbytes() != second.nbytes():
        return False
    pairs = zip(as_bytes(first).split(CHUNK), as_bytes(second).split(CHUNK), strict=True)
    return all(torch.equal(one, other.to(one.device)) for one, other in pairs)


def _hash_weights(count: int, device: torch.device) -> torch.Tensor:
    """SplitMix64's numbers. Kept on the GPU, they could pin a large block of torch's cache."""
    weights = torch.arange(1, count + 1, device=device) * -0x61C8864680B583EB
    for shift, factor in (30, -0x40A7B892E31B1A47), (27, -0x6B2FB644ECCEEE15):
        weights = (weights ^ (weights >> shift & (1 << 64 - shift) - 1)) * factor
    return weights | 1


def put_whole(storage: torch.UntypedStorage, out: BufferWriter, lasting: bool) -> Blob:
    on_cpu = storage.device == _CPU
    chunks = [bytes_at(storage.data_ptr(), storage.nbytes())] if on_cpu else _download(storage)
    return out.put(chunks, storage.nbytes(), lasting=lasting and on_cpu)


def _download(storage: torch.UntypedStorage) -> Iterator[memoryview]:
    for chunk in as_bytes(storage).split(CHUNK):
        copy = chunk.cpu()
        yield bytes_at(copy.data_ptr(), len(copy))


class Storage(Memory):
    def capture(self, obj: Any) -> Capture:
        return self.capture_all([obj])[0]

    def capture_all(self, objects: list[Any]) -> list[Capture]:
        pairs = zip(objects, digests(objects), strict=True)
        return [((), (it.nbytes(), digest, it.device.type)) for it, digest in pairs]

    def glance(self, obj: Any) -> Any:
        if obj.device != _CPU:
            return ON_GPU if obj.nbytes() else getattr(obj, _AS_IT_WAS, ON_GPU)
        return (size := obj.nbytes()), hash_of(bytes_at(obj.data_ptr(), size)), "cpu"

    def capture_after(self, obj: Any, glance: Any) -> Capture:
        return (), glance

    def address(self, obj: Any) -> int | None:
        return int(obj.data_ptr()) if obj.device == _CPU else None

    def is_borrowed(self, obj: Any) -> bool:
        return not obj.resizable()

    def payload(self, obj: Any, out: BufferWriter, is_new: bool) -> Any:
        if (is_new and out.share) or obj.device != _CPU:
            return put_whole(obj, out, lasting=is_new)
        return out.put_striped(bytes_at(obj.data_ptr(), obj.nbytes()))

    def create(self, content: Content, receiver: Receiver) -> Any:
        size, _, device_type = content.stamp
        device = _CPU if device_type == "cpu" else torch.device(receiver.gpu or _CPU)
        if content.parts and content.payload is None:  # a copy of a storage that is here
            storage = as_bytes(content.parts[0]).to(device, copy=True).untyped_storage()
            receiver.placement.note_new(storage, device.type != device_type)
            return storage
        if content.parts:
            from nb_ddp.state.kinds.arrays import flat_bytes

            window = flat_bytes(content.parts[0])[content.payload : content.payload + size]
            return torch.from_numpy(window).untyped_storage()
        if (memory := receiver.buffers.lasting(content.payload)) is not None:
            storage = torch.frombuffer(memory, dtype=torch.uint8).untyped_storage()
        else:
            storage = torch.UntypedStorage(size, device=device)
            self.update(storage, content, receiver)
        receiver.placement.note_new(storage, device.type != device_type)
        return storage

    def update(self, obj: Any, content: Content, receiver: Receiver) -> Any:
        if type(obj).__name__ == "Whole":  # the ranks have sharded it since it was sent
            return _shards().JOINED.update(obj, content, receiver)
        size = content.stamp[0]
        if obj.nbytes() != size:
            if not obj.resizable():
                return self.create(content, receiver)
            obj.resize_(size)
        if type(content.payload) is bytes and len(content.payload) == size and obj.device == _CPU:
            bytes_at(obj.data_ptr(), size)[:] = content.payload
            return obj
        pieces = receiver.buffers.pieces(content.payload)
        sizes = [len(piece) for piece in pieces]
        if sum(sizes) != size:
            raise CannotTravel(f"{sum(sizes)} of its {size} bytes arrived")
        if obj.device == _CPU:
            copy_to(obj.data_ptr(), pieces)
        elif size:
            for target, piece in zip(as_bytes(obj).split(sizes), pieces, strict=True):
                target.copy_(torch.frombuffer(piece, dtype=torch.uint8))
        return obj

    def known_capture(self, obj: Any, content: Content) -> Capture | None:
        return ((), content.stamp) if obj.device == _CPU and content.stamp[2] == "cpu" else None


class Tensor(Keyed):
    """The head is its class, its storage and its place there. The keys are its attributes."""

    head = 3
    counts_writes = True

    def capture(self, obj: Any) -> Capture:
        if form := earlier_form(obj):
            return _capture_as_it_was(obj, form)
        _refuse_flattened(obj)
        with internals.as_plain_tensors():
            head = *_class_and_storage(obj), _geometry(obj)
            # The graph that made a tensor cannot travel, so such a tensor arrives detached.
            fields = (obj.requires_grad, obj.grad, *internals.hooks(obj)) if obj.is_leaf else ()
        state = dict(zip(_FIELDS, fields, strict=False))
        state.update(vars(obj))
        if is_sliced(obj):
            state.pop(IS_PARAMETER, None)
        return (*head, *state, *state.values()), None

    def glance(self, obj: Any) -> Any:
        if type(obj) not in _PLAIN or obj.__dict__ or not obj.is_leaf or obj.is_inference():
            return None
        if any(internals.hooks(obj)):
            return None
        held = id(obj.untyped_storage()), id(obj.grad)
        return _geometry(obj), type(obj), obj.requires_grad, internals.writes(obj), *held

    def capture_after(self, obj: Any, glance: Any) -> Capture:
        head = glance[1], obj.untyped_storage(), glance[0]
        return (*head, *_FIELDS, glance[2], obj.grad, None, None), None

    def same_parts(self, old: Parts, new: Parts) -> bool:
        return old[2] == new[2] and super().same_parts(old[:2] + old[3:], new[:2] + new[3:])

    def create(self, content: Content, receiver: Receiver) -> Any:
        cls, storage, place = content.parts[:3]
        tensor = view_of(storage, place)
        if is_sliced(tensor):
            if cls is not torch.Tensor:
                setattr(tensor, IS_PARAMETER, True)
        elif cls is not torch.Tensor:
            tensor = internals.as_subclass(cls, tensor)
        receiver.placement.note_view(tensor, storage)
        return tensor

    def fill(self, obj: Any, content: Content, receiver: Receiver) -> None:
        self._assign(obj, zip(*self.split(tuple(content.parts)), strict=True), receiver)

    def update(self, obj: Any, content: Content, receiver: Receiver) -> Any:
        parts = content.parts
        end = len(parts) - (content.removed or 0)
        state = zip(*self.split(tuple(parts[:end])), strict=True)
        with internals.as_plain_tensors():
            view = None if parts[0] is None else view_of(parts[1], parts[2])
            if view is not None and getattr(form := earlier_form(obj), "find", None):
                _shards().take_other_data(form.piece, view.reshape(-1))
                view = None
            if view is not None:
                receiver.placement.follow(view, internals.local(obj))
            if view is not None and (is_sliced(obj) or is_sliced(view)):
                Slice.tensor_class.take_data(obj, view)
            elif view is not None:
                if not (view.is_floating_point() or view.is_complex()):
                    obj.requires_grad = False
                obj.data = view
                obj.__class__ = parts[0]
                receiver.placement.note_view(obj, parts[1])
        for key in parts[end:]:
            vars(obj).pop(key, None)
        self._assign(obj, state, receiver)
        return obj

    def _assign(self, tensor: Any, state: Iterable[tuple[str, Any]], receiver: Receiver) -> None:
        with internals.as_plain_tensors():
            is_leaf = tensor.is_leaf
            for key, value in state:
                if key == "grad" and value is not None:
                    receiver.placement.follow(value, internals.local(tensor))
                if key not in _FIELDS:
                    vars(tensor)[key] = value
                elif is_leaf and getattr(tensor, key, None) is not value:
                    (_attach_gradient if key == "grad" else setattr)(tensor, key, value)


def _attach_gradient(tensor: Any, key: str, gradient: Any) -> None:
    """torch refuses one that has found no room on its weight's GPU, but lets it move away later."""
    if gradient is None or is_sliced(gradient) or gradient.device == tensor.device:
        setattr(tensor, key, gradient)
        return
    data = gradient.data
    gradient.data = data.new_empty((), device=tensor.device).expand(data.shape)
    setattr(tensor, key, gradient)
    gradient.data = data


def _capture_as_it_was(parameter: Any, form: Any) -> Capture:
    """For a weight that a library has taken apart. Its gradient stays with that library."""
    if form.find:
        stride = torch.empty(form.shape, device="meta").stride()
        place = _shared(form.piece.dtype, 0, torch.Size(form.shape), stride, False, False)
        head = form.cls, _shards().whole_of(form.piece), place
    else:
        head = form.cls, parameter.untyped_storage(), _geometry(parameter)
    state = dict.fromkeys(_FIELDS) | {"requires_grad": parameter.requires_grad} | form.attributes
    return (*head, *state, *state.values()), None


def _class_and_storage(tensor: Any) -> tuple[type, Any]:
    if not is_sliced(tensor):
        return type(tensor), tensor.untyped_storage()
    cls = torch.nn.Parameter if isinstance(tensor, torch.nn.Parameter) else torch.Tensor
    return cls, _shards().whole_of(slice_of(tensor))


def _shards() -> Any:
    return importlib.import_module(f"{__package__}.shards")  # which builds on this module


def _geometry(it: Any) -> Geometry:
    return _shared(it.dtype, it.storage_offset(), it.size(), it.stride(), it.is_conj(), it.is_neg())


@lru_cache(maxsize=1024)
def _shared(dtype: Any, offset: int, shape: torch.Size, *rest: Any) -> Geometry:
    """Caches geometries: a model has few distinct ones, so each is stored and pickled only once."""
    return Geometry(dtype, offset, tuple(shape), *rest)


def view_of(storage: Any, place: tuple[Any, ...]) -> Any:
    dtype, offset, shape, stride, conjugated, negated = place
    if isinstance(piece := getattr(storage, "owner", bool)(), Slice) and piece.dtype == dtype:
        return Slice.tensor_class.over(piece, shape, stride, offset)
    if hasattr(storage, _AS_IT_WAS) and not storage.nbytes():
        raise CannotTravel("the ranks have sharded its earlier values; add `--fresh`")
    view = torch.empty(0, dtype=dtype, device=storage.device).set_(storage, offset, shape, stride)
    view = view.conj() if conjugated else view
    return internals.negated(view) if negated else view


def _blanks(state: dict[str, Any], holders: int) -> dict[str, Any]:
    return {
        name: BLANK
        for name, cls in _TABLES.items()
        if type(state.get(name)) is cls and not state[name]
        if sys.getrefcount(state[name]) == holders
    }


# What `getrefcount` says of an object that has one holder depends on Python's version.
_ALONE = next(count for count in range(1, 9) if _blanks(vars(torch.nn.Module()), count))


class Module(Adapted):
    """An `nn.Module`. Its many empty hook tables get nodes only once they are filled or shared."""

    has_blanks = True

    def glance(self, obj: Any) -> Any:
        state = vars(obj)
        tables = list(map(state.get, _TABLES))
        holders = list(map(sys.getrefcount, filterfalse(None, tables)))
        return type(obj), identities([*state, *state.values(), *map(not_, tables)]), holders

    def capture(self, obj: Any) -> Capture:
        blanks = _blanks(vars(obj), _ALONE)
        state = self.state(obj)
        state = state | blanks if blanks.keys() <= state.keys() else state
        return (plain_class(type(obj)), *state, *state.values()), None

    def fill(self, obj: Any, content: Content, receiver: Receiver) -> None:
        super().fill(obj, content, receiver)
        self._make_tables(vars(obj), {})

    def update(self, obj: Any, content: Content, receiver: Receiver) -> Any:
        before = dict(vars(obj))
        self._make_tables(vars(super().update(obj, content, receiver)), before)
        return obj

    def _make_tables(self, state: dict[str, Any], before: dict[str, Any]) -> None:
        for name, cls in _TABLES.items():
            if state.get(name) is BLANK:
                table = state[name] = cls()
                if cls is OrderedDict and (old := before.get(name)):
                    table.update({key: it for key, it in old.items() if is_sharding_hook(it)})

    def state(self, obj: Any) -> dict[str, Any]:
        if library := foreign_methods.unknown_to_the_kernel(type(obj)):
            raise CannotTravel(f"{library} has replaced its class's methods on the ranks alone")
        state = super().state(obj)
        if internals.COMPILED_CALL in state:
            state = {key: value for key, value in state.items() if key != internals.COMPILED_CALL}
        return state


class Optimizer(Instance):
    """Pickling would drop an optimizer's hooks, and the wrapper that a scheduler puts on `step`."""

    def capture(self, obj: Any) -> Capture:
        for each in (
            obj,
            *(it for group in vars(obj).get("param_groups", ()) for it in group["params"]),
        ):
            _refuse_flattened(each)
        return super().capture(obj)

    def fill(self, obj: Any, content: Content, receiver: Receiver) -> None:
        super().fill(obj, content, receiver)
        training.enable_step_hooks(type(obj))


TENSOR, STORAGE, MODULE, OPTIMIZER = Tensor(), Storage(), Module(), Optimizer()


def compact(tensor: Any) -> Any:
    """A storage that holds the tensor's values in order, and nothing else."""
    storage = tensor.untyped_storage()
    if tensor.is_contiguous() and tensor.nbytes == storage.nbytes():
        return storage
    return tensor.new_empty(tensor.shape).copy_(tensor.detach()).untyped_storage()
