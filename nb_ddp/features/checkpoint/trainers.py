"""A framework's trainer counts as one loop, which saves and resumes by the framework's means."""

import contextlib
import functools
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

from nb_ddp.compat import patches
from nb_ddp.compat.patching import when_imported
from nb_ddp.features.checkpoint.loops import TRAINER, Loops


class Framework(NamedTuple):
    save: Callable[[Path], object]
    model: Any


class Trainers:
    def __init__(self, loops: Loops, saved_in: Callable[[], Path]) -> None:
        self._loops, self._saved_in = loops, saved_in
        self._stack = contextlib.ExitStack()

    def __enter__(self) -> None:
        for module in patches.TRAINER_TRAIN.module, *patches.LIGHTNING_FIT.module.split("|"):
            self._stack.enter_context(when_imported(module, functools.partial(self._patch, module)))

    def __exit__(self, *_: object) -> None:
        self._stack.close()

    def _patch(self, module: str) -> None:
        wrappers: list[Any] = [
            (patches.LIGHTNING_FIT, self._fit),
            (patches.LIGHTNING_STEP_END, self._end_lightnings_step),
        ]
        if module == patches.TRAINER_TRAIN.module:
            wrappers = [
                (patches.TRAINER_TRAIN, self._train),
                (patches.TRAINER_STEP_END, self._end_step),
            ]
        for patch, wrapper in wrappers:
            self._stack.enter_context(patch.within(sys.modules[module]).wrapped(wrapper))

    def _run(self, framework: Framework, run: Callable[[Path | None], Any]) -> Any:
        with self._loops.enter(TRAINER) as loop:
            if loop is None:
                return run(None)
            loop.framework, is_resumed = framework, loop.saved is not None
            self._loops.tick()
            return run(self._saved_in() if is_resumed else None)

    def _train(self, train: Any, trainer: Any, *args: Any, **kwargs: Any) -> Any:
        def run(saved: Path | None) -> Any:
            if saved is None:
                return train(trainer, *args, **kwargs)
            kwargs.pop("resume_from_checkpoint", None)
            return train(trainer, str(next(saved.glob("checkpoint-*"))), *args[1:], **kwargs)

        save = functools.partial(_save_transformers, trainer)
        return self._run(Framework(save, trainer.model), run)

    def _end_step(self, end: Any, trainer: Any, *args: Any, **kwargs: Any) -> Any:
        found = end(trainer, *args, **kwargs)
        if self._loops.running[-1].framework and not trainer.control.should_training_stop:
            trainer.control.should_training_stop = self._loops.tick()
        return found

    def _fit(self, fit: Any, trainer: Any, model: Any, *args: Any, **kwargs: Any) -> Any:
        def run(saved: Path | None) -> Any:
            more = {"ckpt_path": saved / "last.ckpt"} if saved else {}
            return fit(trainer, model, *args, **kwargs | more)

        def save(folder: Path) -> None:
            trainer.save_checkpoint(folder / "last.ckpt")

        return self._run(Framework(save, model), run)

    def _end_lightnings_step(self, end: Any, loop: Any, *args: Any, **kwargs: Any) -> Any:
        found = end(loop, *args, **kwargs)
        if self._loops.running[-1].framework and self._loops.tick():
            loop.trainer.should_stop = True
        return found


def _save_transformers(trainer: Any, folder: Path) -> None:
    """Writes a checkpoint that `resume_from_checkpoint` takes, and leaves the user's own alone."""
    ((_, name),) = patches.TRAINER_SAVE.targets()
    settings: Any = {"output_dir": str(folder), "save_strategy": "no", "save_total_limit": None}
    with mock.patch.multiple(trainer.args, push_to_hub=False, save_only_model=False, **settings):
        getattr(trainer, name)(trainer.model_wrapped, None)
