"""Prepares a process that a rank has forked, such as a loader's worker."""

import gc
import sys
from types import TracebackType


def prepare() -> None:
    # The child must not collect the rank's garbage, since freeing an old DDP wrapper calls the GPU.
    gc.freeze()
    report = sys.excepthook

    def unless_dropped(
        kind: type[BaseException], error: BaseException, traceback: TracebackType | None
    ) -> None:
        """Hides the worker's error when a stopped rank closes the connection during a fetch.

        That is not a fault, and its traceback would show in the next cell.
        """
        module = traceback.tb_frame.f_globals.get("__name__") if traceback else None
        is_hang_up = isinstance(error, (ConnectionError, EOFError))
        if not (is_hang_up and module == "multiprocessing.resource_sharer"):
            report(kind, error, traceback)

    sys.excepthook = unless_dropped
