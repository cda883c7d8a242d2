"""A map's items and results in the kernel, and what is kept for `resume`."""

import functools
import gc
import random
import reprlib
import sys
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from types import CodeType, FunctionType, MethodType
from typing import Any, ClassVar, cast

from nb_ddp.base import text
from nb_ddp.compat import generators
from nb_ddp.errors import HangError, RankError, StateError
from nb_ddp.features.map import items
from nb_ddp.features.map.work_queue import WorkQueue
from nb_ddp.model.parts import RunPart
from nb_ddp.state import content_digests, reach


@dataclass(eq=False)
class Unfinished:
    """What a map that ended early has done."""

    function: object
    code: object
    name: str
    count: int
    digests: dict[int, bytes]
    """The hash of each finished item, by index."""
    results: dict[int, Any]
    seeds: list[int]


class Map:
    unfinished: ClassVar[list[Unfinished]] = []
    """The maps that ended early, latest first. Each stays until a resumed call completes it."""

    def __init__(
        self,
        function: Callable[[Any], Any],
        given: Iterable[Any],
        resume: bool,
        namespace: dict[str, Any],
    ) -> None:
        self._function = function
        self.name = getattr(function, "__name__", type(function).__name__)
        self.shared: list[Any] = []
        packer = items.ItemPacker(self.shared)
        self.items: list[bytes] = []
        for index, item in enumerate(given):
            try:
                self.items.append(packer.pack(item))
            except Exception as error:
                raise StateError(f"items[{index}] cannot travel: {text.error(error)}") from None
        self.done: dict[int, Any] = {}
        self.notices: list[str] = []
        self._resumed: Unfinished | None = None
        _, objects = reach((), namespace, also=[function, self.shared])
        self.generators = generators.among(objects.values())
        self.seeds = self._resume() if resume else [_seed()]
        """A seed for the global generators, then one for each generator that the function uses."""
        self.seeds += map(generators.draw_seed, self.generators[len(self.seeds) - 1 :])

    def _digests(self, indices: Iterable[int]) -> dict[int, bytes]:
        unpacked = ((it, items.unpack(self.items[it], self.shared)) for it in indices)
        return {index: _digest(item) for index, item in unpacked}

    def _resume(self) -> list[int]:
        """Reuses earlier results for equal items, even if they have moved. Returns the seeds."""
        if not Map.unfinished:
            raise StateError("there is nothing to resume: no map has ended early in this kernel.")
        identity, digests = _identity(self._function), self._digests(range(len(self.items)))
        for earlier in sorted(Map.unfinished, key=lambda each: not each.results):
            is_alike = (earlier.function, earlier.count) == (identity, len(self.items))
            if is_alike and (places := _places(earlier.digests, digests)) is not None:
                self._resumed = earlier
                self.done = {places[index]: it for index, it in earlier.results.items()}
                if self.done and earlier.code != _code(self._function):
                    self.notices.append(
                        f"`{self.name}` has been edited. The {len(self.done):,} finished results "
                        "are those of its earlier version."
                    )
                # A moved item must not get the random numbers of the one that had its index.
                shift = len(self.items) * any(old != new for old, new in places.items())
                return [seed + shift for seed in earlier.seeds]
        latest = Map.unfinished[0]
        is_same_function = latest.function == identity
        raise StateError(
            f"the map that ended early was of `{latest.name}` and {latest.count:,} items, and this "
            f"is of {'other items' if is_same_function else 'another function'}. "
            "Its results are still kept. To run this one, leave out `resume`."
        )

    def _keep(self, is_finished: bool) -> None:
        Map.unfinished[:] = [each for each in Map.unfinished if each is not self._resumed]
        if not is_finished:
            self._resumed = Unfinished(
                _identity(self._function),
                _code(self._function),
                self.name,
                len(self.items),
                self._digests(self.done),
                self.done,
                self.seeds,
            )
            Map.unfinished.insert(0, self._resumed)

    def _take(self, queue: WorkQueue) -> None:
        for index in queue.results.keys() - self.done.keys():
            try:
                self.done[index] = items.unpack(queue.results[index], self.shared)
            except Exception as error:
                self._keep(is_finished=False)
                raise StateError(
                    f"the result of items[{index}] cannot be rebuilt: {text.error(error)}"
                ) from None
            queue.results[index] = b""

    def values(self, parts: dict[str, RunPart]) -> list[Any]:
        self._take(cast(WorkQueue, parts["map"]))
        if lacking := [index for index in range(len(self.items)) if index not in self.done]:
            words = f"items[{lacking[0]}] has no result: its rank left the map without an error."
            raise self.explain(RankError(words), parts)
        self._keep(is_finished=True)
        return [self.done[index] for index in range(len(self.items))]

    def explain(self, error: BaseException, parts: dict[str, RunPart]) -> BaseException:
        """Keeps the finished results, and adds them and a note about them to the error."""
        if "results" in vars(error):
            return error
        self._take(queue := cast(WorkQueue, parts["map"]))
        self._keep(is_finished=False)
        rows = [str(error)]
        if taken := queue.assigned.get(getattr(error, "rank", -1)):
            first = reprlib.repr(items.unpack(self.items[taken[0]], self.shared))
            later = f", or one of the {len(taken) - 1} after it" * (len(taken) > 1)
            rows.append(f"That was in items[{taken[0]}]: {first}{later}")
        if isinstance(error, HangError):
            rows.append(
                "In a map each rank works alone, so the function cannot use collectives or DDP."
            )
        rows.append(
            f"{len(self.done):,} of {len(self.items):,} items are done, and "
            "`import sys; sys.last_value.results` has them by index. The same call with "
            "`resume=True` runs only the rest."
        )
        error.args, vars(error)["results"] = ("\n".join(rows),), dict(sorted(self.done.items()))
        return error


def _seed() -> int:
    torch = sys.modules.get("torch")
    return int(torch.randint(1 << 62, (), device="cpu")) if torch else random.getrandbits(62)


def _digest(value: Any) -> bytes:
    return content_digests({"": value})[""]


def _places(earlier: dict[int, bytes], now: dict[int, bytes]) -> dict[int, int] | None:
    """Maps each earlier item's index to its index now, or returns None if an item is missing."""
    places = {index: index for index, digest in earlier.items() if now[index] == digest}
    free = defaultdict(list)
    for index in sorted(now.keys() - places.keys()):
        free[now[index]].append(index)
    for index in earlier.keys() - places.keys():
        if not free[earlier[index]]:
            return None
        places[index] = free[earlier[index]].pop(0)
    return places


def _identity(function: Any) -> object:
    """Identifies a function by its name, which survives an edit, and by the values bound to it."""
    if isinstance(function, functools.partial):
        return _identity(function.func), _digest([function.args, function.keywords])
    if isinstance(function, MethodType):
        return _identity(function.__func__), _digest(function.__self__)
    if not isinstance(function, FunctionType):
        return getattr(function, "__qualname__", None) or _digest(function)
    held = gc.get_referents(*function.__closure__ or ())
    made_with = [_code(it) if isinstance(it, FunctionType) else _digest(it) for it in held]
    is_lambda = function.__name__ == "<lambda>"
    own = (_code(function), _digest(function.__defaults__)) if is_lambda else None
    return function.__module__, function.__qualname__, made_with, own


def _code(function: Any) -> object:
    """Returns the function's code for comparison, without its file name and line numbers."""
    code = function if isinstance(function, CodeType) else getattr(function, "__code__", None)
    if code is None:
        return None
    constants = [_code(it) if isinstance(it, CodeType) else repr(it) for it in code.co_consts]
    return code.co_code, code.co_names, constants
