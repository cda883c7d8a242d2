"""What `%ddp` does."""

import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from nb_ddp.base import text
from nb_ddp.doctor import report, selftest
from nb_ddp.jupyter import tools
from nb_ddp.jupyter.history import History
from nb_ddp.model import names, options
from nb_ddp.model.options import BadOption, Request
from nb_ddp.session.session import Session
from nb_ddp.views import status


class Commands:
    def __init__(self, shell: Any, session: Session, history: History) -> None:
        self._shell, self.session, self.history = shell, session, history

    def run(self, line: str) -> None:
        commands: dict[str, Callable[[list[str]], None]] = {
            "start": self._start,
            "stop": self._stop,
            "restart": lambda words: self._start(words, fresh=True),
            "status": self._status,
            "pull": self._pull,
            "logs": lambda words: tools.logs(self.session, words),
            "debug": lambda words: tools.debug(self.session, words),
            "doctor": self._doctor,
            "export": self._export,
        }
        command, *words = options.split(line) or ["status"]
        if command.startswith("-"):
            raise BadOption("to run a cell, make `%%ddp` (with two signs) its first line.")
        if command not in commands:
            raise BadOption(f"{command!r} is not a command. The commands: {', '.join(commands)}.")
        commands[command](words)

    def _start(self, words: list[str], fresh: bool = False) -> None:
        tell(self.session.start(options.parse_request(words), fresh))
        pool = self.session.pools.require()
        if pool.layout.is_rehearsal:
            tell([f"REHEARSAL: {pool.layout.lack_of_gpus}, so the pool has CPU ranks."])
        print(f"{pool.layout}: {'ready' if pool.is_ready else 'starting in the background'}.")

    def _stop(self, words: list[str]) -> None:
        _expect_nothing(words)
        was_running = self.session.pool is not None
        tell(self.session.stop())
        print("The pool is stopped." if was_running else "No pool is running.")

    def _status(self, words: list[str]) -> None:
        _expect_nothing(words)
        print(status.of_session(self.session.record()))

    def _pull(self, words: list[str]) -> None:
        wanted = ",".join(words).replace(",", " ").split()
        waiting = [name for name, held in self.session.held.items() if held.why != "stuck"]
        came = self.session.pull(wanted or [name for name in waiting if name != names.VALUE])
        print(
            f"Fetched from rank 0: {text.listing(came, 20)}."
            if came
            else "Nothing was newer on rank 0."
        )

    def _doctor(self, words: list[str]) -> None:
        request = options.parse_request([it for it in words if it not in ("--json", "--selftest")])
        if "--selftest" in words:
            selftest.run(request, self.session.settings, "--json" in words)
        else:
            print(check_up(self.session, request, "--json" in words))

    def _export(self, words: list[str]) -> None:
        from nb_ddp.export import command, notebook  # few notebooks need it

        entries = notebook.from_history(self.history.runs)
        print(command.from_kernel(words, entries, Path(self._shell.starting_dir)))


def _expect_nothing(words: list[str]) -> None:
    if words:
        raise BadOption(f"{words[0]!r} is not expected here.")


def check_up(session: Session, request: Request, as_json: bool) -> str:
    return report.check_up(request, session.settings, as_json, session.record().pool)[0]


def tell(notices: list[str]) -> None:
    for notice in notices:
        print(f"[ddp] {notice}", file=sys.stderr)
