"""A framework's trainer counts as one loop, which saves and resumes by the framework's means."""

import contextlib
import copy
import csv
import functools
import pickle
import sys
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

from nb_ddp.base import raw
from nb_ddp.base.sources import is_users_module
from nb_ddp.compat import patches
from nb_ddp.compat.adapters import transformers
from nb_ddp.compat.patching import Patch, when_imported
from nb_ddp.features.checkpoint.learners import Learners
from nb_ddp.features.checkpoint.loops import TRAINER, Loops
from nb_ddp.features.checkpoint.passes import Passes
from nb_ddp.features.checkpoint.streams import Streams

Places = list[bytes]


class Framework(NamedTuple):
    trainer: Any
    save: Callable[[Path], object]
    model: Any
    callbacks: dict[str, Any]
    """Those whose state its own checkpoint lacks, by a name for each."""
    places: Callable[[], Places] = list
    """What else its own checkpoint lacks, such as where its loaders are."""


class Saved(NamedTuple):
    folder: Path
    places: Places
    restore_random: Callable[[], None]


class Trainers:
    def __init__(
        self, loops: Loops, passes: Passes, random: Streams, saved: Callable[[], Saved]
    ) -> None:
        self._learners = Learners(loops, random)
        self._loops, self._passes, self._saved = loops, passes, saved
        self._fetcher: Any = None
        self._last_step = 0
        self._unlogged: Any = None
        self._sums: dict[str, float] = {}
        self._resumed: Saved | None = None
        self._put_back: Callable[[], None] = lambda: None
        self._stack = contextlib.ExitStack()

    def __enter__(self) -> None:
        wrappers: list[tuple[Patch, Any]] = [
            *((each, self._make) for each in patches.MADE_BY_THE_CELL),
            (patches.TRAINER_TRAIN, self._train),
            (patches.TRAINER_STEP_END, self._end_step),
            (patches.LIGHTNING_FIT, self._fit),
            (patches.LIGHTNING_STEP, self._begin_lightnings_step),
            (patches.LIGHTNING_STEP_END, self._end_lightnings_step),
            (patches.LIGHTNING_TABLE, self._open_lightnings_table),
            (patches.FASTAI_EPOCHS, self._learners.run_epochs),
            (patches.FASTAI_BATCHES, self._learners.run_batches),
        ]
        for patch, wrapper in wrappers:
            for module in patch.module.split("|"):
                apply = functools.partial(self._patch, patch, module, wrapper)
                self._stack.enter_context(when_imported(module, apply))

    def __exit__(self, *_: object) -> None:
        self._stack.close()

    def _patch(self, patch: Patch, module: str, wrapper: Any) -> None:
        self._stack.enter_context(patch.within(sys.modules[module]).wrapped(wrapper))

    def _make(self, init: Any, made: Any, /, *args: Any, **kwargs: Any) -> None:
        self._loops.note_made(made)
        init(made, *args, **kwargs)

    def _run(self, framework: Framework, run: Callable[[Path | None], Any]) -> Any:
        with self._loops.enter(TRAINER) as loop:
            if loop is None:
                return run(None)
            loop.framework, is_resumed = framework, loop.saved is not None
            self._loops.tick()
            return run(self._saved().folder if is_resumed else None)

    def _train(self, train: Any, trainer: Any, *args: Any, **kwargs: Any) -> Any:
        def run(saved: Path | None) -> Any:
            if saved is None:
                return train(trainer, *args, **kwargs)
            kwargs.pop("resume_from_checkpoint", None)
            self._sums = {k: v for it in self._saved().places for k, v in pickle.loads(it).items()}
            go_on = functools.partial(transformers.go_on_summing, trainer, self._sums)
            with _kept_through_its_start(trainer, [go_on, _keeping(callbacks.values())]):
                return train(trainer, str(next(saved.glob("checkpoint-*"))), *args[1:], **kwargs)

        def places() -> Places:
            return [pickle.dumps(transformers.loss_sums(trainer, self._unlogged))]

        save = functools.partial(_save_transformers, trainer)
        callbacks = _with_a_state(trainer.callback_handler.callbacks)
        return self._run(Framework(trainer, save, trainer.model, callbacks, places), run)

    def _end_step(self, end: Any, trainer: Any, *args: Any, **kwargs: Any) -> Any:
        self._unlogged = args[0]
        transformers.go_on_summing(trainer, self._sums, self._unlogged)
        found = end(trainer, *args, **kwargs)
        # This is called again after an epoch's evaluation, which a resume would leave out.
        step, self._last_step = self._last_step, trainer.state.global_step
        is_due = step == self._last_step or trainer.state.epoch % 1
        if (
            is_due
            and self._loops.running[-1].framework
            and not trainer.control.should_training_stop
        ):
            trainer.control.should_training_stop = self._loops.tick()
        return found

    def _fit(self, fit: Any, trainer: Any, model: Any, *args: Any, **kwargs: Any) -> Any:
        def run(saved: Path | None) -> Any:
            self._resumed = self._saved() if saved else None
            if saved:
                own = (it for it in model.modules() if is_users_module(type(it).__module__))
                self._put_back = _keeping([*own, *callbacks.values()])
            more = {"ckpt_path": saved / "last.ckpt"} if saved else {}
            return fit(trainer, model, *args, **kwargs | more)

        def save(folder: Path) -> None:
            for logger in trainer.loggers:
                logger.save()
            trainer.save_checkpoint(folder / "last.ckpt")

        callbacks = _with_a_state(trainer.callbacks)
        return self._run(Framework(trainer, save, model, callbacks, self._lightnings_places), run)

    def _open_lightnings_table(self, make_room: Any, writer: Any) -> None:
        table = Path(writer.metrics_file_path)
        if (self._loops.replay or self._resumed) and table.is_file():
            with open(table, newline="") as file:
                writer.metrics_keys = next(csv.reader(file), [])
        else:
            make_room(writer)

    def _lightnings_places(self) -> Places:
        """The batches that it has fetched ahead, and then each loader's pass."""
        found = map(self._passes.describe, _iterators_of(self._fetcher))
        places = [it.data if it and it.kind == "pass" else b"" for it in found]
        ahead = pickle.dumps(getattr(self._fetcher, "batches", []))
        return [ahead, *places] if places and all(places) else []

    def _begin_lightnings_step(self, step: Any, loop: Any, fetcher: Any) -> Any:
        """Lightning itself would begin its loaders anew."""
        self._fetcher = fetcher
        saved, self._resumed = self._resumed, None
        if saved and loop.batch_progress.current.ready and saved.places:
            ahead, *places = saved.places
            running = fetcher.combined_loader.flattened, _iterators_of(fetcher), places
            for loader, iterator, place in zip(*running, strict=True):
                self._passes.repeat(loader, place, iterator)
            fetcher.batches = pickle.loads(ahead)
        if saved:
            saved.restore_random()
        if saved and loop.batch_progress.current.ready:
            self._put_back()
        return step(loop, fetcher)

    def _end_lightnings_step(self, end: Any, loop: Any, *args: Any, **kwargs: Any) -> Any:
        found = end(loop, *args, **kwargs)
        # After an epoch's last batch, Lightning would go on with a loader that it has not reset.
        done, per_step = loop.batch_progress.current.ready, loop.trainer.accumulate_grad_batches
        is_last = loop.batch_progress.is_last_batch or done == loop.trainer.num_training_batches
        is_between_steps = done <= per_step if is_last else not done % per_step
        if is_between_steps and self._loops.running[-1].framework and self._loops.tick():
            loop.trainer.should_stop = True
        return found


