"""What the trainers share that write a checkpoint of their own."""

import contextlib
import copy
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from nb_ddp.base import raw
from nb_ddp.base.sources import is_users_module
from nb_ddp.features.checkpoint.loops import TRAINER, Loops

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
    def __init__(self, loops: Loops, saved: Callable[[], Saved]) -> None:
        self._loops, self._saved = loops, saved

    @property
    def is_on_the_way_back(self) -> bool:
        return bool(self._loops.replay)

    @contextlib.contextmanager
    def running(self, framework: Framework) -> Iterator[Saved | None]:
        """Gives the trainer's own checkpoint, if it is to go on from one."""
        with self._loops.enter(TRAINER) as loop:
            is_resumed = loop is not None and loop.saved is not None
            if loop is not None:
                loop.framework = framework
                self._loops.tick()
            yield self._saved() if is_resumed else None

    def tick(self) -> bool:
        """Call it between two steps. Returns whether the training is to be cut short."""
        return bool(self._loops.running[-1].framework) and self._loops.tick()


def with_a_state(callbacks: list[Any]) -> dict[str, Any]:
    classes = ((type(it), it) for it in callbacks)
    own = [
        it
        for cls, it in classes
        if is_users_module(cls.__module__) or cls.__name__ == "EarlyStoppingCallback"
    ]
    return {f"callback {at}": each for at, each in enumerate(own)}


def keeping(holders: Iterable[Any]) -> Callable[[], None]:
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
