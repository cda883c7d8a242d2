"""The numbers that ranks log with `nb_ddp.log`."""

import math
import threading
from array import array
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from statistics import fmean

Curve = list[tuple[float, float]]
Series = list[tuple[str, int, list[int], list[float]]]
"""A list of (name, rank, steps, values)."""
_MOST_BUCKETS = 240
_MOST_CURVES = 64
_RANKS = 1 << 20


def source_of(rank: int, item: int | None) -> int:
    """Returns the key of a curve: the rank, or in a map a number made from rank and item."""
    return rank if item is None else rank + _RANKS * (item + 1)


def item_of(source: int) -> int | None:
    return source // _RANKS - 1 if source >= _RANKS else None


@dataclass
class Summary:
    """One metric, at the resolution of a small chart."""

    name: str
    curves: dict[int, Curve]
    mean: Curve
    latest: float
    """The mean of the ranks' last values."""
    not_finite: int


@dataclass
class _Metric:
    steps: dict[int, "array[int]"] = field(default_factory=lambda: defaultdict(lambda: array("q")))
    values: dict[int, "array[float]"] = field(
        default_factory=lambda: defaultdict(lambda: array("d"))
    )
    not_finite: int = 0
    width: int = 1
    buckets: dict[int, dict[int, list[float]]] = field(default_factory=dict)
    """For each range of `width` steps and each rank: a count, and the sums of steps and values."""

    def add(self, rank: int, step: int, value: float) -> None:
        self.steps[rank].append(step)
        self.values[rank].append(value)
        if not math.isfinite(value):
            self.not_finite += 1
            return
        if rank < _RANKS * (_MOST_CURVES + 1):
            self._merge(step // self.width, rank, 1, step, value)
        while len(self.buckets) > _MOST_BUCKETS:
            narrow, self.buckets = self.buckets, {}
            self.width *= 2
            for key, bucket in narrow.items():
                for each, sums in bucket.items():
                    self._merge(key // 2, each, *sums)

    def _merge(self, key: int, rank: int, count: float, steps: float, values: float) -> None:
        sums = self.buckets.setdefault(key, {}).setdefault(rank, [0, 0, 0])
        sums[0] += count
        sums[1] += steps
        sums[2] += values

    def summary(self, name: str) -> Summary:
        curves: dict[int, Curve] = {
            it: [] for it in sorted(self.values) if (item_of(it) or 0) < _MOST_CURVES
        }
        mean = []
        for _, bucket in sorted(self.buckets.items()):
            points = {rank: (x / count, y / count) for rank, (count, x, y) in bucket.items()}
            for rank, point in points.items():
                curves[rank].append(point)
            xs, ys = zip(*points.values(), strict=True)
            mean.append((fmean(xs), sum(ys) / len(ys)))
        latest = sum(values[-1] for values in self.values.values()) / len(self.values)
        return Summary(name, curves, mean, latest, self.not_finite)


class Metrics:
    """The logged metrics of one run. Reader threads add to them, and views read them."""

    def __init__(self) -> None:
        self.version = 0
        self._lock = threading.Lock()
        self._metrics: dict[str, _Metric] = defaultdict(_Metric)

    def __len__(self) -> int:
        return len(self._metrics)

    def add(self, rank: int, points: Iterable[tuple[str, int, float]]) -> None:
        with self._lock:
            for name, step, value in points:
                self._metrics[name].add(rank, step, value)
            self.version += 1

    def counts(self) -> dict[tuple[str, int], int]:
        """Returns the number of points so far, by name and rank."""
        with self._lock:
            return {(n, r): len(it) for n, m in self._metrics.items() for r, it in m.steps.items()}

    def since(self, counts: dict[tuple[str, int], int]) -> Series:
        with self._lock:
            return [
                (name, rank, steps[start:].tolist(), metric.values[rank][start:].tolist())
                for name, metric in self._metrics.items()
                for rank, steps in metric.steps.items()
                if (start := counts.get((name, rank), 0)) < len(steps)
            ]

    def extend(self, series: Series) -> None:
        for name, rank, steps, values in series:
            self.add(rank, ((name, *point) for point in zip(steps, values, strict=True)))

    def summaries(self, most: int) -> list[Summary]:
        with self._lock:
            return [each.summary(name) for name, each in list(self._metrics.items())[:most]]

    def rows(self) -> list[dict[str, float]]:
        """Returns a row per step and rank (or item). If a step has two values, the later wins."""
        rows: dict[tuple[int, int], dict[str, float]] = {}
        with self._lock:
            for name, metric in self._metrics.items():
                for source, steps in metric.steps.items():
                    own = {"rank": source % _RANKS}
                    own |= {} if (item := item_of(source)) is None else {"item": item}
                    for step, value in zip(steps, metric.values[source], strict=True):
                        rows.setdefault((step, source), {"step": step, **own})[name] = value
        return [rows[key] for key in sorted(rows)]
