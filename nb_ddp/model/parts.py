"""How a feature takes part in a run, on the kernel's side."""

from typing import Any, Protocol

from nb_ddp.model.layout import Layout
from nb_ddp.model.protocol import Execute
from nb_ddp.model.report import RunReport


class RunPart:
    """For one run. It goes to the background with the run, so it holds only data."""

    def prepare(self, cell: Execute, report: RunReport) -> None:
        """Before the ranks get the cell. It may change the cell's settings."""

    def answer(self, rank: int, request: Any) -> Any:
        """In a reader thread, for a request from its part in a rank."""

    def progress(self) -> tuple[str, float] | None:
        """What the view should show, and the share that is done."""
        return None

    def conclude(
        self, results: dict[int, Any], report: RunReport, layout: Layout, has_failed: bool
    ) -> None:
        """`results` are those of its parts in the ranks."""

    def hint(self, error: BaseException, raised: str) -> str:
        """A further line for the run's error. `raised` is the type of a rank's exception."""
        return ""


class Results(Protocol):
    """For a call whose values are not what the ranks return. It stays in the kernel."""

    def values(self, parts: dict[str, RunPart]) -> list[Any]: ...

    def explain(self, error: BaseException, parts: dict[str, RunPart]) -> BaseException: ...
