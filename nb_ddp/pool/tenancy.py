"""One pool together with the state that the kernel has exchanged with it."""

import os
import time
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from nb_ddp.diagnose.layout import Layout
from nb_ddp.errors import PreflightError
from nb_ddp.hosts.requirements import Requirements
from nb_ddp.pool import interrupts
from nb_ddp.pool.exchange import REDRAW_EVERY, Exchange
from nb_ddp.pool.pool import Pool
from nb_ddp.pool.record import Output, RunRecord
from nb_ddp.settings import DDP
from nb_ddp.state.ambient import Ambient
from nb_ddp.state.outgoing import KernelState, Report


class Tenancy:
    def __init__(
        self, layout: Layout, namespace: dict[str, Any], settings: DDP, replaces: Pool | None = None
    ) -> None:
        self.settings = settings
        self.state = KernelState(namespace)
        self.ambient = Ambient(remote_root=os.getcwd() if layout.hosts else None)
        self.requirements = Requirements() if layout.hosts else None
        self.pool = Pool(layout, settings, replaces)
        self.unseen_notices = list(layout.notices)
        self.warned: set[object] = set()
        self.retired_because: str | None = None

    @property
    def damage(self) -> str | None:
        return self.pool.damage or self.retired_because

    def reporter(self, record: RunRecord, redraw: Callable[[], None]) -> Report:
        """Shows a search for state that lasts."""
        due = time.monotonic() + REDRAW_EVERY

        def report(name: str | None, count: int) -> None:
            nonlocal due
            if time.monotonic() >= due:
                record.pool, record.ranks = str(self.pool.layout), self.pool.statuses
                doing = f"preparing `{name}`" if name else "looking for changes"
                record.activity = f"{doing}: {count:,} objects so far"
                redraw()
                due = time.monotonic() + REDRAW_EVERY

        return report

    def attach(self, record: RunRecord, redraw: Callable[[], None]) -> Exchange:
        """Wait until the ranks are up, and send their output to this record."""
        record.activity = f"starting {self.pool.layout}"
        while True:
            pool = self.pool
            record.pool, record.ranks = str(pool.layout), pool.statuses
            exchange = Exchange(pool, redraw, self.settings.kill_after)
            while not pool.is_ready and pool is self.pool:
                self._check_start()
                exchange.next_event()
            if pool is self.pool:
                break
        record.activity = ""
        record.notices += self.unseen_notices
        self.unseen_notices = []
        record.outputs = [Output(each.rank, record.metrics) for each in pool.statuses]
        for rank, intake in pool.intakes.items():
            intake.sink = record.outputs[rank]
        for rank in pool.living:
            pool.statuses[rank].state, pool.statuses[rank].detail = "idle", ""
        pool.crew.note_run()
        return exchange

    def detach(self) -> None:
        for intake in list(self.pool.intakes.values()):
            intake.sink = None

    def _check_start(self) -> None:
        pool, settings, now = self.pool, self.settings, time.monotonic()
        layout = pool.layout
        if pool.start_failure:
            raise PreflightError(f"the pool did not start: {pool.start_failure}")
        can_retry = layout.backend == "nccl" and not layout.without_p2p
        if can_retry and pool.trial_began and now - pool.trial_began > settings.trial_timeout:
            with interrupts.postponed():
                pool.stop()
                self.pool = Pool(replace(layout, without_p2p=True), settings)
            self.unseen_notices.append(
                f"{layout.library.upper()}'s first all-reduce stalled for "
                f"{settings.trial_timeout:g} s, so the pool was started again without "
                "peer-to-peer (NCCL_P2P_DISABLE=1), which is slower. "
                "An IOMMU or PCI ACS setting is the usual cause."
            )
        elif now - pool.started > settings.startup_timeout:
            reason = (
                f"the pool did not start in {settings.startup_timeout:g} s "
                f"(`%config DDP.startup_timeout`): {pool.startup_stage()}."
            )
            pool.start_failure = pool.with_log(reason, 0 if 0 in pool.intakes else None)
            pool.stop()
            raise PreflightError(pool.start_failure)
