"""Sends objects between ranks. The process group trusts the network, so each pickle is signed."""

import hmac
import pickle
from typing import Any

import torch
import torch.distributed as dist

from nb_ddp.base.raw import bytes_at

_DIGEST, _DIGEST_SIZE = "sha256", 32
_LENGTH, _HEAD = 8, 16 << 10
"""An object that fits in the head travels with its length, in one collective."""


class ObjectGather:
    """Gathers objects through CPU tensors, since the GPU may have just run out of memory."""

    def __init__(self, secret: bytes) -> None:
        self._secret = secret

    def all_gather(self, value: Any) -> list[Any]:
        data = self._seal(value)
        heads = self._exchange(
            len(data).to_bytes(_LENGTH, "little") + data[:_HEAD], _LENGTH + _HEAD
        )
        sizes = [int.from_bytes(each[:_LENGTH], "little") for each in heads]
        longest = max(sizes) - _HEAD
        tails = self._exchange(data[_HEAD:], longest) if longest > 0 else [b""] * len(heads)
        parts = zip(heads, tails, sizes, strict=True)
        return [self._open((head[_LENGTH:] + tail)[:size]) for head, tail, size in parts]

    def _exchange(self, data: bytes, size: int) -> list[bytes]:
        own = torch.frombuffer(bytearray(data.ljust(size)), dtype=torch.uint8)
        carriers = [torch.empty_like(own) for _ in range(dist.get_world_size())]
        dist.all_gather(carriers, own)
        return [bytes(bytes_at(each.data_ptr(), size)) for each in carriers]

    def _seal(self, value: Any) -> bytes:
        data = pickle.dumps(value, pickle.HIGHEST_PROTOCOL)
        return hmac.digest(self._secret, data, _DIGEST) + data

    def _open(self, sealed: bytes) -> Any:
        signature, data = sealed[:_DIGEST_SIZE], sealed[_DIGEST_SIZE:]
        if not hmac.compare_digest(signature, hmac.digest(self._secret, data, _DIGEST)):
            raise RuntimeError("a peer in the process group is not one of this pool's ranks")
        return pickle.loads(data)
