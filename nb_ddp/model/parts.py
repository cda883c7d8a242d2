"""How a feature takes part in a run, on the kernel's side."""

from typing import Any, Protocol

from nb_ddp.model.layout import Layout
from nb_ddp.model.protocol import Execute
from nb_ddp.model.report import RunReport


class RunPart:
    """A feature's state for one run. It holds only data, since the run may move to a keeper."""

    is_a_mode = False
    """Whether what the cell leaves on the ranks must be used with this feature too."""

    def prepare(self, cell: Execute, report: RunReport) -> None:
        """Called before the ranks get the cell. It may change the cell's settings."""

    def answer(self, rank: int, request: Any) -> Any:
        """Answers a request from the feature's `RankPart`. Called in a reader thread."""

    def mutes(self, rank: int) -> bool:
        """Whether to leave out what that rank shows from now on. Its log still gets its text."""
        return False

    def progress(self) -> tuple[str, float] | None:
        """Returns the text that the view should show, and the fraction that is done."""
        return None

    def conclude(
        self, results: dict[int, Any], report: RunReport, layout: Layout, has_failed: bool
    ) -> None:
        """Called when the cell has ended, with the result of each rank's `RankPart`."""

    def hint(self, error: BaseException, raised: str) -> str:
        """Returns an extra line for the run's error. `raised` names a rank's exception type."""
        return ""


class Results(Protocol):
    """Builds the return values of a call like `map`, which differ from what the ranks return.

    It stays in the kernel.
    """

    def values(self, parts: dict[str, RunPart]) -> list[Any]: ...

    def explain(self, error: BaseException, parts: dict[str, RunPart]) -> BaseException: ...
