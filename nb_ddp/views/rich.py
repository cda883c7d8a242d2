"""Shows a running cell as a widget and, below it, as HTML that becomes the saved output.

A busy kernel cannot learn whether the page has drawn the widget. So both are sent, and the page
shows the one that works. The HTML is also what a notebook keeps of a run that never ends.
"""

import json
import threading
import time
import uuid
from functools import cached_property
from importlib.util import find_spec
from typing import Any

from nb_ddp.base import interrupts, system, text
from nb_ddp.output.record import RichOutput, RunRecord
from nb_ddp.views import chart, costs, jupyter, markup, rows, saved, status
from nb_ddp.views.prompts import Prompter
from nb_ddp.views.rows import Row

# A cell that ends within this many seconds never creates a widget.
_WIDGET_AFTER = 0.3
_LIVE_BUDGET = 100_000
_BYTES_PER_SECOND = 500_000
_HOLDUP_AFTER = 1.0
# If the ranks use every core, drawing slows them down, so a longer cell is drawn less often.
_CROWDED_PACE = 0.5
_HTML_EVERY, _CLOCK_EVERY, _HTML_BYTES_PER_SECOND = 1.0, 5.0, 150_000


class RichView:
    def __init__(self, record: RunRecord, wants_widget: bool) -> None:
        self._record, self._wants_widget = record, wants_widget
        self._publisher = jupyter.shell().display_pub  # a later cell may replace the shell's
        self._drawing = threading.Lock()
        self._id = f"nb-ddp-{uuid.uuid4().hex}"
        self._prompter = Prompter(record)
        self._widget: Any = None
        self._due = self._html_due = record.started + _WIDGET_AFTER
        self._versions: object = None
        self._html_shows: object = None
        self._holdups: tuple[list[str], float] = ([], 0.0)
        self._asking: list[object] | None = None

    def draw(self) -> None:
        if time.monotonic() >= self._due:
            self._update()
        if not self._record.is_background:
            self.ask()

    def leave(self) -> None:
        self._update(is_pausing=True)

    def ask(self) -> None:
        self._prompter.ask_if_due(self._before_prompt)

    def close(self) -> None:
        bundle = saved.bundle(self._record)
        jupyter.publish(bundle, self._id, self._html_shows is not None, publisher=self._publisher)
        if self._widget:
            jupyter.publish({}, f"{self._id}-widget", True, publisher=self._publisher)
            self._widget.retire(bundle["text/html"])

    def _before_prompt(self, rank: int) -> None:
        self._asking = [rank, "asks"]
        self._update(is_pausing=True)

    def _update(self, is_pausing: bool = False) -> None:
        with self._drawing:
            self._update_both(is_pausing)

    def _update_both(self, is_pausing: bool) -> None:
        began, state = time.monotonic(), self._status(is_pausing)
        is_first = self._html_shows is None
        if self._widget:
            self._rest(began, self._widget.change(status=state, **self._content()))
        elif is_first and self._wants_widget and find_spec("anywidget"):
            with interrupts.delayed():  # an interrupted import cannot be resumed
                from nb_ddp.views.widget import RunWidget

            self._widget = RunWidget(name=self._id, status=state, **self._content())
            data, metadata = self._widget.bundle()
            self._publish(f"{self._id}-widget", data, metadata, update=False)
        if is_pausing or began >= self._html_due:
            self._update_html(state, is_first)

    def _update_html(self, state: dict[str, Any], is_first: bool) -> None:
        record, began = self._record, time.monotonic()
        words = [state[key] for key in ("notices", "holdups")]
        words += [record.activity, status.whereabouts(record)]
        shows = (self._current_versions(), words, state["seconds"] // _CLOCK_EVERY)
        if shows != self._html_shows:
            bundle = saved.unfinished(record, self._id, state["holdups"], bool(self._widget))
            self._publish(self._id, bundle, {}, update=not is_first)
            now, sending = time.monotonic(), len(bundle["text/html"]) / _HTML_BYTES_PER_SECOND
            self._html_shows = shows
            self._html_due = now + max(_HTML_EVERY, 20 * (now - began), sending)

    def _publish(self, name: str, data: dict[str, Any], more: dict[str, Any], update: bool) -> None:
        """The metadata lets a page find the output again, and see whether its kernel is alive."""
        origin = {"display_id": name, "kernel": jupyter.kernel().session.session}
        jupyter.publish(data, name, update, {**more, "nb_ddp": origin}, self._publisher)

    @cached_property
    def _is_crowded(self) -> bool:
        return len(self._record.ranks) >= system.usable_cores()

    def _rest(self, began: float, sent: object) -> None:
        """Schedules the next draw, so that drawing uses little kernel time and bandwidth."""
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
            "notices": markup.notices(record.notices, record.alert)
            + markup.warnings(record.warnings),
            "summary": " · ".join(
                [
                    record.activity or record.pool,
                    *status.whereabouts(record),
                    *status.rate(record.ranks),
                ]
            ),
            "shares": costs.shares(record.ranks),
            "canLeave": record.offers_to_leave,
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

    def _current_versions(self) -> object:
        return [each.version for each in self._record.outputs], self._record.metrics.version

    def _content(self) -> dict[str, Any]:
        record = self._record
        if (versions := self._current_versions()) == self._versions:
            return {}
        self._versions = versions
        rich_outputs: dict[str, str] = {}

        # Figures are large, so they are sent separately from the text, and only when they change.
        def refer(rich_output: RichOutput) -> str:
            key = str(rich_output.digest)
            known = self._widget and self._widget.rich_outputs.get(key)
            rich_outputs[key] = known or markup.rich_output(rich_output.display)
            return key

        def spell(row: Row, rank: int) -> list[object]:
            is_rich = isinstance(row.content, RichOutput)
            return [f"{rank}:{row.key}", is_rich, markup.piece(row, refer)]

        def margin(ranks: list[int]) -> list[object]:
            return [*markup.margin(ranks, len(record.ranks)), text.ranks(ranks)]

        by_rank = saved.windows(record, _LIVE_BUDGET)
        tabs = {str(rank): [spell(row, rank) for row in own] for rank, own in by_rank.items()}
        tabs["all"] = [
            spell(row, ranks[0]) + ([] if record.has_one_voice else margin(ranks))
            for ranks, row in rows.merge(by_rank, is_live=True)
        ]
        charts = chart.charts(record.metrics, record.has_one_voice)
        return {"tabs": tabs, "rich_outputs": rich_outputs, "charts": charts}
