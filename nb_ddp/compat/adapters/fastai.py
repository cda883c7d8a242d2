"""fastai's callbacks leave their records out of a pickle, but a notebook plots them."""

import sys
from typing import Any

from nb_ddp.compat.adapters.base import Adapter, without

ADAPTER = Adapter(
    views={
        ("fastai", "DataLoader"): lambda state: without(state, ("it",)),  # of a pass that was left
        ("fastai", "CSVLogger"): lambda state: without(state, ("file", "old_logger")),
        ("fastcore", "Stateful"): lambda state: without(state, ("mbar", "pbar")),
        ("fastcore", "GetAttr"): lambda state: state,
    }
)


def run_epoch(learner: Any, epoch: int) -> None:
    """One iteration of the loop in `Learner._do_fit`."""
    learner.epoch, cancelled = epoch, sys.modules["fastai.learner"].CancelEpochException
    learner._with_events(learner._do_epoch, "epoch", cancelled)
