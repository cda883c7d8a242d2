"""Training scripts often silence the ranks other than 0 and never undo it, expecting to exit."""

import builtins
import contextlib
import logging
import sys
from collections.abc import Container, Iterator

_PRINT = builtins.print


@contextlib.contextmanager
def undone() -> Iterator[None]:
    """Restores `print`, the standard streams and logging after a script has run."""
    before = builtins.print, sys.stdout, sys.stderr, logging.root.manager.disable
    try:
        yield
    finally:
        builtins.print, sys.stdout, sys.stderr = before[:3]
        logging.disable(before[3])


def notice(from_kernel: Container[object]) -> str | None:
    """A warning if an earlier cell has replaced `print` or `sys.stdout`.

    The replacement stays in place, since a later cell may rely on it.
    """
    if builtins.print is not _PRINT and builtins.print not in from_kernel:
        what = "`builtins.print`"
    elif not _reaches_the_kernel():
        what = "`sys.stdout`"
    else:
        return None
    return (
        f"An earlier cell has replaced {what} on ranks other than 0, so what they print may not "
        "show. `%ddp restart` undoes that."
    )


def _reaches_the_kernel() -> bool:
    try:
        return sys.stdout is sys.__stdout__ or sys.stdout.fileno() == 1
    except AttributeError:  # a wrapper of the user's usually passes the text on
        return sys.stdout is not None
    except (OSError, ValueError):
        return False
