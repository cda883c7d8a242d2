"""Lists, finds, stops and deletes this user's detached runs and pools, with or without a kernel."""

import contextlib
import json
import os
import platform
import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil

from nb_ddp.base import text, workspace
from nb_ddp.compat import notebooks
from nb_ddp.errors import StateError
from nb_ddp.keeper import messages
from nb_ddp.keeper.connection import Connection, Gone
from nb_ddp.keeper.store import FORMAT, Folder
from nb_ddp.model import features
from nb_ddp.model.options import BadOption

_ANSWER_MAY_TAKE = 5.0
_END_MAY_TAKE = 60.0
_ENDINGS = {"KeyboardInterrupt": "was stopped", "HangError": "hung"}


@dataclass
class Entry:
    id: str
    state: str
    pool: str = ""
    notebook: str = ""
    started: float = 0
    run: Folder | None = None
    folder: Path | None = None
    """The pool's folder, if the entry is a pool."""
    is_live: bool = False
    """Whether it has a process. A keeper outlives its run if the results are only in memory."""
    is_running: bool = False
    advice: str = ""
    """What a kernel can do with it, if it waits for one."""
    stored: Any = None
    """For what a feature has stored: an object with `size()` and `delete()`."""

    def logs(self) -> dict[int, Path]:
        return (self.run or Folder(self.folder or Path())).logs()

    def sentence(self) -> str:
        if self.stored:
            return f"Run {self.id} {self.state}."
        return f"Run {self.id} ({self.pool}, started {_when(self.started)}): {self.state}."


