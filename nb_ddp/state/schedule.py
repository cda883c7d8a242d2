"""The order in which a delta's objects are built: as pickle would, but without recursion."""

from collections import defaultdict
from collections.abc import Callable, Iterator

Steps = Iterator[int | None]
"""The steps of building one object. They yield a part's number to build it first, ~number to wait
until that part exists, or None once the object itself exists.
"""
LATER = 0
"""Yielded as a step, this means: continue once the stalled containers have been filled."""


class Schedule:
    def __init__(self) -> None:
        self.waiting: dict[int, list[tuple[int, Steps]]] = defaultdict(list)
        """The suspended tasks, by the number of the object that they wait for."""
        self.stalled: set[int] = set()
        """Containers that wait for something which holds them, such as a tuple."""
        self.unfinished: dict[int, Steps | None] = {}
        """The stalled containers and their holders, innermost first, with their postponed steps."""
        self._stack: list[tuple[int, Steps]] = []

    def add(self, uid: int, steps: Steps) -> None:
        self._stack.append((uid, steps))

    def stall(self, uid: int) -> None:
        self.stalled.add(uid)
        self.unfinished[uid] = None

    def give_up(self, uid: int) -> None:
        self.stalled.discard(uid)
        self._stack += self.waiting.pop(uid, ())

    def run(self, start: Callable[[int], None], fail: Callable[[int, Exception], None]) -> None:
        stack = self._stack
        while stack or self.unfinished:
            if self.unfinished and not (stack and self.stalled):
                self._resume()
                continue
            uid, steps = task = stack.pop()
            try:
                wish = next(steps, "done")
            except Exception as error:
                fail(uid, error)
                continue
            if wish == LATER:
                self.unfinished[uid] = steps
                self.stalled.discard(uid)
            elif isinstance(wish, int) and wish < 0:
                self.waiting[~wish].append(task)
            elif wish is None:
                stack.append(task)
                stack += self.waiting.pop(uid, ())
            elif isinstance(wish, int):
                stack.append(task)
                start(wish)

    def _resume(self) -> None:
        self._stack += [(uid, steps) for uid, steps in reversed(self.unfinished.items()) if steps]
        self.unfinished.clear()
        self.stalled.clear()
