"""Runs each check as its notes arrive, so that a warning appears as soon as it is certain."""

from collections.abc import Callable, Iterable
from typing import NamedTuple

from nb_ddp.base.threads import reporting
from nb_ddp.diagnose.audit import data, drift, files, steps
from nb_ddp.diagnose.audit.ledger import Ledger
from nb_ddp.model import notes
from nb_ddp.model.protocol import Failed


class _Check(NamedTuple):
    name: str
    reads: tuple[type, ...]
    judge: Callable[[Ledger], str | None]
    needs_different_batches: bool = False
    """If all ranks have the same batches, this check's warning would only repeat that."""


_CHECKS = (
    _Check("nan", (notes.Step,), steps.not_finite),
    _Check("drift", (notes.Step,), drift.drift),
    _Check("optimizer", (notes.Step,), steps.unstepped),
    _Check("graph", (notes.Cut,), steps.cut_graph),
    _Check("schedule", (notes.Schedule,), steps.short_schedule),
    _Check("no_sync", (notes.LateNoSync,), steps.late_no_sync),
    _Check("same_batches", (notes.ForwardInputs,), data.same_batches),
    _Check("sampler_epoch", (notes.SameOrder,), data.same_order),
    _Check("data", (notes.Epoch, notes.ForwardInputs), data.coverage, True),
    _Check("noise", (notes.Draw, notes.Epoch, notes.ForwardInputs), data.same_noise, True),
    _Check("file_race", (notes.Access, notes.Written), files.race),
)


class Verdicts:
    def __init__(self, ledger: Ledger, wanted: frozenset[str], warn: Callable[[str], None]) -> None:
        self.ledger = ledger
        self.spoken: set[str] = set()
        self._open = [check for check in _CHECKS if check.name in wanted]
        self._wanted, self._warn = wanted, warn

    def take(self, rank: int, new: Iterable[object]) -> None:
        kinds = set()
        for note in new:
            self.ledger.add(rank, note)
            kinds.add(type(note))
        self._ask([check for check in self._open if kinds.intersection(check.reads)])

    def conclude(self, failures: dict[int, Failed], has_steps: bool) -> None:
        self.ledger.is_over, self.ledger.failures, self.ledger.has_steps = True, failures, has_steps
        self._ask(list(self._open))

    def say(self, name: str, words: str) -> None:
        if name in self._wanted:
            self.spoken.add(name)
            self._warn(f"{words} (check: {name})")

    def _ask(self, checks: list[_Check]) -> None:
        for check in checks:
            if check.needs_different_batches and data.count_same_batches(self.ledger):
                continue
            self._open.remove(check)
            with reporting(f"check `{check.name}`", self._warn):
                if words := check.judge(self.ledger):
                    self.say(check.name, words)
                else:
                    self._open.append(check)
        self._open.sort(key=_CHECKS.index)
