"""The kernel's part in state/sharding.py: it asks all ranks for shards, and collects them."""

import contextlib
from collections.abc import Collection, Iterable

from nb_ddp.base.buffers import BufferReader
from nb_ddp.base.channel import Delivery
from nb_ddp.model import protocol
from nb_ddp.model.delta import Box, Findings, Pieces, Shard
from nb_ddp.pool.exchange import Exchange


class ShardRelay:
    def __init__(self, exchange: Exchange, busy: Collection[int] = ()) -> None:
        """The `busy` ranks are inside a cell, where they would not answer."""
        self._exchange, self._busy = exchange, busy
        self.needs_busy_ranks = False
        self._findings: dict[int, Findings] = {}

    def reply_of_rank_0(self) -> Delivery | None:
        """Returns rank 0's reply, after asking all ranks for their shards if rank 0 requests it."""
        exchange = self._exchange
        reply = exchange.replies([0], has_results=True).get(0)
        if reply is None or not isinstance(reply.message, protocol.FindShards):
            return reply
        self.needs_busy_ranks = bool(self._busy)
        free = [rank for rank in exchange.pool.living if rank not in self._busy]
        found = exchange.ask(free, reply.message, protocol.FoundShards)
        self._findings = {rank: each.findings[0] for rank, each in found.items()}
        if len(self._findings) < exchange.pool.layout.size:
            self._findings = {}  # otherwise the kernel's model would mix new and old shards
        exchange.request([0], protocol.FoundShards(list(self._findings.values())))
        return exchange.replies([0], has_results=True).get(0)

    def pieces(self, uids: list[int]) -> Pieces:
        """Returns all the shards of these objects, or nothing if any shard is missing."""
        pieces: Pieces = {
            uid: []
            for uid in uids
            if any(isinstance(found.get(uid), Shard) for found in self._findings.values())
        }
        wanted = {r: boxes for r, boxes in _assign(self._findings, pieces).items() if boxes}
        for rank, boxes in wanted.items():
            self._exchange.request([rank], protocol.SendShards(list(boxes)))
        replies, lost = self._exchange.replies(wanted, has_results=True), set()
        for rank, boxes in wanted.items():
            blobs = {}
            if reply := replies.get(rank):
                with contextlib.closing(reply):
                    reader = BufferReader(reply.descriptors, share=False)
                    blobs = (
                        reply.message.blobs if isinstance(reply.message, protocol.Shards) else {}
                    )
                for uid, blob in blobs.items():
                    pieces[uid].append((boxes[uid], reader.view(blob)))
            lost |= boxes.keys() - blobs.keys()
        return {} if lost else pieces


def _assign(findings: dict[int, Findings], keys: Iterable[int]) -> dict[int, dict[int, Box]]:
    """Chooses which slices to take from each rank. A replicated one comes from the lowest rank."""
    chosen: dict[int, dict[int, Box]] = {rank: {} for rank in findings}
    for key in keys:
        found = {
            r: shard for r in sorted(findings) if isinstance(shard := findings[r].get(key), Shard)
        }
        whole, taken = next(iter(found.values())).of, set()
        for rank, shard in found.items():
            if shard.of == whole and shard.box is not None and shard.box not in taken:
                taken.add(shard.box)
                chosen[rank][key] = shard.box
    return chosen
