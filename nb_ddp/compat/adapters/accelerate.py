"""accelerate assumes one run per process: it keeps singletons, and marks what it has prepared."""

import os
import sys
import types
import weakref
from collections.abc import Iterator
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
    mode,
    note_batch,
    source_of,
    travellers,
    travellers_of,
    without,
)
from nb_ddp.compat.slices import is_sliced

_PREPARED = "_is_accelerate_prepared"
_OF_PLUGINS = frozenset({"ACCELERATE_USE_FSDP", "ACCELERATE_USE_DEEPSPEED"})
_SINGLETONS = ("PartialState", "AcceleratorState", "GradientState")
_FOR_ONE_DEVICE = (
    "This Accelerator was made for one device, and has a model that is in no variable, list, "
    "dict or object of your own that the cell reads, so each rank would train a copy of its own. "
    "Add `--auto`, or make it and call `prepare` in a %%ddp cell that has no `--auto`."
)
_WIDEST = 64
_AUTOCAST = ("_original_forward", "forward")


def _unprepared(state: State) -> State:
    """Removes accelerate's mark. A marked model would skip DDP, and train alone on each rank."""
    if "_original_forward" in state:
        return without(state, (_PREPARED, *_AUTOCAST))
    return without(state, (_PREPARED,)) if _PREPARED in state else state


def _for_any_gpu(state: State) -> State:
    """The hook of a `device_map` sends a layer's inputs to whichever GPU is current."""
    place = state.get("execution_device")
    if not (type(place) is int or runtime.names_a_gpu(place)):
        return state
    return state | {"execution_device": runtime.DEVICE_TYPE, "input_device": None}


def _prepare_models_again() -> None:
    """A model travels without its autocast wrapper, which its Accelerator counts on."""
    for accelerator in travellers_of("Accelerator"):
        for model in list(accelerator._models) if accelerator.native_amp else ():
            if "_original_forward" not in vars(model) and vars(accelerator.state):
                known = list(accelerator._models)
                accelerator.prepare_model(model, device_placement=False, evaluation_mode=True)
                accelerator._models[:] = known


def _places(holder: Any, depth: int = 2) -> Iterator[tuple[Any, Any]]:
    """The notebook's variables, and the entries of its own objects and small containers."""
    for key, value in list(holder.items() if type(holder) is dict else enumerate(holder)):
        yield holder, key
        is_users = type(value).__module__ == "__main__" or type(value) is types.SimpleNamespace
        if is_users and not hasattr(type(value), "named_modules"):
            value = getattr(value, "__dict__", None)
        if depth and type(value) in (dict, list) and len(value) <= _WIDEST:
            yield from _places(value, depth - 1)


