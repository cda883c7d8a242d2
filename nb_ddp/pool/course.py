"""The part of a run that needs no namespace, so that a keeper can take it over."""

from collections.abc import Collection

from nb_ddp.diagnose import cause
from nb_ddp.errors import RankError
from nb_ddp.model import protocol
from nb_ddp.pool import recovery
from nb_ddp.pool.exchange import Exchange
from nb_ddp.pool.supervisor import Supervisor
from nb_ddp.settings import DDP


class Course:
    def __init__(
        self,
        exchange: Exchange,
        cell: protocol.Execute,
        timeout: float | None,
        settings: DDP,
        kernel_names: Collection[str],
    ) -> None:
        """Starts the cell."""
        self.exchange = exchange
        self.supervisor = Supervisor(exchange, cell, timeout)
        self.kernel_names, self.code = kernel_names, cell.code
        self.error: BaseException | None = None
        self.recovery = recovery.Recovery({}, set(), False)
        self.is_over = False
        self._patience = settings.startup_timeout

    @property
    def outcome(self) -> cause.Outcome:
        return self.supervisor.outcome

    def follow(self) -> None:
        """Until the ranks have ended the cell and recovered, or the run leaves the foreground."""
        if self.supervisor.watch():
            record, outcome = self.exchange.record, self.outcome
            self.error = cause.error_of(outcome, record.lines, record.selected, self.kernel_names)
            has_failed = self.error is not None
            self.recovery = recovery.recover(self.exchange, outcome, has_failed, self._patience)
            self.is_over = True

    def abandon(self, reason: str) -> None:
        """Whoever followed it is gone, and nobody knows how far the ranks' messages were read."""
        self.exchange.pool.give_up(reason)
        self.error, self.is_over = RankError(f"{reason}."), True
