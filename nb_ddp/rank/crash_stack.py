"""Writes the stack before `os._exit` or a SIGKILL to itself, which faulthandler cannot catch."""

import faulthandler
import os
import signal
from typing import Any

from nb_ddp.compat import patches
from nb_ddp.rank import python_events


def install(stacks: int) -> None:
    pid = os.getpid()

    def write_stack() -> None:
        if os.getpid() == pid:
            faulthandler.dump_traceback(stacks)

    def hear(event: str, arguments: tuple[Any, ...]) -> None:
        if arguments == (pid, signal.SIGKILL):
            write_stack()

    @patches.EXIT.wrap
    def exit(leave: Any, status: int) -> None:
        write_stack()
        leave(status)

    python_events.listen(["os.kill"], hear)
