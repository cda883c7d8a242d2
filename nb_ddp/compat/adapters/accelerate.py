"""accelerate assumes one run per process: it keeps singletons, and marks what it has prepared."""

import os
import sys
import weakref
from typing import Any

from nb_ddp.compat import patches
from nb_ddp.compat.accelerators import runtime
from nb_ddp.compat.adapters.base import (
    ONE_PROCESS,
    SOURCE,
    Adapter,
    Hooks,
    RankInfo,
    State,
    source_of,
    without,
)

_PREPARED = "_is_accelerate_prepared"
_USE_FSDP = "ACCELERATE_USE_FSDP"
_AUTOCAST = ("_original_forward", "forward")


def _unprepared(state: State) -> State:
    """Removes accelerate's mark. A marked model would skip DDP, and train alone on each rank."""
    if "_original_forward" in state:
        return without(state, (_PREPARED, *_AUTOCAST))
    return without(state, (_PREPARED,)) if _PREPARED in state else state


class _Hooks(Hooks):
    def __init__(self, accelerate: Any, place: RankInfo) -> None:
        self._singletons = accelerate.state
        self._patch_environment = accelerate.utils.patch_environment
        self._is_first_of_cell = True
        self._has_set_variable = False
        self._accelerators: weakref.WeakSet[Any] = weakref.WeakSet()
        self._makers: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()
        patches.ACCELERATOR_INIT.wrap(self._start_afresh)
        patches.PREPARE.wrap(self._prepare_all)
        patches.PREPARE_ONE.wrap(self._prepare)
        if place.is_cpu:
            patches.CPU_STATE.wrap(_on_cpu)
        elif place.device != runtime.device_name(place.local_rank):  # ranks share a GPU
            patches.SHARED_BARRIER.wrap(_meet_on_own_gpu)
            patches.SHARED_MODEL.wrap(self._without_device_ids)
        patches.P2P_CHECK.wrap(lambda _: True)

    def begin_cell(self) -> None:
        self._is_first_of_cell = True

    def end_cell(self, failed: bool) -> None:
        """With an FSDP plugin, accelerate sets a variable that would shard later cells' models."""
        if self._has_set_variable:
            self._has_set_variable = False
            os.environ.pop(_USE_FSDP, None)

    def repair(self) -> None:
        """The ranks may have stopped at different steps of gradient accumulation."""
        for accelerator in self._accelerators:
            accelerator.step = 0
        if shared := self._singletons.GradientState._shared_state:
            shared.update(sync_gradients=True, _dataloader_references_ref=[None])

    def _start_afresh(self, init: Any, accelerator: Any, *args: Any, **kwargs: Any) -> None:
        if self._is_first_of_cell:
            self._is_first_of_cell = False
            # Use a new dict, so that an Accelerator from an earlier cell keeps its precision.
            self._singletons.AcceleratorState._shared_state = {}
            self._singletons.GradientState._reset_state()
            self._singletons.GradientState()
            process = self._singletons.PartialState._shared_state
            if (kind := process.get("distributed_type")) == "FSDP":
                process["distributed_type"] = type(kind).MULTI_GPU
        was_set = _USE_FSDP in os.environ
        init(accelerator, *args, **kwargs)
        self._has_set_variable |= _USE_FSDP in os.environ and not was_set
        self._accelerators.add(accelerator)

    def _prepare_all(self, prepare: Any, accelerator: Any, *objects: Any, **kwargs: Any) -> Any:
        return prepare(accelerator, *(self._plain(obj, accelerator) for obj in objects), **kwargs)

    def _prepare(self, prepare: Any, accelerator: Any, *args: Any, **kwargs: Any) -> Any:
        if not args:  # the object was passed by keyword
            args = (kwargs.pop(prepare.__code__.co_varnames[1]),)
        plain = self._plain(args[0], accelerator)
        prepared = prepare(accelerator, plain, *args[1:], **kwargs)
        if prepared is not plain:
            vars(prepared)[SOURCE] = plain
            self._makers[prepared] = weakref.ref(accelerator)
        return prepared

    def _without_device_ids(self, prepare: Any, *args: Any, **kwargs: Any) -> Any:
        with self._patch_environment(accelerate_bypass_device_map="true"):
            return prepare(*args, **kwargs)

    def _plain(self, obj: Any, accelerator: Any) -> Any:
        """Running `model = accelerator.prepare(model)` again undoes the last Accelerator's work."""
        plain = source_of(obj)
        maker = self._makers.get(obj) if plain is not obj else None
        if maker and maker() is accelerator:
            return obj
        is_model = hasattr(type(plain), "named_modules")
        if is_model and "_is_fsdp_managed_module" not in vars(plain):
            state = vars(plain)
            for name in state.keys() - _unprepared(state).keys():
                del state[name]
        return plain


def _on_cpu(init: Any, state: Any, cpu: bool = False, **kwargs: Any) -> None:
    init(state, True, **kwargs)
    # Older releases of accelerate use this name, which `torch.load` refuses.
    if str(getattr(state, "device", "")) == "cpu:0":
        state.device = sys.modules["torch"].device("cpu")


def _meet_on_own_gpu(_: Any, state: Any) -> None:
    sys.modules["torch.distributed"].barrier(device_ids=[state.device.index])


_PREPARED_HERE = "it was prepared for the process that made it"

ADAPTER = Adapter(
    hooks={"accelerate": _Hooks},
    wrappers=[
        ("accelerate.optimizer", "AcceleratedOptimizer", "optimizer"),
        ("accelerate.scheduler", "AcceleratedScheduler", "scheduler"),
        ("accelerate.data_loader", "DataLoaderAdapter", SOURCE),
    ],
    bound={
        ("accelerate", name): why
        for why, names in (
            (ONE_PROCESS, ("Accelerator", "PartialState", "AcceleratorState", "GradientState")),
            (_PREPARED_HERE, ("AcceleratedOptimizer", "AcceleratedScheduler", "DataLoaderAdapter")),
        )
        for name in names
    },
    views={("torch", "Module"): _unprepared},
)
