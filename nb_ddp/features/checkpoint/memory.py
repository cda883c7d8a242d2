"""The bytes of a storage or an array: read in chunks, copied to the host, and written back."""

import sys
from collections.abc import Iterable, Iterator
from typing import Any

from nb_ddp.base.raw import bytes_at
from nb_ddp.features.checkpoint.store import CHUNK, digest_of


def flat(storage: Any) -> Any:
    torch = sys.modules["torch"]
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)


class Content:
    def __init__(self, source: Any) -> None:
        """`source` is a flat tensor of bytes, or a buffer."""
        self._source, self.size = source, len(source)
        self._digest = ""
        self.is_left_out = False
        """Whether the notebook's earlier cells provide it."""

    def chunks(self) -> Iterator[memoryview]:
        for start in range(0, self.size, CHUNK):
            if hasattr(self._source, "data_ptr"):
                piece = self._source[start : start + CHUNK].cpu()
                yield bytes_at(piece.data_ptr(), len(piece))
            else:
                yield memoryview(self._source)[start : start + CHUNK]

    @property
    def digest(self) -> str:
        self._digest = self._digest or digest_of(self.chunks())
        return self._digest

    def as_bytes(self) -> bytes:
        return b"".join(map(bytes, self.chunks()))

    def detach(self) -> None:
        """Copies it to the host, so that training can go on."""
        is_tensor = hasattr(self._source, "data_ptr")
        self._source = self._source.to("cpu", copy=True) if is_tensor else bytes(self._source)

    def overwrite(self, chunks: Iterable[Any], start: int = 0) -> None:
        """The first chunk goes to `start`. What falls outside is dropped."""
        for chunk in chunks:
            first, last = max(0, start), min(self.size, start + len(chunk))
            if first < last:
                self._write(first, memoryview(chunk)[first - start : last - start])
            start += len(chunk)

    def _write(self, start: int, piece: memoryview) -> None:
        target = self._source[start : start + len(piece)]
        if not hasattr(target, "data_ptr"):
            target[:] = piece
        elif target.is_cpu:
            bytes_at(target.data_ptr(), len(piece))[:] = piece
        else:
            target.copy_(sys.modules["torch"].frombuffer(bytearray(piece), dtype=target.dtype))
