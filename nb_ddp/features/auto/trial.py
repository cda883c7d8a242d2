"""Measures whether a loss is the mean of its parts.

Rank 0 takes the step on the whole batch, as one device would. The others then compute the loss of
its first half, from rank 0's own last activations, so that dropout does not matter. For a mean,
the gradients at those activations are rank 0's, but for the share of the batch.
"""

from dataclasses import dataclass, field
from typing import Any, Literal

import torch
from torch import nn
from torch.autograd.graph import get_gradient_edge

from nb_ddp.compat import random_streams
from nb_ddp.compat.internals import modules
from nb_ddp.compat.internals.autograd import leaves_of_graph
from nb_ddp.compat.internals.tensors import writes
from nb_ddp.features.auto.watching import Watch

Key = tuple[int, int]
"""The number of a module's call, and of a tensor in its output."""
_TOLERANCES = {torch.float64: 1e-6, torch.float32: 2e-3, torch.float16: 2e-2, torch.bfloat16: 4e-2}


@dataclass
class Evidence:
    """Rank 0's."""

    activations: dict[Key, torch.Tensor] = field(default_factory=dict)
    gradients: dict[Key, torch.Tensor] = field(default_factory=dict)
    divisors: list[float] = field(default_factory=list)
    counts_targets: bool = False
    is_noisy: bool = False
    is_model_exact: bool = True
    """It has no randomness, and no BatchNorm."""
    reaches_parameters: bool = False
    """The loss does, past the activations, as a weight penalty does."""
    obstacle: str = ""


@dataclass
class Verdict:
    kind: Literal["mean", "sum", "again", "unchecked", "refused"]
    words: str = ""


class Trial(Watch):
    def __init__(self, evidence: Evidence | None) -> None:
        """With no evidence, it gathers that."""
        super().__init__()
        self.is_gathering, self.evidence = evidence is None, evidence or Evidence()
        self._outputs: dict[Key, tuple[torch.Tensor, int, Any]] = {}
        self._streams = random_streams.read() if self.is_gathering else None
        self._difference: float | None = None
        self._dtypes: set[torch.dtype] = set()

    def _has_drawn(self) -> bool:
        before, self._streams = self._streams, random_streams.read()
        self.evidence.is_model_exact &= before == self._streams
        return before != self._streams

    def enter(self, module: Any) -> None:
        if self.is_gathering and _is_a_layer(module):
            self.evidence.is_noisy |= self._has_drawn()

    def leave(self, module: Any, number: int, tensors: list[Any], is_outermost: bool) -> None:
        if self.is_gathering and _is_a_layer(module):
            self._has_drawn()
        if not (is_outermost or modules.own_parameters(module)):
            return
        for place, tensor in enumerate(tensors):
            if not (tensor.grad_fn and tensor.ndim and tensor.is_floating_point()):
                continue
            self._dtypes.add(tensor.dtype)
            if self.is_gathering:
                self._outputs[number, place] = tensor, writes(tensor), get_gradient_edge(tensor)
                continue
            whole = self.evidence.activations.get((number, place))
            if whole is not None and (part := _cropped(whole, tensor)) is not None:
                if self._difference is None:
                    self._difference = _distance(tensor.detach(), part)
                tensor.data.copy_(part)
                self._outputs[number, place] = tensor, 0, get_gradient_edge(tensor)

    def gather(self, loss: torch.Tensor) -> Evidence:
        evidence = self.evidence
        evidence.is_noisy |= self._has_drawn()
        layers = [each for model in self.models for each in model.modules() if each.training]
        evidence.is_model_exact &= not any(isinstance(each, modules.BatchNorm) for each in layers)
        unchanged = {key: it for key, it in self._outputs.items() if writes(it[0]) == it[1]}
        by_node: dict[Any, dict[int, Key]] = {}
        for key, (_, _, edge) in unchanged.items():
            by_node.setdefault(edge.node, {}).setdefault(edge.output_nr, key)
        leaves, reached = leaves_of_graph(loss, by_node)
        evidence.reaches_parameters = any(isinstance(each, nn.Parameter) for each in leaves)
        self._outputs = {key: unchanged[key] for node in reached for key in by_node[node].values()}
        evidence.activations = {key: it[0].detach().cpu() for key, it in self._outputs.items()}
        evidence.gradients = self._gradients(loss)
        return evidence

    def _gradients(self, loss: torch.Tensor) -> dict[Key, torch.Tensor]:
        """What reaches each activation straight from the loss, and not through another."""
        edges = {key: each[2] for key, each in self._outputs.items()}
        if not edges:
            self.evidence.obstacle = "no layer's output leads to the loss"
            return {}
        nodes = {each.node for each in edges.values()}
        hooks = [
            it.register_hook(lambda inputs, _: tuple(g if g is None else g * 0 for g in inputs))
            for it in nodes
        ]
        try:
            found = torch.autograd.grad(
                loss, [*edges.values()], retain_graph=True, allow_unused=True
            )
        except RuntimeError as error:
            self.evidence.obstacle = f"a second backward pass failed ({str(error)[:80]})"
            return {}
        finally:
            for hook in hooks:
                hook.remove()
        return {key: it.cpu() for key, it in zip(edges, found, strict=True) if it is not None}

    def judge(self, loss: torch.Tensor, share: float) -> Verdict:
        """`share` is this rank's, of the batch."""
        evidence = self.evidence
        own = {} if evidence.obstacle else self._gradients(loss)
        if evidence.obstacle or own.keys() != evidence.gradients.keys():
            return Verdict(
                "unchecked", evidence.obstacle or "a part takes another path through the model"
            )
        pairs = [
            (part.double(), _cropped(whole, part).double())
            for key, part in own.items()
            if (whole := evidence.gradients[key]).shape != part.shape
        ]
        if not pairs:
            return Verdict("unchecked", "no activation has the batch as a dimension")
        parts, wholes = (
            torch.cat([it.flatten() for it in each]) for each in zip(*pairs, strict=True)
        )
        if not (
            parts.isfinite().all() and wholes.isfinite().all() and parts.any() and wholes.any()
        ):
            return Verdict("again")
        tolerance = max(_TOLERANCES.get(each, 0.1) for each in self._dtypes)
        if evidence.is_model_exact and (self._difference or 0) > max(5 * tolerance, 1e-2):
            return Verdict("refused", _MIXES)
        ratio = float(wholes.norm() / parts.norm())
        is_sum = ratio > (1 + share) / 2
        if all(
            _distance(part * (1 if is_sum else share), whole) <= tolerance for part, whole in pairs
        ):
            if is_sum and evidence.reaches_parameters:
                return Verdict("refused", _SUM_AND_MORE)
            return Verdict("sum" if is_sum else "mean")
        if evidence.is_noisy:
            return Verdict("refused", _NOISY_SUM) if is_sum else Verdict("unchecked", _NOISY)
        if all(
            _distance(part * whole.norm() / part.norm(), whole) <= tolerance
            for part, whole in pairs
        ):
            return Verdict("refused", _OTHER_DIVISOR.format(ratio=ratio, share=share))
        return Verdict("refused", _ACROSS)


