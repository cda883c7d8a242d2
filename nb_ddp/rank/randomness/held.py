"""Gives each rank its own augmentation from a generator that the kernel has sent to all.

The generator is seeded for each batch and then put back, so the ranks still agree on it.
"""

import contextlib
import os
from collections.abc import Callable, Iterable
from types import FunctionType
from typing import Any

from torch.utils.data import IterableDataset, get_worker_info

from nb_ddp.base.sources import is_users_file
from nb_ddp.compat import generators
from nb_ddp.model import names, randomness
from nb_ddp.rank import events
from nb_ddp.rank.events import Order
from nb_ddp.rank.randomness.peers import Peers

_LONGEST_PIPELINE = 64


class HeldGenerators:
    def __init__(
        self, sent: dict[int, generators.Sent], peers: Peers, is_split: Callable[[], bool]
    ) -> None:
        """The caller keeps `sent` up to date as generators arrive from the kernel."""
        self._sent, self._peers, self._is_split = sent, peers, is_split
        fetches = events.FETCH, events.FETCH_FROM_STREAM
        self._fetches = [each.subscribe(Order.RANDOMNESS, self._fetch) for each in fetches]
        os.register_at_fork(before=self.catch_up)

    def begin_cell(self) -> None:
        for each in self._fetches:
            each.turn(bool(self._sent))

    def catch_up(self) -> None:
        """A seed and a draw both change a generator. The cell's code tells which it was."""
        for each in self._sent.copy().values():
            if (state := generators.fingerprint(each.generator)) != each.state:
                each.state = state
                each.is_seeded |= any(map(randomness.seeds_a_generator, self._peers.code))

    def read(self) -> list[tuple[Any, ...]]:
        return [(it.generator, it.state, it.is_seeded, it.batches) for it in self._sent.values()]

    def write(self, states: list[tuple[Any, ...]]) -> None:
        own = {id(each.generator): each for each in self._sent.values()}
        for generator, *facts in states:
            if each := own.get(id(generator)):
                each.state, each.is_seeded, each.batches = facts

    def _fetch(self, call: Any, fetcher: Any, index: Any) -> Any:
        if not (self._sent and self._is_split()):
            return call(fetcher, index)
        if (worker := get_worker_info()) is None:
            self.catch_up()
        with contextlib.ExitStack() as states:
            for each in self._for_noise(fetcher):
                # In a worker, only `worker_init_fn` can have changed it.
                if not worker or generators.fingerprint(each.generator) == each.state:
                    each.batches += 1
                    states.callback(generators.saved(each.generator))
                    place = self._peers.number, each.batches, worker.id if worker else 0
                    generators.seed(each.generator, hash((each.state, *place)))
            return call(fetcher, index)

    def _for_noise(self, fetcher: Any) -> Iterable[generators.Sent]:
        unseeded = [each for each in self._sent.values() if not each.is_seeded]
        if not isinstance(fetcher.dataset, IterableDataset):
            return unseeded
        if not hasattr(fetcher, "nb_ddp_uses"):
            fetcher.nb_ddp_uses = _used_without_shuffling(fetcher.dataset)
        return [each for each in unseeded if id(each.generator) in fetcher.nb_ddp_uses]


def _used_without_shuffling(stream: Any) -> set[int]:
    """Returns the ids of the objects that the user's code in an iterable data set can reach.

    It returns none if that code shuffles, since each rank may then take its part of one order.
    """
    seen, todo = set(), [stream]
    while todo:
        if id(item := todo.pop()) in seen:
            continue
        seen.add(id(item))
        if type(item) in (list, tuple) and len(item) <= _LONGEST_PIPELINE:
            todo += item
        elif _is_users_function(item):
            used = names.usage(item.__code__)
            if not used.words.isdisjoint(randomness.SHUFFLES):
                return set()
            todo += map(item.__globals__.get, used.reads)
        else:
            held = (it for cls in type(item).__mro__ for it in vars(cls).values())
            if methods := list(filter(_is_users_function, held)):
                todo += [*methods, *getattr(item, "__dict__", {}).values()]
    return seen


def _is_users_function(value: Any) -> bool:
    return type(value) is FunctionType and is_users_file(value.__code__.co_filename)
