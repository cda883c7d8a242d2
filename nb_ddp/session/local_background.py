"""A run that this kernel started, and that continues in the background."""

import functools

from nb_ddp.base import text
from nb_ddp.errors import DDPError
from nb_ddp.keeper.connection import Connection, Gone, KeeperProcess
from nb_ddp.keeper.store import Folder
from nb_ddp.model import names
from nb_ddp.session.background import Background
from nb_ddp.session.changes import Changes
from nb_ddp.session.kernel_edits import KernelEdits
from nb_ddp.session.pools import Pools
from nb_ddp.session.run import Run

_MOST_KEEPERS = 4


class LocalBackgroundRun(Background):
    def __init__(self, run: Run, pools: Pools, folder: Folder | None) -> None:
        self._run, self._namespace = run, pools.namespace
        record, used, bring = run.record, names.usage(run.cell.code), run.options.bring
        record.detached_as, record.is_background = folder.id if folder else "", True
        for part in record.parts.values():
            record.notices += part.leave(record.detached_as)
        self._start_keeper = functools.partial(KeeperProcess, run.execution, folder, bring)
        self._keeper, self._keepers = self._start_keeper(), 1
        kernel_edits = KernelEdits(pools.namespace, used.writes - pools.state.bound.keys())
        changes = Changes(run.cell.script or run.cell.source, pools.namespace, bring)
        super().__init__(record, run.view, self._keeper.connection, folder, kernel_edits, changes)
        self.is_cancelled = bool(run.execution.exchange.interrupts)
        origin = record.lines.origin(run.cell.filename)
        self.label = f"cell In[{origin.number}]" if origin else self.label
        self.redefined = used.writes

    def _replace_keeper(self) -> Connection | None:
        """Starts another keeper from the run as the kernel handed it over. The ranks just go on."""
        ending = self._keeper.end()
        if self._keepers == _MOST_KEEPERS:
            return None
        self.record.notices.append(f"{ending[0].upper()}{ending[1:]}. Another has taken over.")
        self._run.execution.exchange.interrupts = int(self.is_cancelled)
        self._keeper, self._keepers = self._start_keeper(is_repeat=True), self._keepers + 1
        return self._keeper.connection

    def _conclude(self) -> None:
        try:
            if not self._is_mirrored:
                raise Gone
            self._keeper.take_back()
        except Exception as error:
            self._run.execution.abandon(self._keeper.end())
            if not isinstance(error, Gone):
                self.record.warnings.append(f"Taking the pool back failed: {text.error(error)}")
        if future := self.future:
            try:
                future.succeed(self._run.values())
            except (DDPError, KeyboardInterrupt) as error:
                (future.fail_unless_repeated if self._run.execution.was_killed else future.fail)(
                    error
                )

    def apply(self, kept_runs: int | None) -> None:
        try:
            self._run.apply(self.kernel_edits)
        finally:
            for name in (names.CALL, names.VALUE):
                self._namespace.pop(name, None)
            self._release(kept_runs)
