"""Attaches to a detached run that another kernel has started."""

import contextlib
import os
from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from nb_ddp.base import interrupts, sources, text
from nb_ddp.base.channel import Delivery
from nb_ddp.compat import notebooks
from nb_ddp.diagnose import footer
from nb_ddp.errors import PreflightError, StateError
from nb_ddp.keeper import listing, messages
from nb_ddp.keeper.connection import Connection, Gone
from nb_ddp.keeper.store import FORMAT, Ending, Folder, Parts
from nb_ddp.model import names
from nb_ddp.model.lines import Lines
from nb_ddp.model.options import BadOption
from nb_ddp.model.report import Failure
from nb_ddp.output.record import PoolRecord, RunRecord, View
from nb_ddp.session import rounding, shares
from nb_ddp.session.background import Background
from nb_ddp.session.changes import Changes
from nb_ddp.session.kept import Versions
from nb_ddp.session.kernel_edits import KernelEdits
from nb_ddp.session.pools import Pools
from nb_ddp.state import CannotTravel, unpack_part, unpack_standalone

_ANSWER_MAY_TAKE = 30.0
_REPLACED = "before_attach"


def choose(name: str | None) -> Folder:
    if name is not None:
        if (run := listing.find(name).run) is None:
            raise BadOption(f"{name} is a pool, not a detached run.")
        return run
    own = listing.of_this_notebook()
    choices = [each for each in own if not each.is_collected] or own[-1:]
    if len(choices) == 1:
        return choices[0]
    if not (entries := [*map(listing.of_run, choices)] or listing.runs()):
        raise BadOption("there is no detached run. `%%ddp --detach` starts one.")
    why = "this notebook has several runs" if choices else f"no run is from {notebooks.current()}"
    raise BadOption(
        f"{why}. Name one, as in `%ddp attach {entries[-1].id}`.\n{listing.table(entries)}"
    )


def _take_over(folder: Folder) -> tuple[Connection | None, messages.RunInfo | None]:
    if folder.about().format == FORMAT and (connection := Connection.to(folder)):
        with contextlib.ExitStack() as failing, contextlib.suppress(Gone):
            failing.callback(connection.close)
            try:
                with interrupts.abortable():
                    info = connection.ask(messages.Own(os.getpid()), _ANSWER_MAY_TAKE)
            except TimeoutError:
                raise StateError(f"run {folder.id} does not answer.") from None
            if isinstance(info, int):
                raise PreflightError(
                    f"run {folder.id} belongs to the kernel with pid {info}, which still lives. "
                    "Its results go there. To take it over, shut that kernel down first."
                )
            failing.pop_all()
            return connection, info
    if not folder.has_ended:
        entry = listing.of_run(folder)
        if entry.advice and not entry.is_live:
            folder.mark_collected()  # this run will never have results
        raise StateError(f"run {folder.id} {entry.state}. See `nb-ddp logs {folder.id}`.")
    return None, None


