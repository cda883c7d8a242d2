"""Makes two of torch's functions cover the whole batch: BatchNorm, and a mean over targets."""

from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch.autograd.function import once_differentiable


def summed(tensor: torch.Tensor, carrier: torch.device) -> torch.Tensor:
    carried = tensor.to(carrier)
    dist.all_reduce(carried)
    return carried.to(tensor.device)


def batch_norm(
    plain: Any,
    weight_of_rank: float,
    carrier: torch.device,
    input: Any,
    running_mean: Any,
    running_var: Any,
    weight: Any = None,
    bias: Any = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Any:
    if not training:
        return plain(input, running_mean, running_var, weight, bias, training, momentum, eps)
    with torch.no_grad():
        values = input.to(torch.promote_types(input.dtype, torch.float32))
        own_var, own_mean = torch.var_mean(values, _across(input), correction=0)
        table = own_mean.new_zeros(3, dist.get_world_size(), len(own_mean))
        table[0, dist.get_rank()] = input.numel() // len(own_mean)
        table[1:, dist.get_rank()] = torch.stack([own_mean, own_var])
        counts, means, variances = summed(table, carrier)
        count = counts.sum(0)
        mean = (counts * means).sum(0) / count
        var = (counts * (variances + (means - mean) ** 2)).sum(0) / count
        if running_mean is not None:
            running_mean.lerp_(mean.to(running_mean.dtype), momentum)
            running_var.lerp_((var * count / (count - 1)).to(running_var.dtype), momentum)
    normalize: Any = _Normalize.apply
    return normalize(input, weight, bias, mean, var, count, eps, weight_of_rank, carrier)


def _across(input: torch.Tensor) -> list[int]:
    return [0, *range(2, input.ndim)]


class _Normalize(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, input: Any, weight: Any, bias: Any, mean: Any, var: Any, *rest: Any
    ) -> Any:
        count, eps, ctx.weight_of_rank, ctx.carrier = rest
        ctx.save_for_backward(input, weight, mean, (var + eps).rsqrt(), count)
        weight, bias = (None if it is None else it.to(mean.dtype) for it in (weight, bias))
        return torch.batch_norm(
            input, weight, bias, mean, var, False, 0, eps, torch.backends.cudnn.enabled
        )

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Any) -> tuple[Any, ...]:
        input, weight, mean, inverse, count = ctx.saved_tensors
        shape, across = (-1, *[1] * (input.ndim - 2)), _across(input)
        gradient, normal = gradient.to(mean.dtype), (input - mean.view(shape)) * inverse.view(shape)
        of_bias, of_weight = gradient.sum(across), (gradient * normal).sum(across)
        # The ranks' gradients get their weights only when they are averaged.
        sums = torch.stack([of_bias, of_weight]) * ctx.weight_of_rank
        shift, tilt = summed(sums, ctx.carrier) / (count * ctx.weight_of_rank)
        scale = inverse if weight is None else inverse * weight
        of_input = (gradient - shift.view(shape) - normal * tilt.view(shape)) * scale.view(shape)
        wanted = zip((of_input, of_weight, of_bias), ctx.needs_input_grad, strict=False)
        return *(each if is_needed else None for each, is_needed in wanted), *[None] * 6


class Divisor(NamedTuple):
    value: torch.Tensor
    may_vary: bool
    """It may differ from the number of samples in a later batch."""


def divisor(
    input: Any,
    target: Any,
    weight: Any = None,
    size_average: Any = None,
    ignore_index: int = -100,
    reduce: Any = None,
    reduction: str = "mean",
    label_smoothing: float = 0,
) -> Divisor | None:
    """What this call of `cross_entropy` or `nll_loss` divides by, if that hangs on its targets."""
    if reduction != "mean" or False in (size_average, reduce) or target.is_floating_point():
        return None
    counts = target != ignore_index
    found: torch.Tensor = counts if weight is None else weight[target * counts] * counts
    return Divisor(found.sum(dtype=torch.float64), weight is not None or ignore_index != -100)
