"""A run of this kernel's that goes on in the background."""

import contextlib
import sys
from collections.abc import Callable
from concurrent.futures import Future, InvalidStateError
from typing import Any

from nb_ddp.base import text
from nb_ddp.compat import training
from nb_ddp.errors import DDPError
from nb_ddp.keeper.line import Gone, Loan
from nb_ddp.keeper.store import Folder
from nb_ddp.model import names
from nb_ddp.session.background import Background
from nb_ddp.session.meantime import Meantime
from nb_ddp.session.pools import Pools
from nb_ddp.session.run import Run


class LentRun(Background):
    def __init__(self, run: Run, pools: Pools, folder: Folder | None) -> None:
        self._run, self._namespace = run, pools.namespace
        record, used, bring = run.record, names.usage(run.cell.code), run.options.bring
        record.detached_as, record.is_background = folder.id if folder else "", True
        self._loan = Loan(run.course, folder, None if bring is None else frozenset(bring))
        meantime = Meantime(pools.namespace, used.writes - pools.state.bound.keys())
        super().__init__(record, run.view, self._loan.line, folder, meantime)
        origin = record.lines.origin(run.cell.filename)
        self.label = f"cell In[{origin.number}]" if origin else self.label
        self.redefined = used.writes
        self.touched = set(used.writes - run.cell.scratch - names.RANK_NAMES) | {
            name for name in run.read if _may_be_trained(pools.namespace.get(name))
        }

    def _conclude(self) -> None:
        try:
            if not self._is_mirrored:
                raise Gone
            self._loan.take_back()
        except Exception as error:
            self._loan.write_off()
            if not isinstance(error, Gone):
                self.record.warnings.append(f"Taking the pool back failed: {text.error(error)}")
        if future := self.future:
            with contextlib.suppress(InvalidStateError):  # it was cancelled
                try:
                    future.set_result(self._run.values())
                except (DDPError, KeyboardInterrupt) as error:
                    future.set_exception(error)

    def apply(self, kept_runs: int) -> None:
        try:
            self._run.apply(self.meantime)
        finally:
            for name in (names.CALL, names.VALUE):
                self._namespace.pop(name, None)
            self._release(kept_runs)


def _may_be_trained(value: Any) -> bool:
    return type(value) is list or ("torch" in sys.modules and training.holds_weights(value))


class RunFuture(Future[list[Any]]):
    """It is done when the ranks are. Waiting for its result also brings their changes in."""

    def __init__(self, run: Background, settle: Callable[[Background], None]) -> None:
        super().__init__()
        self._run, self._settle = run, settle

    def running(self) -> bool:
        return not self.done()

    def cancel(self) -> bool:
        """Unlike a pool's future, it stops what is running."""
        if self.done():
            return self.cancelled()
        self._run.cancel()
        return super().cancel() and not self.set_running_or_notify_cancel()

    def result(self, timeout: float | None = None) -> list[Any]:
        self.exception(timeout)
        return super().result(0)

    def exception(self, timeout: float | None = None) -> BaseException | None:
        error = super().exception(timeout)
        self._settle(self._run)
        return error
