"""A framework's trainer counts as one loop, which saves and resumes by the framework's means."""

import contextlib
import functools
import sys
from collections.abc import Callable, Iterator
from typing import Any

from nb_ddp.compat import patches
from nb_ddp.compat.patching import Patch, when_imported
from nb_ddp.features.checkpoint.frameworks import fastai, hugging_face, lightning
from nb_ddp.features.checkpoint.frameworks.trainers import Saved, Trainers
from nb_ddp.features.checkpoint.loops import Loops
from nb_ddp.features.checkpoint.passes import Passes
from nb_ddp.features.checkpoint.streams import Streams


@contextlib.contextmanager
def following(
    loops: Loops, passes: Passes, random: Streams, saved: Callable[[], Saved]
) -> Iterator[None]:
    def make(init: Any, made: Any, /, *args: Any, **kwargs: Any) -> None:
        loops.note_made(made)
        init(made, *args, **kwargs)

    def apply(patch: Patch, module: str, wrapper: Any) -> None:
        stack.enter_context(patch.within(sys.modules[module]).wrapped(wrapper))

    trainers = Trainers(loops, saved)
    wrappers: dict[Patch, Any] = dict.fromkeys(patches.MADE_BY_THE_CELL, make)
    wrappers |= hugging_face.Runs(trainers).wrappers()
    wrappers |= lightning.Runs(trainers, passes).wrappers()
    wrappers |= fastai.Learners(loops, random).wrappers()
    with contextlib.ExitStack() as stack:
        for patch, wrapper in wrappers.items():
            for module in patch.module.split("|"):
                later = functools.partial(apply, patch, module, wrapper)
                stack.enter_context(when_imported(module, later))
        yield
