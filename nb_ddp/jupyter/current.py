"""This process's one session, since a kernel serves one notebook.

The session, and most of the package with it, is loaded at its first use and not by `%load_ext`.
"""

import functools
import sys
from typing import TYPE_CHECKING, Any

from nb_ddp.base import interrupts
from nb_ddp.jupyter import hooks, waiting
from nb_ddp.jupyter.between import BetweenCells
from nb_ddp.jupyter.buttons import Buttons
from nb_ddp.jupyter.history import History
from nb_ddp.settings import DDP
from nb_ddp.views import jupyter, sidebar

if TYPE_CHECKING:
    from nb_ddp.output.record import SessionRecord
    from nb_ddp.session.session import Session

settings = DDP()
opened: "Session | None" = None


def session() -> "Session":
    global opened
    if opened is None:
        with interrupts.postponed():  # an interrupted import cannot be resumed
            from nb_ddp.jupyter.set_up import SetUpReader
            from nb_ddp.session.session import Session
            from nb_ddp.views.choice import open_view

        shell = jupyter.shell()
        namespace = shell.user_global_ns if shell else vars(sys.modules["__main__"])
        opened = Session(namespace, settings, open_view)
        if shell:
            opened.origin = History.of(shell).origin
            opened.on_late_error = History.of(shell).note_late_error
            opened.pools.typed = lambda: History.of(shell).typed
            opened.pools.read_set_up = SetUpReader(shell)
            opened.on_background_end = attach(shell).when_idle
    return opened


@functools.cache
def attach(shell: Any) -> BetweenCells:
    between = BetweenCells(shell, lambda: opened)
    if hasattr(jupyter.kernel(), "iopub_socket"):
        buttons = functools.partial(Buttons, shell, session)
        feed = sidebar.Feed(shell, _record, buttons, waiting.sentences)
        hooks.of(shell).around(feed.begin_cell, feed.end_cell)
    return between


def _record() -> "SessionRecord | None":
    return opened.record() if opened else None
