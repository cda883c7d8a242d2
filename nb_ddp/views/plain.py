"""`[rank N]` lines on stdout, for terminals, logs and `--plain`."""

import json
import math
import sys
import time
import uuid
from dataclasses import dataclass, field

from nb_ddp.output.record import Output, RichOutput, RunRecord
from nb_ddp.output.terminal import Line, unstyled
from nb_ddp.views import chart, jupyter, markup, rows, status
from nb_ddp.views.prompts import Prompter
from nb_ddp.views.rich import RichView

_SAY_AFTER = 2.0
_SIGN_OF_LIFE_EVERY = 30.0
_SIGNS_PER_DOUBLING = 40  # after this many, the interval doubles, so that days of them fit
# Sizes are in bytes of the notebook. Two reserves are added to the budget: one for the quieter
# ranks, and one for the last lines.
_BUDGET, _RESERVE, _LINE_OVERHEAD = 450_000, 100_000, 20


@dataclass
class _Cursor:
    """How far one rank's output has been printed."""

    printed_at: float
    sign: str = ""
    next: int = 0
    cursor: int = 0
    spent: int = 0
    is_muted: bool = False
    rich_outputs: dict[int, int] = field(default_factory=dict)
    """The digest of each display that has been shown, by its key."""


class PlainView:
    def __init__(self, record: RunRecord) -> None:
        self._record = record
        self._id = uuid.uuid4().hex
        self._prompter = Prompter(record)
        self._is_notebook = jupyter.kernel() is not None
        self._places: dict[int, _Cursor] = {}
        self._spent = 0
        self._signs = 0
        self._notices = self._warnings = 0
        self._status: tuple[str, float] = ("", 0.0)
        self._said: set[str] = set()
        self._successor: RichView | None = None

    def draw(self) -> None:
        if self._successor:
            return self._successor.draw()
        self._draw_output(is_last=False)
        self._draw_warnings()
        record, now = self._record, time.monotonic()
        words = "\n".join(filter(None, [record.activity, *status.holdups(record)])).strip()
        if (gist := status.gist(words)) != self._status[0]:
            self._status = (gist, now)
        elif words and gist not in self._said and now - self._status[1] > _SAY_AFTER:
            self._said.add(gist)
            print(f"[ddp] {words}", flush=True)
        if not record.is_background:
            self.ask()

    def leave(self) -> None:
        if self._is_notebook:  # printed lines would land in other cells
            self._successor = RichView(self._record, wants_widget=False)
            self._successor.leave()

    def ask(self) -> None:
        is_drawn = self._record.is_background  # a background run's own thread draws it
        self._prompter.ask_if_due(lambda _: None if is_drawn else self._draw_output(is_last=False))

    def close(self) -> None:
        if self._successor:
            return self._successor.close()
        record = self._record
        self._draw_output(is_last=True)
        if record.metrics:
            latest = ", ".join(map(chart.describe, record.metrics.summaries(chart.MOST_CHARTS)))
            data = {"text/plain": f"[ddp] logged: {latest}"}
            if self._is_notebook:
                html = chart.charts(record.metrics, record.has_one_voice)
                jupyter.publish(data | {"text/html": html}, self._id)
            else:
                print(data["text/plain"])
        for number, data in enumerate(record.displays):
            if self._is_notebook:
                jupyter.publish(data, f"{self._id}-{number}")
            else:
                print(data["text/plain"])
        self._draw_warnings()
        for line in (*record.footer, *record.timing):
            print(f"[ddp] {line}")

    def _draw_warnings(self) -> None:
        for warning in self._record.warnings[self._warnings :]:
            self._warnings += 1
            print(f"[ddp] Warning: {warning}", file=sys.stderr, flush=True)

    def _draw_output(self, is_last: bool) -> None:
        record = self._record
        for notice in record.all_notices[self._notices :]:
            stream = sys.stderr if notice == record.alert else sys.stdout
            print(f"[ddp] {notice}", file=stream, flush=True)
        self._notices = len(record.all_notices)
        # Write once for all ranks, since in a kernel each flush sends a message.
        pending: list[str] = []
        for output in record.outputs:
            place = self._places.setdefault(output.rank, _Cursor(time.monotonic()))
            self._draw_rank(output, place, pending, is_last)
        _flush(pending)

    def _draw_rank(self, output: Output, place: _Cursor, pending: list[str], is_last: bool) -> None:
        screen = output.read(place.next)
        place.next = max(place.next, screen.top)
        # Nested progress bars move the cursor down and up again. So a line is printed only when the
        # cursor has been below it twice in a row.
        settled = min(screen.cursor, place.cursor) if screen.has_moved_up else screen.cursor
        end, place.cursor = math.inf if is_last else settled, screen.cursor
        lines = self._affordable(
            place, [line for line in screen.lines if line.number < end], is_last
        )
        self._withdraw(output.rank, place, screen.rich_outputs)
        rich_outputs = [
            each
            for each in screen.rich_outputs
            if each.number <= end and place.rich_outputs.get(each.key) != each.digest
        ]
        label = self._label(output.rank)
        items: list[Line | RichOutput] = [*rich_outputs, *lines]
        for item in sorted(items, key=lambda each: each.number):
            if isinstance(item, RichOutput):
                self._rich_output(output.rank, place, item, pending)
                continue
            if item.number > place.next:
                pending.append(f"{label}{rows.omission(item.number - place.next)}\n")
            pending.append(f"{label}{item.text}\n")
            place.next, place.printed_at = item.number + 1, time.monotonic()
        # A progress bar has no line break until it ends, so print it now and then as a sign of
        # life.
        interval = _SIGN_OF_LIFE_EVERY * 2 ** (self._signs // _SIGNS_PER_DOUBLING)
        if screen.lines and time.monotonic() - place.printed_at > interval:
            newest = screen.lines[-1]
            if newest.number >= place.next and newest.text != place.sign:
                self._signs += self._is_notebook
                pending.append(f"{label}{unstyled(newest.text)[:200]}\n")
            place.sign, place.printed_at = newest.text, time.monotonic()

    def _label(self, rank: int) -> str:
        return "" if self._record.has_one_voice else f"[rank {rank}] "

    def _affordable(self, place: _Cursor, lines: list[Line], is_last: bool) -> list[Line]:
        """In a notebook, keeps lines until the budget is spent, and the last lines at the end."""
        if not self._is_notebook:
            return lines
        size, count = len(self._record.outputs), 0
        while count < len(lines) and not place.is_muted:
            cost = len(json.dumps(lines[count].text)) + _LINE_OVERHEAD
            # The second test keeps one loud rank from silencing the others.
            if self._spent + cost > _BUDGET and place.spent + cost > _RESERVE // size:
                place.is_muted = True
            else:
                self._spent, place.spent, count = self._spent + cost, place.spent + cost, count + 1
        ending = rows.fitting(lines[count:][::-1] * is_last, _RESERVE // size, markup.shortened)
        return lines[:count] + [e._replace(text=markup.shortened(e.text)) for e in ending[::-1]]

    def _rich_output(
        self, rank: int, place: _Cursor, rich_output: RichOutput, pending: list[str]
    ) -> None:
        display, is_update = rich_output.display, rich_output.key in place.rich_outputs
        place.rich_outputs[rich_output.key] = rich_output.digest
        if self._is_notebook:
            _flush(pending)
            name = f"{self._id}-{rank}-{rich_output.key}"
            jupyter.publish(display.data, name, is_update, display.metadata)
        else:
            words = str(display.data.get("text/plain", ""))
            pending += [f"{self._label(rank)}{line}\n" for line in words.splitlines()]

    def _withdraw(self, rank: int, place: _Cursor, kept: list[RichOutput]) -> None:
        """Blanks the displays that the rank has cleared. Printed lines cannot be taken back."""
        for key in place.rich_outputs.keys() - {each.key for each in kept}:
            del place.rich_outputs[key]
            if self._is_notebook:
                jupyter.publish({"text/plain": ""}, f"{self._id}-{rank}-{key}", update=True)


def _flush(pending: list[str]) -> None:
    if pending:
        sys.stdout.write("".join(pending))
        sys.stdout.flush()
        pending.clear()
