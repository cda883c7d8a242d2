"""This process's session. A kernel has one notebook.

The session, and most of the package with it, is loaded at its first use and not by `%load_ext`.
"""

import functools
import sys
from typing import TYPE_CHECKING, Any

from nb_ddp.errors import DDPError
from nb_ddp.model.options import Request
from nb_ddp.settings import DDP
from nb_ddp.views import jupyter, sidebar

if TYPE_CHECKING:
    from nb_ddp.session.session import Session

settings = DDP()
opened: "Session | None" = None


def session() -> "Session":
    global opened
    if opened is None:
        from nb_ddp.session.session import Session
        from nb_ddp.views.choice import open_view

        shell = jupyter.shell()
        namespace = shell.user_global_ns if shell else vars(sys.modules["__main__"])
        opened = Session(namespace, settings, open_view)
        if shell:
            opened.cell_name = lambda it: " ".join(shell.compile.format_code_name(it) or ()) or None
            attach(shell)
    return opened


@functools.cache
def attach(shell: Any) -> None:
    sidebar.start(lambda: opened.record() if opened else None, _press)


def _press(button: str) -> str:
    from nb_ddp.jupyter import commands

    try:
        if button == "doctor":
            return commands.check_up(session(), Request(), False)
        lost = session().stop() if button == "stop" else session().start(Request(), True)
        return "\n".join(lost)
    except DDPError as error:
        return str(error)
