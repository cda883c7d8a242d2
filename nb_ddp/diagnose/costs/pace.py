"""Splits a step's time into shares from the ranks' samples, and names any dominant cause."""

from collections import Counter, defaultdict, deque
from collections.abc import Collection
from dataclasses import dataclass, field
from statistics import fmean
from typing import NamedTuple

from nb_ddp.base import text
from nb_ddp.compat.accelerators import vendor_of
from nb_ddp.model.costs import Pace, Timings
from nb_ddp.model.layout import Layout
from nb_ddp.model.lines import Lines, user_frame
from nb_ddp.model.traffic import Frame, Stack

_LEAST_STEPS, _LEAST_SECONDS = 10, 2.0
_LOADER, _IMBALANCE, _COMMUNICATION = 0.4, 0.3, 0.5
"""The share of a step's time above which each cause counts as the bottleneck."""
_BY_CHANCE = 1.2
"""Two ranks' sampled stacks may differ by chance by this much, over the root of their count."""
_MOSTLY_IDLE = 0.4
_RECENT_REPORTS = 12
_MOST_UNMATCHED = 4096
_LATENCY_BOUND = 4 << 20


@dataclass
class _Rank:
    latest: Timings
    recent: deque[Timings] = field(default_factory=lambda: deque(maxlen=_RECENT_REPORTS))
    sums: Counter[str] = field(default_factory=Counter)

    def pace(self, since: Timings | None = None) -> Pace:
        now, sums = self.latest, self.sums
        # Waits for data are timed on the host, so discount the part in which the GPU had work.
        idle = min(1, sums["data"] / sums["data_on_host"]) if sums["data_on_host"] else 1
        data = min(1, idle * now.data_on_host / now.seconds)
        waiting = (1 - data) * min(1, sums["waiting"] / (sums["seconds"] - sums["data"] or 1))
        # While its own loader is busy, a GPU loses nothing by waiting for others.
        free = max(0, waiting - max(0, 1 - now.data_on_host / now.seconds))
        data, waiting = data + free, waiting - free
        steps, seconds = now.steps, now.seconds
        if since and since.steps < steps:
            steps, seconds = steps - since.steps, seconds - since.seconds
        return Pace(steps / seconds, data, 1 - data - waiting, waiting)


class _Laggard(NamedTuple):
    rank: int
    lead: float
    """The share of the time by which the others wait longer."""
    is_loading: bool


def _laggard(paces: dict[int, Pace]) -> _Laggard | None:
    if len(paces) < 2:
        return None
    rank = min(paces, key=lambda it: paces[it].waiting)
    others = [each for it, each in paces.items() if it != rank]
    lead = fmean(it.waiting for it in others) - paces[rank].waiting
    is_loading = paces[rank].data - fmean(it.data for it in others) > lead / 2
    return _Laggard(rank, lead, is_loading) if lead >= _IMBALANCE else None


