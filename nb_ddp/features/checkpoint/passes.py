"""Follows each pass over a DataLoader, so that one can be repeated without its first batches."""

import contextlib
import itertools
import mmap
import multiprocessing
import os
import pickle
import signal
import threading
import weakref
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from torch.utils.data import DataLoader, IterableDataset, get_worker_info

from nb_ddp.base import raw
from nb_ddp.base.threads import in_background
from nb_ddp.compat import generators
from nb_ddp.compat.internals import loaders
from nb_ddp.features.checkpoint import kinds, streams
from nb_ddp.features.checkpoint.kinds import Description
from nb_ddp.features.checkpoint.streams import Streams
from nb_ddp.rank import events
from nb_ddp.rank.events import Order

_SLOT = 256 << 10
_NOTHING = object()


class WorkerStates:
    """Shared memory, where each worker notes its random state after each of its last batches."""

    def __init__(self, loader: Any, first: list[bytes]) -> None:
        self._slots, self.first = (loader.prefetch_factor or 2) + 3, first
        self._memory = mmap.mmap(-1, _SLOT * (1 + loader.num_workers * self._slots))
        self.counts = memoryview(self._memory)[: 8 * loader.num_workers].cast("q")

    def _place(self, worker: int, count: int) -> int:
        return _SLOT * (1 + worker * self._slots + count % self._slots)

    def note(self, worker: int, state: bytes) -> None:
        place = self._place(worker, self.counts[worker] + 1)
        entry = len(state).to_bytes(8) + state if len(state) < _SLOT - 8 else bytes(8)
        self._memory[place : place + len(entry)] = entry
        self.counts[worker] += 1

    def after(self, worker: int, count: int) -> bytes:
        if not count:
            return self.first[worker] if self.first else b""
        start = self._place(worker, count) + 8
        return self._memory[start : start + int.from_bytes(self._memory[start - 8 : start])]


@dataclass
class _Pass:
    loader: Any
    at_start: Any
    workers: WorkerStates | None
    at_first_index: Any = None
    earlier: list[int] = field(default_factory=list)
    """How many batches each worker had made in earlier passes."""
    skipped: int = 0
    stand_in: Any = _NOTHING
    stood_in: int = 0
    successor: Any = None