class _Hooks(Hooks):
    def __init__(self, accelerate: Any, place: RankInfo) -> None:
        self._singletons = accelerate.state
        self._patch_environment = accelerate.utils.patch_environment
        self._is_first_of_cell = True
        self._set_variables: set[str] = set()
        self._accelerators: weakref.WeakSet[Any] = weakref.WeakSet()
        self._makers: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()
        self._renewed: weakref.WeakKeyDictionary[Any, dict[int, tuple[Any, Any]]]
        self._renewed = weakref.WeakKeyDictionary()
        """For an Accelerator of the kernel's: what it had prepared there, and has instead here."""
        self._is_alone, self._size = mode.is_alone, place.size
        self._of_other_mode: dict[str, State] = {name: {} for name in _SINGLETONS}
        patches.ACCELERATOR_USE.wrap(self._require_its_mode)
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

    def switch(self) -> None:
        if self._is_alone != mode.is_alone:
            self._is_alone = mode.is_alone
            for name, other in self._of_other_mode.items():
                cls = getattr(self._singletons, name)
                self._of_other_mode[name], cls._shared_state = cls._shared_state, other

    def follow_mode(self) -> None:
        if mode.is_alone or self._size == 1:
            for name in _SINGLETONS:
                for each in travellers_of(name):
                    if type(each).__name__ == name and vars(each):
                        type(each)._shared_state = vars(each)
            _prepare_models_again()
        else:
            waiting = travellers_of("Accelerator")
            places = (
                list(_places(vars(sys.modules["__main__"]))) if waiting or self._renewed else []
            )
            for each in waiting:
                self._join_the_group(each, {id(holder[key]) for holder, key in places})
            # A loader may get its variable only with a later cell.
            for renewed in self._renewed.values():
                for holder, key in places:
                    if id(holder[key]) in renewed:
                        holder[key] = renewed[id(holder[key])][1]

    def _join_the_group(self, accelerator: Any, reachable: set[int]) -> None:
        """Makes the kernel's Accelerator that of a torchrun job, and prepares its objects again."""
        held = [*accelerator._models, *accelerator._dataloaders]
        are_read = reachable >= {*map(id, (accelerator, *accelerator._models))}
        is_sharded = any(is_sliced(it) for each in accelerator._models for it in each.parameters())
        if is_sharded or not (are_read and vars(accelerator.state)):
            return
        states, precision = self._singletons, accelerator.mixed_precision
        states.AcceleratorState._shared_state = {}
        states.GradientState._shared_state = vars(accelerator.gradient_state)
        dynamo = accelerator.state.dynamo_plugin
        accelerator.state = states.AcceleratorState(
            precision, False, dynamo, _from_accelerator=True
        )
        for each in accelerator._optimizers:
            each.accelerator_state = accelerator.state
        for each in accelerator, *accelerator._optimizers, *accelerator._schedulers, *held:
            travellers.pop(id(each), None)
        accelerator._models, accelerator._dataloaders = [], []
        self._accelerators.add(accelerator)
        self._renewed[accelerator] = {
            id(it): (it, accelerator.prepare(getattr(it, "base_dataloader", it))) for it in held
        }
        # The first loader is the one that trains, as a rule.
        first = next((it for it in held if hasattr(it, "base_dataloader")), None)
        if first is not None and first.total_batch_size and not accelerator.split_batches:
            note_batch(first.total_batch_size, accelerator.gradient_accumulation_steps, self._size)

    def _require_its_mode(self, call: Any, accelerator: Any, *args: Any, **kwargs: Any) -> Any:
        is_for_one = accelerator.num_processes < self._size
        if is_for_one and not mode.is_alone:
            raise RuntimeError(_FOR_ONE_DEVICE)
        return call(accelerator, *args, **kwargs)

    def end_cell(self, failed: bool) -> None:
        """With a plugin, accelerate sets a variable that would shard later cells' models."""
        while self._set_variables:
            os.environ.pop(self._set_variables.pop(), None)

    def repair(self) -> None:
        """The ranks may have stopped at different steps of gradient accumulation."""
        for accelerator in self._accelerators:
            accelerator.step = 0
        if shared := self._singletons.GradientState._shared_state:
            shared.update(sync_gradients=True, _dataloader_references_ref=[None])

    def _start_afresh(self, init: Any, accelerator: Any, *args: Any, **kwargs: Any) -> None:
        if self._is_first_of_cell and not mode.is_alone:
            self._is_first_of_cell = False
            # Use a new dict, so that an Accelerator from an earlier cell keeps its precision.
            self._singletons.AcceleratorState._shared_state = {}
            self._singletons.GradientState._reset_state()
            self._singletons.GradientState()
            process = self._singletons.PartialState._shared_state
            if (kind := process.get("distributed_type")) in ("FSDP", "DEEPSPEED"):
                process["distributed_type"] = type(kind).MULTI_GPU
        unset = _OF_PLUGINS.difference(os.environ)
        try:
            init(accelerator, *args, **kwargs)
        finally:
            self._set_variables.update(filter(os.getenv, unset))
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
    if state.num_processes > 1:
        sys.modules["torch.distributed"].barrier(device_ids=[state.device.index])


_WRAPPERS = ("AcceleratedOptimizer", "AcceleratedScheduler", "DataLoaderAdapter")
_CLASSES = [("accelerate", name) for name in ("Accelerator", *_SINGLETONS, *_WRAPPERS)]

ADAPTER = Adapter(
    hooks={"accelerate": _Hooks},
    wrappers=[
        ("accelerate.optimizer", "AcceleratedOptimizer", "optimizer"),
        ("accelerate.scheduler", "AcceleratedScheduler", "scheduler"),
        ("accelerate.data_loader", "DataLoaderAdapter", SOURCE),
    ],
    bound=dict.fromkeys(_CLASSES, ONE_PROCESS),
    for_one_device=_CLASSES,
    after_results=_prepare_models_again,
    views={("torch", "Module"): _unprepared, ("accelerate", "AlignDevicesHook"): _for_any_gpu},
)
