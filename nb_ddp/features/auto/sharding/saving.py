"""Sharded tensors in files. They pass through the host one by one, and never fill a GPU."""

import contextlib
import functools
import io
import os
import pickle
import sys
from collections.abc import Iterator
from types import FrameType
from typing import Any

import torch

from nb_ddp.compat.accelerators import runtime
from nb_ddp.compat.slices import Slice, is_sliced, slice_of
from nb_ddp.features.auto.ranks import ranks
from nb_ddp.features.auto.sharding import collectives
from nb_ddp.rank import stacks

_BEFORE_TORCHS_OWN = 1
_READ_BYTES = ("_to_ndarray", "_tobytes")
"""The functions of safetensors that read a tensor through its address."""
_being_read: list[Any] = []


class _Finder(pickle.Pickler):
    def __init__(self) -> None:
        super().__init__(io.BytesIO(), pickle.HIGHEST_PROTOCOL, buffer_callback=lambda _: None)
        self.tensors: dict[int, Any] = {}

    def persistent_id(self, value: Any) -> int | None:
        if not issubclass(type(value), torch.Tensor):
            return None
        self.tensors[id(value)] = value
        return 0


def tensors_in(value: Any) -> list[Any]:
    """Those that a pickle of the value would hold."""
    finder = _Finder()
    with contextlib.suppress(Exception):  # saving it will raise that error
        finder.dump(value)
    return list(finder.tensors.values())


def _is_first_on_its_host() -> bool:
    return ranks.rank % ranks.on_each_host == 0


@contextlib.contextmanager
def at_hand_for_the_writer(tensors: list[Any]) -> Iterator[None]:
    """A rank that writes alone cannot gather anything then."""
    pieces = {slice_of(each) for each in tensors if is_sliced(each)}
    try:
        for piece in sorted(pieces, key=lambda each: each.serial):
            whole = collectives.gather(piece)
            piece.on_host = whole.cpu() if _is_first_on_its_host() else None
        yield
    finally:
        _being_read.clear()
        for piece in pieces:
            piece.on_host = None


def is_reading_bytes(caller: FrameType) -> bool:
    is_safetensors = f"{os.sep}safetensors{os.sep}" in caller.f_code.co_filename
    return is_safetensors and caller.f_code.co_name in _READ_BYTES


def address_of_whole(tensor: Any) -> int:
    """It stays valid until the next file has been written."""
    whole = collectives.on_host(tensor)
    names = (each.f_code.co_name for each in stacks.outward(sys._getframe()))
    if not _is_first_on_its_host() and "save_file" in names:
        whole = torch.empty_like(whole)  # it is not written, and its pages are never made
    _being_read.append(whole)
    return int(whole.data_ptr())


def forget() -> None:
    _being_read.clear()


@functools.cache
def _hook_saving() -> None:
    def tag(storage: Any) -> Any:
        return vars(storage).get("saved_as")

    torch.serialization.register_package(_BEFORE_TORCHS_OWN, tag, lambda *_: None)


def mark_as_from(device: torch.device, on_host: Any) -> None:
    """The file names the GPU, as one device's would."""
    if device.type != "cpu":
        _hook_saving()
        on_host.untyped_storage().saved_as = runtime.device_name(0)


def load(shapes: set[Any], plain: Any, f: Any, map_location: Any, *args: Any, **kwargs: Any) -> Any:
    """`torch.load`, for which a tensor that has one of these shapes comes sharded."""
    sizes, places = {it.numel() * size for it in shapes for size in (2, 4, 8)}, {}

    def place(storage: Any, tag: str) -> Any:
        wanted = str(map_location or tag)
        if storage.nbytes() not in sizes:
            return torch.serialization.default_restore_location(storage, wanted)
        places[storage] = wanted
        return storage

    loaded = plain(f, place, *args, **kwargs)
    made: dict[Any, Any] = {}
    for each in tensors_in(loaded) if places else ():
        if each.layout is torch.strided and (wanted := places.get(each.untyped_storage())):
            view = each.data_ptr(), each.shape, each.stride(), each.dtype
            if view not in made:
                is_weight = each.shape in shapes and each.is_floating_point()
                whole = each.detach()
                if is_weight:
                    whole = Slice.tensor_class.over(collectives.cut(whole), whole.shape)
                made[view] = whole.to(wanted), each.untyped_storage()
            each.data = made[view][0]
    return loaded
