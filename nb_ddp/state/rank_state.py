"""A rank's side: applies the kernel's changes, and answers requests about its own variables."""

import functools
from collections.abc import Collection, Sequence
from typing import Any

from nb_ddp.base.buffers import BufferWriter
from nb_ddp.compat import generators
from nb_ddp.model.delta import Delta, Refusals, Results, Standalone, Wanted
from nb_ddp.model.names import PARTS, VALUE, may_travel
from nb_ddp.state import digest, parts, routes, sharding, standalone, unpacking
from nb_ddp.state.process_settings import Changes, ProcessSettings
from nb_ddp.state.rescue import Survivor
from nb_ddp.state.results import FirstRank


class RankState:
    def __init__(
        self,
        namespace: dict[str, Any],
        rank: int,
        gpu: str | None = None,
        remote_root: str | None = None,
    ) -> None:
        """`remote_root`: the working directory, if the kernel is on another machine."""
        self._namespace = namespace
        self._gpu = gpu
        self._first = FirstRank(namespace) if rank == 0 else None
        self._received = routes.Received()
        self.generators: dict[int, generators.Sent] = {}
        # A bound method would form a cycle, so the user's files would close in any order at exit.
        self._note_generators = functools.partial(_note_generators, self.generators)
        if self._first:
            self._first.on_arrival = self._note_generators
        self.settings = ProcessSettings(remote_root)
        self.shards = sharding.OwnShards(namespace)
        self.survivor = Survivor(namespace)

    def follow_settings(self, changes: Changes) -> None:
        self.settings.apply(changes, load=True)
        if self._first and changes:
            self.settings.agree(self.settings.changes())

    def receive(self, delta: Delta, descriptors: Sequence[int], is_last_try: bool) -> Refusals:
        """Applies a delta. If objects it mentions are missing, only reports which they are."""
        self.forget(set(delta.forgotten).difference(delta.needs))
        objects = {} if self._first else routes.follow(delta.edges, self._namespace, self._received)
        if not (self._first or is_last_try) and (lacking := routes.lacking(delta, objects)):
            return Refusals(lacking=lacking)
        receiver = unpacking.receiver_for(self._namespace, descriptors, share=True, gpu=self._gpu)
        if self._first:
            return self._first.receive(delta, receiver)
        receiver.blanks = routes.own_tables(delta.blanks, objects)
        unpacked = unpacking.unpack(delta, objects, receiver)
        arrived = {uid: objects[uid] for uid, it in unpacked.applied.items() if not it[0].portable}
        self._received.note(arrived, delta.forgotten)
        self._note_generators(arrived)
        self.survivor.note_kernels_objects()
        return unpacked.refusals

    def forget(self, uids: Collection[int]) -> None:
        """Drops these objects, which neither the kernel nor rank 0 has any more."""
        self._received.note({}, uids)
        for uid in self.generators.keys() & uids:
            del self.generators[uid]

    def results(
        self, wanted: Wanted, out: BufferWriter, ask: sharding.Ask, damaged: Collection[Any] = ()
    ) -> Results:
        """Returns rank 0's changes, except for variables that refer to a `damaged` object."""
        assert self._first
        results = self._first.results(wanted, out, ask, damaged)
        results.settings = self.settings.changes()
        self.settings.agree(results.settings)
        return results

    def copy(
        self,
        names: Collection[str] | None,
        known: Collection[str],
        assigned: Collection[str],
        out: BufferWriter,
        ask: sharding.Ask,
        trained: Sequence[Any],
    ) -> Standalone:
        """Copies the named variables, or all that the kernel lacks if `names` is None.

        A model in `trained` is added if no variable refers to it.
        """
        assert self._first
        spares = {sharding.spare(index): model for index, model in enumerate(trained)}
        if names is not None:
            spares = {sharding.spare(index): trained[index] for index in self.unclaimed(trained)}
        names = self._first.ahead_of_kernel(assigned) if names is None else names
        present = [name for name in names if name in self._namespace and name != VALUE]
        return standalone.pack(self._namespace, present, out, ask, known, spares)

    def copy_part(
        self, names: list[str], common: list[str], by_name: Collection[str], out: BufferWriter
    ) -> Standalone:
        own, alike = ({name: self._namespace[name] for name in it} for it in (names, common))
        return parts.pack(own, alike, by_name, out)

    def take_parts(self, rank: int) -> None:
        versions = self._namespace[PARTS]
        self._namespace |= {name: own[rank] for name, own in versions.items() if rank in own}

    def unclaimed(self, models: Sequence[Any]) -> dict[int, str]:
        """Names the models that no variable can bring to the kernel. Call this after `results`."""
        assert self._first
        lost = self._first.unclaimed(models)
        return {index: type(it).__name__ for index, it in enumerate(models) if id(it) in lost}

    def acknowledge(self, refusals: Refusals) -> None:
        assert self._first
        self._first.acknowledge(refusals)

    def digests(self, names: Collection[str] | None) -> dict[str, bytes]:
        known = self._namespace
        names = [*filter(may_travel, known)] if names is None else names
        return digest.content_digests({name: known[name] for name in names if name in known})


def _note_generators(known: dict[int, generators.Sent], arrived: dict[int, Any]) -> None:
    known.update(generators.sent_among(arrived))