class AttachedRun(Background):
    def __init__(
        self, folder: Folder, pools: Pools, open_view: Callable[[RunRecord], View]
    ) -> None:
        about, namespace, self._kept = folder.about(), pools.namespace, pools.kept
        folder.require_python()
        connection, self._info = _take_over(folder)
        record = RunRecord(
            lines=Lines(""), pool=about.pool, detached_as=folder.id, is_background=True
        )
        if info := self._info:
            for filename, (lines, _) in info.cells.items():
                sources.remember_cell(filename, lines)
            record.lines = Lines(info.filename, lambda it: info.cells.get(it, ([], None))[1])
            record.started = info.started
        changes = Changes(about.source, namespace)
        super().__init__(
            record, open_view(record), connection, folder, KernelEdits(namespace), changes
        )
        self._namespace = namespace
        self._ending: Delivery | None = None
        self._is_whole = True
        self._failure: BaseException = StateError(f"run {folder.id} cannot be read.")

    def pool(self, own: PoolRecord | None) -> PoolRecord | None:
        is_over = all(each.was_stopped for each in self.record.ranks)
        if (info := self._info) is None or (is_over and self.record.ranks):
            return own
        return PoolRecord(info.layout, info.pool_started, self.record.ranks, True, None, {}, dict)

    def _conclude(self) -> None:
        assert self._folder
        with contextlib.suppress(Gone):
            if self._connection and self._is_mirrored:
                self._ending = self._connection.exchange(messages.Take())
                self.record.update(replace(self._ending.message.report, printed=[], points=[]))
                return
        try:
            if not self._folder.has_ended:
                raise StateError(listing.of_run(self._folder).sentence())
            self._ending = Delivery(*self._folder.load())
        except StateError as error:
            self._failure = error
            return
        self.record.restore(self._ending.message.report)

    def stored(self, namespace: dict[str, Any]) -> dict[str, Any]:
        if self._ending is None:
            raise self._failure
        ending: Ending = self._ending.message
        if (copy := ending.variables) is None:
            return {}
        values, refused = unpack_standalone(copy, namespace, self._ending.descriptors)
        if refused:
            name, why = next(iter(refused.items()))
            self._failure = StateError(
                f"{text.listing(refused)} cannot be rebuilt here.\n  {name}: {why}\nThe run is "
                f"kept: fix that, and `%ddp attach {self.record.detached_as}` again."
            )
        self._is_whole = not refused
        return _named(values["replicas"]) if ending.is_rescue and values else values

    def apply(self, kept_runs: int | None) -> None:
        record = self.record
        record.activity = ""
        try:
            with interrupts.diverted(lambda: None):
                self._bind()
                assert self._ending
                if not self._is_whole:
                    raise self._failure
                self._release(kept_runs)
            if record.failure:
                raise record.failure.exception()
        except BaseException as error:
            record.failure = Failure.of(error)
            raise
        finally:
            if self._connection:
                self._connection.close()
            if self._ending:
                self._ending.close()
            self.view.close()

    def _bind(self) -> None:
        namespace, before = self._namespace, set(self._namespace)
        values = self.stored(namespace)
        self.kernel_edits.accept(namespace.keys() - before)
        assert self._ending
        copy, parts = self._ending.message.variables, self._ending.message.parts
        wanted = {n: it for n, it in values.items() if not parts or _is_wanted(n, parts)}
        older = self.kernel_edits.bind(wanted)
        self.record.transfer = footer.of_stored(wanted, copy.left if copy else {}, namespace)
        if parts:
            self._keep(parts, values)
            names = {name for each in parts.own.values() for name in each.delta.bindings}
            rules = self.record.difference_rules

            def fetch(name: str) -> list[Any]:
                return self._kept.gather(name, has_pool=False) or []

            differing = rounding.beyond(rules, {n: wanted[n] for n in names & wanted.keys()}, fetch)
            self.record.differences = shares.describe(
                rules, differing, parts.size, copy.delta.size, fetch
            )
        if shown := footer.worth_naming(older, namespace):
            namespace[_REPLACED] = {name: older[name] for name in shown}
            words = f"The values that the run has replaced are in the dict `{_REPLACED}`."
            self.record.transfer.append(words)
        self.record.warnings += self.kernel_edits.remarks

    def _keep(self, parts: Parts, first: dict[str, Any]) -> None:
        """Keeps each rank's values for `gather`, `merge` and `pull`. `first` has rank 0's."""
        namespace = self._namespace
        versions: dict[str, Versions] = defaultdict(
            lambda: Versions(parts.size, lost={*parts.lost})
        )
        for name, value in first.items():
            if name not in namespace or namespace[name] is not value:
                versions[name].own = dict.fromkeys(range(parts.size), value)
        for rank, part in parts.own.items():
            try:
                values, refused = unpack_part(part, first, namespace, ())
            except CannotTravel as error:
                values, refused = {}, dict.fromkeys(part.delta.bindings, str(error))
            for name, value in values.items():
                versions[name].own[rank] = value
            for name in refused:
                versions[name].lost.add(rank)
            if refused:
                self.record.transfer.append(
                    f"rank {rank}'s {text.listing(refused)} could not be kept"
                )
        for name in (
            {*versions, *first} if parts.lost else parts.absent.keys() & {*versions, *first}
        ):
            versions[name].absent = parts.absent.get(name, set())
        self._kept.size = parts.size
        self._kept.add(versions)
        if shown := footer.worth_naming(self._kept.pullable, first):
            self.record.transfer.append(f"`%ddp pull` gives {text.listing(shown)}")


def _is_wanted(name: str, parts: Parts) -> bool:
    return parts.wanted is None or name in parts.wanted


def _named(replicas: dict[str, Any]) -> dict[str, Any]:
    """Gives variable names to rescued objects, which arrive keyed by their paths."""
    return {names.rescued(path): part for path, part in replicas.items()}
