"""What `%ddp` does."""

import contextlib
import os
import shlex
import sys
from pathlib import Path
from typing import Any

from nb_ddp.base import interrupts, text
from nb_ddp.doctor import report, selftest
from nb_ddp.jupyter import tools
from nb_ddp.jupyter.history import History
from nb_ddp.jupyter.routing import Switch
from nb_ddp.keeper import listing
from nb_ddp.model import cells, features, options
from nb_ddp.model.options import BadOption, Request
from nb_ddp.session.session import Session
from nb_ddp.views import status

_WITHOUT_THE_POOL = ("doctor", "export", "logs", "ls")


class Commands:
    def __init__(self, shell: Any, session: Session, switch: Switch) -> None:
        self._shell, self.session, self._switch = shell, session, switch

    def run(self, line: str) -> Any:
        self._line = line
        command, *words = options.split(line) or ["status"]
        if command.startswith("-"):
            raise BadOption("to run a cell, make `%%ddp` (with two signs) its first line.")
        if command not in options.COMMANDS:
            known = ", ".join(options.COMMANDS)
            raise BadOption(f"{command!r} is not a command. The commands: {known}.")
        self._discard = "--discard" in words and "--discard" in options.COMMANDS[command]
        if command in ("start", "stop", "restart"):
            words = [word for word in words if word != "--discard"]
        with contextlib.nullcontext() if command in _WITHOUT_THE_POOL else interrupts.guarded():
            for each, feature in options.FEATURE_COMMANDS.items():
                if each.name == command:
                    return features.module(feature, "commands").run(words)
            return getattr(self, f"_{command}")(words)

    def _on(self, words: list[str]) -> None:
        asked = options.parse_options(shlex.join(words))
        if asked.everywhere:
            raise BadOption("--everywhere is for one cell at a time.")
        self._provide(asked.request, asked.fresh)
        self._switch.flags = shlex.join(
            word for word in words if word not in ("--fresh", "--discard")
        )
        print("From the next cell until `%ddp off`, cells run on the ranks.")

    def _off(self, words: list[str]) -> None:
        _expect_nothing(words)
        self._switch.flags = None
        print("Cells run in the kernel.")

    def _run(self, words: list[str]) -> None:
        start = next((i for i, it in enumerate(words) if it == "-m" or it.endswith(".py")), None)
        if start is None or words[start:] == ["-m"]:
            raise BadOption(
                "run takes a script, as in `%ddp run --gpus 2 train.py --lr 3`, or `-m name`."
            )
        asked = options.parse_options(shlex.join(words[:start]))
        script = [os.path.expanduser(word) for word in words[start:]]
        is_here = not (asked.request.hosts or asked.request.nodes)
        is_here &= not (self.session.pool and self.session.pool.layout.hosts)
        if asked.everywhere or (is_here and script[0] != "-m" and not os.path.isfile(script[0])):
            lack = f"there is no file {script[0]} in {os.getcwd()}."
            raise BadOption("--everywhere is for cells." if asked.everywhere else lack)
        self.session.execute(cells.script_cell(script), asked)

    def _restart(self, words: list[str]) -> None:
        request = options.parse_request(words)
        self._end_background()
        self._provide(request, fresh=True)

    def _start(self, words: list[str]) -> None:
        self._provide(options.parse_request(words), fresh=False)

    def _provide(self, request: Request, fresh: bool) -> None:
        tell(self.session.start(request, fresh, self._discard))
        pool = self.session.pools.require()
        if pool.layout.is_rehearsal:
            words = f"REHEARSAL: {pool.layout.lack_of_gpus}, so the pool has CPU ranks."
            print(f"[ddp] {words}", file=sys.stderr)
        print(f"{pool.layout}: {'ready' if pool.is_ready else 'starting in the background'}.")

    def _stop(self, words: list[str]) -> None:
        _expect_nothing(words)
        was_running = self.session.pool is not None or self.session.background is not None
        self._end_background()
        tell(self.session.stop(self._discard))
        print("The pool is stopped." if was_running else "No pool is running.")

    def _end_background(self) -> None:
        self.session.cancel()
        self.session.tell_news()

    def _status(self, words: list[str]) -> None:
        _expect_nothing(words)
        print(status.of_session(self.session.record()))
        if self._switch.flags is not None:
            print(f"Cells run on the ranks: %ddp on {self._switch.flags}".rstrip())

    def _wait(self, words: list[str]) -> None:
        _expect_nothing(words)
        self.session.wait()

    def _cancel(self, words: list[str]) -> None:
        _expect_nothing(words)
        if self.session.background is None:
            print("Nothing runs in the background.")
        elif (ending := self.session.cancel()) and not isinstance(ending, KeyboardInterrupt):
            raise ending
        else:
            self.session.tell_news()
            print(str(ending or "").partition("\n")[2], end="\n" * bool(ending))

    def _attach(self, words: list[str]) -> None:
        name, *more = [word for word in words if word != "--background"] or [""]
        _expect_nothing([name] if name.startswith("-") else more)
        is_new = self.session.attach(name or None)
        if "--background" not in words:
            self.session.wait(has_view=is_new)

    def _ls(self, words: list[str]) -> None:
        _expect_nothing(words)
        print(listing.overview())

    def _rm(self, words: list[str]) -> None:
        if not words:
            raise BadOption("rm takes the IDs of stored runs. `%ddp ls` lists them.")
        for entry in [*map(listing.find, words)]:
            print(listing.delete(entry))

    def _logs(self, words: list[str]) -> None:
        tools.logs(self.session, words)

    def _debug(self, words: list[str]) -> None:
        tools.debug(self.session, words)

    def _pull(self, words: list[str]) -> None:
        # the raw line keeps its quotes
        came = tools.pull(self.session, self._line.partition("pull")[2])
        print(
            f"Fetched from the ranks: {text.listing(came, 20)}."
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
        from nb_ddp.export import command, notebook  # imported late: few notebooks need it

        entries = notebook.from_history(History.of(self._shell).outcomes())
        print(command.from_kernel(words, entries, Path(self._shell.starting_dir)))


def _expect_nothing(words: list[str]) -> None:
    if words:
        raise BadOption(f"{words[0]!r} is not expected here.")


def check_up(session: Session, request: Request, as_json: bool) -> str:
    return report.check_up(request, session.settings, as_json, session.record().pool)[0]


def tell(notices: list[str]) -> None:
    for notice in notices:
        print(f"[ddp] {notice}")
