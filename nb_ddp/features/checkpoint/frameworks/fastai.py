"""fastai's own files hold neither its callbacks nor its place, so its loops count as the user's."""

import itertools
import pickle
from collections.abc import Iterator
from typing import Any

from nb_ddp.compat import patches
from nb_ddp.compat.adapters.fastai import run_epoch
from nb_ddp.compat.patching import Patch
from nb_ddp.features.checkpoint import kinds
from nb_ddp.features.checkpoint.loops import TRAINER, Loops
from nb_ddp.features.checkpoint.streams import Streams

_EPOCHS, _BATCHES = f"{TRAINER} epochs", f"{TRAINER} batches"


class Learners:
    def __init__(self, loops: Loops, random: Streams) -> None:
        self._loops, self._random = loops, random

    def wrappers(self) -> dict[Patch, Any]:
        return {patches.FASTAI_EPOCHS: self._run_epochs, patches.FASTAI_BATCHES: self._run_batches}

    def _run_epochs(self, plain: Any, learner: Any) -> None:
        """A search for the learning rate is short, and must be whole if it is repeated."""
        if any(type(each).__name__ == "LRFinder" for each in learner.cbs):
            plain(learner)
            return
        bars = (it.mbar for it in learner.cbs if "mbar" in vars(it))
        for each in bars if self._loops.replay else ():
            each.update(0)  # only that starts its clock
        with self._loops.enter(_EPOCHS):
            for epoch in self._loops.over(_count(learner.n_epoch, learner)):
                if self._loops.tick():
                    break
                run_epoch(learner, epoch)

    def _run_batches(self, plain: Any, learner: Any) -> None:
        if not (learner.training and self._loops.running[-1].key == _EPOCHS):
            plain(learner)
            return
        learner.n_iter, at_start, batches = len(learner.dl), dict[str, bytes](), None
        with self._loops.enter(_BATCHES):
            for done in self._loops.over(_count(None, at_start)):
                if self._loops.tick():
                    break
                if batches is None:
                    batches = self._batches_after(done, learner.dl, at_start)
                if (batch := next(batches, None)) is None:
                    break
                learner.one_batch(*batch)

    def _batches_after(self, done: int, loader: Any, at_start: dict[str, bytes]) -> Iterator[Any]:
        def own() -> list[Any]:
            """A distributed loader holds another. Each pass replaces their generators."""
            return [it.rng for it in (loader, getattr(loader, "dl", loader)) if hasattr(it, "rng")]

        def read() -> bytes:
            return kinds.dumps(self._random.read(own()))

        def write(state: bytes) -> None:
            self._random.write(pickle.loads(state), own())

        now, batches = read(), enumerate(loader)
        if done:
            write(at_start["random"])
            next(itertools.islice(batches, done, done), None)
            write(now)
        at_start.setdefault("random", now)
        return batches


def _count(end: int | None, _saved_too: object) -> Iterator[int]:
    """A checkpoint has a running generator's variables."""
    done = 0
    while done != end:
        yield done
        done += 1
