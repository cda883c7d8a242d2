"""Hugging Face's Trainer and its arguments: the kernel's are set up again for each mode."""

import functools
import importlib
import inspect
import sys
import weakref
from typing import Any

from nb_ddp.compat import patches
from nb_ddp.compat.accelerators import runtime
from nb_ddp.compat.adapters.base import (
    ONE_PROCESS,
    Adapter,
    Hooks,
    RankInfo,
    State,
    mode,
    note_batch,
    travellers,
    travellers_of,
    without,
)

_SPREAD = ("auto", "balanced", "balanced_low_0", "sequential")
_DECIDED = ("_n_gpu", "_setup_devices")
_GIVEN_SIZE = "_is_generation_batch_size_given"


def _undecided(state: State) -> State:
    """The state of `TrainingArguments` as it was before it looked for its devices."""
    of_pair = "steps_per_generation" if _GIVEN_SIZE in state else "generation_batch_size"
    derived = [of_pair] * bool(state.get("steps_per_generation"))
    return without(state, [*_DECIDED, *derived]) | {"distributed_state": None}


def _set_up(arguments: Any) -> None:
    """This resets accelerate's singletons in place, while other Accelerators may still use them."""
    module = importlib.import_module("accelerate.state")
    states = {it: it._shared_state for it in (module.PartialState, module.AcceleratorState)}
    try:
        for each in states:
            each._shared_state = {}
        for name in _DECIDED:
            vars(arguments).pop(name, None)
        _ = arguments.device
        each_step = arguments.per_device_train_batch_size * arguments.world_size
        if _GIVEN_SIZE in vars(arguments):  # as TRL's configs derive them
            arguments.steps_per_generation = max(1, arguments.generation_batch_size // each_step)
        elif steps := getattr(arguments, "steps_per_generation", None):
            arguments.generation_batch_size = each_step * steps
    finally:
        for each, state in states.items():
            each._shared_state = state or each._shared_state


class _Arguments(Hooks):
    def __init__(self, _module: Any, _place: RankInfo) -> None:
        self._was_alone: dict[int, bool] = {}

    def follow_mode(self) -> None:
        for each in travellers_of("TrainingArguments"):
            if id(each) not in self._was_alone:
                weakref.finalize(each, self._was_alone.pop, id(each), None).atexit = False
            if self._was_alone.get(id(each)) is not mode.is_alone:
                _set_up(each)
                self._was_alone[id(each)] = mode.is_alone


def _patch_trainer(_module: Any, place: RankInfo) -> None:
    @patches.TRAINER_RUNS.wrap
    def fit_to_mode(call: Any, trainer: Any, *args: Any, **kwargs: Any) -> Any:
        """With the group, a Trainer for one device gets the Accelerator of a torchrun job."""
        if (size := trainer.accelerator.num_processes) > 1:
            mode.leave()
        if not mode.is_alone and size < place.size:
            travellers.pop(id(trainer), None)
            _set_up(trainer.args)
            _require_whole_generations(trainer.args)
            if type(trainer.optimizer).__name__ == "AcceleratedOptimizer":
                trainer.optimizer = trainer.optimizer.optimizer
            if not trainer.state.global_step:  # as its constructor does
                samples = hasattr(trainer.args, "steps_per_generation")
                seed = trainer.args.seed + place.rank * samples
                importlib.import_module("transformers").set_seed(seed)
            if "unsloth" in sys.modules and trainer.args.ddp_find_unused_parameters is None:
                trainer.args.ddp_find_unused_parameters = False  # its checkpoints need that
            trainer.model_wrapped = trainer.model
            trainer.create_accelerator_and_postprocess()
            trainer.state.is_local_process_zero = trainer.is_local_process_zero()
            trainer.state.is_world_process_zero = trainer.is_world_process_zero()
        # A kernel that sees several GPUs has multiplied it for `nn.DataParallel`.
        trainer._train_batch_size = min(trainer._train_batch_size, trainer.args.train_batch_size)
        if call.__name__ == "train" and not trainer.args.accelerator_config.split_batches:
            sizes = trainer.args.train_batch_size, trainer.args.gradient_accumulation_steps
            note_batch(*sizes, trainer.args.world_size)
        return call(trainer, *args, **kwargs)


def _require_whole_generations(arguments: Any) -> None:
    each_step = arguments.per_device_train_batch_size * arguments.world_size
    if _GIVEN_SIZE in vars(arguments) and arguments.generation_batch_size % each_step:
        raise ValueError(
            f"`generation_batch_size` is {arguments.generation_batch_size}, which is no multiple "
            f"of the {each_step} samples that the ranks take together. Change it, or add `--auto`."
        )


def _refuses_several_gpus(cls: type) -> bool:
    code = getattr(inspect.unwrap(vars(cls).get("__init__", print)), "__code__", None)
    return cls.__module__.startswith("trl.") and code is not None and "n_gpu" in code.co_names


def _note_what_trl_is_given(_module: Any) -> None:
    @patches.TRAINER_ARGUMENTS.wrap
    def note_given_size(set_up: Any, arguments: Any) -> None:
        if getattr(arguments, "generation_batch_size", None):
            vars(arguments)[_GIVEN_SIZE] = True
        set_up(arguments)


def _let_trl_use_one_gpu(_module: Any) -> None:
    """Then a notebook for one GPU reaches its %%ddp cell, where TRL would have raised an error."""

    @patches.TRAINER_INIT.wrap
    def on_one_gpu(init: Any, trainer: Any, *args: Any, **kwargs: Any) -> None:
        settings = args[1] if args[1:] else kwargs.get("args")
        if settings and any(map(_refuses_several_gpus, type(trainer).__mro__)):
            settings._n_gpu = min(1, settings.n_gpu)
        init(trainer, *args, **kwargs)


def _unspread(state: State) -> State:
    """A rank has all of a model on its own GPU, wherever the kernel has put the parts."""
    places = state.get("hf_device_map")
    return without(state, ["hf_device_map"]) if places and names_only_gpus(places) else state


def names_only_gpus(device_map: Any) -> bool:
    places = device_map.values() if isinstance(device_map, dict) else [device_map]
    return all(type(it) is int or it in _SPREAD or runtime.names_a_gpu(it) for it in places)


def _patch_loading(_module: Any, place: RankInfo) -> None:
    def on_own_device(load: Any) -> Any:
        @functools.wraps(load.__func__)
        def from_pretrained(cls: Any, *args: Any, **kwargs: Any) -> Any:
            # Under `--auto`, every GPU's name stands for the rank's own already.
            asked, is_shared = kwargs.get("device_map"), place.size > 1 and not mode.is_alone
            is_in_the_way = asked not in _SPREAD if place.is_cpu else is_shared
            if is_in_the_way and asked not in (None, {}) and names_only_gpus(asked):
                kwargs["device_map"] = {"": place.device}
            return load.__func__(cls, *args, **kwargs)

        return classmethod(from_pretrained)

    patches.PRETRAINED.replace(on_own_device)


_CLASSES = [("transformers", name) for name in ("Trainer", "TrainingArguments")]

ADAPTER = Adapter(
    hooks={
        "transformers.training_args": _Arguments,
        "transformers.trainer": _patch_trainer,
        "transformers.modeling_utils": _patch_loading,
    },
    in_kernel={"trl.trainer": _note_what_trl_is_given, "trl.trainer.utils": _let_trl_use_one_gpu},
    bound=dict.fromkeys(_CLASSES, ONE_PROCESS),
    for_one_device=_CLASSES,
    views={
        ("transformers", "TrainingArguments"): _undecided,
        ("transformers", "PreTrainedModel"): _unspread,
    },
)


_LOSS_SUMS = "_total_loss_scalar", "_globalstep_last_logged", "_initial_global_step"


def loss_sums(trainer: Any, unlogged: Any) -> dict[str, float]:
    """A resumed Trainer would report the means of only its own steps."""
    own = {name: it for name, it in vars(trainer).items() if name in _LOSS_SUMS}
    return own | {"unlogged": float(unlogged)}


def go_on_summing(trainer: Any, sums: dict[str, float], unlogged: Any = None) -> None:
    """Takes out of `sums` what it can. Before release 5, only a step's end shows `unlogged`."""
    vars(trainer).update({it: sums.pop(it) for it in _LOSS_SUMS if it in sums})
    if sums and (unlogged := vars(trainer).get("_tr_loss", unlogged)) is not None:
        unlogged += sums.pop("unlogged")
