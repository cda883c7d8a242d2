"""Lightning's Trainer. Its own checkpoint lacks where its loaders are."""

import csv
import pickle
from collections.abc import Callable
from pathlib import Path
from typing import Any

from nb_ddp.base.sources import is_users_module
from nb_ddp.compat import patches
from nb_ddp.compat.patching import Patch
from nb_ddp.features.checkpoint.frameworks.trainers import (
    Framework,
    Places,
    Saved,
    Trainers,
    keeping,
    with_a_state,
)
from nb_ddp.features.checkpoint.passes import Passes


class Runs:
    def __init__(self, trainers: Trainers, passes: Passes) -> None:
        self._trainers, self._passes = trainers, passes
        self._fetcher: Any = None
        self._resumed: Saved | None = None
        self._put_back: Callable[[], None] = lambda: None

    def wrappers(self) -> dict[Patch, Any]:
        return {
            patches.LIGHTNING_FIT: self._fit,
            patches.LIGHTNING_STEP: self._begin_step,
            patches.LIGHTNING_STEP_END: self._end_step,
            patches.LIGHTNING_TABLE: self._open_table,
        }

    def _fit(self, fit: Any, trainer: Any, model: Any, *args: Any, **kwargs: Any) -> Any:
        def save(folder: Path) -> None:
            for logger in trainer.loggers:
                logger.save()
            trainer.save_checkpoint(folder / "last.ckpt")

        callbacks = with_a_state(trainer.callbacks)
        framework = Framework(trainer, save, model, callbacks, self._places)
        with self._trainers.running(framework) as self._resumed:
            if self._resumed:
                own = (it for it in model.modules() if is_users_module(type(it).__module__))
                self._put_back = keeping([*own, *callbacks.values()])
                kwargs["ckpt_path"] = self._resumed.folder / "last.ckpt"
            return fit(trainer, model, *args, **kwargs)

    def _open_table(self, make_room: Any, writer: Any) -> None:
        table = Path(writer.metrics_file_path)
        if (self._trainers.is_on_the_way_back or self._resumed) and table.is_file():
            with open(table, newline="") as file:
                writer.metrics_keys = next(csv.reader(file), [])
        else:
            make_room(writer)

    def _places(self) -> Places:
        """The batches that it has fetched ahead, and then each loader's pass."""
        found = map(self._passes.describe, _iterators_of(self._fetcher))
        places = [it.data if it and it.kind == "pass" else b"" for it in found]
        ahead = pickle.dumps(getattr(self._fetcher, "batches", []))
        return [ahead, *places] if places and all(places) else []

    def _begin_step(self, step: Any, loop: Any, fetcher: Any) -> Any:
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

    def _end_step(self, end: Any, loop: Any, *args: Any, **kwargs: Any) -> Any:
        found = end(loop, *args, **kwargs)
        # After an epoch's last batch, Lightning would go on with a loader that it has not reset.
        done, per_step = loop.batch_progress.current.ready, loop.trainer.accumulate_grad_batches
        is_last = loop.batch_progress.is_last_batch or done == loop.trainer.num_training_batches
        is_between_steps = done <= per_step if is_last else not done % per_step
        if is_between_steps and self._trainers.tick():
            loop.trainer.should_stop = True
        return found


def _iterators_of(fetcher: Any) -> list[Any]:
    return getattr(getattr(fetcher.combined_loader, "_iterator", None), "iterators", [])