class StepTimes:
    def __init__(self, ranks: Collection[int], layout: Layout, lines: Lines) -> None:
        self._count, self._layout, self._lines = len(ranks), layout, lines
        self._ranks: dict[int, _Rank] = {}
        self._places: dict[int, Counter[Frame | None]] = defaultdict(Counter)
        self._unmatched: dict[int, list[float]] = {}
        self._least_wait = self._all_waits = 0.0
        """Sums over the steps that all ranks timed. The least wait is communication alone."""
        self._doubt = 0.0
        """If above 0, most waits may only mean that equally slow hosts are out of phase."""

    def take(self, rank: int, timings: Timings, stack: Stack | None) -> Pace:
        """Adds a rank's timings. With a `stack`, the cell is running, and the rate is recent."""
        own = self._ranks.setdefault(rank, _Rank(timings))
        own.latest = timings._replace(samples=[])
        own.recent.append(own.latest)
        if stack:
            self._places[rank][user_frame(stack)] += 1
        for sample in timings.samples:
            for name in ("seconds", "data", "data_on_host", "waiting", "sent"):
                own.sums[name] += sample.weight * getattr(sample, name)
            self._doubt += sample.weight * sample.waiting * (1 if sample.is_in_doubt else -1)
            own.sums["steps"] += sample.weight  # type: ignore[assignment]
            (waits := self._unmatched.setdefault(sample.step, [])).append(sample.waiting)
            if len(waits) == self._count:
                self._least_wait += sample.weight * min(waits)
                self._all_waits += sample.weight * fmean(self._unmatched.pop(sample.step))
        while len(self._unmatched) > _MOST_UNMATCHED:
            del self._unmatched[next(iter(self._unmatched))]
        return own.pace(own.recent[0] if stack is not None else None)

    def _paces(self) -> dict[int, Pace]:
        """A short training has none, as warm-up would dominate."""
        is_short = any(
            it.latest.steps < _LEAST_STEPS or it.latest.seconds < _LEAST_SECONDS
            for it in self._ranks.values()
        )
        return {} if is_short else {rank: each.pace() for rank, each in self._ranks.items()}

    def conclude(self) -> list[str]:
        """Returns the footer's lines."""
        if not (paces := self._paces()):
            return []
        mean = Pace(*map(fmean, zip(*paces.values(), strict=True)))
        return [describe(mean), *filter(None, [self._verdict(paces, mean)])]

    def straggler(self) -> int | None:
        """The rank that the footer would blame if the cell ended now."""
        paces = self._paces()
        if (found := _laggard(paces)) is None or self._waits_for_workers(found):
            return None
        return found.rank if self._straggler(found, paces) else None

    def _waits_for_workers(self, found: _Laggard) -> bool:
        """Workers that have started sooner stay ahead, so the others' may be just as slow."""
        return found.is_loading and self._ranks[found.rank].latest.workers > 0

    def _verdict(self, paces: dict[int, Pace], mean: Pace) -> str | None:
        link = mean.waiting * self._least_wait / (self._all_waits or 1)
        found = _laggard(paces)
        if found and self._waits_for_workers(found):
            return self._loader(found.rank, paces[found.rank].data)
        if found and (words := self._straggler(found, paces)):
            return words
        if mean.data >= _LOADER:
            return self._loader(max(paces, key=lambda rank: paces[rank].data), mean.data)
        if link >= _COMMUNICATION and len(paces) > 1:
            return self._communication(link, mean)
        if self._all_waits and mean.waiting - link >= _IMBALANCE and self._doubt <= 0:
            return self._uneven(mean.waiting - link)
        return None

    def _loader(self, rank: int, share: float) -> str:
        own, here = self._ranks[rank].latest, self._layout.local_size
        spare = own.cores // here - 1
        fix = f"Give it `num_workers={min(spare, 16)}` and `persistent_workers=True`."
        if own.busy is not None and own.busy < _MOSTLY_IDLE * min(1, own.cores / here):
            fix = (
                "Loading mostly waits, as for a disk or a network, and needs no core of its own. "
                f"Give it `num_workers={max(4, 2 * own.workers)}` and `persistent_workers=True`."
            )
        elif own.workers >= min(spare, 16):
            fix = "There is no core for more workers: prepare the samples ahead of the training."
        return (
            f"The loader is the bottleneck: {share:.0%} of the time goes to waiting for data, with "
            f"{text.count(own.workers, 'worker')} a rank, and {text.count(own.cores, 'core')} for "
            f"{text.count(here, 'rank')}. {fix}"
        )

    def _straggler(self, found: _Laggard, paces: dict[int, Pace]) -> str | None:
        rank, lead, is_loading = found
        others, places = paces.keys() - {rank}, self._places

        def excess(frame: Frame) -> float:
            shares = {it: places[it][frame] / (places[it].total() or 1) for it in paces}
            return shares[rank] - fmean(shares[it] for it in others)

        frame = max(filter(None, places[rank]), key=excess, default=None)
        chance = _BY_CHANCE / (places[rank].total() or 1) ** 0.5
        if self._doubt > 0 and not (frame and excess(frame) >= max(lead / 2, chance)):
            return None
        place = f", mostly at {self._lines.at(frame)}" if frame else ""
        fix = (
            "Its loader is slower than theirs: spread the costly samples evenly."
            if is_loading
            else "Spread that work over the ranks, or do it less often. "
            "If every rank does the same work, this one's device is slower."
        )
        return (
            f"{self._layout.name_ranks([rank]).capitalize()} is a straggler{place}\n"
            f"The others wait {lead:.0%} of the time for it. {fix}"
        )

    def _communication(self, share: float, mean: Pace) -> str:
        sent = fmean(it.sums["sent"] / (it.sums["steps"] or 1) for it in self._ranks.values())
        fix = "Compute more between all-reduces: a larger batch, or accumulation under `no_sync()`"
        if sent >= _LATENCY_BOUND:
            fix += ". Or send less, with DDP's `bf16_compress_hook`"
        return (
            f"Communication is the bottleneck: {share:.0%} of the time "
            f"({1000 * share / mean.steps_a_second:.3g} ms a step) goes to exchanging "
            f"{text.size(sent)} a step over {_link(self._layout)}. {fix}."
        )

    def _uneven(self, share: float) -> str:
        cores, here = next(iter(self._ranks.values())).latest.cores, self._layout.local_size
        fix = "Give them batches of equal cost, as by grouping samples of similar length."
        if cores < here:
            fix = f"{text.count(here, 'rank')} share {text.count(cores, 'core')}: use fewer."
        return (
            f"The ranks take turns to be the slowest, and they wait {share:.0%} of the time. {fix}"
        )


def describe(pace: Pace) -> str:
    shares = f"data {pace.data:.0%}, computing {pace.computing:.0%}, other ranks {pace.waiting:.0%}"
    return f"{text.rate(pace.steps_a_second)} ({shares})"


def _link(layout: Layout) -> str:
    if len(layout.hosts) > 1:
        return f"the network between {text.listing(each.name for each in layout.hosts)}"
    if layout.backend == "gloo":
        return "gloo's loopback connections"
    if layout.without_p2p:
        return "the host's memory, since peer-to-peer is off"
    known = not layout.hosts and vendor_of(layout.gpus[0]).link(layout.gpus)
    return known or "the links between the GPUs"
