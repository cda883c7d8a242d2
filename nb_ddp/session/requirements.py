"""Checks before a cell that every host has the modules it needs, with the user's own up to date."""

import ast
import contextlib
from collections import defaultdict
from collections.abc import Iterator
from itertools import takewhile
from typing import Any

from nb_ddp.base import sources, text
from nb_ddp.errors import PreflightError
from nb_ddp.model import protocol
from nb_ddp.pool.exchange import Exchange
from nb_ddp.state import Outgoing


class Requirements:
    """Remembers what has been checked, for as long as one pool lives."""

    def __init__(self) -> None:
        self._installed: set[str] = set()
        self._users_own: set[str] = set()
        """The user's own modules. They can be edited at any time, so every cell compares them."""
        self._warned: set[tuple[object, ...]] = set()

    def check(
        self, exchange: Exchange, plan: Outgoing, source: str, search: dict[str, Any]
    ) -> list[str]:
        """Returns warnings. `search` has changes to the working directory and `sys.path`."""
        held = {name for name in set(plan.packages()) - self._installed if _is_findable(name)}
        needed = held | set(_imported_first(source)) - self._installed
        if not (names := sorted(needed | self._users_own)):
            return []
        layout = exchange.pool.layout
        firsts = sorted({*range(0, layout.size, layout.local_size)} & {*exchange.pool.living})
        replies = exchange.ask(firsts, protocol.Find(names, search), protocol.Found)
        found = {layout.host_of(rank): each.fingerprints for rank, each in replies.items()}
        _refuse_missing(found, needed)
        warnings = []
        for name in names:
            own = sources.fingerprint(name)
            there = {host: each[name] for host, each in found.items()}
            (self._users_own if own or any(there.values()) else self._installed).add(name)
            stale = [host for host, each in there.items() if own and each and each != own]
            if stale and (news := (name, own, *there.values())) not in self._warned:
                self._warned.add(news)
                warnings.append(
                    f"`{name}` on {text.hosts(stale)} differs from the notebook's, and the ranks "
                    "run their own copy. Files do not travel: copy it over."
                )
        return warnings


def _refuse_missing(found: dict[str, dict[str, bytes | None]], needed: set[str]) -> None:
    lacking: dict[str, list[str]] = defaultdict(list)
    for host, fingerprints in found.items():
        for name in sorted(name for name in needed if fingerprints[name] is None):
            lacking[name].append(host)
    if lacking:
        rows = [f"`{name}` is missing on {text.hosts(hosts)}" for name, hosts in lacking.items()]
        raise PreflightError(
            f"the cell needs modules that the ranks lack: {'; '.join(rows)}. Install a package "
            "there, or copy your own file into the ranks' working directory.\nThe cell has not run."
        )


def _is_findable(name: str) -> bool:
    """Whether the module can be found by name, unlike one that was loaded from a path by hand."""
    return name != "__main__" and sources.fingerprint(name) is not None


def _imported_first(source: str) -> Iterator[str]:
    """Yields the cell's leading imports. Any other statement might enable or guard a later one."""
    with contextlib.suppress(SyntaxError):
        body = ast.parse(source).body
        for statement in takewhile(lambda it: isinstance(it, ast.Import | ast.ImportFrom), body):
            if isinstance(statement, ast.Import):
                yield from (alias.name.partition(".")[0] for alias in statement.names)
            elif isinstance(statement, ast.ImportFrom) and statement.module and not statement.level:
                yield statement.module.partition(".")[0]
