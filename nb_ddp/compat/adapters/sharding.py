"""FSDP2, tensor parallelism and ZeRO. The kernel sees a sharded model as the plain one."""

import contextlib
import re
import weakref
from typing import Any

from nb_ddp.compat import patches
from nb_ddp.compat.adapters.base import Adapter, Hooks, RankInfo, State
from nb_ddp.compat.private import has_torch, uses

_MARKS = ("_is_fsdp_managed_module", "_distribute_module_applied")
_ATTRIBUTES = (*_MARKS, "_fsdp_use_orig_params", "__composable_api_")
FLATTENED = "_fsdp_flattened"
"""FSDP1 sets this attribute on its parameters, and nb_ddp sets it on their modules."""
_HOOK_HOMES = ("torch.distributed.fsdp", "torch.distributed.tensor")


def plain_class(cls: type) -> type:
    """The module's original class, which `fully_shard` replaces by a subclass with a mixin."""
    bases = cls.__bases__
    return bases[1] if len(bases) == 2 and bases[0].__name__ == "FSDPModule" else cls


def is_sharding_hook(value: Any) -> bool:
    is_hook = type(value).__name__ in ("function", "method", "_WrappedHook")
    return is_hook and str(getattr(value, "__module__", "")).startswith(_HOOK_HOMES)


def _unsharded(state: State) -> State:
    if state.keys().isdisjoint(_MARKS):
        return state
    return {key: value for key, value in state.items() if not key.startswith(_ATTRIBUTES)}


def _describe(arguments: Any) -> str:
    return re.sub(r" at 0x\w+", "", repr(arguments))


class _FullyShard(Hooks):
    def __init__(self, fsdp: Any, place: RankInfo) -> None:
        self._place = place
        self._options: weakref.WeakKeyDictionary[Any, str] = weakref.WeakKeyDictionary()
        patches.FULLY_SHARD.wrap(self._shard_once)
        patches.FIRST_FSDP.wrap(_keep_on_ranks)

    def _shard_once(self, shard: Any, module: Any, **options: Any) -> Any:
        """Shards a model only once, since a cell that is run again finds it sharded already."""
        modules = module if isinstance(module, list) else [module]
        described = _describe(sorted(options.items()))
        earlier = {self._options.get(each) for each in modules}
        if earlier == {described}:
            return module
        if earlier != {None}:
            raise ValueError(
                f"this {plain_class(type(modules[0])).__name__} is sharded already, with other "
                "options. Add `--fresh` to the cell: it then starts from the kernel's whole model."
            )
        if self._place.is_cpu and options.get("mesh") is None:
            from torch.distributed.device_mesh import init_device_mesh

            # A GPU build of torch picks the GPU, whatever the rank runs on.
            options["mesh"] = init_device_mesh("cpu", (self._place.size,))
        sharded = shard(module, **options)
        self._options.update(dict.fromkeys(modules, described))
        return sharded

    def end_cell(self, failed: bool) -> None:
        """Frees gathered parameters, which a module still holds after a forward pass alone."""
        modules = list(self._options)
        for module in modules if failed else ():
            _abandon_step(module)
        for module in modules:
            # torch 2.15 has more state to reset. By now, its reset has nothing to wait for.
            if failed and has_torch("2.15"):
                # This works only on a root module that has already run.
                with contextlib.suppress(RuntimeError, AttributeError):
                    module.reset_iter_state()
            module.reshard()

    def repair(self) -> None:
        self.end_cell(failed=True)


def _keep_on_ranks(init: Any, wrapper: Any, module: Any, *args: Any, **kwargs: Any) -> None:
    """FSDP1 takes a model apart, so give each module copies of its parameter and child dicts.

    The original dicts, and with them the kernel's model, then stay whole.
    """
    for each in module.modules():
        state = vars(each)
        state.update(
            {name: state[name].copy() for name in state.keys() & {"_parameters", "_modules"}}
        )
        state[FLATTENED] = True
    init(wrapper, module, *args, **kwargs)


_FSDP = "torch.distributed.fsdp._fully_shard"


@uses(
    "torch.distributed.fsdp.FSDPModule._get_fsdp_state "
    f"{_FSDP}._fsdp_state.FSDPState.{{_training_state,_modules_to_run_forward}} "
    f"{_FSDP}._fsdp_state.FSDPState.{{_state_ctx,_comm_ctx}} "
    f"{_FSDP}._fsdp_param_group.FSDPParamGroup._post_forward_indices",
    "After a stop or an error in a step, a sharded model may need `--fresh`.",
)
def _abandon_step(module: Any) -> None:
    """Forget a step that stopped half-way. torch's own reset would wait for its collectives."""
    state = module._get_fsdp_state()
    idle = type(state._training_state).IDLE
    state._training_state = idle
    state._modules_to_run_forward.clear()
    state._state_ctx.iter_forward_root = None
    state._state_ctx.post_backward_final_callback_queued = False
    shared = vars(state._comm_ctx)
    for name in shared.keys() & {"all_gather_state", "reduce_scatter_state"}:
        shared[name] = None
    for name in shared.keys() & {"post_forward_order", "reduce_scatter_states"}:
        shared[name].clear()
    groups = getattr(state, "_fsdp_param_groups", None) or [state._fsdp_param_group]
    for group in filter(None, groups):
        group._training_state = idle
        group._all_gather_result = group._partial_reduce_output = group._all_reduce_state = None
        group._post_forward_indices.clear()
        for parameter in group.fsdp_params:
            if "unsharded_accumulated_grad" in vars(parameter):
                parameter.unsharded_accumulated_grad = None
            if hasattr(parameter, "_unsharded_param"):
                parameter._unsharded_param.grad = None


def _patch_tensor_parallel(parallel: Any, place: RankInfo) -> None:
    applied: weakref.WeakKeyDictionary[Any, set[str]] = weakref.WeakKeyDictionary()

    @patches.PARALLELIZE.wrap
    def parallelize_once(parallelize: Any, module: Any, *args: Any, **kwargs: Any) -> Any:
        plan = _describe((args, sorted(kwargs.items())))
        if plan in applied.get(module, ()):
            return module
        result = parallelize(module, *args, **kwargs)
        applied.setdefault(module, set()).add(plan)
        return result


ADAPTER = Adapter(
    hooks={
        "torch.distributed.fsdp": _FullyShard,
        "torch.distributed.tensor.parallel": _patch_tensor_parallel,
    },
    bound={
        ("torch", name): "each rank holds a part of its state"
        for name in ("ZeroRedundancyOptimizer", "FullyShardedDataParallel")
    },
    views={("torch", "Module"): _unsharded},
)
