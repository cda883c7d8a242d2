"""torch's dispatcher, for code that watches operators or makes a tensor whose data comes later."""

import importlib
import operator
from typing import Any, NamedTuple

import torch

from nb_ddp.compat.private import uses


class Dispatch(NamedTuple):
    mode: Any
    """The base class of a mode that sees every operator."""
    count_modes: Any
    function_modes: Any
    """Returns the function modes that are on."""
    is_transforming: Any
    """Whether `vmap`, or another transform of `torch.func`, is running."""
    make_wrapper: Any
    swap_contents: Any
    schema_of: Any
    next_node_number: Any
    """Autograd numbers a thread's nodes in the order in which they are made."""
    node_number: Any
    without_subclasses: Any
    """A context in which no subclass's `__torch_function__` is called."""
    without_dispatch: Any
    """The same for `__torch_dispatch__`."""
    no_torch_function: Any
    count_users: Any
    """The number of tensors and Python objects that hold a storage."""


@uses(
    "torch.utils._python_dispatch.TorchDispatchMode torch.Tensor._make_wrapper_subclass "
    "torch.overrides._get_current_function_mode_stack "
    "torch._ops.OpOverload._schema torch.autograd._get_sequence_nr "
    "torch.autograd.function.BackwardCFunction._sequence_nr "
    "torch._C.{_DisableTorchDispatch,_disabled_torch_function_impl,_storage_Use_Count} "
    "torch.UntypedStorage._cdata "
    "torch._C.{_len_torch_dispatch_stack,_are_functorch_transforms_active,_swap_tensor_impl}",
    "Under `--auto`, every rank runs the whole cell.",
)
def find() -> Dispatch | None:
    _count_users(torch.UntypedStorage())  # it fails here if torch has changed
    return Dispatch(
        importlib.import_module("torch.utils._python_dispatch").TorchDispatchMode,
        torch._C._len_torch_dispatch_stack,
        torch.overrides._get_current_function_mode_stack,
        torch._C._are_functorch_transforms_active,
        torch.Tensor._make_wrapper_subclass,
        torch._C._swap_tensor_impl,
        torch.ops.aten.add.Tensor._schema and operator.attrgetter("_schema"),
        torch.autograd._get_sequence_nr,  # type: ignore[attr-defined]
        operator.methodcaller(torch.autograd.function.BackwardCFunction._sequence_nr.__name__),
        torch._C.DisableTorchFunctionSubclass,
        torch._C._DisableTorchDispatch,
        torch._C._disabled_torch_function_impl,
        _count_users,
    )


def _count_users(storage: Any) -> int:
    return int(torch._C._storage_Use_Count(storage._cdata))


def require() -> Dispatch:
    """For a module that is imported only once `find` has succeeded."""
    found = find()
    assert found
    return found