def _with_a_state(callbacks: list[Any]) -> dict[str, Any]:
    classes = ((type(it), it) for it in callbacks)
    own = [
        it
        for cls, it in classes
        if is_users_module(cls.__module__) or cls.__name__ == "EarlyStoppingCallback"
    ]
    return {f"callback {at}": each for at, each in enumerate(own)}


def _keeping(holders: Iterable[Any]) -> Callable[[], None]:
    """A resumed trainer begins again, and its hooks for that may empty lists and counters."""
    kept = [
        (own, name, copy.copy(value))
        for own in map(raw.attributes, holders)
        for name, value in own.items()
        if type(value) in (int, float, list, dict) and not name.startswith("_")
    ]

    def put_back() -> None:
        for own, name, value in kept:
            if type(value) is list and type(own.get(name)) is list:  # a variable may share it
                own[name][:] = value
            elif type(value) is dict and type(own.get(name)) is dict:
                own[name].update(value)
            else:
                own[name] = value

    return put_back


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


def _iterators_of(fetcher: Any) -> list[Any]:
    return getattr(getattr(fetcher.combined_loader, "_iterator", None), "iterators", [])


def _save_transformers(trainer: Any, folder: Path) -> None:
    """Writes a checkpoint that `resume_from_checkpoint` takes, and leaves the user's own alone."""
    ((_, name),) = patches.TRAINER_SAVE.targets()
    settings: Any = {"output_dir": str(folder), "save_strategy": "no", "save_total_limit": None}
    with mock.patch.multiple(trainer.args, push_to_hub=False, save_only_model=False, **settings):
        getattr(trainer, name)(trainer.model_wrapped, None)
