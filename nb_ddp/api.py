"""The package's public functions."""

import inspect
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Literal, SupportsFloat, TypeVar, overload

from nb_ddp.base import interrupts
from nb_ddp.errors import PreflightError
from nb_ddp.jupyter import current
from nb_ddp.model import cells, options

if TYPE_CHECKING:
    from concurrent.futures import Future

    from nb_ddp.session.session import Session

_Result = TypeVar("_Result")


def require_platform() -> None:
    if sys.platform == "win32":
        raise PreflightError(
            "nb_ddp does not run on native Windows, which has no NCCL. Run Jupyter inside WSL 2: "
            "https://learn.microsoft.com/windows/wsl/install"
        )


def _require_kernel() -> None:
    require_platform()
    if "nb_ddp.rank.worker" in sys.modules:
        raise PreflightError("this is already a rank. Call it from an ordinary cell.")


def session() -> "Session":
    _require_kernel()
    return current.session()


def show_keywords(function: Callable[..., Any]) -> None:
    """Replaces `**flags` in the function's signature with each flag, for help and completion."""
    signature, parameter = inspect.signature(function), inspect.Parameter
    *own, _ = signature.parameters.values()
    flags = [
        parameter(key, parameter.KEYWORD_ONLY, default=None if flag.example else False)
        for key, flag in options.KEYWORDS.items()
    ]
    vars(function)["__signature__"] = signature.replace(parameters=[*own, *flags])


@overload
def run(
    function: Callable[..., _Result], /, *args: Any, background: Literal[True], **flags: Any
) -> "Future[list[_Result]]": ...
@overload
def run(function: Callable[..., _Result], /, *args: Any, **flags: Any) -> list[_Result]: ...
def run(
    function: Callable[..., _Result], /, *args: Any, **flags: Any
) -> "list[_Result] | Future[list[_Result]]":
    """Call `function(*args)` on every rank, and return each rank's result.

    The options are those of `%%ddp`. As in a cell, what rank 0 changes in place comes back: a model
    that is passed in is trained afterwards. The pool stays warm for the next call.

    With `background`, it returns a `concurrent.futures.Future` of that list at once.
    """
    _require_kernel()
    if not callable(function):
        raise TypeError(f"nb_ddp.run needs a function, not {type(function).__name__}")
    return call(cells.call_cell, (function, args), options.from_keywords("run", flags))


show_keywords(run)


def call(
    make_cell: Callable[[], cells.Cell], arguments: object, asked: options.Options
) -> "list[Any] | Future[list[Any]]":
    """Runs a generated cell that reads `arguments`, and returns the values that it produced."""
    opened = session()
    with interrupts.guarded(), opened.turn():
        if asked.background:
            return opened.call_in_background(make_cell, arguments, asked)
        with opened.calling_with(arguments):
            return opened.execute(make_cell(), asked).values


def peek(name: str) -> Any:
    """A copy of rank 0's variable, also while a run goes on in the background.

    It is taken between two optimizer steps, and changes nothing in the run. `name` may go on with
    attributes and items, as in `peek("trainer.model")`.
    """
    return session().peek(name)


def gather(name: str) -> list[Any]:
    """A copy of every rank's variable `name`, in the order of the ranks."""
    if not (isinstance(name, str) and name.isidentifier()):
        raise TypeError('nb_ddp.gather takes a variable\'s name, as in gather("loss")')
    return session().gather(name)


def merge(name: str) -> Any:
    """One array, tensor, frame, list or dict from the parts of `name` that the ranks have filled.

    It raises `StateError` if two ranks have different values in one place.
    """
    if not (isinstance(name, str) and name.isidentifier()):
        raise TypeError('nb_ddp.merge takes a variable\'s name, as in merge("predictions")')
    return session().merge(name)


def log(step: int | None = None, **values: SupportsFloat) -> None:
    """In a rank: add a point to the cell's live chart, as in `nb_ddp.log(loss=loss)`.

    `step` defaults to the one after that name's last. Outside a rank, this does nothing.
    """
    if link := sys.modules.get("nb_ddp.rank.notebook.link"):
        link.log(step, values)


def history() -> list[dict[str, float]]:
    """What the latest cell that called `log` logged: a row per step and rank.

    A row is like `{"step": 0, "rank": 1, "loss": 2.3}`, so `pandas.DataFrame` takes the list.
    """
    return session().metrics.rows()


def load_ipython_extension(shell: Any) -> None:
    _require_kernel()
    from nb_ddp.compat import adapters
    from nb_ddp.jupyter import magics  # imported here because IPython is optional

    magics.install(shell)
    adapters.hook_the_kernel()


def unload_ipython_extension(shell: Any) -> None:
    from nb_ddp.jupyter import magics  # imported here because IPython is optional

    magics.uninstall(shell)