_NOISY = "the step draws random numbers outside its dropout layers"
_MIXES = (
    "The model's output for a sample depends on the rest of its batch: through statistics of its "
    "own, or padding that is not masked. Or the ranks have made different data."
)
_SUM_AND_MORE = (
    "The loss adds a sum over the batch to a term of the weights alone, which every rank would "
    "count. Take the mean over the batch, or use the optimizer's `weight_decay`."
)
_NOISY_SUM = (
    "The loss seems to be a sum over the batch, and its random numbers prevent a proof. Divide "
    "it by the batch's own length, as in `loss / len(x)`."
)
_OTHER_DIVISOR = (
    "The loss is not a mean over the samples: part of the batch counts {ratio:.3f} in the whole, "
    "and has {share:.3f} of its samples. It may divide by a number of tokens, or mix a sum with a "
    "mean. For tokens, use `F.cross_entropy` with `ignore_index`, which is counted across ranks."
)
_ACROSS = (
    "A sample's loss depends on the other samples of its batch, as a contrastive loss does. Use "
    "DDP by hand, with `torch.distributed.nn.functional.all_gather` on the embeddings."
)


def _is_a_layer(module: Any) -> bool:
    return next(module.children(), None) is None or isinstance(module, nn.MultiheadAttention)


def _cropped(whole: torch.Tensor, like: torch.Tensor) -> Any:
    """The first samples, on whichever dimension, and with no more padding than theirs."""
    if whole.ndim != like.ndim or any(a < b for a, b in zip(whole.shape, like.shape, strict=True)):
        return None
    return whole[tuple(map(slice, like.shape))].to(like.device)


def _distance(one: torch.Tensor, other: torch.Tensor) -> float:
    one, other = one.double(), other.double()
    return float((one - other).norm() / max(float(one.norm()), float(other.norm()), 1e-300))
