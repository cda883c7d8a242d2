"""Answers the kernel's requests to copy, compare or describe a rank's variables."""

import contextlib
import sys
from collections.abc import Callable

import torch.distributed as dist

from nb_ddp.base.buffers import BufferWriter
from nb_ddp.base.channel import Delivery
from nb_ddp.model import protocol
from nb_ddp.model.delta import Findings, Path
from nb_ddp.rank.notebook import helper, inspection
from nb_ddp.rank.training import weights
from nb_ddp.rank.training.replicas import Replicas
from nb_ddp.state import CannotTravel, RankState, pack_copy


class VariableRequests:
    def __init__(
        self,
        state: RankState,
        replicas: Replicas,
        reply: Callable[..., None],
        ask_ranks: Callable[[dict[int, Path]], list[Findings]],
    ) -> None:
        self._state, self._replicas = state, replicas
        self._reply, self._ask_ranks = reply, ask_ranks
        self._namespace, self._rank = vars(sys.modules["__main__"]), dist.get_rank()

    def handlers(self) -> dict[type, Callable[[Delivery], None]]:
        return {
            protocol.FindShards: self._find_shards,
            protocol.SendShards: self._send_shards,
            protocol.Receipt: self._acknowledge,
            protocol.Forget: lambda delivery: self._state.forget(delivery.message.uids),
            protocol.Inspect: self._inspect,
            protocol.Fetch: self._fetch,
            protocol.Rescue: self._rescue,
            protocol.Describe: self._describe,
            protocol.Copy: self._copy,
            protocol.CopyPart: self._copy_part,
            protocol.TakeParts: self._take_parts,
        }

    def _copy(self, delivery: Delivery) -> None:
        asked = delivery.message
        trained = helper.trained if asked.with_trained else []
        with contextlib.closing(BufferWriter(share=False)) as out:
            copy = self._state.copy(
                asked.names, asked.known, asked.assigned, out, self._ask_ranks, trained
            )
            self._reply(protocol.Copied(copy), out.descriptors)

    def _copy_part(self, delivery: Delivery) -> None:
        asked: protocol.CopyPart = delivery.message
        with contextlib.closing(BufferWriter(inline=asked.is_inline, share=False)) as out:
            part = self._state.copy_part(asked.names, asked.common, asked.by_name, out)
            self._reply(protocol.Copied(part), out.descriptors)

    def _take_parts(self, _: Delivery) -> None:
        self._state.take_parts(self._rank)
        self._reply(protocol.Inspected({}, {}))

    def _find_shards(self, delivery: Delivery) -> None:
        self._reply(protocol.FoundShards([self._state.shards.describe(delivery.message.paths)]))

    def _send_shards(self, delivery: Delivery) -> None:
        with contextlib.closing(BufferWriter(share=False)) as out:
            blobs = self._state.shards.write(delivery.message.uids, out)
            self._reply(protocol.Shards(blobs), out.descriptors)

    def _acknowledge(self, delivery: Delivery) -> None:
        self._state.acknowledge(delivery.message.refusals)

    def _inspect(self, delivery: Delivery) -> None:
        request: protocol.Inspect = delivery.message
        summaries = weights.summarize(request.models, self._namespace, self._replicas.is_wrapped)
        self._reply(protocol.Inspected(self._state.digests(request.compare), summaries))

    def _rescue(self, delivery: Delivery) -> None:
        self._replicas.drop_gradients()
        with contextlib.closing(BufferWriter(share=False)) as out:
            models = self._replicas.shared_with(0)
            try:
                delta, kept = self._state.survivor.pack(models, out, delivery.message.by_name)
            except CannotTravel as error:
                self._reply(protocol.Trouble(str(error)))
            else:
                self._reply(protocol.Rescued(delta, kept), out.descriptors)

    def _describe(self, delivery: Delivery) -> None:
        self._reply(inspection.describe(delivery.message, self._namespace))

    def _fetch(self, delivery: Delivery) -> None:
        request: protocol.Fetch = delivery.message
        if request.name not in self._namespace:
            self._reply(protocol.Fetched(None))
            return
        with contextlib.closing(BufferWriter(share=False)) as out:
            try:
                delta = pack_copy(request.name, self._namespace[request.name], out, request.by_name)
            except CannotTravel as error:
                self._reply(protocol.Trouble(str(error)))
            else:
                self._reply(protocol.Fetched(delta), out.descriptors)
