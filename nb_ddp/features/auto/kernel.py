"""Decides whether `--auto` applies to a cell, and says what it has done."""

import marshal

from nb_ddp.base import text
from nb_ddp.errors import HangError
from nb_ddp.features.auto import trackers
from nb_ddp.features.auto.outcome import Outcome, Request
from nb_ddp.features.auto.words import is_distributed
from nb_ddp.model import names
from nb_ddp.model.layout import Layout
from nb_ddp.model.parts import RunPart
from nb_ddp.model.protocol import AFTERWARDS, Execute
from nb_ddp.model.report import RunReport

UNAUDITED = frozenset({"same_batches", "sampler_epoch", "data", "noise", "file_race", "devices"})
"""They would take the one loader that all ranks share, or an `nn.DataParallel`, for a mistake."""
LEFT_ALONE = "--auto: left alone, for this code is distributed already"
FORKED = (
    "Hint: Under --auto, every rank must take the same branches. Look for a condition on a value "
    "that differs between processes, such as a GPU's temperature, or an error that only one rank "
    "has caught."
)


class Part(RunPart):
    def prepare(self, cell: Execute, report: RunReport) -> None:
        # The ranks notice a distributed cell that its names do not give away.
        self._is_on = not is_distributed(names.usage(marshal.loads(cell.code)).words)
        self._report, report.has_one_voice = report, self._is_on
        self._is_a_cell = cell.filename != AFTERWARDS  # and no call of a handle
        self.is_a_mode = report.difference_rules.allows_rounding = self._is_on
        if self._is_on:
            cell.features.append("auto")
            cell.is_rewritten = self._is_a_cell
            cell.checks -= UNAUDITED
            self._wandb_run = trackers.kernels_wandb_run()
            cell.has_one_device, cell.has_own_noise = True, False

    def answer(self, rank: int, request: Request) -> trackers.WandbRun | None:
        if request == "leave alone":
            self._is_on = self._report.has_one_voice = False
        return self._wandb_run

    def mutes(self, rank: int) -> bool:
        return self._is_on and rank > 0

    def conclude(
        self, results: dict[int, Outcome], report: RunReport, layout: Layout, has_failed: bool
    ) -> None:
        outcome = results.get(0) if self._is_on else Outcome(is_left_alone=True)
        is_expected = self._is_a_cell and not has_failed
        if outcome and (outcome.split or outcome.is_left_alone or is_expected):
            report.summaries.append(summary(outcome, len(report.selected)))

    def hint(self, error: BaseException, raised: str) -> str:
        return FORKED if self._is_on and isinstance(error, HangError) else ""


def summary(outcome: Outcome, ranks: int) -> str:
    if outcome.is_left_alone:
        return LEFT_ALONE
    done = [text.count(outcome.split, "model call")] * bool(outcome.split)
    done += [f"the loading of {text.count(outcome.loaded, 'batch', 'batches')}"] * bool(
        outcome.loaded
    )
    words = f"{' and '.join(done)} split among {ranks} ranks" if done else "nothing was split"
    if outcome.sharded:
        words += f", with {text.size(outcome.sharded)} of weights sharded"
    return f"--auto: {words}" + f"; {text.listing(outcome.whole, 3)} ran whole" * bool(
        outcome.whole
    )
