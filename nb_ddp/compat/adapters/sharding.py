"""FSDP2, tensor parallelism and ZeRO. The kernel sees a sharded model as the plain one."""

import contextlib
import functools
import re
import weakref
from typing import Any

from nb_ddp.compat import patches, taken_apart
from nb_ddp.compat.adapters.base import Adapter, Hooks, RankInfo, State
from nb_ddp.compat.private import has_torch, uses

_MARKS = ("_is_fsdp_managed_module", "_distribute_module_applied")
_ATTRIBUTES = (*_MARKS, "_fsdp_use_orig_params", "__composable_api_")
_HOOK_HOMES = ("torch.distributed.fsdp", "torch.distributed.tensor")


def plain_class(cls: type) -> type:
    """The module's original class, which `fully_shard` replaces by a subclass with a mixin."""
    bases = cls.__bases__
    return bases[1] if len(bases) == 2 and bases[0].__name__ == "FSDPModule" else cls


def is_sharding_hook(value: Any) -> bool:
    is_hook = type(value).__name__ in ("function", "method", "_WrappedHook")
    return is_hook and str(getattr(value, "__module__", "")).startswith(_HOOK_HOMES)


def _unsharded(state: State) -> State:
    state = taken_apart.state_before(state)
    if state.keys().isdisjoint(_MARKS):
        return state
    return {
        key: value
        for key, value in state.items()
        if not (key.startswith(_ATTRIBUTES) or _gathers_first(value))
    }


def _gathers_first(value: Any) -> bool:
    """Whether `register_fsdp_forward_method` has made it, as Trainer does for `generate`."""
    code = getattr(value, "__code__", None) if type(value).__name__ == "method" else None
    return code is not None and "/distributed/fsdp/" in code.co_filename


def _describe(arguments: Any) -> str:
    return re.sub(r" at 0x\w+", "", repr(arguments))


class _FullyShard(Hooks):
    def __init__(self, fsdp: Any, place: RankInfo) -> None:
        self._place, self._is_wrapping = place, False
        self._options: weakref.WeakKeyDictionary[Any, str] = weakref.WeakKeyDictionary()
        patches.FULLY_SHARD.wrap(self._shard_once)
        patches.FIRST_FSDP.wrap(self._note_first_fsdp)

    def _shard_once(self, shard: Any, module: Any, **options: Any) -> Any:
        """Shards a model only once, since a cell that is run again finds it sharded already."""
        modules = module if isinstance(module, list) else [module]
        for each in modules:
            taken_apart.put_together(each)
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

    def _note_first_fsdp(
        self, init: Any, wrapper: Any, module: Any, *args: Any, **kwargs: Any
    ) -> None:
        if self._is_wrapping:  # its policy wraps the blocks
            init(wrapper, module, *args, **kwargs)
            return
        with taken_apart.noted(module) as root:
            try:
                self._is_wrapping = True
                init(wrapper, module, *args, **kwargs)
            finally:
                self._is_wrapping = False
        root.release = lambda: None
        for flat in {each._flat_param for each in type(wrapper).fsdp_modules(wrapper)} - {None}:
            for place, (name, layer, _) in enumerate(flat._param_infos):
                weight = taken_apart.state_before(vars(layer))["_parameters"].get(name)
                if form := taken_apart.earlier_form(weight):
                    form.find = functools.partial(_own_elements, flat, place)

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


def _own_elements(flat: Any, place: int) -> tuple[Any, int]:
    """`flat` has this rank's part of several parameters, one after the other."""
    own, found = getattr(flat, "_local_shard", flat.data), flat._shard_param_infos[place]
    if not found.in_shard:
        return own[:0], 0
    return own[found.offset_in_shard :][: found.numel_in_shard], found.intra_param_start_idx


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
