"""Decides whether `--auto` applies to a cell, and says what it has done."""

import marshal
import re

from nb_ddp.base import text
from nb_ddp.errors import HangError
from nb_ddp.features.auto.outcome import Outcome
from nb_ddp.model import names
from nb_ddp.model.layout import Layout
from nb_ddp.model.parts import RunPart
from nb_ddp.model.protocol import Execute
from nb_ddp.model.report import RunReport

UNAUDITED = frozenset({"same_batches", "sampler_epoch", "data", "noise", "file_race"})
"""They would take the one loader that all ranks share for a mistake."""
LEFT_ALONE = "--auto: left alone, for this code is distributed already"
WHOLE = "Under `--auto`, the first two batches and all evaluation are whole on one GPU."
FORKED = (
    "Hint: Under --auto, a training loss and a batch's length differ between ranks, so a `break` "
    "or an `if` on them can make the ranks take different branches. Use a validation loss "
    "there, which is the same on all."
)
_DISTRIBUTED = re.compile(
    r"DDP|Distributed(DataParallel|Sampler)|FSDP|FullyShardedDataParallel|fully_shard|all_reduce"
    r"|Accelerator|Fabric"
)
_LOSSES = {"mean": "a mean", "sum": "a sum", "tokens": "a mean over its targets"}


class Part(RunPart):
    def prepare(self, cell: Execute, report: RunReport) -> None:
        # The ranks notice a distributed cell that its names do not give away.
        words = names.usage(marshal.loads(cell.code)).words
        self._is_on = not any(map(_DISTRIBUTED.fullmatch, words))
        if self._is_on:
            cell.features.append("auto")
            cell.checks -= UNAUDITED
            cell.has_one_device, cell.has_own_noise = True, False

    def conclude(
        self, results: dict[int, Outcome], report: RunReport, layout: Layout, has_failed: bool
    ) -> None:
        outcome = results.get(0) if self._is_on else Outcome(is_left_alone=True)
        if outcome:
            report.warnings += warnings(outcome)
            if outcome.split or not (has_failed and self._is_on):
                report.summaries.append(summary(outcome, len(report.selected)))
        if not (outcome and outcome.is_left_alone):
            report.difference_rules.label = "only rank 0's part of the training batches"
            report.difference_rules.skips_weights = True

    def hint(self, error: BaseException, raised: str) -> str:
        hint = WHOLE if raised == "OutOfMemoryError" else FORKED * isinstance(error, HangError)
        return hint if self._is_on else ""


def summary(report: Outcome, ranks: int) -> str:
    if report.is_left_alone:
        return LEFT_ALONE
    if not report.split:
        return "--auto: no batch was split, and every rank computed the same"
    losses = " or ".join(_LOSSES[each] for each in sorted(report.losses))
    check = f"the loss checked to be {losses}" if losses else "the loss NOT checked"
    return (
        f"--auto: {text.count(report.split, 'batch', 'batches')} split among {ranks} ranks, "
        f"{check}; a training loss is one rank's part"
    )


def warnings(report: Outcome) -> list[str]:
    found = []
    if report.unchecked and report.split:
        found.append(
            f"--auto could not check that the loss is a mean over the samples: {report.unchecked}. "
            "If it is not, the weights differ from those of one device."
        )
    if report.untrained:
        found.append(
            f"--auto split {text.count(report.untrained, 'batch', 'batches')} that no backward "
            "pass followed. What was computed from them is one rank's part."
        )
    return found
