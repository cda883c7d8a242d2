"""BatchNorm on a rank's own rows, with the statistics of the whole batch."""

from typing import Any

import torch

from nb_ddp.features.auto import joining
from nb_ddp.features.auto.ranks import ranks


def across(values: torch.Tensor) -> list[int]:
    return [0, *range(2, values.ndim)]


def _by_channel(vector: torch.Tensor, values: torch.Tensor) -> torch.Tensor:
    return vector.view(-1, *[1] * (values.ndim - 2))


def _dense(values: torch.Tensor) -> torch.Tensor:
    last = {4: torch.channels_last, 5: torch.channels_last_3d}.get(values.ndim)
    return values if last and values.is_contiguous(memory_format=last) else values.contiguous()


def _statistics(values: torch.Tensor, count: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Each channel's mean and variance, on the CPU."""
    exact = torch.promote_types(values.dtype, torch.float32)
    if values.ndim > 2 and values.dtype == exact and values.is_contiguous():
        # Five times as fast as BatchNorm's kernel, and as exact unless the mean dwarfs the spread.
        planes = values.flatten(2)
        mean = planes.sum(2).sum(0) / count
        square = torch.linalg.vector_norm(planes, dim=2).square_().sum(0) / count
        if (mean.square() <= 0.9 * square).all():
            return mean, square - mean.square()
    spare = values.new_zeros(2, values.shape[1], dtype=exact)  # they set the results' precision
    return torch.batch_norm_update_stats(values, spare[0], spare[1], 0)


def _affine(values: Any, weight: Any, bias: Any, mean: Any, variance: Any, eps: float) -> Any:
    """One pass of the CPU's kernel for BatchNorm, with these statistics."""
    weight, bias = (None if it is None else it.to(mean.dtype) for it in (weight, bias))
    return torch.native_batch_norm(values, weight, bias, mean, variance, False, 0, eps)[0]


class BatchNormOverRanks(torch.autograd.Function):
    """On a GPU it uses the kernels of `SyncBatchNorm`, and never waits for the device."""

    @staticmethod
    def forward(ctx: Any, values: Any, weight: Any, bias: Any, *rest: Any) -> Any:
        running_mean, running_var, momentum, ctx.eps = rest
        dense, channels, eps = _dense(values), values.shape[1], ctx.eps
        count = values.numel() // channels
        if not values.is_cpu:
            mean, inverse = torch.batch_norm_stats(dense, eps)
            table = ranks.stack(torch.cat([mean, inverse, mean.new_full((1,), count)]))
            counts = table[:, -1].to((table if running_mean is None else running_mean).dtype)
            means, inverses = table[:, :channels], table[:, channels:-1]
            mean, inverse = torch.batch_norm_gather_stats_with_counts(
                dense,
                means,
                inverses,
                running_mean,
                running_var,
                momentum,
                eps,
                counts.contiguous(),
            )
            ctx.save_for_backward(values, weight, bias, mean, inverse, table[:, -1].int())
            return torch.batch_norm_elemt(dense, weight, bias, mean, inverse, eps)
        mean, variance = _statistics(dense, count)
        table = ranks.stack(torch.stack([mean, variance, torch.full_like(mean, count)]))
        means, variances, counts = table.unbind(1)
        ctx.count = total = sum(counts[:, 0].tolist())
        shares = counts[:, 0] / total
        mean = (shares[:, None] * means).sum(0)
        variance = (shares[:, None] * (means - mean).square_().add_(variances)).sum(0)
        if running_mean is not None:
            running_mean.lerp_(mean.to(running_mean.dtype), momentum)
            running_var.lerp_((variance * (total / (total - 1))).to(running_var.dtype), momentum)
        ctx.save_for_backward(values, weight, bias, mean, variance, counts[:, 0])
        return _affine(dense, weight, bias, mean, variance, eps)

    @staticmethod
    def backward(ctx: Any, gradient: Any) -> tuple[Any, ...]:
        way = _on_cpu if gradient.is_cpu else _on_gpu
        found = (_differentiably if torch.is_grad_enabled() else way)(ctx, _dense(gradient))
        wanted = zip(found, ctx.needs_input_grad, strict=False)
        return *(each if is_needed else None for each, is_needed in wanted), *[None] * 4


normalize: Any = BatchNormOverRanks.apply


def _on_gpu(ctx: Any, gradient: Any) -> tuple[Any, ...]:
    values, weight, _, mean, inverse, counts = ctx.saved_tensors
    values, needs = _dense(values), ctx.needs_input_grad[:3]
    *sums, of_weight, of_bias = torch.batch_norm_backward_reduce(
        gradient, values, mean, inverse, weight, *needs
    )
    if not needs[0]:
        return None, of_weight, of_bias
    shift, tilt = ranks.add_up(torch.stack(sums))
    weight = None if weight is None else weight.to(mean.dtype)
    parts = gradient, values, mean, inverse, weight, shift, tilt, counts
    return torch.batch_norm_backward_elemt(*parts), of_weight, of_bias


def _on_cpu(ctx: Any, gradient: Any) -> tuple[Any, ...]:
    values, weight, _, mean, variance, _ = ctx.saved_tensors
    values, scale = (
        _dense(values),
        torch.ones_like(mean) if weight is None else weight.to(mean.dtype),
    )
    _, of_weight, of_bias = torch.ops.aten.native_batch_norm_backward.default(
        gradient, values, scale, mean, variance, None, None, False, ctx.eps, [False, True, True]
    )
    if not ctx.needs_input_grad[0]:
        return None, of_weight, of_bias
    scale = scale * (variance + ctx.eps).rsqrt_()
    tilt, shift = ranks.add_up(torch.stack([of_weight, of_bias])).mul_(scale / -ctx.count)
    of_values = _affine(values, tilt, shift, mean, variance, ctx.eps)
    return of_values.addcmul_(gradient, _by_channel(scale, values)), of_weight, of_bias


def _differentiably(ctx: Any, gradient: Any) -> tuple[Any, ...]:
    """For a gradient penalty, which differentiates the gradient in turn."""
    values, weight, _, mean, _, counts = ctx.saved_tensors
    values, gradient, dims = values.to(mean.dtype), gradient.to(mean.dtype), across(values)

    def batch_mean(each: Any) -> Any:
        total = joining.enter(joining.average(each.sum(dims))) * ranks.count
        return _by_channel(total / counts.sum(), values)

    centred = values - batch_mean(values)
    inverse = (batch_mean(centred * centred) + ctx.eps).rsqrt()
    normal = centred * inverse
    scale = inverse if weight is None else inverse * _by_channel(weight, values)
    of_values = (gradient - batch_mean(gradient) - normal * batch_mean(gradient * normal)) * scale
    return of_values, (gradient * normal).sum(dims), gradient.sum(dims)
