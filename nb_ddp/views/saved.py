"""Renders a run in a form that a notebook can save: HTML with no script, and plain text."""

import json
import time
from collections.abc import Callable
from html import escape
from itertools import accumulate

from nb_ddp.base import text
from nb_ddp.output.record import RichOutput, RunRecord
from nb_ddp.output.terminal import unstyled
from nb_ddp.views import chart, costs, markup, rows, status
from nb_ddp.views.rows import Omission, Row

# The text is saved three times (merged, by rank and plain), and must stay well under 1 MB.
TEXT_BUDGET = 160_000
_MOST_UNSCROLLED, _SHORT_LINE = 40, 50
_UNFINISHED_TEXT, _UNFINISHED_DISPLAYS = 30_000, 200_000
_STOPS = "KeyboardInterrupt", "HangError", "BdbQuit"


def windows(record: RunRecord, budget: int) -> dict[int, list[Row]]:
    """Returns each rank's rows to show. The ranks that have output share the budget equally."""
    talkers = [output for output in record.outputs if output.version]
    found = {each.rank: rows.window(each, budget // len(talkers), markup.line) for each in talkers}
    return {rank: content for rank, content in found.items() if content}


def _windows_to_save(record: RunRecord) -> dict[int, list[Row]]:
    """Where the ranks have printed mostly the same, each gets the whole budget."""
    talkers = sum(bool(output.version) for output in record.outputs)
    found = windows(record, TEXT_BUDGET * talkers)
    merged = rows.merge(found)
    is_one_text = all(ranks == list(found) for ranks, _ in merged)
    texts = (row.content for own in found.values() for row in own if type(row.content) is str)
    by_rank = 0 if is_one_text else sum(len(json.dumps(markup.line(each))) for each in texts)
    labelled = sum(
        rows.cost(row.content, markup.line) for _, row in merged if type(row.content) is str
    )
    fits = talkers < 2 or (labelled <= TEXT_BUDGET and by_rank <= 2 * TEXT_BUDGET)
    return found if fits else windows(record, TEXT_BUDGET)


def bundle(record: RunRecord) -> dict[str, str]:
    by_rank = _windows_to_save(record)
    merged = rows.merge(by_rank)
    facts = [record.pool, status.duration(time.monotonic() - record.started)]
    if len(record.selected) < len(record.ranks):
        facts.insert(1, f"on {text.ranks(record.selected)}")
    if record.failure:
        blamed = record.failure.ranks or [record.culprit or 0]
        ending = "stopped" if record.failure.type in _STOPS else "failed"
        facts.insert(0, ending if record.culprit is None else f"{text.ranks(blamed)} failed")
    facts += [f"detached as {record.detached_as}"] * bool(record.detached_as)
    summary = " · ".join(filter(None, [*facts, *record.timing[:1], *record.footer]))
    output = _output(record, by_rank, merged)
    return _assembled(record, merged, output, _footer(record, facts), summary)


def _footer(record: RunRecord, facts: list[str]) -> str:
    """One line that opens to the detail. Only what needs attention stands outside it."""
    mark, colour = ("✕", markup.RED) if record.failure else ("✓", markup.GREEN)
    shown, folded = [*facts, *record.summaries], [*record.timing[:1], *record.transfer[:1]]
    if not record.timing and len(" · ".join([*shown, *folded])) <= _SHORT_LINE:
        shown, folded = [*shown, *folded], []
    words = " · ".join(filter(None, shown))
    line = f'<span style="color:{colour}">{mark}</span> {markup.sentence(words)}'
    is_slowed = len(record.timing) > 1
    shares = costs.shares(record.ranks) if record.timing else ""
    if detail := _lines(folded) + shares * (not is_slowed):
        line = (
            f'<details class="nb-ddp-footer"><summary style="cursor:pointer">{line}</summary>'
            f'<div style="padding-left:1.2em">{detail}</div></details>'
        )
    return line + _lines(record.remarks) + shares * is_slowed


def _lines(sentences: list[str]) -> str:
    return "".join(f"<div>{markup.sentence(each)}</div>" for each in sentences if each)


def unfinished(record: RunRecord, name: str, holdups: str, has_widget: bool) -> dict[str, str]:
    """Renders an unfinished run. The notebook may be saved with it, so its words must stay true.

    `name` is the CSS class by which the widget hides this HTML. Until the widget is drawn, this
    HTML hides the widget's output, which shows only an error. labextension/src/outputs.ts marks
    this HTML as ended when its kernel is gone.
    """
    merged = rows.merge(windows(record, _UNFINISHED_TEXT), is_live=True)
    displays = [row.content for _, row in merged if isinstance(row.content, RichOutput)]
    sizes = accumulate((each.size for each in displays[::-1]), initial=0)
    newest = {
        it.digest for it, n in zip(displays[::-1], sizes, strict=False) if n < _UNFINISHED_DISPLAYS
    }

    def draw(rich_output: RichOutput) -> str:
        if rich_output.digest in newest:
            return markup.rich_output(rich_output.display)
        return markup.pre("(a display, kept for the end of the run)", f"color:{markup.GREY}")

    output = _bounded(_merged(record, merged, draw), len(merged) + 20 * len(newest))
    output += markup.banner(holdups, is_loud=True) if holdups else ""
    age = status.duration(time.monotonic() - record.started)
    when = f"{time.strftime('%H:%M:%S %Z')}, after {age}"
    facts = [f"not finished at {when}", record.pool, *status.whereabouts(record), record.activity]
    summary = " · ".join(filter(None, facts))
    fate = "✕ ended with its kernel"
    if record.detached_as:
        fate = f"→ outlives its kernel: %ddp attach {record.detached_as} collects it"
    ended = f"{fate} · {record.pool} · this is its output at {when}"
    undrawn = f".jp-OutputArea-child:has(+ * .{name}):not(:has(.nb-ddp-live))"
    words = f"<style>{undrawn} {{display:none}}</style>" * has_widget + f"… {escape(summary)}"
    last_line = f'<span class="nb-ddp-unfinished" data-ended="{escape(ended)}">{words}</span>'
    return _assembled(record, merged, output, last_line, summary, name)


def _assembled(
    record: RunRecord,
    merged: list[tuple[list[int], Row]],
    output: str,
    last_line: str,
    summary: str,
    name: str = "",
) -> dict[str, str]:
    # A background run has no cell to raise its error in, so the view shows the error.
    shows_error = record.is_background and not record.is_awaited_in_view
    error = str(record.failure or "") if shows_error else ""
    parts = [
        markup.notices(record.notices, record.alert),
        output,
        chart.charts(record.metrics, record.has_one_voice),
        *(each["text/html"] for each in record.displays),
        markup.warnings(record.warnings),
        markup.pre(escape(unstyled(error)), f"color:{markup.RED}") if error else "",
        f'<div style="color:{markup.GREY};font-size:0.9em">{last_line}</div>',
        markup.notices(record.timing[1:]),
    ]
    plain = [
        *(f"[ddp] {each}" for each in record.all_notices),
        *(
            f"[{text.ranks(ranks)}] " * (not record.has_one_voice) + _as_text(row)
            for ranks, row in merged
        ),
        *(f"[ddp] {chart.describe(each)}" for each in record.metrics.summaries(chart.MOST_CHARTS)),
        *(f"[ddp] Warning: {each}" for each in record.warnings),
        *filter(None, [error]),
        *(each["text/plain"] for each in record.displays),
        f"[ddp] {summary}",
        *(f"[ddp] {each}" for each in record.timing[1:]),
    ]
    # These classes keep MathJax away from dollar signs.
    classes = f"tex2jax_ignore mathjax_ignore {name}".rstrip()
    html = f'<div class="{classes}" style="padding-left:7px">{"".join(parts)}</div>'
    return {"text/html": html, "text/plain": "\n".join(plain)}


def _merged(
    record: RunRecord, content: list[tuple[list[int], Row]], draw: Callable[[RichOutput], str]
) -> str:
    if record.has_one_voice:
        return markup.rows((row for _, row in content), draw)
    return markup.merged(content, len(record.ranks), draw)


def _output(
    record: RunRecord, by_rank: dict[int, list[Row]], merged: list[tuple[list[int], Row]]
) -> str:
    drawn: set[int] = set()

    def draw_once(rich_output: RichOutput) -> str:
        if rich_output.digest in drawn:
            return markup.pre("(the display shown above)", f"color:{markup.GREY}")
        drawn.add(rich_output.digest)
        return markup.rich_output(rich_output.display)

    def draw(rich_output: RichOutput) -> str:
        drawn.add(rich_output.digest)
        return markup.rich_output(rich_output.display)

    def labelled(content: list[tuple[list[int], Row]], how: Callable[[RichOutput], str]) -> str:
        return _bounded(_merged(record, content, how), len(content))

    if all(ranks == list(by_rank) for ranks, _ in merged):
        return labelled(merged, draw)
    if record.culprit in by_rank:
        front = labelled([([record.culprit], row) for row in by_rank[record.culprit]], draw)
        rest = _folded("all ranks", labelled(merged, draw_once))
    else:
        front, rest = labelled(merged, draw), ""
    rest += "".join(
        _folded(f"rank {rank}", _bounded(markup.rows(content, draw_once), len(content)))
        for rank, content in by_rank.items()
        if rank != record.culprit
    )
    return f'{front}<div style="display:flex;flex-wrap:wrap;margin-top:2px">{rest}</div>'


def _bounded(inner: str, count: int) -> str:
    """Makes long output scroll. A reversed column starts scrolled to its end, with no script."""
    style = "display:flex;flex-direction:column-reverse;max-height:36em;overflow:auto"
    return f'<div style="{style}"><div>{inner}</div></div>' if count > _MOST_UNSCROLLED else inner


def _folded(title: str, inner: str) -> str:
    """Returns a collapsible section, the nearest thing to a tab that works without a script."""
    return (
        f'<details style="margin-right:12px;max-width:100%"><summary style="cursor:pointer;'
        f'color:{markup.GREY};font-size:0.9em">{escape(title)}</summary>{inner}</details>'
    )


def _as_text(row: Row) -> str:
    if isinstance(row.content, RichOutput):
        return str(row.content.display.data.get("text/plain", ""))[:200]
    if isinstance(row.content, Omission):
        return row.content.text
    return unstyled(markup.shortened(row.content))
