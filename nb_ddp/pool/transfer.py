"""Moves state between the kernel and one pool."""

import contextlib
from collections.abc import Collection
from dataclasses import replace
from typing import Any

from nb_ddp import protocol, system, text
from nb_ddp.channel import Delivery
from nb_ddp.errors import StateError
from nb_ddp.pool.crew import in_background
from nb_ddp.pool.exchange import Exchange
from nb_ddp.pool.record import RunRecord
from nb_ddp.pool.shards import ShardRelay
from nb_ddp.state import copies, packing, unpacking
from nb_ddp.state.ambient import Ambient
from nb_ddp.state.buffers import SHARED_FROM, BufferWriter
from nb_ddp.state.kinds.base import CannotTravel
from nb_ddp.state.outgoing import KernelState, Outgoing
from nb_ddp.state.parcel import Parcel, Refusals
from nb_ddp.state.results import Results, Wanted

_SHOW_PROGRESS_FROM = 64 << 20


class Transfer:
    def __init__(
        self, exchange: Exchange, record: RunRecord, state: KernelState, ambient: Ambient
    ) -> None:
        self._exchange = exchange
        self._record = record
        self._state = state
        self._ambient = ambient

    def write(self, plan: Outgoing, out: BufferWriter) -> Parcel:
        """The slow part of going out. An interrupt here leaves everything as it was."""
        size, ranks = plan.packing.size, self._exchange.pool.layout.size
        if size >= _SHOW_PROGRESS_FROM:
            self._require_memory(plan)
            self._record.activity = f"sending {text.size(size)}"
        try:
            return self._state.parcel(plan, out, with_routes=ranks > 1)
        except OSError as error:
            raise StateError(f"writing {text.size(size)} for the ranks failed: {error}") from None

    def _require_memory(self, plan: Outgoing) -> None:
        pool, size = self._exchange.pool, plan.packing.size
        # Every rank makes its own copy of a small buffer, and of a change to one that it has.
        sizes = [packing.cost([node]) for node in plan.packing if node.base is None]
        private = size - sum(each for each in sizes if each >= SHARED_FROM)
        for need, (free, host) in (
            (size + pool.layout.local_size * private, pool.crew.free_memory()),
            (size, (system.free_memory(), "")),
        ):
            if need > free:
                raise StateError(
                    f"sending {text.listing(plan.names)} needs {text.size(need)} of memory, and "
                    f"{text.size(free)} is free{host and f' on host {host}'}. Load it inside the "
                    "cell, each rank its own part, or keep it in a file (`np.memmap`, a Hugging "
                    "Face data set on disk)."
                )

    def progress(self, written: int, total: int) -> None:
        self._record.progress = min(1, written / total)
        self._exchange.redraw_if_due()

    def deliver(self, plan: Outgoing, parcel: Parcel, out: BufferWriter) -> None:
        exchange, changes = self._exchange, self._ambient.changes()
        ranks = exchange.pool.living
        exchange.send(ranks, protocol.Prepare(parcel, changes), out.descriptors)
        out.close()
        self._record.progress = None
        replies = {rank: reply.message for rank, reply in exchange.replies(ranks).items()}
        lacking = {
            r: each.uids for r, each in replies.items() if isinstance(each, protocol.Lacking)
        }
        for rank, uids in lacking.items():
            with contextlib.closing(BufferWriter()) as extra:
                request = protocol.Prepare(self._state.parcel_for(uids, plan, extra), {}, True)
                exchange.send([rank], request, extra.descriptors)
        replies |= {rank: reply.message for rank, reply in exchange.replies(lacking).items()}
        self._record.activity = ""

        refusals, problems, reloaded = Refusals(), {}, set()
        for rank, reply in replies.items():
            if isinstance(reply, protocol.Trouble):
                problems[rank] = reply.text
                refusals.nodes |= {node.uid: reply.text for node in plan.packing}
                refusals.names |= dict.fromkeys(parcel.bindings, reply.text)
            elif isinstance(reply, protocol.Prepared):
                refusals.nodes |= reply.refusals.nodes
                refusals.names |= reply.refusals.names
                reloaded.update(reply.reloaded)
                if reply.refusals.nodes:
                    named = [f"`{name}`: {why}" for name, why in reply.refusals.names.items()]
                    problems[rank] = (named or list(reply.refusals.nodes.values()))[0]
        self._state.delivered(plan, refusals)
        if problems:
            raise StateError(
                f"{exchange.pool.layout.name_ranks(problems)} could not rebuild what the cell "
                "reads.\n"
                f"  {next(iter(problems.values()))}\nCreate it inside the cell, or make it "
                "importable from the kernel's `sys.path`.\nThe cell has not run."
            )
        self._ambient.agree(changes)
        if reloaded:
            self._record.notices.append(f"The ranks reloaded {text.listing(sorted(reloaded))}.")

    def request_results(self, wanted: Wanted, keeps_trained: bool = False) -> Results | None:
        """Rank 0's changes, applied. None if rank 0 could not send them."""
        exchange = self._exchange
        if 0 not in exchange.pool.living:
            return None
        self._record.activity = "bringing results back"
        if exchange.pool.layout.hosts:
            wanted = replace(wanted, free_memory=system.free_memory())
        exchange.send([0], protocol.Collect(wanted, keeps_trained))
        relay = ShardRelay(exchange)
        reply = relay.reply_of_rank_0()
        if reply is None:
            return None
        with contextlib.closing(reply):
            if not isinstance(reply.message, protocol.Collected):
                self._record.warnings.append(f"Nothing came back from rank 0: {reply.message.text}")
                return None
            results: Results = reply.message.results
            site = unpacking.site_for(self._state.namespace, reply.descriptors, share=False)
            site.pieces = relay.pieces(results.sharded)
            exchange.send([0], protocol.Receipt(self._state.take(results, site)))
            # Last, so that what the kernel imported above cannot leave a mark on random state.
            if wanted.only != frozenset():
                self._record.warnings += self._ambient.apply(reply.message.ambient, load=False)
            if results.parcel.size >= _SHOW_PROGRESS_FROM:  # freeing that much takes a while
                del site
                in_background(Delivery(None, reply.descriptors).close)
                reply.descriptors = []
        self._record.activity = ""
        return results

    def rescue(self, donor: int) -> list[str]:
        """Puts that rank's replicas into the kernel. Returns their names."""
        self._record.activity = f"rescuing the weights from rank {donor}"
        self._exchange.send([donor], protocol.Rescue(self._shared_names()))
        reply = self._exchange.replies([donor]).get(donor)
        self._record.activity = ""
        if reply is None:
            return []
        with contextlib.closing(reply):
            try:
                if isinstance(reply.message, protocol.Trouble):
                    raise CannotTravel(reply.message.text)
                if reply.message.parcel is None:
                    return []
                from nb_ddp.state import rescue  # it imports torch

                site = unpacking.site_for(self._state.namespace, reply.descriptors, share=False)
                return rescue.apply(reply.message.parcel, reply.message.kept, site)
            except Exception as error:  # the user's own classes take part
                self._record.warnings.append(f"Rank {donor}'s weights cannot be rescued: {error}")
                return []

    def _shared_names(self) -> frozenset[str]:
        namespace, held = self._state.namespace, self._state.held
        return frozenset(key for key in self._state.bound if key in namespace and key not in held)

    def fetch(self, name: str, ranks: Collection[int]) -> list[Any]:
        """A copy of each rank's variable."""
        self._exchange.send(ranks, protocol.Fetch(name, self._shared_names()))
        replies = self._exchange.replies(ranks)
        try:
            if missing := [
                r for r, each in replies.items() if each.message == protocol.Fetched(None)
            ]:
                raise StateError(f"there is no variable `{name}` on {text.ranks(missing)}.")
            return [self._rebuild(name, rank, replies.get(rank)) for rank in sorted(ranks)]
        finally:
            for reply in replies.values():
                reply.close()

    def _rebuild(self, name: str, rank: int, reply: Any) -> Any:
        try:
            if reply is None:
                raise CannotTravel(f"the rank {self._exchange.pool.deaths.get(rank)}")
            if isinstance(reply.message, protocol.Trouble):
                raise CannotTravel(reply.message.text)
            site = unpacking.site_for(self._state.namespace, reply.descriptors, share=False)
            return copies.unpack(reply.message.parcel, site)[name]
        except CannotTravel as error:
            reason = str(error).replace("_nb_ddp_value", "result")
            raise StateError(f"rank {rank}'s value cannot come back.\n  {reason}") from None
