"""Finds the variables that differ between the ranks, before and after a cell."""

from nb_ddp.base import text
from nb_ddp.compat.adapters.base import travellers
from nb_ddp.diagnose.cause import Outcome
from nb_ddp.diagnose.differences import agrees
from nb_ddp.model import protocol
from nb_ddp.pool.exchange import Exchange
from nb_ddp.session.pools import Pools
from nb_ddp.state import Outgoing


def unseen_resets(pools: Pools, exchange: Exchange, plan: Outgoing) -> list[str]:
    """Before a cell, returns a notice for each reset in the kernel that the ranks have missed.

    Setting a value in place to what rank 0 already has leaves no change to send.
    """
    read = pools.maybe_reset & plan.read
    pools.maybe_reset -= read
    if not (unsent := sorted(read - {*plan.names})):
        return []
    reports = exchange.ask(exchange.pool.living, protocol.Inspect(unsent, []), protocol.Inspected)
    notices = []
    for name in unsent if 0 in reports else ():
        first = reports[0].digests.get(name)
        if others := [r for r, each in reports.items() if each.digests.get(name, first) != first]:
            notices.append(
                f"`{name}` on {text.ranks(others)} differs from the kernel's, which has not "
                "changed. To reset it everywhere, assign it anew, or reset it in a %%ddp cell."
            )
    return notices


def compare(
    pools: Pools, exchange: Exchange, outcome: Outcome, returned: list[str], label: str
) -> dict[str, bool | None]:
    """Returns whether each changed variable is equal on all ranks, or None if that is unknown."""
    record, size = exchange.record, exchange.pool.layout.size
    waiting = [n for n, held in pools.state.held.items() if held.is_news and held.why != "stuck"]
    changed = [*returned, *waiting] if len(record.selected) == size > 1 else []
    holders = {name for each in outcome.finished.values() for name in each.model_holders}
    # A variable that stays on the ranks is compared only when it is fetched, unless it holds a
    # model.
    later = {*changed} - {*returned} - holders
    pools.differences.postpone(later, label)
    changed = [name for name in changed if name not in later]
    # A trainer keeps times and the like. Its model is compared by the audits.
    changed = [name for name in changed if id(pools.namespace.get(name)) not in travellers]
    reports: dict[int, protocol.Inspected] = {}
    if changed and not exchange.pool.damage:
        with record.doing("comparing the ranks"):
            request = protocol.Inspect(changed, [])
            reports = exchange.ask(record.selected, request, protocol.Inspected)
    return {name: agrees(name, reports, size) for name in changed}
