"""Shows each rank's share of time spent on data, on computing and on waiting."""

from nb_ddp.model.costs import Pace
from nb_ddp.output.record import RankStatus
from nb_ddp.views import markup

_ORANGE, _GREEN, _PURPLE = markup.RANK_COLOURS[1:4]
_SHARES = {"data": _ORANGE, "computing": _GREEN, "other ranks": _PURPLE}


def shares(ranks: list[RankStatus]) -> str:
    """Returns HTML with a bar for each rank that is training."""
    paces = {each.rank: each.pace for each in ranks if each.pace}
    if not paces:
        return ""
    bars = "".join(
        f'<div style="margin-right:16px;white-space:pre">rank {rank} {_bar(pace)}</div>'
        for rank, pace in paces.items()
    )
    keys = " / ".join(f'<span style="color:{it}">■</span> {name}' for name, it in _SHARES.items())
    return (
        '<div class="nb-ddp-shares" style="display:flex;flex-wrap:wrap;margin:4px 0;'
        f'font-size:0.9em">{bars}<div>share of the time: {keys}</div></div>'
    )


def _bar(pace: Pace) -> str:
    pieces = "".join(
        f'<span style="display:inline-block;height:9px;width:{90 * share:.0f}px;'
        f'background-color:{colour}"></span>'
        for share, colour in zip(pace[1:], _SHARES.values(), strict=True)
    )
    numbers = " / ".join(f"{100 * share:.0f}" for share in pace[1:])
    return f"{pieces} {numbers}%"
