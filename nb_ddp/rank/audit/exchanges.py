"""Notes whether the user's collectives carry weights or activations, or cut the autograd graph."""

from collections import Counter
from typing import Any

import torch

from nb_ddp.compat.internals.autograd import is_in_backward, may_use_tensors
from nb_ddp.model.notes import Cut
from nb_ddp.model.traffic import Frame
from nb_ddp.rank.audit import checksums
from nb_ddp.rank.audit.context import AuditContext, is_sampled

_ROUTES = {"all_to_all", "send", "recv"}
_GATHERS = {"all_gather", "all_gather_into_tensor", "gather"}
_MOST_SIZES = 4096


class ExchangeAudit:
    """Watches the user's collectives during one cell."""

    def __init__(self, context: AuditContext) -> None:
        self._context = context
        self._counts: Counter[Frame] = Counter()

    def see(self, kind: str, args: tuple[Any, ...], frame: Frame | None) -> None:
        context = self._context
        # Collectives inside a backward pass come from DDP's hooks and FSDP, not from the user.
        if not (context.checks and args) or is_in_backward():
            return
        given = args[1] if kind in _GATHERS and len(args) > 1 else args[0]
        tensors = given if isinstance(given, list) else [given]
        if not (tensors and checksums.is_dense(first := tensors[0]) and first.is_floating_point()):
            return
        if kind.startswith("all_reduce") and len(context.averaged) < _MOST_SIZES:
            context.averaged |= {each.numel() for each in tensors} - {1}
        elif kind in _ROUTES and first.numel() > 1:
            context.exchanges.add("routed")
        elif kind in _GATHERS and first.dim() > 1:
            context.exchanges.add("gathered")
        has_graph = first.grad_fn is not None and torch.is_grad_enabled()
        if kind in _GATHERS and has_graph and frame and "graph" in context.checks:
            self._counts[frame] += 1
            if is_sampled(self._counts[frame]) and may_use_tensors():
                self._follow(first, Cut(kind, frame, None))

    def _follow(self, tensor: torch.Tensor, cut: Cut) -> None:
        """Notes whether a gradient reaches a tensor that was gathered.

        That happens only if the loss uses the tensor itself, and not just the gathered copies.
        """
        context = self._context

        def note(gradient: torch.Tensor) -> None:
            if checksums.is_dense(gradient) and may_use_tensors():
                with context.guard():
                    count = [gradient.count_nonzero()]
                    context.note_later(count, lambda found: cut._replace(gradient=found[0]))

        context.note(cut)
        tensor.register_hook(torch.utils.hooks.unserializable_hook(note))
