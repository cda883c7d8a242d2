"""Decides which databases a resume puts back, and which rank does that."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from nb_ddp.base import text
from nb_ddp.errors import StateError
from nb_ddp.features.checkpoint.disk import data_files, databases
from nb_ddp.features.checkpoint.disk.copies import free_name_beside
from nb_ddp.features.checkpoint.disk.databases import Facts
from nb_ddp.features.checkpoint.meetings import Meetings


class OpenDatabases:
    def __init__(self, meetings: Meetings, saved: list[tuple[Any, ...]]) -> None:
        self._meetings = meetings
        shared = [Facts(*it) for each in meetings.share("databases", saved) for it in each]
        shared.sort(key=lambda it: (it.is_saved, it.precedence))
        self._best = {it.path: it for it in shared if it.path}
        self._left: list[str] = []

    def judge(self, run_ended: float, accepts_changes: bool) -> None:
        """Before the cell runs. Nobody can tell whose rows a database has got since."""

        def is_unknown(it: Facts) -> bool:
            if it.is_saved:
                return databases.last_changed(it.path) > run_ended
            return databases.stamps(it.path) != it.stamps

        own = [path for path, it in self._best.items() if os.path.exists(path) and is_unknown(it)]
        self._left = sorted({it for each in self._meetings.share("left", own) for it in each})
        if self._left and not accepts_changes:
            named = text.listing(data_files.named(self._left))
            raise StateError(
                f"the run cannot go on exactly: it cannot put back {named}, where others may have "
                "written since the checkpoint. `--force` leaves that as it is, and the steps since "
                "then write to it again."
            )

    def spare(self) -> list[str]:
        """For one rank of a host. Returns notices."""
        notices = []
        for path, it in self._best.items():
            is_due = it.is_saved and it.is_shared and path not in self._left
            if is_due and os.path.exists(path) and databases.stamps(path) != it.stamps:
                databases.copy(path, spare := free_name_beside(Path(path)))
                notices.append(
                    f"`{Path(path).name}` goes back to its state at the checkpoint. In case others "
                    f"had written to it too, its later content is in `{spare.name}`."
                )
        return notices

    def put_back(self, found: list[tuple[Any, Any, Callable[[], bytes]]]) -> list[Path]:
        """`found` has each variable's value, facts and content. Returns the files."""
        opened = ((databases.behind(it), Facts(*facts), read) for it, facts, read in found)
        due = {it.identity: (it, facts, read) for it, facts, read in opened if it}
        for each, _, _ in due.values():
            each.let_go()
        self._meetings.share("databases are free", True)
        done = []
        for each, facts, read in due.values():
            # Under `--auto`, all ranks but one have a copy of their own.
            is_own = not facts.path or each.path != facts.path
            is_best = is_own or facts.precedence == self._best[facts.path].precedence
            if facts.is_saved and is_best and facts.path not in self._left:
                each.write(read())
                done += [facts.path] * (not is_own)
        return [
            Path(it) for each in self._meetings.share("databases are back", done) for it in each
        ]
