"""A profile's table and picture."""

import base64
from html import escape

from nb_ddp.base import text
from nb_ddp.features.profile.data import UNTRACED, Profile
from nb_ddp.views import markup

_BLUE, _ORANGE, _GREEN, _PURPLE, _TEAL, _PINK = markup.RANK_COLOURS[:6]
_KINDS = {
    "data": _ORANGE,
    "forward and other": _GREEN,
    "backward": _BLUE,
    "optimizer": _PINK,
    "GPU kernels": _TEAL,
    "communication": _PURPLE,
}
_WIDTH, _LEFT, _LANE = 760, 110, 15
_NAME = "text-align:left;padding:1px 6px;white-space:pre-wrap;overflow-wrap:anywhere;min-width:5em"
_NUMBER = "text-align:right;padding:1px 6px;white-space:nowrap"
_MOST_COLUMNS, _LONGEST_NAME = 8, 48


def table(profile: Profile) -> list[list[str]]:
    """Returns the table's rows. With many ranks, it shows only the minimum and the maximum."""
    ranks = sorted({rank for rank, _ in profile.lanes})
    is_wide = len(ranks) > _MOST_COLUMNS
    unit = f"ms a step, over {profile.steps}" if profile.steps else "ms, from the cell's beginning"
    rows = [[unit, *(["least", "most"] if is_wide else [f"rank {each}" for each in ranks])]]
    for indent, costs in (("", profile.phases), ("  ", profile.operators)):
        if indent and costs:
            rows.append(["most costly operators", *[""] * (len(rows[0]) - 1)])
        for name, by_rank in costs.items():
            values = [by_rank.get(rank, 0) for rank in ranks]
            values = [min(values), max(values)] if is_wide else values
            rows.append([indent + name[:_LONGEST_NAME], *(f"{each:.2f}" for each in values)])
    return rows


def as_text(profile: Profile) -> str:
    rows = table(profile)
    first = max(len(row[0]) for row in rows)
    lines = [row[0].ljust(first) + "".join(it.rjust(10) for it in row[1:]) for row in rows]
    return "\n".join([*map(str.rstrip, lines), _whereabouts(profile)])


def _whereabouts(profile: Profile) -> str:
    return f"The trace of all ranks is in `{profile.file}`. Open it at ui.perfetto.dev."


def picture(profile: Profile) -> str:
    if not profile.lanes:
        return ""
    svg = base64.b64encode(_svg(profile).encode()).decode()
    steps = text.count(profile.steps, "step") if profile.steps else "the cell's beginning"
    image = markup.image("image/svg+xml", svg, f"The ranks on one clock, over {steps}", _WIDTH)
    kinds = (name for name in profile.phases if name != UNTRACED)
    keys = (f'<span style="color:{_KINDS[name]}">■</span>&nbsp;{name}' for name in kinds)
    legend = " &nbsp; ".join([*keys, f"blank: {UNTRACED}"])
    return f'<div>{image}</div><div style="font-size:0.85em;margin-bottom:6px">{legend}</div>'


def as_html(profile: Profile) -> str:
    """In a narrow pane the names wrap, so that the numbers stay in sight."""
    rows = "".join(
        f'<tr><td style="{_NAME}">{escape(name)}</td>'
        + "".join(f'<td style="{_NUMBER}">{each}</td>' for each in values)
        + "</tr>"
        for name, *values in table(profile)
    )
    numbers = f'<div style="overflow-x:auto"><table style="table-layout:auto">{rows}</table></div>'
    return f"{picture(profile)}{numbers}<div>{markup.sentence(_whereabouts(profile))}</div>"


def _svg(profile: Profile) -> str:
    length = max(each.end for lane in profile.lanes.values() for each in lane)
    scale, parts, y = (_WIDTH - _LEFT - 8) / length, [], 0
    for (rank, name), lane in profile.lanes.items():
        is_first = next(it for r, it in profile.lanes if r == rank) == name
        y += 5 * is_first
        label = f"rank {rank} {name}" if is_first else name
        parts.append(f'<text x="{_LEFT - 6}" y="{y + 10}" text-anchor="end">{label}</text>')
        for kind, colour in _KINDS.items():
            steps = (
                f"M{_LEFT + start * scale:.1f} {y + 6}h{max(0.3, (end - start) * scale):.1f}"
                for start, end, own in lane
                if own == kind
            )
            parts.append(f'<path d="{"".join(steps)}" stroke="{colour}" stroke-width="12"/>')
        y += _LANE
    for tick, anchor in enumerate(("start", "middle", "middle", "middle", "end")):
        x, words = _LEFT + tick * length * scale / 4, f"{tick * length / 4:.4g} ms"
        parts.append(f'<text x="{x:.0f}" y="{y + 13}" text-anchor="{anchor}">{words}</text>')
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {_WIDTH} {y + 18}" '
        f'font-family="sans-serif" font-size="11" fill="{markup.GREY}">{"".join(parts)}</svg>'
    )
