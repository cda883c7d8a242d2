"""Around a cell: do the ranks agree, and did the checks see anything?"""

from nb_ddp.base import text
from nb_ddp.diagnose import checks
from nb_ddp.diagnose.audit import drift
from nb_ddp.diagnose.audit.verdicts import Verdicts
from nb_ddp.diagnose.cause import Outcome
from nb_ddp.diagnose.differences import agrees
from nb_ddp.model import names, protocol
from nb_ddp.pool.exchange import Exchange
from nb_ddp.pool.supervisor import Supervisor
from nb_ddp.session.conclusion import Conclusion
from nb_ddp.session.pools import Pools
from nb_ddp.state import Outgoing

Reports = dict[int, protocol.Inspected]


def unseen_resets(pools: Pools, exchange: Exchange, plan: Outgoing) -> list[str]:
    """Before the cell. Setting a value to what rank 0 has anyway leaves no change to send."""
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
    pools: Pools,
    exchange: Exchange,
    supervisor: Supervisor,
    end: Conclusion,
    plan: Outgoing,
    used: names.Usage,
    label: str,
) -> dict[str, bool | None]:
    """Whether each changed variable is the same on every rank. None if a rank could not say."""
    record, pool, outcome = exchange.record, exchange.pool, supervisor.outcome
    size = pool.layout.size
    is_sound = not end.has_failed and not pool.damage and bool(outcome.finished)
    waiting = [n for n, held in pools.state.held.items() if held.is_news and held.why != "stuck"]
    changed = [*end.returned, *waiting] if len(record.selected) == size > 1 else []
    holders = {name for each in outcome.finished.values() for name in each.model_holders}
    # Unless it is a model, that matters only once the kernel has it.
    later = {*changed} - {*end.returned} - holders
    pools.differences.postpone(later, label)
    changed = [name for name in changed if name not in later]
    wants_weights = is_sound and pools.settings.checks & {"drift", "nan", "devices"}
    models = sorted(holders & (plan.read | outcome.assigned)) if wants_weights else []
    reports: Reports = {}
    if (changed or models) and not pool.damage:
        with record.doing("comparing the ranks"):
            request = protocol.Inspect(changed, models)
            reports = exchange.ask(record.selected, request, protocol.Inspected)
    _check_conduct(exchange, outcome, supervisor.verdicts, used.strings | plan.constants)
    if models:
        shared = {name for name in plan.read if name not in pools.differences}
        # A model for each fold is made in a loop, or has a loader of its own.
        if drift.began_alike(supervisor.verdicts.ledger):
            shared |= used.certain
        _check_models(pools, reports, supervisor.verdicts, shared)
    return {name: agrees(name, reports, size) for name in changed}


def _check_conduct(
    exchange: Exchange, outcome: Outcome, verdicts: Verdicts, strings: frozenset[str]
) -> None:
    layout, finished = exchange.pool.layout, outcome.finished
    notes = {r: finished[r].observations for r in exchange.record.selected if r in finished}
    has_several_gpus = len(layout.uuids) > 1 or (layout.is_rehearsal and layout.size > 1)
    has_several_gpus &= not any(each.automatic for each in notes.values())  # any is the rank's
    for name, words in (
        *checks.about_conduct(notes, layout.local_size),
        *checks.about_source(strings, has_several_gpus),
    ):
        verdicts.say(name, words)


def _check_models(pools: Pools, reports: Reports, verdicts: Verdicts, shared: set[str]) -> None:
    """For what no step shows. `shared` are the variables that began alike on all ranks."""
    is_whole_pool = len(verdicts.ledger.ranks) == pools.require().layout.size
    said = set(verdicts.spoken)
    for name in dict.fromkeys(name for each in reports.values() for name in each.weights):
        weights = {rank: e.weights[name] for rank, e in reports.items() if name in e.weights}
        # The same weights are not news in the next cell that reads them.
        if (key := tuple(sorted(weights.items()))) in pools.warned:
            continue
        is_replica = names.root(name) in shared or all(it.is_wrapped for it in weights.values())
        for check, words in checks.about_weights(names.spelled(name), weights, is_whole_pool):
            pools.warned.add(key)
            is_meant = check == "drift" and (not is_replica or drift.is_explained(verdicts.ledger))
            if not (is_meant or check in said - {"devices"}):
                verdicts.say(check, words)