def _when(moment: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M", time.localtime(moment)) if moment else ""


def _ask(folder: Folder, request: object) -> Any:
    """Asks the run's keeper. Raises `Gone` if the run has no keeper on this machine."""
    if (connection := Connection.to(folder)) is None:
        raise Gone
    with contextlib.closing(connection):
        return connection.ask(request, _ANSWER_MAY_TAKE)


def _status(folder: Folder) -> messages.Status | None:
    if folder.about().format < FORMAT:  # an older keeper uses different messages
        is_running = folder.has_keeper and not folder.has_ended
        return messages.Status("running, under an earlier nb_ddp") if is_running else None
    try:
        status: messages.Status | None = _ask(folder, messages.Describe())
    except Gone:
        return None
    except TimeoutError:
        return messages.Status("does not answer")
    return status


def of_run(folder: Folder) -> Entry:
    collect = f"`%ddp attach {folder.id}` collects it."
    try:
        about = folder.about()
        notebook = notebooks.renamed(about.notebook, about.source)
        entry = Entry(folder.id, "", about.pool, notebook, about.started, folder)
        if status := _status(folder):
            entry.state, entry.advice = status.words, collect * (not status.has_kernel)
            entry.is_live, entry.is_running = True, not status.has_ended
        elif folder.has_ended:
            failure = folder.report().failure
            entry.state = _ENDINGS.get(failure.type, "failed") if failure else "finished"
            entry.state += ", collected" if folder.is_collected else ", not collected"
            entry.advice = collect * (not folder.is_collected)
        elif folder.has_keeper:
            entry.state, entry.is_live, entry.is_running = "does not answer", True, True
        elif about.host != platform.node():
            entry.state = f"has not ended, as far as is known here: it started on {about.host}"
        elif not about.socket:
            entry.state = "has not begun"
        else:
            entry.state = "was cut off, as by a reboot, and has left only its logs"
            entry.advice = collect * (not folder.is_collected)
        return entry
    except StateError as error:
        return Entry(folder.id, str(error).rstrip("."), run=folder)


def runs() -> list[Entry]:
    return [of_run(folder) for folder in Folder.all()]


def of_features() -> list[Entry]:
    wanted = (name for name, it in features.declared().items() if it.has_stored_runs)
    return [entry for name in wanted for entry in features.module(name, "listing").entries()]


def of_this_notebook() -> list[Folder]:
    found, own = [], notebooks.current()
    for folder in Folder.all():
        with contextlib.suppress(StateError):
            about = folder.about()
            found += [folder] * (notebooks.renamed(about.notebook, about.source) == own)
    return found


def waiting() -> list[Entry]:
    """Returns this notebook's runs that wait for a kernel to collect or to resume them."""
    stored = of_features()
    own = notebooks.current() if stored else None  # it asks the server
    entries = [each for each in stored if each.notebook == own]
    if not all(each.is_collected for each in Folder.all()):
        entries += (of_run(each) for each in of_this_notebook() if not each.is_collected)
    return [each for each in entries if each.advice]


def pools() -> Iterator[Entry]:
    for place in dict.fromkeys(map(os.path.realpath, (tempfile.gettempdir(), "/tmp"))):
        for folder in Path(place).glob("nb_ddp-*"):
            with contextlib.suppress(OSError, ValueError, KeyError, psutil.Error):
                about = json.loads(workspace.about_file(folder).read_bytes())
                is_alive = abs(psutil.Process(about["kernel"]).create_time() - about["born"]) < 2
                is_own = folder.stat().st_uid == os.getuid()
                # A pool that a detached run has claimed is listed as that run instead.
                if is_alive and is_own and not workspace.is_claimed(folder):
                    state, name = f"a pool of kernel {about['kernel']}", folder.name[7:]
                    facts = about["pool"], about["notebook"], about["started"]
                    yield Entry(
                        f"p{name}", state, *facts, folder=folder, is_live=True, is_running=True
                    )


def table(entries: list[Entry]) -> str:
    rows = [("ID", "STARTED", "RANKS", "SIZE", "NOTEBOOK", "STATE")]
    for each in entries:
        size = text.size(stored.size()) if (stored := each.run or each.stored) else ""
        rows.append((each.id, _when(each.started), each.pool, size, each.notebook, each.state))
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def overview() -> str:
    entries = [*pools(), *runs(), *of_features()]
    if not entries:
        return f"There is no pool, and no detached run in {workspace.runs_folder()}."
    # Each kind of advice stands once, for the newest run that it suits.
    advice = {each.advice.replace(each.id, ""): each.advice for each in entries if each.advice}
    return "\n".join([table(entries), *(f"In a notebook, {each}" for each in advice.values())])


def find(name: str) -> Entry:
    """Finds a run or a pool by its ID, or by a unique prefix of the ID."""
    known = {each.id: each for each in (*pools(), *of_features())} | {
        each.id: each for each in Folder.all()
    }
    found = [name] if name in known else [each for each in known if name and each.startswith(name)]
    if len(found) != 1:
        problem = "is the beginning of several IDs" if found else "is the ID of no run or pool"
        raise BadOption(f"{name!r} {problem}.\n{overview()}")
    match = known[found[0]]
    return of_run(match) if isinstance(match, Folder) else match


def stop(entry: Entry) -> str:
    """Stops the run or pool, and waits. For a run, an interrupt during the wait kills the ranks."""
    if entry.folder:
        os.truncate(workspace.stop_file(entry.folder), 1)  # this works even on a full disk
        end = time.monotonic() + _END_MAY_TAKE
        while entry.folder.exists():
            if time.monotonic() > end:
                raise StateError(f"pool {entry.id} has not ended in {_END_MAY_TAKE:g} s.")
            time.sleep(0.05)
        return f"Pool {entry.id} is stopped."
    if entry.run is None:
        raise BadOption(f"{entry.id} is a checkpoint. Stop its pool or its detached run.")
    while entry.is_running:
        try:
            with contextlib.suppress(TimeoutError):  # the keeper will read the request later
                _ask(entry.run, messages.Interrupt())
        except Gone:
            if entry.run.has_keeper:
                words = f"run {entry.id} does not answer, and has not been stopped."
                raise StateError(words) from None
        with contextlib.suppress(KeyboardInterrupt):
            while (entry := of_run(entry.run)).is_running:
                assert entry.run
                time.sleep(0.1)
        assert entry.run
    return entry.sentence()


def delete(entry: Entry) -> str:
    if not (stored := entry.run or entry.stored) or entry.is_running:
        how = "" if entry.stored else f" `nb-ddp stop {entry.id}` ends it."
        raise BadOption(f"{entry.id} is still running.{how}")
    size = text.size(stored.size())
    if entry.run and entry.is_live:
        with contextlib.suppress(Gone, TimeoutError):
            _ask(entry.run, messages.Release())
    stored.delete()
    return f"Deleted run {entry.id} ({size})."


def prune(kept: int) -> None:
    """Deletes all but the newest `kept` of this notebook's runs that a kernel has collected."""
    collected = [each for each in of_this_notebook() if each.is_collected]
    for folder in collected[: max(0, len(collected) - kept)]:
        folder.delete()
