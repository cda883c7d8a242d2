"""The checks that come once a cell has ended: of what the ranks did, and of their weights."""

from dataclasses import dataclass

from nb_ddp.diagnose import checks
from nb_ddp.diagnose.audit import drift
from nb_ddp.diagnose.audit.verdicts import Verdicts
from nb_ddp.model import names, protocol
from nb_ddp.pool.exchange import Exchange
from nb_ddp.pool.supervisor import Supervisor


@dataclass
class FinalChecks:
    """Holds what the kernel knew when the cell began, and runs the checks when it has ended."""

    wanted: frozenset[str]
    read: set[str]
    alike: set[str]
    """The variables that were equal on all ranks when the cell began."""
    assigned: frozenset[str]
    """The variables that the cell assigns whichever branches it takes."""
    strings: frozenset[str]
    """The string constants in the cell's code. Empty if a hard-coded GPU number does no harm."""
    warned: set[object]
    """Weights that an earlier cell has warned about. This run adds to the set."""

    def run(self, exchange: Exchange, supervisor: Supervisor, has_failed: bool) -> None:
        record, layout, verdicts = exchange.record, exchange.pool.layout, supervisor.verdicts
        finished = supervisor.outcome.finished
        seen = {rank: finished[rank].observations for rank in record.selected if rank in finished}
        has_several_gpus = len(layout.uuids) > 1 or (layout.is_rehearsal and layout.size > 1)
        for name, words in (
            *checks.about_conduct(seen, layout.local_size),
            *checks.about_source(self.strings, has_several_gpus),
        ):
            verdicts.say(name, words)
        holders = {name for each in finished.values() for name in each.model_holders}
        models = sorted(holders & (self.read | supervisor.outcome.assigned))
        is_sound = not (has_failed or exchange.pool.damage)
        if models and is_sound and self.wanted & {"drift", "nan", "devices"}:
            with record.doing("comparing the ranks"):
                request = protocol.Inspect([], models)
                reports = exchange.ask(record.selected, request, protocol.Inspected)
            self._check_weights(reports, verdicts, layout.size)
        record.difference_rules.skips_weights |= "drift" in verdicts.spoken

    def _check_weights(
        self, reports: dict[int, protocol.Inspected], verdicts: Verdicts, size: int
    ) -> None:
        """Checks the final weights for problems that the checks of each step cannot see."""
        ledger, said = verdicts.ledger, set(verdicts.spoken)
        # The cell's own models count as replicas if they began equal. Models that are meant to
        # differ, such as one per fold, are made in a loop or have a loader of their own.
        alike = self.alike | self.assigned if drift.began_alike(ledger) else self.alike
        for name in dict.fromkeys(name for each in reports.values() for name in each.weights):
            weights = {rank: it.weights[name] for rank, it in reports.items() if name in it.weights}
            # Do not repeat a warning when a later cell reads the same weights.
            if (key := tuple(sorted(weights.items()))) in self.warned:
                continue
            is_replica = names.root(name) in alike or all(it.is_wrapped for it in weights.values())
            found = checks.about_weights(names.spelled(name), weights, len(ledger.ranks) == size)
            for check, words in found:
                self.warned.add(key)
                is_meant = check == "drift" and (not is_replica or drift.is_explained(ledger))
                if not (is_meant or check in said - {"devices"}):
                    verdicts.say(check, words)
