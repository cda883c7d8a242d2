"""TensorBoard, wandb and tqdm: what writes belongs to the one process that made it."""

import contextlib
import importlib
import weakref
from typing import Any

from nb_ddp.compat import patches
from nb_ddp.compat.adapters.base import Adapter, Hooks, RankInfo, blanking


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
            with contextlib.suppress(OSError):  # it is closed
                writer.flush()


class KernelsRun:
    """Stands in a rank for the kernel's wandb run, to which `--auto` attaches the rank."""

    def __getattr__(self, name: str) -> Any:
        if name[0] == "_" or (run := importlib.import_module("wandb").run) is None:
            raise AttributeError(
                "This wandb run belongs to the kernel, and only a cell with `--auto` can use it. "
                "In other %%ddp cells, call `wandb.init` under `if rank == 0:`."
            )
        return getattr(run, name)


ADAPTER = Adapter(
    hooks={"torch.utils.tensorboard": _TensorBoard},
    bound=dict.fromkeys(
        [("wandb", "Run"), ("tqdm", "tqdm")], "it writes for the process that made it"
    ),
    loose={("tqdm", "tqdm"): lambda bar: "fp" not in vars(bar)},  # made with `disable=True`
    stand_ins={("wandb", "Run"): KernelsRun},
    # A writer without these opens a new file in its folder, which TensorBoard reads as one run.
    views={("torch", "SummaryWriter"): blanking(file_writer=None, all_writers=None)},
)
