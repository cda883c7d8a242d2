"""Remembers how each cell ran: for `%ddp export`, and to find the cell that a frame is in."""

import traceback
from typing import Any

from nb_ddp.base import sources
from nb_ddp.jupyter import hooks
from nb_ddp.model import spellings
from nb_ddp.model.lines import Origin
from nb_ddp.model.parts import Typed


class History:
    """`runs` has the cells that this kernel has run, as the fields of `export.notebook.Entry`."""

    def __init__(self, shell: Any) -> None:
        self._shell = shell
        self.flags: str | None = None
        self.typed = Typed()
        self._running: Any = None
        self._ddp_cells: dict[str, Origin] = {}
        self._late_errors: dict[int, str] = {}
        # Start with the cells run before `%load_ext`. From version 9, IPython knows which failed.
        errors = getattr(shell.history_manager, "exceptions", {})
        self.runs: dict[int, dict[str, Any]] = {
            number: {"source": source, "error": errors.get(number, {}).get("ename")}
            for number, source in enumerate(getattr(shell.history_manager, "input_hist_raw", ()))
        }
        hooks.of(shell).around(self._begin, self._record)

    @classmethod
    def of(cls, shell: Any) -> "History":
        """Returns the history, which is kept on the shell so that it survives `%reload_ext`."""
        if "_nb_ddp_history" not in vars(shell):
            shell._nb_ddp_history = cls(shell)
        history: History = shell._nb_ddp_history
        return history

    def _begin(self, info: Any) -> None:
        if info.store_history or self._running is None:  # `%%capture` runs a cell inside a cell
            self._running, self.typed = info, Typed(info.raw_cell)

    def _record(self, result: Any) -> None:
        if result is None or result.info is self._running:
            self._running = None
        if result is None or not result.info.store_history or result.execution_count is None:
            return
        source, error = result.info.raw_cell, result.error_before_exec or result.error_in_exec
        run = {"source": source, "identity": result.info.cell_id, "flags": self.flags}
        if error is not None:
            frames = traceback.walk_tb(error.__traceback__)
            line = next((n for frame, n in frames if frame.f_code.co_name == "<module>"), None)
            run |= {"error": type(error).__name__, "error_line": line and line + _blank(source)}
        self.runs[result.execution_count] = run
        self.flags = None

    def note_late_error(self, filename: str, error: BaseException) -> None:
        """Records the error of a cell that failed after it had gone to the background."""
        if origin := self._ddp_cells.get(filename):
            self._late_errors[origin.number] = type(error).__name__

    def outcomes(self) -> dict[int, dict[str, Any]]:
        late = {number: {"error": name} for number, name in self._late_errors.items()}
        return {number: run | late.get(number, {}) for number, run in self.runs.items()}

    def cache(self, body: str) -> tuple[str, str]:
        """Returns the cell's body, padded to match the editor's line numbers, and its file name."""
        typed = self._running.raw_cell if self._running else ""
        source = "\n" * spellings.lines_above(body, typed) + body
        count, self.typed = self._count(), Typed(source, self.flags)
        filename = self._shell.compile.cache(source, count, raw_code=source)
        self._ddp_cells[filename] = Origin(count, self._running and self._running.cell_id)
        return source, filename

    def origin(self, filename: str) -> Origin | None:
        """Returns the cell that a file name belongs to, if any. Safe to call from any thread."""
        if filename in self._ddp_cells:
            return self._ddp_cells[filename]
        # IPython releases and kernels name a cell's file differently, so match by its text.
        if (lines := sources.cell_lines(filename)) is None:
            return None
        text, manager = _plain("".join(lines)), self._shell.history_manager
        inputs = list(zip(manager.input_hist_parsed, manager.input_hist_raw, strict=False))
        for count in range(len(inputs) - 1, 0, -1):
            parsed, typed = inputs[count]
            if _plain(parsed) == text:
                is_running = count not in self.runs and self._running
                identity = self._running.cell_id if is_running else self._identity(count)
                return Origin(count, identity, _blank(typed))
        return None

    def _identity(self, count: int) -> str | None:
        identity: str | None = self.runs.get(count, {}).get("identity")
        return identity

    def _count(self) -> int:
        """The running cell's number. IPython 9 increments its count before a cell, and 8 after."""
        result = getattr(self._shell.displayhook, "exec_result", None)
        return int(getattr(result, "execution_count", None) or self._shell.execution_count)


def _plain(source: str) -> str:
    return source.replace("\r", "").strip()


def _blank(source: str) -> int:
    """Counts the blank lines at the top of a cell, which IPython drops."""
    return source[: len(source) - len(source.lstrip())].count("\n")
