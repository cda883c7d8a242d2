"""Says what a run or a pool is doing."""

import re
import time

from nb_ddp.base import text
from nb_ddp.diagnose import footer
from nb_ddp.diagnose.hang_report import table
from nb_ddp.model.lines import user_frame
from nb_ddp.output.record import Output, RankStatus, RunRecord, SessionRecord
from nb_ddp.output.terminal import unstyled

_PERCENT = re.compile(r"(\d{1,3})%\|")
_MEASURE = re.compile(r"[\d.,]+ (s|[KMGT]iB|B|objects|of|items|items/s)(?=[ ),]|$)", re.MULTILINE)


def holdups(record: RunRecord) -> list[str]:
    """Returns rows that say which ranks wait for which, and the line that each is on."""
    awaited = {rank for each in record.ranks for rank in each.waiting_for}
    rows = {}
    for each in record.ranks:
        if each.state != "failed" and (each.detail or each.rank in awaited):
            place = record.lines.innermost(each.stack) if each.stack else ""
            place = f"at {place}" if user_frame(each.stack) else place
            rows[each.rank] = f"{each.detail} {place}".strip()
    return table(rows)


def rate(ranks: list[RankStatus]) -> list[str]:
    rates = [each.pace.steps_a_second for each in ranks if each.pace]
    return [text.rate(min(rates))] if rates else []


def whereabouts(record: RunRecord) -> list[str]:
    """Says where a run is if it has left its cell: in the background, or detached."""
    if not record.is_background:
        return []
    place = f"detached as {record.detached_as}" if record.detached_as else "in the background"
    is_asking = any(each.prompt for each in record.outputs)
    return [place, *["a rank waits for input: run %ddp wait to answer"] * is_asking]


def of_session(record: SessionRecord) -> str:
    if (pool := record.pool) is None:
        return "No pool is running."
    state = pool.damage or ("ready" if pool.is_ready else "starting")
    rows = [f"{pool.layout}, up {time.monotonic() - pool.started:.0f} s: {state}"]
    if (run := record.running) and run.is_background:
        age = duration(time.monotonic() - run.started)
        rows.append(f"  a run of {age} so far, {', '.join(whereabouts(run))}")
    rows += [
        f"  rank {each.rank}  {each.state:<8}  pid {each.pid or '-'}  {each.device}"
        + (f"  on {each.host}" if pool.layout.hosts else "")
        for each in pool.ranks
    ]
    rows += [
        f"  only on the ranks: {name} ({record.held[name].reason})"
        for name in footer.only_on_ranks(record.held)
    ]
    return "\n".join(rows)


def gist(words: str) -> str:
    """Drops the seconds, bytes and counts, so that a status stays the same while they rise."""
    return _MEASURE.sub("", words)


def progress(output: Output) -> float | None:
    """Returns the fraction done of the outermost progress bar that is still moving."""
    screen = output.read(last=8)
    for line in screen.lines:
        if line.number >= screen.cursor and (match := _PERCENT.search(unstyled(line.text))):
            return min(1, int(match[1]) / 100)
    return None


def duration(seconds: float) -> str:
    minutes, rest = divmod(int(seconds), 60)
    if minutes >= 60:
        return f"{minutes // 60} h {minutes % 60} min"
    return f"{minutes} min {rest} s" if minutes else f"{seconds:.{2 if seconds < 1 else 1}f} s"
