"""`input()`, `getpass()` and the debugger, answered in the notebook."""

import io
import pdb
import re
import sys
import traceback
from typing import Any

from nb_ddp.base.sources import OWN_FOLDER, is_users_file
from nb_ddp.rank.notebook import link

_WAITS = re.compile("/torch/(distributed|autograd|nn/parallel)/")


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
    # A stop's interrupt may come while the error of an aborted collective is on its way out.
    while error.__context__ and not _passed_users_code(error):
        error = error.__context__
    debugger = _OnUsersFrames()
    debugger.reset()
    debugger.interaction(None, error.__traceback__)


def _passed_users_code(error: BaseException) -> bool:
    frames = traceback.walk_tb(error.__traceback__)
    return any(is_users_file(frame.f_code.co_filename) for frame, _ in frames)


class _OnUsersFrames(pdb.Pdb):
    def get_stack(self, f: Any, t: Any) -> tuple[list[Any], int]:
        """Leaves our frames out. A rank that was waiting starts at the user's line."""
        everything = super().get_stack(f, t)[0]
        stack = [it for it in everything if not it[0].f_code.co_filename.startswith(OWN_FOLDER)]
        files = [frame.f_code.co_filename for frame, _ in stack]
        own = [place for place, file in enumerate(files) if is_users_file(file)]
        was_waiting = isinstance(sys.last_value, KeyboardInterrupt) or any(
            map(_WAITS.search, files[-1:])
        )
        return stack or everything, own[-1] if own and was_waiting else max(0, len(stack) - 1)
