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


# This makes a pickled reference to our function resolve to the real `getpass` in the kernel.
getpass.__module__ = "getpass"


class _Console(io.StringIO):
    """Sends the debugger's output with its next prompt, so that the two appear together."""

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


def set_up_debugger(
    original: Any, debugger: Any, completekey: str = "tab", *rest: Any, **options: Any
) -> None:
    """Wraps `Pdb.__init__`, which every way of starting the debugger calls."""
    options |= dict(zip(("stdin", "stdout", "skip", "nosigint", "readrc"), rest, strict=False))
    if not (options.get("stdin") or options.get("stdout")):
        console, skip = _Console(), [*(options.get("skip") or ()), "nb_ddp", "nb_ddp.*"]
        options |= {"stdin": console, "stdout": console, "skip": skip, "nosigint": True}
        options.pop("mode", None)  # with `mode` set, `q` ends the process in Python 3.14
    original(debugger, completekey, **options)


def post_mortem() -> None:
    error = getattr(sys, "last_value", None)
    if error is None:
        print("This rank has no exception from the last cell.")
        return
    traceback = error.__traceback__
    while traceback.tb_next and traceback.tb_frame.f_code.co_filename.startswith(OWN_FOLDER):
        traceback = traceback.tb_next
    debugger = pdb.Pdb()
    debugger.reset()
    debugger.interaction(None, traceback)
