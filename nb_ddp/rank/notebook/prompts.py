"""`input()`, `getpass()` and the debugger, answered in the notebook."""

import io
import pdb
import sys
from typing import Any

from nb_ddp.base.sources import OWN_FOLDER
from nb_ddp.rank.notebook import link


def ask(prompt: object = "", /, *, is_secret: bool = False) -> str:
    notebook = link.current()
    text = str(prompt).encode(errors="replace").decode()
    answer = notebook.ask(text, is_secret) if notebook else None
    if answer is None:
        raise EOFError("nobody is there to answer the prompt")
    return answer


def getpass(prompt: str = "Password: ", stream: object = None, **_: object) -> str:
    return ask(prompt, is_secret=True)


# So that a reference to it means the original in the kernel.
getpass.__module__ = "getpass"


class _Console(io.StringIO):
    """What the debugger says goes with its next prompt, so that the two appear together."""

    def take(self) -> str:
        said = self.getvalue()
        self.seek(0)
        self.truncate()
        return said

    def readline(self, size: int | None = -1, /) -> str:  # type: ignore[override]
        try:
            return ask(self.take()) + "\n"
        except EOFError:
            return ""


def _debugger() -> Any:
    console = _Console()
    skip = ["nb_ddp", "nb_ddp.*"]
    return pdb.Pdb(stdin=console, stdout=console, skip=skip, nosigint=True)


def set_trace(*_: object, header: str | None = None, **__: object) -> None:
    debugger = _debugger()
    if header is not None:
        debugger.message(header)
    debugger.set_trace(sys._getframe(1))


def post_mortem() -> None:
    error = getattr(sys, "last_value", None)
    if error is None:
        print("This rank has no exception from the last cell.")
        return
    traceback = error.__traceback__
    while traceback.tb_next and traceback.tb_frame.f_code.co_filename.startswith(OWN_FOLDER):
        traceback = traceback.tb_next
    debugger = _debugger()
    debugger.reset()
    debugger.interaction(None, traceback)
