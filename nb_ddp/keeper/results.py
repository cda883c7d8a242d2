"""Takes the results of a detached run off the ranks, for a kernel that may not exist yet."""

import copy
import marshal

from nb_ddp.errors import StateError
from nb_ddp.keeper.store import Ending, Parts
from nb_ddp.model import names, protocol
from nb_ddp.model.delta import Standalone
from nb_ddp.pool import copying
from nb_ddp.pool.exchange import Exchange
from nb_ddp.pool.execution import Execution


def gather(execution: Execution, wanted: tuple[str, ...] | None) -> tuple[Ending, list[int]]:
    """Returns the run's results, and the file descriptors that hold the variables' bytes."""
    exchange, recovered = copying.aside(execution.exchange.pool), execution.recovery
    ending = Ending(execution.exchange.record.report())
    remarks, descriptors = list[str](), list[int]()
    is_sound = 0 in exchange.pool.living and 0 not in recovered.broken | recovered.damaged
    if not is_sound and (donor := recovered.donor):
        exchange.request([donor], protocol.Rescue(frozenset()))
        reply = exchange.replies([donor]).get(donor)
        if reply and isinstance(reply.message, protocol.Rescued) and reply.message.delta:
            ending.variables, descriptors = Standalone(reply.message.delta), reply.descriptors
            ending.is_rescue = True
            remarks.append(f"The weights are rank {donor}'s, and the other results are lost.")
    if not ending.is_rescue:
        try:
            if 0 not in exchange.pool.living:
                raise StateError(f"rank 0 {exchange.pool.deaths.get(0)}.")
            digests = copying.digests(exchange)
            same, differing = copying.sort_out({0: {}} | digests, {names.VALUE, names.CALL})
            assigned = names.usage(marshal.loads(execution.code)).writes.union(*differing.values())
            request = protocol.Copy(None, assigned=assigned, with_trained=True)
            reply = copying.copy_from_rank_0(exchange, request)
            ending.variables, descriptors = reply.message, reply.descriptors
            ending.parts = Parts(size := exchange.pool.layout.size, wanted)
            ending.parts.lost = {*range(size)} - digests.keys()
            for name in {name for each in digests.values() for name in each}:
                if absent := {rank for rank, each in digests.items() if name not in each}:
                    ending.parts.absent[name] = absent
            remarks += _add_parts(exchange, ending.parts, reply.message, same, differing)
            remarks += ["An optimizer step may be only half applied."] * (0 in recovered.damaged)
        except StateError as error:
            remarks.append(f"The results are lost: {error}")
    # Finish a copy: the kernel that started the run may still take it back and add its own remarks.
    stored = copy.copy(execution)
    stored.error = copy.copy(execution.error)
    stored.finish(ending.report, lambda _: remarks)
    return ending, descriptors


def _add_parts(
    exchange: Exchange,
    parts: Parts,
    first: Standalone,
    same: list[str],
    differing: dict[int, list[str]],
) -> list[str]:
    """Adds each rank's differing variables. `first` is rank 0's copy. Returns remarks."""
    stored, definitions = first.delta.bindings.keys() - first.delta.defaults, first.delta.defaults
    common, remarks = [name for name in same if name in stored], []
    for rank, own in differing.items():
        try:
            if own:
                request = protocol.CopyPart(own, common, frozenset(definitions), is_inline=True)
                parts.own[rank] = copying.copy_part(exchange, rank, request).message
        except StateError as error:
            parts.lost.add(rank)
            remarks.append(f"Rank {rank}'s own results are lost: {error}")
    return remarks
