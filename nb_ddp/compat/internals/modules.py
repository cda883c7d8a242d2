"""The insides of modules, DDP wrappers and optimizers."""

from typing import Any
from unittest import mock

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from nb_ddp.compat.private import uses

_DDP = "torch.nn.parallel.DistributedDataParallel"
_WRAP_AGAIN = "After a stop or an error, a DDP wrapper must be made again."
_REDUCER_PARTS = "_build_params_for_reducer,_build_debug_param_to_name_mapping,_ddp_init_helper"
BatchNorm: Any = nn.BatchNorm1d.__base__


@uses(
    "torch.nn.Module._parameters",
    "Comparing the ranks' models is slower.",
    lambda module: list(module.parameters(recurse=False)),
)
def own_parameters(module: Any) -> list[Any]:
    return [each for each in module._parameters.values() if each is not None]


@uses(
    "torch.nn.Module._buffers",
    "A stop may leave buffers a step ahead, if a framework then moves the model.",
    lambda module: dict(module.named_buffers(recurse=False)),
)
def buffer_table(module: Any) -> dict[str, Any]:
    """The module's dict of buffers. Moving the module puts new tensors into this same dict."""
    return module._buffers  # type: ignore[no-any-return]


@uses(
    "torch.nn.Module.{_call_impl,_apply}",
    "An error for a full GPU does not say how much would be enough.",
    lambda: ("", ""),
)
def frame_names() -> tuple[str, str]:
    """The names of torch's functions that call a module and that move it, as frames show them."""
    return nn.Module._call_impl.__name__, nn.Module._apply.__name__


def _retire(wrapper: Any) -> None:
    def refuse(*_: object) -> None:
        raise RuntimeError(f"this DDP wrapper could not be repaired after a stop. {_WRAP_AGAIN}")

    wrapper.reducer = wrapper.logger = None
    wrapper.register_forward_pre_hook(refuse)


@uses(
    f"{_DDP}.{{{_REDUCER_PARTS},_comm_hooks}} torch.distributed._register_comm_hook "
    "torch.distributed.Reducer.{_remove_autograd_hooks,_set_static_graph}",
    _WRAP_AGAIN,
    _retire,
)
def rebuild_reducer(wrapper: Any) -> None:
    """Give a DDP wrapper a fresh reducer, without communicating.

    Resetting the old one is not enough: a stop while buckets are being reordered leaves ranks with
    different layouts, and gradients would then be summed into the wrong parameters.
    """
    if wrapper.reducer is not None:
        wrapper.reducer._remove_autograd_hooks()
    wrapper.reducer = wrapper.logger = None  # the GPU may have no room for two sets of buckets
    parameters, expect_sparse = wrapper._build_params_for_reducer()
    names = wrapper._build_debug_param_to_name_mapping(parameters)
    wrapper._ddp_init_helper(parameters, expect_sparse, names, wrapper.static_graph)
    wrapper._has_rebuilt_buckets = False
    wrapper.require_forward_param_sync = True
    if wrapper.static_graph:
        wrapper._static_graph_delay_allreduce_enqueued = False
        wrapper.reducer._set_static_graph()
        wrapper.logger._set_static_graph()
    for hook, state in wrapper._comm_hooks:
        dist._register_comm_hook(wrapper.reducer, state, hook)


@uses(f"{_DDP}.{{_build_params_for_reducer,_pre_forward}}", "Unused parameters are not named.")
def parameter_names(frame: Any) -> list[str] | None:
    """The parameters' names, in the order of the indices in DDP's error about unused parameters.

    None unless the frame is the one in which DDP raises that error.
    """
    if frame.f_code.co_name != DistributedDataParallel._pre_forward.__name__:
        return None
    if not isinstance(wrapper := frame.f_locals.get("self"), DistributedDataParallel):
        return None
    names = {id(parameter): name for name, parameter in wrapper.module.named_parameters()}
    return [names[id(parameter)] for parameter in wrapper._build_params_for_reducer()[0]]


@uses(f"{_DDP}._join_config", "Ranks that use `join` are not compared.", lambda _: True)
def is_joining(wrapper: Any) -> bool:
    return bool(wrapper._join_config.enable)


@uses(
    "torch.optim.Optimizer.{_optimizer_step_pre_hooks,_optimizer_step_post_hooks}",
    "After an error in an optimizer's hook, the weights count as partly updated.",
    lambda _: ([], []),
)
def step_hooks(optimizer: Any) -> tuple[list[Any], list[Any]]:
    """The hooks that run before the optimizer's step, and those that run after it."""
    before, after = optimizer._optimizer_step_pre_hooks, optimizer._optimizer_step_post_hooks
    return list(before.values()), list(after.values())


_OTHER_ROUNDING = "On three ranks or more, the first step of a resumed run rounds otherwise."


@uses(f"{_DDP}._get_ddp_logging_data", _OTHER_ROUNDING)
def order_of_gradients(model: Any) -> list[int] | None:
    """The order in which a DDP wrapper's parameters get their gradients, and fill its buckets."""
    if not isinstance(model, DistributedDataParallel) or dist.get_world_size() < 3:
        return None
    order = model._get_ddp_logging_data().get("prev_iteration_grad_ready_order_indices")
    return [*map(int, order.split(","))] if order and not model.find_unused_parameters else None


def repeat_order_of_gradients(wrapper: Any, order: list[int]) -> None:
    """A new wrapper forms its buckets after its first backward pass, so this gives it one."""
    weights = [each for each in wrapper.parameters() if each.requires_grad]

    def forward(_: None) -> Any:
        return sum(weights[place].flatten()[:1].sum() for place in reversed(order))

    if len(weights) == len(order):
        with mock.patch.object(wrapper.module, "forward", forward), torch.enable_grad():
            wrapper(None).backward()
