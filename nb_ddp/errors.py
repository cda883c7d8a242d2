"""The errors that a user sees. Each shows its own text, never this package's frames."""

import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TypeVar

_Error = TypeVar("_Error", bound=BaseException)


class DDPError(Exception):
    """The base of every error that nb_ddp raises."""

    def _render_traceback_(self) -> list[str]:
        return _render(self)


class RankError(DDPError):
    """A rank raised an exception, or died.

    `rank` is the first rank to fail, and `ranks` all that failed the same way. `cause` is its
    exception, or None if the process died. `others` has the text of every other rank's error.
    If it was the torchrun agent that died, `rank` is None.
    """

    def __init__(
        self,
        message: str,
        rank: int | None = None,
        cause: BaseException | None = None,
        ranks: tuple[int, ...] = (),
        others: dict[int, str] | None = None,
    ) -> None:
        super().__init__(message)
        self.rank = rank
        self.cause = cause
        self.ranks = ranks
        self.others = others or {}


class HangError(DDPError):
    """The ranks can never finish, their collectives do not match, or `--timeout` ran out."""


class StateError(DDPError):
    """A variable cannot travel between the kernel and the ranks."""

    path = ""
    """The path from a variable that the cell reads to the object that cannot be sent, and why."""


class PreflightError(DDPError):
    """The pool that was asked for cannot run here."""


class CellSyntaxError(DDPError):
    """Shown as `SyntaxError`. IPython would show the built-in error with nb_ddp's own frames."""


CellSyntaxError.__name__ = "SyntaxError"


def without_frames(error: _Error) -> _Error:
    """Make IPython show a built-in exception as it shows ours."""
    lines = _render(error)
    vars(error)["_render_traceback_"] = lambda: lines
    return error


@contextmanager
def releasing_frames() -> Iterator[None]:
    """A decorator that clears the local variables in an error's traceback.

    IPython keeps the last error, whose frames would otherwise keep the user's data alive.
    """
    callers = sys.exception()
    try:
        yield
    except (DDPError, KeyboardInterrupt) as error:
        link: BaseException | None = error
        while link is not None and link is not callers:
            traceback.clear_frames(link.__traceback__)
            link = link.__context__
        raise


def _render(error: BaseException) -> list[str]:
    return f"\x1b[1;31m{type(error).__name__}\x1b[0m: {error}".splitlines()
