"""Says what `--auto` has done with a cell."""

import re
from collections.abc import Collection

from nb_ddp.base import text
from nb_ddp.model.protocol import Automatic

UNAUDITED = frozenset({"same_batches", "sampler_epoch", "data", "noise", "file_race"})
"""They would take the one loader that all ranks share for a mistake."""
LEFT_ALONE = "--auto: left alone, for this code is distributed already"
WHOLE = "Under `--auto`, the first two batches and all evaluation are whole on one GPU."
FORKED = (
    "Hint: Under --auto, a training loss and a batch's length are each rank's own, so a `break` or "
    "an `if` on them can part the ranks. Go by a validation loss, which is the same on all."
)
_DISTRIBUTED = re.compile(
    r"DDP|Distributed(DataParallel|Sampler)|FSDP|FullyShardedDataParallel|fully_shard|all_reduce"
    r"|Accelerator|Fabric"
)
_LOSSES = {"mean": "a mean", "sum": "a sum", "tokens": "a mean over its targets"}


def is_distributed(words: Collection[str]) -> bool:
    """By a cell's names. The ranks notice what these do not show."""
    return any(map(_DISTRIBUTED.fullmatch, words))


def summary(report: Automatic, ranks: int) -> str:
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


def warnings(report: Automatic) -> list[str]:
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


def parts(names: Collection[str]) -> list[str]:
    """For the footer: the results that differ between the ranks."""
    if not names:
        return []
    return [f"only rank 0's part of the training batches: {text.listing(names, 8)}"]
