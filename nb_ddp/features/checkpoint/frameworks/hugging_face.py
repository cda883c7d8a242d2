"""Hugging Face's Trainer. Its own checkpoint lacks the sums of its losses, and most callbacks."""

import functools
import pickle
from collections.abc import Callable
from pathlib import Path
from typing import Any
from unittest import mock

from nb_ddp.compat import patches
from nb_ddp.compat.adapters import transformers
from nb_ddp.compat.patching import Patch
from nb_ddp.features.checkpoint.frameworks.trainers import (
    Framework,
    Places,
    Trainers,
    keeping,
    with_a_state,
)


class Runs:
    def __init__(self, trainers: Trainers) -> None:
        self._trainers = trainers
        self._last_step = 0
        self._unlogged: Any = None
        self._sums: dict[str, float] = {}

    def wrappers(self) -> dict[Patch, Any]:
        return {patches.TRAINER_TRAIN: self._train, patches.TRAINER_STEP_END: self._end_step}

    def _train(self, train: Any, trainer: Any, *args: Any, **kwargs: Any) -> Any:
        def places() -> Places:
            return [pickle.dumps(transformers.loss_sums(trainer, self._unlogged))]

        callbacks = with_a_state(trainer.callback_handler.callbacks)
        save = functools.partial(_save, trainer)
        framework = Framework(trainer, save, trainer.model, callbacks, places)
        with self._trainers.running(framework) as saved:
            if saved is None:
                return train(trainer, *args, **kwargs)
            kwargs.pop("resume_from_checkpoint", None)
            self._sums = {k: v for it in saved.places for k, v in pickle.loads(it).items()}
            go_on = functools.partial(transformers.go_on_summing, trainer, self._sums)
            folder = next(saved.folder.glob("checkpoint-*"))
            with _kept_through_its_start(trainer, [go_on, keeping(callbacks.values())]):
                return train(trainer, str(folder), *args[1:], **kwargs)

    def _end_step(self, end: Any, trainer: Any, *args: Any, **kwargs: Any) -> Any:
        self._unlogged = args[0]
        transformers.go_on_summing(trainer, self._sums, self._unlogged)
        found = end(trainer, *args, **kwargs)
        # This is called again after an epoch's evaluation, which a resume would leave out.
        step, self._last_step = self._last_step, trainer.state.global_step
        is_due = step == self._last_step or trainer.state.epoch % 1
        if is_due and not trainer.control.should_training_stop:
            trainer.control.should_training_stop = self._trainers.tick()
        return found


def _kept_through_its_start(trainer: Any, due: list[Callable[[], None]]) -> Any:
    """Inside an epoch, that epoch's beginning is repeated too."""
    begin = trainer.callback_handler.on_epoch_begin

    def begin_epoch(*facts: Any) -> Any:
        while due and not trainer.state.epoch % 1:
            due.pop()()
        control = begin(*facts)
        while due:
            due.pop()()
        return control

    return mock.patch.object(trainer.callback_handler, "on_epoch_begin", begin_epoch)


def _save(trainer: Any, folder: Path) -> None:
    """Writes a checkpoint that `resume_from_checkpoint` takes, and leaves the user's own alone."""
    ((_, name),) = patches.TRAINER_SAVE.targets()
    settings: Any = {"output_dir": str(folder), "save_strategy": "no", "save_total_limit": None}
    with mock.patch.multiple(trainer.args, push_to_hub=False, save_only_model=False, **settings):
        getattr(trainer, name)(trainer.model_wrapped, None)
