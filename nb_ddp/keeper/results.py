"""Takes the results of a detached run off the ranks, for a kernel that may not exist yet."""

import marshal

from nb_ddp.base import text
from nb_ddp.errors import StateError
from nb_ddp.keeper.store import Ending
from nb_ddp.model import names, protocol
from nb_ddp.model.delta import Standalone
from nb_ddp.pool import copying
from nb_ddp.pool.course import Course


def gather(course: Course, wanted: frozenset[str] | None) -> tuple[Ending, list[int]]:
    """With the descriptors that hold the variables' bytes."""
    exchange, recovered = copying.aside(course.exchange.pool), course.recovery
    ending = Ending.of(course.exchange.record, course.error)
    remarks, descriptors = list(recovered.remarks), []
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
            request = protocol.Copy(wanted, assigned=names.usage(marshal.loads(course.code)).writes)
            reply = copying.copy_from_rank_0(exchange, request)
            ending.variables, descriptors = reply.message, reply.descriptors
            remarks += ["The weights may hold half a step."] * (0 in recovered.damaged)
        except StateError as error:
            remarks.append(f"The results are lost: {error}")
    if killed := [rank for rank, death in exchange.pool.deaths.items() if death.by_us]:
        remarks.append(f"{text.ranks(killed).capitalize()} did not stop, and had to be killed.")
    if ending.error and remarks:
        ending.error["text"] += "\n" + " ".join(remarks)
    elif remarks:
        ending.warnings.append(" ".join(remarks))
    return ending, descriptors
