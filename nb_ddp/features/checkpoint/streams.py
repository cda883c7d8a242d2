"""The state of all that draws random numbers, at one moment."""

from typing import Any

from nb_ddp.base import raw
from nb_ddp.compat import generators, random_streams
from nb_ddp.rank.parts import Tools

_DEPTH, _WIDTH = 4, 64


class Streams:
    def __init__(self, tools: Tools) -> None:
        self._draws, self._counts = tools.draws, tools.counts

    def read(self, own: list[Any] | None = None) -> Any:
        """`own` has explicit generators."""
        streams: Any = self._draws.read() if self._draws else (random_streams.read(), {})
        return streams, dict(self._counts), [generators.read(each) for each in own or ()]

    def write(self, state: Any, own: list[Any] | None = None) -> None:
        streams, counts, states = state
        self._draws.write(streams) if self._draws else random_streams.write(streams[0])
        self._counts.clear()
        self._counts.update(counts)
        for each, saved in zip(own or (), states, strict=False):
            generators.write(each, saved)


def near(holder: Any) -> list[Any]:
    """The objects that it holds within a few steps, as a data set holds its transforms."""
    found, level = {id(holder): holder}, [holder]
    for _ in range(_DEPTH):
        held = (it for each in level for it in _held_by(each) if id(it) not in found)
        level = [*{id(it): it for it in held if type(it) not in (int, float, str, bool)}.values()]
        found |= {id(each): each for each in level}
    return [*found.values()]


def _held_by(value: Any) -> Any:
    if type(value) in (list, tuple):
        return value if len(value) <= _WIDTH else ()
    return raw.attributes(value).values()
