"""Remembers how each cell ran, for `%ddp export`."""

import traceback
from typing import Any


class History:
    """The cells that this kernel has run, as the fields of `export.notebook.Entry`."""

    def __init__(self, shell: Any) -> None:
        self.flags: str | None = None
        # IPython knows the cells before `%load_ext`, and from version 9 which of them failed.
        errors = getattr(shell.history_manager, "exceptions", {})
        self.runs: dict[int, dict[str, Any]] = {
            number: {"source": source, "error": errors.get(number, {}).get("ename")}
            for number, source in enumerate(getattr(shell.history_manager, "input_hist_raw", ()))
        }

    def record(self, result: Any) -> None:
        if result is None or not result.info.store_history or result.execution_count is None:
            return
        source, error = result.info.raw_cell, result.error_before_exec or result.error_in_exec
        run = {"source": source, "identity": result.info.cell_id, "flags": self.flags}
        if error is not None:
            frames = traceback.walk_tb(error.__traceback__)
            line = next((n for frame, n in frames if frame.f_code.co_name == "<module>"), None)
            blank = source[: len(source) - len(source.lstrip())].count("\n")  # IPython drops them
            run |= {"error": type(error).__name__, "error_line": line and line + blank}
        self.runs[result.execution_count] = run
        self.flags = None
