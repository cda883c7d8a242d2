"""The autograd engine's state, function modes, and the compiler."""

import contextlib
import importlib
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.utils.hooks import RemovableHandle

from nb_ddp.compat.accelerators import runtime
from nb_ddp.compat.private import uses

_DYNAMO = "torch._dynamo"
_NO_NOISE_AUDIT = "Equal noise on all ranks goes unnoticed."
_next_own_hook = -(2**62)
_UNTIMED = "The wait for gradients counts as computing."


@uses(
    "torch._C._current_graph_task_id",
    "A hang in a hook of a backward pass may not be proven.",
    lambda: False,
)
def is_in_backward() -> bool:
    return bool(torch._C._current_graph_task_id() >= 0)


def may_use_tensors() -> bool:
    """False during CUDA graph capture or compilation, which would record our tensor operations."""
    is_capturing = runtime.is_started(torch) and runtime.is_capturing(torch)
    return not (is_capturing or torch.compiler.is_compiling())


@uses(
    "torch.autograd._get_sequence_nr",
    "With several optimizers, a stop may come between their steps.",
    object,
)
def forward_mark() -> object:
    """A value that stays equal until autograd records another operation for a backward pass."""
    return torch.autograd._get_sequence_nr()  # type: ignore[attr-defined]


@uses("torch.autograd.Variable._execution_engine", _UNTIMED)
def call_after_backward(callback: Callable[[], None]) -> None:
    torch.autograd.Variable._execution_engine.queue_callback(callback)


@contextlib.contextmanager
def before_waiting_for_gradients(losses: Any, callback: Callable[[], None]) -> Iterator[bool]:
    """Wrap a backward pass in this to run `callback` just before the wait for the gradients.

    DDP and FSDP wait in autograd callbacks at the end of the pass, and `callback` is queued ahead
    of those. Yields False if it cannot be queued.
    """
    root = getattr(losses[0], "grad_fn", None) if losses else None
    if root is None or is_in_backward() or is_backward_compiled():
        yield False
        return
    with apart_from_the_users_hooks():
        hook = root.register_prehook(lambda _: call_after_backward(callback))
    with hook:
        yield True


@contextlib.contextmanager
def around_each_gradient(
    loss: Any, before: Callable[[], None], after: Callable[[], None]
) -> Iterator[None]:
    """Calls `before` and `after` around DDP's hook for each parameter's gradient.

    DDP's hook was registered earlier than ours, so it runs between the two.
    """
    with contextlib.ExitStack() as hooks:
        with apart_from_the_users_hooks():
            for leaf in _leaves_of_graph(loss):
                node = torch.autograd.graph.get_gradient_edge(leaf).node
                hooks.enter_context(leaf.register_post_accumulate_grad_hook(lambda _: before()))
                hooks.enter_context(node.register_hook(lambda *_: after()))
        yield


def before_each_gradient(model: Any, callback: Callable[[], None]) -> None:
    """Calls `callback` before each gradient of a DDP wrapper is accumulated.

    The hooks are on the autograd nodes that the wrapper holds, so they are freed with it.
    """
    with apart_from_the_users_hooks():
        for each in model.parameters():
            if each.requires_grad:
                node = torch.autograd.graph.get_gradient_edge(each).node
                node.register_prehook(lambda _: callback())


@contextlib.contextmanager
def apart_from_the_users_hooks() -> Iterator[None]:
    """Gives our hooks ids from a separate range, or the user's hook ids would differ by rank."""
    global _next_own_hook
    users, RemovableHandle.next_id = RemovableHandle.next_id, _next_own_hook
    try:
        yield
    finally:
        _next_own_hook, RemovableHandle.next_id = RemovableHandle.next_id, users


def is_backward_compiled() -> bool:
    return f"{_DYNAMO}.compiled_autograd" in sys.modules and _is_backward_compiled()


@uses(f"{_DYNAMO}.compiled_autograd.compiled_autograd_enabled", _UNTIMED, lambda: True)
def _is_backward_compiled() -> bool:
    return bool(sys.modules[f"{_DYNAMO}.compiled_autograd"].compiled_autograd_enabled)


def _remove_top_mode(mode: Any) -> bool:
    if is_on := torch.overrides.has_torch_function((mode,)):
        mode.__exit__(None, None, None)
    return bool(is_on)


@uses(
    "torch.overrides.{_pop_mode,_push_mode} torch._C._len_torch_function_stack",
    "In a rehearsal and under `--auto`, a function mode that a cell leaves on is turned off.",
    _remove_top_mode,
)
def remove_function_mode(mode: Any) -> bool:
    """Removes the mode from anywhere in this thread's stack. Returns whether it was there."""
    overrides: Any = torch.overrides
    pop, push = overrides._pop_mode, overrides._push_mode
    stack = [pop() for _ in range(torch._C._len_torch_function_stack())]
    for each in reversed(stack):
        if each is not mode:
            push(each)
    return any(each is mode for each in stack)


@uses("torch._disable_dynamo", "A pool starts more slowly.", torch.compiler.disable)
def uncompiled(function: Any) -> Any:
    """Like `torch.compiler.disable`, but without importing the compiler at once."""
    return torch._disable_dynamo(function)


@uses(f"{_DYNAMO}.eval_frame.skip_code torch._C._dynamo.eval_frame.set_eval_frame", _NO_NOISE_AUDIT)
def hide_from_compiler(code: Any) -> Any:
    """Tells dynamo to skip this code.

    Dynamo compiles every function that runs below a compiled one, even a profile function. Returns
    the function that sets dynamo's callback and returns the previous one, or None if torch lacks
    it.
    """
    importlib.import_module(f"{_DYNAMO}.eval_frame").skip_code(code)
    return torch._C._dynamo.eval_frame.set_eval_frame


@uses(
    f"{_DYNAMO}.trace_rules.get_torch_obj_rule_map",
    "Under `--auto`, compiling a model with BatchNorm or `cross_entropy` may fail.",
)
def fix_compilers_rules() -> None:
    """Makes dynamo look up torch's functions now, before they are patched.

    Dynamo looks them up by name, only once, and would put a patch that it found into its graphs.
    """
    importlib.import_module(f"{_DYNAMO}.trace_rules").get_torch_obj_rule_map()


def is_compiled_call(code: Any) -> bool:
    """Whether this is the code that `torch.compile` puts around a function."""
    return bool(code.co_qualname.startswith("_TorchDynamoContext.__call__."))


def may_have_compiled_graphs() -> bool:
    return "torch._inductor.cudagraph_trees" in sys.modules


WAITING_PARTS = (
    *("distributed", "nn/parallel", "autograd", "futures", "_ops.py"),
    *("cuda", "accelerator", "_inductor"),
)
"""A thread that sleeps in one of these parts of torch is waiting for other ranks."""


@uses("torch._C._nn._parse_to", "In a rehearsal, move a model with `.to(device)`.")
def parser_of_moves() -> Any:
    """The function that a function mode sees in a call to `Module.to`, before any tensor moves."""
    return torch._C._nn._parse_to


def _leaves_of_graph(loss: Any) -> list[Any]:
    leaves, todo, seen = [], [loss.grad_fn], {loss.grad_fn, None}
    while todo and (node := todo.pop()) is not None:
        if hasattr(node, "variable"):
            leaves.append(node.variable)
        else:
            new = dict.fromkeys(each for each, _ in node.next_functions if each not in seen)
            seen.update(new)
            todo += new
    return leaves
