"""Hugging Face's Trainer and its arguments: the kernel's are set up again for each mode."""

import weakref
from typing import Any

from nb_ddp.compat import patches
from nb_ddp.compat.adapters.base import (
    ONE_PROCESS,
    Adapter,
    Hooks,
    RankInfo,
    State,
    mode,
    travellers,
    travellers_of,
    without,
)

_DECIDED = ("_n_gpu", "_setup_devices")


def _undecided(state: State) -> State:
    """The state of `TrainingArguments` as it was before it looked for its devices."""
    return without(state, _DECIDED) | {"distributed_state": None}


class _Arguments(Hooks):
    is_first = True

    def __init__(self, _module: Any, _place: RankInfo) -> None:
        self._was_alone: dict[int, bool] = {}

    def follow_mode(self) -> None:
        for each in travellers_of("TrainingArguments"):
            if self._was_alone.get(id(each)) is not mode.is_alone:
                weakref.finalize(each, self._was_alone.pop, id(each), None).atexit = False
                for name in _DECIDED:
                    vars(each).pop(name, None)
                _ = each.device
                self._was_alone[id(each)] = mode.is_alone


def _join_the_group(call: Any, trainer: Any, *args: Any, **kwargs: Any) -> Any:
    """Gives the kernel's Trainer the Accelerator that it would have got under torchrun."""
    if not mode.is_alone and travellers.pop(id(trainer), None) is not None:
        if type(trainer.optimizer).__name__ == "AcceleratedOptimizer":
            trainer.optimizer = trainer.optimizer.optimizer
        trainer.model_wrapped = trainer.model
        trainer.create_accelerator_and_postprocess()
        trainer.state.is_local_process_zero = trainer.is_local_process_zero()
        trainer.state.is_world_process_zero = trainer.is_world_process_zero()
    return call(trainer, *args, **kwargs)


def _patch_trainer(_module: Any, _place: RankInfo) -> None:
    patches.TRAINER_RUNS.wrap(_join_the_group)


_CLASSES = [("transformers", name) for name in ("Trainer", "TrainingArguments")]

ADAPTER = Adapter(
    hooks={"transformers.training_args": _Arguments, "transformers.trainer": _patch_trainer},
    bound=dict.fromkeys(_CLASSES, ONE_PROCESS),
    for_one_device=_CLASSES,
    views={("transformers", "TrainingArguments"): _undecided},
)
