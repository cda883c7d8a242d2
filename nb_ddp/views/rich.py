"""A widget while the cell runs, which gives way to the saved output when it ends."""

import json
import time
import uuid
from functools import cached_property
from typing import Any

from nb_ddp.base import interrupts, system
from nb_ddp.output.record import RichOutput, RunRecord
from nb_ddp.views import chart, jupyter, markup, rows, saved, status
from nb_ddp.views.prompts import Prompter

# A cell that ends sooner never pays for a widget.
_WIDGET_AFTER = 0.3
_LIVE_BUDGET = 100_000
_BYTES_PER_SECOND = 500_000
_HOLDUP_AFTER = 1.0
# Where the ranks fill every core, drawing slows them. A longer cell is then drawn less often.
_CROWDED_PACE = 0.5


class RichView:
    def __init__(self, record: RunRecord) -> None:
        self._record = record
        self._id = uuid.uuid4().hex
        self._prompter = Prompter(record)
        self._widget: Any = None
        self._due = record.started + _WIDGET_AFTER
        self._versions: object = None
        self._holdups: tuple[list[str], float] = ([], 0.0)
        self._asking: list[object] | None = None

    def draw(self) -> None:
        if time.monotonic() >= self._due:
            self._update()
        self._prompter.ask_if_due(self._before_prompt)

    def close(self) -> None:
        bundle = saved.bundle(self._record)
        jupyter.publish(bundle, self._id, update=self._widget is not None)
        if self._widget:
            self._widget.retire(bundle["text/html"])

    def _before_prompt(self, rank: int) -> None:
        self._asking = [rank, "asks"]
        self._update(is_pausing=True)

    def _update(self, is_pausing: bool = False) -> None:
        began = time.monotonic()
        state = {"status": self._status(is_pausing), **self._content()}
        if self._widget is None:
            with interrupts.delayed():  # half an import cannot be taken up again
                from nb_ddp.views.widget import RunWidget

            self._widget = RunWidget(**state)
            data = {**self._widget.bundle(), "text/plain": f"[ddp] running on {self._record.pool}"}
            jupyter.publish(data, self._id)
            return
        changed = {
            name: each for name, each in state.items() if each != getattr(self._widget, name)
        }
        with self._widget.hold_sync():
            for name, value in changed.items():
                setattr(self._widget, name, value)
        self._rest(began, changed)

    @cached_property
    def _is_crowded(self) -> bool:
        return len(self._record.ranks) >= system.usable_cores()

    def _rest(self, began: float, sent: object) -> None:
        """Drawing takes a small share of the kernel's time, and of the connection."""
        now = time.monotonic()
        sending = len(json.dumps(sent)) / _BYTES_PER_SECOND
        pace = min(_CROWDED_PACE, (now - self._record.started) / 2) if self._is_crowded else 0
        self._due = now + min(3, max(5 * (now - began), sending, pace))

    def _status(self, is_pausing: bool) -> dict[str, Any]:
        record, now = self._record, time.monotonic()
        holdups = status.holdups(record)
        # Ranks wait for each other at every step. Only a wait that lasts is worth a line.
        waits = [status.gist(each.detail) for each in record.ranks]
        if waits != self._holdups[0]:
            self._holdups = (waits, now)
        is_lasting = is_pausing or now - self._holdups[1] > _HOLDUP_AFTER
        asking = {each.rank for each in record.outputs if each.prompt}
        return {
            "notices": markup.notices(record.notices) + markup.warnings(record.warnings),
            "summary": record.activity or record.pool,
            "seconds": int(now - record.started),
            "progress": record.progress,
            "front": self._asking if record.culprit is None else [record.culprit, "failed"],
            "holdups": "\n".join(each.strip() for each in holdups) if is_lasting else "",
            "ranks": [
                {
                    "state": "asking" if each.rank in asking else each.state,
                    "detail": each.detail,
                    "colour": markup.rank_colour(each.rank),
                }
                for each in record.ranks
            ],
        }

    def _content(self) -> dict[str, Any]:
        record = self._record
        versions = ([each.version for each in record.outputs], record.metrics.version)
        if versions == self._versions:
            return {}
        self._versions = versions
        rich_outputs: dict[str, str] = {}

        # Figures are large, so they travel apart from the text, and only when they change.
        def refer(rich_output: RichOutput) -> str:
            rich_outputs[str(rich_output.digest)] = markup.rich_output(rich_output.display)
            return f'<div data-rich="{rich_output.digest}"></div>'

        by_rank = saved.windows(record, _LIVE_BUDGET)
        tabs = {str(rank): markup.rows(content, refer) for rank, content in by_rank.items()}
        tabs["all"] = markup.merged(rows.merge(by_rank), len(record.ranks), refer)
        return {"tabs": tabs, "rich_outputs": rich_outputs, "charts": chart.charts(record.metrics)}
