"""Sends objects between ranks. The process group trusts the network, so each pickle is signed."""

import hmac
import pickle
from typing import Any

import torch
import torch.distributed as dist

from nb_ddp.base.raw import bytes_at

_DIGEST, _DIGEST_SIZE = "sha256", 32


class ObjectGather:
    """Gathers objects through CPU tensors, since the GPU may have just run out of memory."""

    def __init__(self, secret: bytes) -> None:
        self._secret = secret

    def all_gather(self, value: Any) -> list[Any]:
        data, count = self._seal(value), dist.get_world_size()
        size = torch.tensor([len(data)], device="cpu")
        sizes = [torch.empty_like(size) for _ in range(count)]
        dist.all_gather(sizes, size)
        own = self._carrier(data, max(map(int, sizes)))
        carriers = [torch.empty_like(own) for _ in range(count)]
        dist.all_gather(carriers, own)
        return [self._open(each[: int(n)]) for each, n in zip(carriers, sizes, strict=True)]

    def _seal(self, value: Any) -> bytes:
        data = pickle.dumps(value, pickle.HIGHEST_PROTOCOL)
        return hmac.digest(self._secret, data, _DIGEST) + data

    def _carrier(self, data: bytes, size: int) -> torch.Tensor:
        padded = bytearray(size)
        padded[: len(data)] = data
        return torch.frombuffer(padded, dtype=torch.uint8)

    def _open(self, carrier: torch.Tensor) -> Any:
        sealed = bytes_at(carrier.data_ptr(), len(carrier))
        signature, data = sealed[:_DIGEST_SIZE], sealed[_DIGEST_SIZE:]
        if not hmac.compare_digest(signature, hmac.digest(self._secret, data, _DIGEST)):
            raise RuntimeError("a peer in the process group is not one of this pool's ranks")
        return pickle.loads(data)
