"""All that is known about a run, as plain data for views, other processes and stored runs."""

import copy
from dataclasses import dataclass, field, fields
from typing import Any, NamedTuple, cast

from nb_ddp import errors
from nb_ddp.base import text

Bundle = dict[str, Any]
"""As in Jupyter: content by MIME type."""
Printed = str | Bundle | int
"""A line, a display, or a number of lines that were not kept."""


class Failure(NamedTuple):
    type: str
    text: str
    rank: int | None = None
    ranks: tuple[int, ...] = ()

    @classmethod
    def of(cls, error: BaseException) -> "Failure":
        rank, ranks = getattr(error, "rank", None), getattr(error, "ranks", ())
        return cls(type(error).__name__, text.message(error), rank, ranks)

    def __str__(self) -> str:
        return f"{self.type}: {self.text}" if self.text else self.type

    def exception(self) -> BaseException:
        if self.type == "RankError":
            return errors.RankError(self.text, self.rank, ranks=tuple(self.ranks))
        if self.type == "KeyboardInterrupt":
            return errors.without_frames(KeyboardInterrupt(self.text))
        return cast(Exception, getattr(errors, self.type, errors.DDPError)(self.text))


@dataclass
class DifferenceRules:
    """Which variables that differ between the ranks are worth a line in the footer."""

    is_wanted: bool = False
    scratch: list[str] = field(default_factory=list)
    """Temporary variables that are not results of the cell, such as its loop variables."""
    skips_weights: bool = False
    allows_rounding: bool = False
    """Whether the ranks compute the same values, which a GPU's sums may round in other ways."""


@dataclass
class RunReport:
    pool: str = ""
    """A description of the pool, such as `2 CPU ranks (gloo)`."""
    is_rehearsal: bool = False
    has_one_voice: bool = False
    """Only rank 0's output is kept, so it is shown with no rank's name."""
    selected: tuple[int, ...] = ()
    seconds: float = 0
    """The run's duration. It is set when the run ends."""
    alert: str = ""
    """A message that is shown above everything else."""
    notices: list[str] = field(default_factory=list)
    """Messages that are shown above the output."""
    warnings: list[str] = field(default_factory=list)
    displays: list[Bundle] = field(default_factory=list)
    """The features' tables and pictures."""
    transfer: list[str] = field(default_factory=list)
    """Lines on what went to the ranks, what came back to this kernel, and what stayed."""
    differences: list[str] = field(default_factory=list)
    """The variables that differ between the ranks."""
    difference_rules: DifferenceRules = field(default_factory=DifferenceRules)
    value_note: str = ""
    """Says that the cell's last expression has another value on other ranks."""
    summaries: list[str] = field(default_factory=list)
    """The features' lines in the footer."""
    timing: list[str] = field(default_factory=list)
    """Lines below the footer, on the speed of training and what slowed it down."""
    paces: list[Any] = field(default_factory=list)
    """Each rank's `Pace`, or None. The list is filled when the run ends."""
    culprit: int | None = None
    """The first rank to fail."""
    raised: list[int] = field(default_factory=list)
    """The ranks that have an exception, which includes those that were stopped."""
    failure: Failure | None = None
    """The error or the interrupt that ended the run."""
    printed: list[list[Printed]] = field(default_factory=list)
    """Each rank's output. A live run keeps this and `points` in its `RunRecord`."""
    points: list[Any] = field(default_factory=list)

    @property
    def footer(self) -> list[str]:
        rehearsal = ["REHEARSAL on CPU ranks"] * self.is_rehearsal
        return [*self.transfer[:1], *self.remarks, *self.summaries, *rehearsal]

    @property
    def remarks(self) -> list[str]:
        """The footer's lines on what is not as after an ordinary cell."""
        return [*self.differences, *self.transfer[1:], *filter(None, [self.value_note])]

    @property
    def all_notices(self) -> list[str]:
        return [self.alert] * bool(self.alert) + self.notices

    def copy(self) -> "RunReport":
        """Returns a plain `RunReport`, even if called on a live `RunRecord`, which extends it."""
        return RunReport(**{name: copy.copy(getattr(self, name)) for name in _FIELDS})

    def update(self, newer: "RunReport") -> None:
        """Copies `newer` in. Lists are updated in place, since the checks append to them."""
        for name in _FIELDS:
            if isinstance(own := getattr(self, name), list):
                own[:] = getattr(newer, name)
            else:
                setattr(self, name, getattr(newer, name))

    def as_json(self) -> dict[str, Any]:
        failure = self.failure and self.failure._asdict()
        own = {name: getattr(self, name) for name in _FIELDS}
        return own | {"failure": failure, "difference_rules": vars(self.difference_rules)}

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> "RunReport":
        report = cls(**data)
        report.selected = tuple(report.selected)
        report.failure = data["failure"] and Failure(**data["failure"])
        report.difference_rules = DifferenceRules(**data["difference_rules"])
        return report


_FIELDS = [each.name for each in fields(RunReport)]
