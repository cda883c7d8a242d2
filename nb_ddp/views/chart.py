"""Draws what `nb_ddp.log` recorded, as SVG images that also show in an untrusted notebook."""

import base64
import math
from html import escape

from nb_ddp.output.metrics import Curve, Metrics, Summary, item_of
from nb_ddp.views import markup

MOST_CHARTS = 12
_MOST_POINTS = 12_000
_WIDTH, _HEIGHT, _LEFT, _RIGHT, _TOP, _BOTTOM = 340, 130, 46, 332, 6, 112
_DIGIT_WIDTH = 6.4
_MEAN = "#8a8a8a"


def describe(summary: Summary) -> str:
    spoiled = f" ({summary.not_finite:,} not finite)" if summary.not_finite else ""
    return f"{summary.name[:60]} {summary.latest:.4g}{spoiled}"


def charts(metrics: Metrics, has_one_voice: bool = False) -> str:
    summaries = metrics.summaries(MOST_CHARTS)
    if not summaries:
        return ""
    per_curve = max(4, _MOST_POINTS // max(1, sum(len(each.curves) for each in summaries)))
    figures = []
    for each in summaries:
        svg = base64.b64encode(_svg(each, per_curve).encode()).decode()
        picture = markup.image("image/svg+xml", svg, f"Chart of {describe(each)}", _WIDTH)
        title = f'<div style="padding-left:{_LEFT}px"><b>{escape(describe(each))}</b></div>'
        figures.append(f'<div style="margin-right:12px">{title}{picture}</div>')
    ranks = [] if has_one_voice else sorted({rank for each in summaries for rank in each.curves})
    keys = [f'<span style="color:{_colour(r)}">{_name(r)}</span>' for r in ranks[:8]]
    keys += ["..."] * (len(ranks) > 8) + [f'<b style="color:{_MEAN}">mean</b>'] * (len(ranks) > 1)
    if len(metrics) > MOST_CHARTS:
        keys.append(f"{len(metrics) - MOST_CHARTS} more in <code>nb_ddp.history()</code>")
    return (
        f'<div style="display:flex;flex-wrap:wrap;margin-top:6px">{"".join(figures)}</div>'
        f'<div style="padding-left:{_LEFT}px;font-size:0.85em">{" &nbsp; ".join(keys)}</div>'
    )


def _name(source: int) -> str:
    return f"rank {source}" if (item := item_of(source)) is None else f"item {item}"


def _colour(source: int) -> str:
    return markup.rank_colour(source if (item := item_of(source)) is None else item)


def _svg(summary: Summary, per_curve: int) -> str:
    points = [point for curve in summary.curves.values() for point in curve] or [(0, 0)]
    xs, ys = (_extent(values) for values in zip(*points, strict=True))
    levels = _labelled(_ticks(*ys))
    left = max(_LEFT, 6 + math.ceil(_DIGIT_WIDTH * max(map(len, levels.values()))))

    def place(x: float, y: float) -> tuple[float, float]:
        across, up = (x - xs[0]) / (xs[1] - xs[0]), (y - ys[0]) / (ys[1] - ys[0])
        return left + across * (_RIGHT - left), _BOTTOM - up * (_BOTTOM - _TOP)

    def path(curve: Curve, colour: str, width: float, opacity: float) -> str:
        # The last point comes twice, so that a curve of one point is a dot.
        thinned = [*curve[:: 1 + len(curve) // per_curve], *curve[-1:]]
        corners = " ".join("{:.1f},{:.1f}".format(*place(*point)) for point in thinned)
        return (
            f'<polyline points="{corners}" fill="none" stroke="{colour}" opacity="{opacity}" '
            f'stroke-width="{width if len(curve) > 1 else 5}"/>'
        )

    parts = []
    for tick, label in levels.items():
        y = place(xs[0], tick)[1]
        parts.append(f'<path d="M{left} {y:.1f}H{_RIGHT}" stroke="#888" opacity="0.25"/>')
        parts.append(f'<text x="{left - 5}" y="{y + 3:.1f}" text-anchor="end">{label}</text>')
    free_from = 0.0
    for tick, label in _labelled([tick for tick in _ticks(*xs) if tick == int(tick)]).items():
        half = _DIGIT_WIDTH * len(label) / 2
        x = min(place(tick, ys[0])[0], _WIDTH - half)
        if x - half >= free_from:
            parts.append(f'<text x="{x:.1f}" y="{_HEIGHT - 4}" text-anchor="middle">{label}</text>')
            free_from = x + half + 4
    is_alone = len(summary.curves) == 1
    for rank, curve in summary.curves.items():
        parts.append(path(curve, _colour(rank), *((1.8, 1) if is_alone else (1, 0.75))))
    if not is_alone:
        parts.append(path(summary.mean, _MEAN, 2.4, 1))
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {_WIDTH} {_HEIGHT}" fill="{_MEAN}" '
        'font-family="sans-serif" font-size="10" stroke-linecap="round" stroke-linejoin="round">'
        f"{''.join(parts)}</svg>"
    )


def _extent(values: tuple[float, ...]) -> tuple[float, float]:
    low, high = (max(-1e300, min(1e300, pick(values))) for pick in (min, max))
    if high - low > max(1e-300, abs(high) * 1e-12):
        return low, high
    margin = abs(high) / 10 if abs(high) > 1e-200 else 1
    return low - margin, high + margin


def _labelled(ticks: list[float]) -> dict[float, str]:
    """Labels the ticks with only as many digits as the step between them needs."""
    largest = max(map(abs, ticks), default=0) or 1
    step = ticks[1] - ticks[0] if len(ticks) > 1 else min(largest, 1)
    last_digit, first_digit = (math.floor(math.log10(it * 1.01)) for it in (step, largest))
    if last_digit >= 7 or first_digit >= 15 or first_digit < -4:
        style = f".{max(0, first_digit - last_digit)}e"
    else:
        style = f",.{max(0, -last_digit)}f"
    return {tick: format(tick, style) if tick else "0" for tick in ticks}


def _ticks(low: float, high: float) -> list[float]:
    """Returns two to five round numbers between `low` and `high`."""
    unit = 10.0 ** math.floor(math.log10((high - low) / 5))
    step = next(
        unit * factor for factor in (1, 2, 5, 10, 20) if (high - low) / (unit * factor) <= 5
    )
    return [step * n for n in range(math.ceil(low / step), math.floor(high / step) + 1)]
