"""TensorBoard, wandb and tqdm: a writer belongs to the one process that made it."""

import weakref
from typing import Any

from nb_ddp.compat import patches
from nb_ddp.compat.adapters.base import Adapter, Hooks, RankInfo

_WRITERS = [("torch", "SummaryWriter"), ("wandb", "Run"), ("tqdm", "tqdm")]


class _TensorBoard(Hooks):
    """Flushes the writers' events at the end of a cell, as the end of a script would."""

    def __init__(self, tensorboard: Any, place: RankInfo) -> None:
        self._writers: weakref.WeakSet[Any] = weakref.WeakSet()
        patches.TENSORBOARD.wrap(self._note)

    def _note(self, init: Any, writer: Any, *args: Any, **kwargs: Any) -> None:
        init(writer, *args, **kwargs)
        self._writers.add(writer)

    def end_cell(self, failed: bool) -> None:
        for writer in self._writers:
            writer.flush()


ADAPTER = Adapter(
    hooks={"torch.utils.tensorboard": _TensorBoard},
    bound=dict.fromkeys(_WRITERS, "it writes for the process that made it"),
    loose={("tqdm", "tqdm"): lambda bar: "fp" not in vars(bar)},  # made with `disable=True`
)
