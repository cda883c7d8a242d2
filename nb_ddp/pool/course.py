"""The part of a run that needs no namespace, so that a keeper can take it over."""

import os
import sys
from collections.abc import Collection

from nb_ddp.base.threads import reporting
from nb_ddp.compat.accelerators import runtime, vendor_of
from nb_ddp.diagnose import cause
from nb_ddp.diagnose.costs import profile
from nb_ddp.errors import RankError
from nb_ddp.model import protocol
from nb_ddp.pool import recovery
from nb_ddp.pool.exchange import Exchange
from nb_ddp.pool.supervisor import Supervisor
from nb_ddp.settings import DDP

_NO_KERNELS = (
    "The profile has no kernel of a GPU. If the cell ran any, the driver does not let this user "
    "trace them: `%env KINETO_LOG_LEVEL=2` and `%ddp restart` show its reason."
)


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
        self._kernel, self._folder = os.getpid(), os.path.abspath("") if cell.is_profiled else ""

    @property
    def outcome(self) -> cause.Outcome:
        return self.supervisor.outcome

    def follow(self) -> None:
        """Until the ranks have ended the cell and recovered, or the run leaves the foreground."""
        if self.supervisor.watch():
            record, outcome = self.exchange.record, self.outcome
            self._add_holders()
            self.error = cause.error_of(outcome, record.lines, record.selected, self.kernel_names)
            has_failed = self.error is not None
            self.recovery = recovery.recover(self.exchange, outcome, has_failed, self._patience)
            self._join_traces()
            self.is_over = True

    def _add_holders(self) -> None:
        """Of a GPU that is full. Only the kernel's machine can tell the kernel's share."""
        pool = self.exchange.pool
        for rank, failure in self.outcome.failures.items():
            if (memory := failure.memory) and pool.layout.gpus and not pool.layout.hosts:
                gpu = pool.layout.gpus[rank]
                holders = vendor_of(gpu).holders(gpu.card) if gpu.card else {}
                # A container's process ids are not the driver's.
                reserved = runtime.reserved_on(sys.modules.get("torch"), gpu.index)
                memory.kernel = holders.get(self._kernel, reserved)
                if own := holders.get(pool.statuses[rank].pid or 0):
                    memory.own_context = max(0, own - memory.reserved)

    def _join_traces(self) -> None:
        record, finished = self.exchange.record, self.outcome.finished.items()
        if traces := {rank: trace for rank, it in finished if (trace := it.observations.trace)}:
            with record.doing("joining the traces"), reporting("profile", record.warnings.append):
                record.profile = profile.join(traces, self.exchange.pool.layout, self._folder)
                if self.exchange.pool.layout.gpus and "GPU kernels" not in record.profile.phases:
                    record.notices.append(_NO_KERNELS)

    def abandon(self, reason: str) -> None:
        """Whoever followed it is gone, and nobody knows how far the ranks' messages were read."""
        self.exchange.pool.give_up(reason)
        self.error, self.is_over = RankError(f"{reason}."), True
