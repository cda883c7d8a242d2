"""Asks the ranks for self-contained copies: of one value during a cell, or of a cell's results."""

import time
from collections.abc import Callable, Collection

from nb_ddp.base import interrupts
from nb_ddp.base.buffers import BufferWriter
from nb_ddp.base.channel import Delivery
from nb_ddp.errors import StateError
from nb_ddp.model import names, protocol
from nb_ddp.model.delta import Standalone
from nb_ddp.model.lines import Lines
from nb_ddp.output.record import RunRecord
from nb_ddp.pool.exchange import Exchange
from nb_ddp.pool.pool import Pool
from nb_ddp.pool.shards import ShardRelay

_UNHURRIED = 3600.0


def aside(pool: Pool) -> Exchange:
    return Exchange(pool, RunRecord(lines=Lines("")), lambda: None, _UNHURRIED, is_aside=True)


def copy_from_rank_0(
    exchange: Exchange, request: protocol.Copy, relay: ShardRelay | None = None
) -> Delivery:
    """Returns rank 0's copy, a `Standalone`, together with the other ranks' shards of it."""
    exchange.request([0], request)
    relay = relay or ShardRelay(exchange)
    if (reply := relay.reply_of_rank_0()) is None:
        raise StateError(f"rank 0 {exchange.pool.deaths.get(0)}.")
    if isinstance(reply.message, protocol.Trouble):
        raise StateError(f"rank 0 failed to copy it: {reply.message.text}")
    copy: Standalone = reply.message.copy
    copy.files, out = len(reply.descriptors), BufferWriter(share=False)
    copy.pieces = {
        uid: [(box, out.put([data], len(data), lasting=False)) for box, data in pieces]
        for uid, pieces in relay.pieces(copy.sharded).items()
    }
    return Delivery(copy, reply.descriptors + out.descriptors)


def require_answers(exchange: Exchange) -> None:
    """Asks every rank for a reply, and kills any rank that does not answer in time."""
    exchange.request(ranks := exchange.pool.living, protocol.Inspect([], []))
    exchange.replies(ranks, time.monotonic() + exchange.kill_after)


def digests(exchange: Exchange) -> dict[int, dict[str, bytes]]:
    """Returns a hash of every variable, from each rank that answers."""
    exchange.request(ranks := exchange.pool.living, protocol.Inspect(None, []))
    replies = exchange.replies(ranks, has_results=True).items()
    return {
        r: it.message.digests for r, it in replies if isinstance(it.message, protocol.Inspected)
    }


def sort_out(
    digests: dict[int, dict[str, bytes]], ignored: Collection[str]
) -> tuple[list[str], dict[int, list[str]]]:
    """Returns the names that are equal on all ranks, and by rank those that differ from rank 0."""
    first = digests[0]
    differing = {
        rank: [name for name, it in own.items() if it != first.get(name) and name not in ignored]
        for rank, own in digests.items()
    }
    same = (n for n in first if all(each.get(n) == first[n] for each in digests.values()))
    return [name for name in same if name not in ignored], differing


def copy_part(exchange: Exchange, rank: int, request: protocol.CopyPart) -> Delivery:
    """Returns that rank's copy of the requested variables, as a `Standalone`."""
    exchange.request([rank], request)
    if (reply := exchange.replies([rank], has_results=True).get(rank)) is None:
        raise StateError(f"it {exchange.pool.deaths.get(rank)}.")
    if isinstance(reply.message, protocol.Trouble):
        raise StateError(reply.message.text)
    return Delivery(reply.message.copy, reply.descriptors)


def peek(
    pool: Pool,
    expression: str,
    known: frozenset[str],
    is_over: Callable[[], bool],
    is_wanted: Callable[[], bool],
) -> Delivery | None:
    """Pauses the ranks, copies `expression` from rank 0, and lets them continue.

    Returns None if `is_wanted` becomes false before the ranks have paused. `is_over` says whether
    the ranks are already idle.
    """
    exchange = aside(pool)

    def look(wanted: Collection[int]) -> tuple[Delivery | None, bool]:
        try:
            if (ranks := _pause(exchange, wanted, is_over, is_wanted)) is None:
                return None, False
            if 0 not in pool.living:
                raise StateError(f"rank 0 {pool.deaths.get(0)}.")
            troubles = exchange.ask(ranks, protocol.LookAt(expression), protocol.Trouble)
            if 0 in troubles:
                raise StateError(f"on rank 0, {troubles[0].text}.")
            relay = ShardRelay(exchange, busy=set(pool.living) - set(ranks))
            request = protocol.Copy(frozenset({names.PEEKED}), known)
            return copy_from_rank_0(exchange, request, relay), relay.needs_busy_ranks
        finally:
            exchange.order(pool.living, protocol.Resume())

    # Other ranks may take fewer steps than rank 0, or none, so they pause only for their shards.
    copy, is_partial = look([0])
    if copy and is_partial:
        copy.close()
        copy, _ = look(pool.living)
    return copy


def _pause(
    exchange: Exchange,
    ranks: Collection[int],
    is_over: Callable[[], bool],
    is_wanted: Callable[[], bool],
) -> Collection[int] | None:
    """Returns the ranks that are paused or idle, or None if the peek is no longer wanted."""
    pool = exchange.pool
    if is_over():
        return pool.living
    offers = exchange.ask(ranks, protocol.Pause(None), protocol.Pausing)
    steps = {rank: each.steps for rank, each in offers.items() if each.steps is not None}
    waiting = set(steps)
    exchange.request(waiting, protocol.Pause(max(steps.values(), default=0)))
    while waiting or not steps:
        interrupts.check()
        if event := exchange.next_event():
            waiting.discard(event[0])
        elif is_over():
            return pool.living
        elif not is_wanted():
            return None
    return offers.keys()


def describe_wait(record: RunRecord) -> str:
    if stack := record.ranks[0].stack:
        return f"rank 0's next optimizer step. It is at {record.lines.innermost(stack)}"
    return "the run to end, since rank 0 is not training"
