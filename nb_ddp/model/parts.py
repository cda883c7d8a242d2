"""How a feature takes part in a run, on the kernel's side."""

import ast
from collections.abc import Callable, Collection
from types import CodeType
from typing import Any, NamedTuple, Protocol

from nb_ddp.model.layout import Layout
from nb_ddp.model.protocol import Execute
from nb_ddp.model.report import RunReport
from nb_ddp.model.set_up import SetUp
from nb_ddp.settings import DDP


class Typed(NamedTuple):
    """The notebook's cell that has started a run."""

    text: str = ""
    flags: str | None = None
    """For a `%%ddp` cell, whose `text` is then its body."""


class Facts(NamedTuple):
    """A run that is about to begin."""

    code: CodeType
    tree: ast.Module | None
    source: str
    script: str
    """The source of the script that the cell runs, if it runs one."""
    typed: Typed
    namespace: dict[str, Any]
    read: set[str]
    settings: DDP
    layout: Layout
    selected: int
    parts: dict[str, Any]
    """The other features' `RunPart`s."""
    read_set_up: Callable[[], SetUp]
    set_up_cells: dict[str, CodeType]
    """By their source."""
    made_everywhere: Collection[str]
    """The variables that those cells make in each process, since they cannot travel."""


class Ending(NamedTuple):
    """A run whose results have been applied."""

    error: BaseException | None
    namespace: dict[str, Any]
    returned: Collection[str]
    was_killed: bool
    """Whether a rank has died of something outside its own code."""
    when_safe: Callable[[Callable[[], None]], None] | None
    """Calls its argument once all results are in the kernel. None if they are lost."""


class RunPart:
    """A feature's state for one run. It holds only data, since the run may move to a keeper."""

    is_a_mode = False
    """Whether what the cell leaves on the ranks must be used with this feature too."""

    holds_results = False
    """Whether it has `finished_work` and `take_work`."""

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

    def leave(self, detached_as: str) -> list[str]:
        """Called in the kernel before the run goes to a keeper. Returns notices."""
        return []

    def settle(self, ending: Ending) -> None:
        """Called in the kernel that has started the run."""

    def again(
        self, error: BaseException, repeat: Callable[[], None]
    ) -> Callable[[], object] | None:
        """For a run that has failed in the background: returns what starts it again, if any.

        `repeat` runs the same code with the same options, in the background.
        """
        return None

    def settle_without_a_kernel(self, error: BaseException | None, was_killed: bool) -> None:
        """Called in the keeper of a detached run whose kernel has gone, once its pool has ended."""

    def finished_work(self) -> tuple[Any, dict[int, bytes]]:
        """Plain data that describes the work, and the results so far."""
        raise NotImplementedError

    def take_work(self, plan: Any, results: dict[int, bytes]) -> None:
        """Called before `prepare`, when the run is resumed."""


class Results(Protocol):
    """Builds the return values of a call like `map`, which differ from what the ranks return.

    It stays in the kernel.
    """

    def values(self, parts: dict[str, RunPart]) -> list[Any]: ...

    def explain(self, error: BaseException, parts: dict[str, RunPart]) -> BaseException: ...
