"""Splits one of torch's recurrent layers that gets a packed batch, whose rows are interleaved."""

from collections.abc import Callable
from typing import Any

import torch
from torch.nn.utils.rnn import PackedSequence, pack_padded_sequence, pad_packed_sequence

from nb_ddp.features.auto.ranks import ranks
from nb_ddp.features.auto.trees import Tree
from nb_ddp.features.auto.trial import Plan


def fits(module: Any, args: Any, kwargs: Any) -> bool:
    is_torchs = type(module) in (torch.nn.LSTM, torch.nn.GRU, torch.nn.RNN)
    if not (is_torchs and args and type(args[0]) is PackedSequence and not kwargs):
        return False
    has_hooks = any(table for name, table in vars(module).items() if name.endswith("_hooks"))
    return not has_hooks and int(args[0].batch_sizes[0]) >= ranks.count


def call(function: Any, module: Any, args: Any, split: Callable[[Plan, Any, Tree], Any]) -> Any:
    """The layer is known to keep its sequences apart, so it needs no trial."""
    batch, *state = args
    padded, lengths = pad_packed_sequence(batch)

    def on_own_rows(own: Any, own_lengths: Any, *own_state: Any) -> Any:
        packed = pack_padded_sequence(own, own_lengths, enforce_sorted=False)
        output, last = function(packed, *own_state)
        return pad_packed_sequence(output, total_length=len(padded))[0], last

    arguments = Tree(((padded, lengths, *state), {}))
    inputs = (1, 0, *[1] * (len(arguments.tensors) - 2))
    outputs = (1,) * (3 if type(module) is torch.nn.LSTM else 2)
    draws = {padded.device} if module.training and module.dropout else set()
    plan = Plan(0, inputs, outputs, 1, False, False, draws, [], {})
    output, last = split(plan, on_own_rows, arguments)
    if batch.sorted_indices is not None:
        output = output.index_select(1, batch.sorted_indices)
        lengths = lengths.sort(descending=True).values
    return batch._replace(data=pack_padded_sequence(output, lengths).data), last