class Passes:
    def __init__(self, random: Streams) -> None:
        self._random = random
        self._passes: weakref.WeakKeyDictionary[Any, _Pass] = weakref.WeakKeyDictionary()
        self._forking: WorkerStates | None = None
        self._repeated: dict[str, Any] | None = None
        self._skips_loading = False
        self._in_worker: list[Any] | None = None

    def install(self, stack: contextlib.ExitStack, is_resumed: bool) -> None:
        def subscribe(event: events.Signal, handler: Any) -> events.Subscription:
            return stack.enter_context(event.subscribed(Order.CHECKPOINTS, handler))

        subscribe(events.PASS_START, self._begin)
        subscribe(events.NEXT_BATCH, self._next_batch).turn(is_resumed)
        self._at_first = [
            subscribe(events.NEXT_INDICES, self._first_indices),
            subscribe(events.FETCH, self._fetch),
            subscribe(events.FETCH_FROM_STREAM, self._fetch),
        ]
        self._turn(False)

    def _turn(self, is_on: bool) -> None:
        for each in self._at_first:
            each.turn(is_on)

    def _read(self, loader: Any) -> Any:
        """A sampler may count its epochs itself."""
        held = _held_by(loader)
        numbers = [{k: v for k, v in raw.attributes(it).items() if type(v) is int} for it in held]
        return self._random.read(generators.among(held)), numbers

    def _write(self, loader: Any, state: Any) -> None:
        held = _held_by(loader)
        self._random.write(state[0], generators.among(held))
        for each, numbers in zip(held, state[1], strict=False):
            raw.attributes(each).update(numbers)

    def _begin(self, start: Any, iterator: Any, loader: Any, *args: Any, **kwargs: Any) -> Any:
        is_second_call = any((*args, *kwargs.values()))
        is_repeatable = isinstance(loader, DataLoader)  # fastai passes a stand-in
        is_cells = threading.current_thread() is threading.main_thread()
        if is_repeatable and is_cells and not is_second_call:
            earlier = self._passes.get(iterator)
            workers = earlier.workers if earlier else None
            if not loaders.has_workers(iterator) and _has_forked_workers(loader):
                first = self._repeated["workers"] if self._repeated else []
                workers = self._forking = WorkerStates(loader, first)
            self._passes[iterator] = _Pass(weakref.ref(loader), self._read(loader), workers)
            if not loader.persistent_workers:  # which would be a cycle
                self._passes[iterator].loader = lambda: loader
            self._turn(True)
        return start(iterator, loader, *args, **kwargs)

    def _first_indices(self, call: Any, iterator: Any) -> Any:
        if (run := self._passes.get(iterator)) and run.at_first_index is None:
            if saved := self._repeated:
                self._write(run.loader(), saved["at_first_index"])
            run.at_first_index, self._forking = self._read(run.loader()), None
            run.earlier = list(run.workers.counts) if run.workers else []
            if saved and saved["skippable"]:
                loaders.skip(iterator, run_skipped := saved["skippable"])
                run.skipped = run_skipped
                events.BATCHES_SKIPPED.send(iterator, run.skipped)
            self._turn(any(each.at_first_index is None for each in self._passes.values()))
        return call(iterator)

    def _fetch(self, fetch: Any, fetcher: Any, indices: Any) -> Any:
        if (worker := get_worker_info()) is None or (states := self._forking) is None:
            return fetch(fetcher, indices)
        if self._in_worker is None:
            _outlive_a_general_sigterm()
            self._in_worker = generators.among(streams.near(fetcher.dataset))
            if state := states.after(worker.id, 0):
                self._random.write(pickle.loads(state), self._in_worker)
        try:
            return fetch(fetcher, indices)
        finally:
            states.note(worker.id, kinds.dumps(self._random.read(self._in_worker)))

    def describe(self, iterator: Any) -> Description | None:
        if not loaders.is_pass(iterator):
            return None
        if (run := self._passes.get(iterator)) is None:
            return kinds.KEPT
        if run.successor is not None:
            return self.describe(run.successor)
        if (loader := run.loader()) is None:
            return kinds.KEPT
        done, count = run.skipped + loaders.batches_given(iterator), loader.num_workers
        can_skip = not isinstance(loader.dataset, IterableDataset) and (run.workers or not count)
        skippable = (done - done % max(1, count)) * bool(can_skip)
        facts = {"at_start": run.at_start, "at_first_index": run.at_first_index, "done": done}
        facts |= {"skippable": skippable, "seed": loaders.seed_of_pass(iterator), "workers": []}
        if run.workers and can_skip:
            rounds = (skippable - run.skipped) // count
            facts["workers"] = [
                run.workers.after(n, it + rounds) for n, it in enumerate(run.earlier)
            ]
        inner = loaders.source_of(iterator)
        return Description("pass", kinds.dumps(facts), {"loader": loader, **inner})

    def repeat(self, loader: Any, stored: bytes, old: Any) -> Any:
        """Returns an iterator that is where the saved one was: `old`, if there is one."""
        saved, now = pickle.loads(stored), self._read(loader)
        try:
            self._repeated = saved if saved["at_first_index"] else None
            self._write(loader, saved["at_start"])
            new = loaders.fresh_pass(loader, saved["seed"])
            if saved["skippable"] and not loader.num_workers:
                self._first_indices(lambda _: None, new)
            for _ in itertools.islice(new, saved["done"] - saved["skippable"]):
                pass
        finally:
            self._repeated = None
            self._write(loader, now)
        if old is None:
            return new
        self._passes[old].successor = new
        loaders.end_workers(old)
        return old

    @contextlib.contextmanager
    def without_loading(self) -> Iterator[None]:
        """Each pass gives its first batch over and over, until `repeat` puts it right."""
        try:
            self._skips_loading = True
            yield
        finally:
            self._skips_loading = False

    def _next_batch(self, call: Any, iterator: Any) -> Any:
        run = self._passes.get(iterator)
        if run and run.successor is not None:
            return self._next_batch(call, run.successor)
        if not (run and self._skips_loading):
            return call(iterator)
        if run.stand_in is _NOTHING:
            run.stand_in = call(iterator)
            return run.stand_in
        run.stood_in += 1
        if not isinstance(run.loader().dataset, IterableDataset):
            with contextlib.suppress(TypeError):  # its sampler has no length
                if loaders.batches_given(iterator) + run.stood_in > len(iterator):
                    raise StopIteration
        return run.stand_in


def _held_by(loader: Any) -> list[Any]:
    found = [loader.generator, loader.sampler, loader.batch_sampler]
    found += [loader.dataset] * isinstance(loader.dataset, IterableDataset)
    for each in found:  # which grows, as frameworks wrap samplers in each other
        inner = (it for it in raw.attributes(each).values() if "Sampler" in type(it).__name__)
        found += [it for it in inner if not any(it is known for known in found)]
    held = [it for each in found for it in raw.attributes(each).values()]
    return [*found, *generators.among(held)]


def _has_forked_workers(loader: Any) -> bool:
    context = loader.multiprocessing_context or multiprocessing.get_context()
    return bool(loader.num_workers) and context.get_start_method() == "fork"


def _outlive_a_general_sigterm() -> None:
    """Slurm signals every process, and a worker's death would end the rank before it has saved."""

    def obey_the_rank() -> None:
        while signal.sigwaitinfo([signal.SIGTERM]).si_pid != os.getppid():
            pass
        os._exit(0)

    if hasattr(signal, "sigwaitinfo"):
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
        in_background(obey_the_rank)
