"""Says what a run has left in the kernel that started it, and replaces a damaged pool."""

import contextlib
import copy

from nb_ddp.base import text
from nb_ddp.errors import DDPError, RankError
from nb_ddp.model import names, protocol
from nb_ddp.output.record import RunRecord
from nb_ddp.pool.execution import Execution
from nb_ddp.session.pool_backup import PoolBackup
from nb_ddp.session.pools import Pools
from nb_ddp.session.transfer import Transfer
from nb_ddp.state import unpack_copy


class Conclusion:
    def __init__(self, pools: Pools, execution: Execution) -> None:
        exchange = execution.exchange
        self._pools, self._outcome = pools, execution.outcome
        self._pool, self._record = exchange.pool, exchange.record
        self._execution = execution
        self.has_failed = execution.error is not None
        self.remarks: list[str] = []
        """Sentences to add to the error, about the state that the run leaves."""
        self.has_results = False
        self.returned: list[str] = []
        self.rescued = ""
        """What a surviving rank gave in place of rank 0's results, as in `model from rank 1`."""

    def finish(self) -> BaseException | None:
        for rank in self._execution.quitters():
            self._record.ranks[rank].state, self._record.ranks[rank].detail = "idle", ""
        error = self._execution.finish(self._record, self._about_results)
        if isinstance(error, RankError) and error.rank in self._outcome.failures:
            is_alive = error.rank not in self._outcome.deaths
            error.cause = self._rebuild(self._outcome.failures[error.rank]) if is_alive else None
        return error

    def _about_results(self, error: BaseException | None) -> list[str]:
        return [*self.remarks, *self._about_pool(error)]

    def _rebuild(self, failure: protocol.Failed) -> BaseException:
        """Returns the rank's exception, or a stand-in of the same name if it cannot be rebuilt."""
        with contextlib.suppress(Exception):
            assert failure.exception is not None
            found: BaseException = unpack_copy(failure.exception, self._pools.namespace)["error"]
            return found
        stand_in: type[Exception] = type(failure.type_name, (Exception,), {})
        return stand_in(failure.text)

    def _about_pool(self, error: BaseException | None) -> list[str]:
        pool, remarks = self._pool, []
        # The sidebar's button ends the pool next, unless the user chooses Cancel when it asks.
        button = self._record.stopped_for.capitalize()
        pressed = button and f"You pressed {button}: the sidebar shows what happens to the pool."
        if not (damage := pool.damage):
            is_ready = "Every variable is still there, and the pool is ready."
            return [pressed or is_ready] if error else []
        if (pool.retired_because and not pool.loss) or not error:
            remarks.append(f"{damage[0].upper()}{damage[1:]}.")
        if self.has_results:
            lost = f"; what only {text.ranks(pool.deaths)} had is lost" if pool.deaths else ""
            remarks.append(f"Rank 0's results are in the kernel{lost}.")
        elif not self.rescued:
            remarks.append("This cell's results are lost. The kernel's variables are as they were.")
        if self.rescued:
            remarks.append(f"Rescued into the kernel: {self.rescued}.")
            remarks += [] if self.has_results else ["This cell's other results are lost."]
        remarks += self._replace_pool()
        if pool.has_lost_a_card:
            return [*remarks, "The next cell chooses among the GPUs that are left."]
        return remarks if pool.loss else [*remarks, pressed or "A new pool is starting."]

    def _replace_pool(self) -> list[str]:
        """Rescues all that it can, and replaces the pool. Returns what the user should know."""
        pools, record = self._pools, self._record
        backup = PoolBackup(pools, Transfer(pools, RunRecord(lines=record.lines), lambda: None))
        with contextlib.suppress(DDPError):
            backup.save()
        backup.obstacles |= pools.at_risk(with_unfetched=True)
        remarks = backup.conclude()
        if unsound := [name for name, it in backup.versions.items() if it.is_unsound]:
            shown = text.listing(map(names.spelled, unsound))
            remarks.append(
                f"`%ddp pull` still gives the ranks' {shown}, which include that unfinished step."
            )
        if pools.lost:
            remarks.append(f"Also lost: the newest {text.listing(pools.lost, 20)}.")
        record.ranks = [copy.copy(status) for status in record.ranks]
        self._pool.detach(record)
        pools.replace_damaged()
        return remarks
