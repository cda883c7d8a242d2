"""All that is known of a run, as plain data. It is shown, mirrored and stored from here."""

import copy
from dataclasses import dataclass, field, fields
from typing import Any, NamedTuple, cast

from nb_ddp import errors
from nb_ddp.base import text

Bundle = dict[str, Any]
"""As in Jupyter: content by MIME type."""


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
    """Variables that are no result, such as those of the cell's loops."""
    skips_weights: bool = False
    label: str = ""
    """What a difference means, if a feature knows. It replaces the advice to merge or gather."""


@dataclass
class RunReport:
    pool: str = ""
    """Such as `2 CPU ranks (gloo)`."""
    is_rehearsal: bool = False
    selected: tuple[int, ...] = ()
    seconds: float = 0
    """Once it has ended."""
    alert: str = ""
    """To be seen before all else."""
    notices: list[str] = field(default_factory=list)
    """To be seen before the output."""
    warnings: list[str] = field(default_factory=list)
    displays: list[Bundle] = field(default_factory=list)
    """The features' tables and pictures."""
    transfer: list[str] = field(default_factory=list)
    """What went to the ranks, what came into the kernel that shows the run, and what stayed."""
    differences: list[str] = field(default_factory=list)
    """The variables that differ between the ranks."""
    difference_rules: DifferenceRules = field(default_factory=DifferenceRules)
    summaries: list[str] = field(default_factory=list)
    """The features' lines in the footer."""
    timing: list[str] = field(default_factory=list)
    """Below the footer: the speed of a training, and what held it up."""
    paces: list[Any] = field(default_factory=list)
    """Once it has ended: each rank's `Pace`, or None."""
    culprit: int | None = None
    """The first rank to fail."""
    failure: Failure | None = None
    """Its error or its interrupt."""
    printed: list[list[str | Bundle]] = field(default_factory=list)
    """Each rank's lines and displays. A live run has these, and `points`, in its record."""
    points: list[Any] = field(default_factory=list)

    @property
    def footer(self) -> list[str]:
        first, rest = self.transfer[:1], self.transfer[1:]
        rehearsal = ["REHEARSAL"] * self.is_rehearsal
        return [*first, *self.differences, *rest, *self.summaries, *rehearsal]

    @property
    def all_notices(self) -> list[str]:
        return [self.alert] * bool(self.alert) + self.notices

    def copy(self) -> "RunReport":
        """Of a live record too, which is a report and more."""
        return RunReport(**{name: copy.copy(getattr(self, name)) for name in _FIELDS})

    def update(self, newer: "RunReport") -> None:
        """Lists stay the same objects, since the checks append to them."""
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
