"""Checksums of tensors. Each stays on its tensor's device, so the host never waits for the GPU."""

from typing import Any

import torch

from nb_ddp.compat.internals import tensors

_WORDS_AT_ONCE = 1 << 18
_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_PLAIN = (torch.Tensor, torch.nn.Parameter)


def is_dense(value: Any) -> bool:
    is_plain = type(value) in _PLAIN and value.layout is torch.strided
    if not is_plain or value.is_nested or value.is_meta or value.is_quantized:
        return False
    # FSDP and offloading free a tensor's memory, and reading it then crashes.
    return tensors.has_storage(value) and bool(value.untyped_storage().size() or not value.numel())


def of_bits(tensor: Any) -> torch.Tensor | int | None:
    """An exact sum of the tensor's bits, in one kernel and with no copy. 0 if it is not dense."""
    if tensor is None:
        return None
    values = tensors.local(tensor)
    values = tensors.sparse_values(values) if values.is_sparse else values
    if not is_dense(values):
        return 0
    values = values.detach()
    values = torch.view_as_real(values.resolve_conj()) if values.is_complex() else values
    kind = _INTEGERS[values.element_size()]
    total: torch.Tensor = values.view(kind).sum(dtype=kind)
    return total


def of_sequence(values: torch.Tensor) -> torch.Tensor:
    """A checksum that also depends on the order of the values."""
    raw = values.detach().contiguous().view(-1)
    raw = raw.view(torch.int32 if raw.element_size() % 4 == 0 else torch.uint8)
    weights = torch.arange(1, min(len(raw), _WORDS_AT_ONCE) + 1, device=raw.device)
    for odd in (0x5851F42D4C957F2D, 0x2545F4914F6CDD1D):
        weights = weights * odd
        weights = weights ^ (weights >> 29)
    total = torch.full((), len(raw), device=raw.device)
    for words in raw.split(_WORDS_AT_ONCE):
        total = total * 31 + (words * weights[: len(words)]).sum()
    return total


def is_finite(tensor: Any) -> torch.Tensor | int:
    """Checks the minimum and maximum, which show a NaN or an infinity without a copy."""
    values = tensors.local(tensor)
    if not (is_dense(values) and values.is_floating_point() and values.element_size() > 1):
        return 1
    return torch.stack(values.detach().aminmax()).isfinite().all() if values.numel() else 1
