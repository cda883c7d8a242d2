"""Decides whether a run takes checkpoints, checks one before a resume, and removes them."""

import ast
import contextlib
import dataclasses
import importlib.util
import os
import sys
import time
from collections.abc import Callable
from typing import Any

from nb_ddp.base import sources, text
from nb_ddp.base.threads import in_background, reporting
from nb_ddp.compat import notebooks
from nb_ddp.errors import StateError
from nb_ddp.features.checkpoint import checks, messages, successor
from nb_ddp.features.checkpoint.inputs import Fingerprints
from nb_ddp.features.checkpoint.messages import Inputs
from nb_ddp.features.checkpoint.reach import SIGNS_OF_TRAINING, Reach
from nb_ddp.features.checkpoint.store import Folder, Json
from nb_ddp.features.checkpoint.wishes import Wish, wishes
from nb_ddp.model import names
from nb_ddp.model.layout import Layout
from nb_ddp.model.parts import Ending, Facts, RunPart
from nb_ddp.model.protocol import Execute
from nb_ddp.model.report import RunReport
from nb_ddp.pool.remote import allocation
from nb_ddp.state import CannotTravel

_MOST_RESTARTS = 3
_AUDITS_OF_A_WHOLE_RUN = frozenset(
    {"optimizer", "schedule", "same_batches", "sampler_epoch", "data", "noise", "file_race"}
)
"""They would take the passes that a resumed cell skips or repeats for mistakes."""


_inputs_of: dict[str, Callable[[], Inputs]] = {}
"""By a run's attempt. A part cannot hold the namespace, since it may go to a keeper."""
_leave_inputs: dict[str, Callable[[], None]] = {}
_brought_back: dict[str, dict[str, str]] = {}
"""By a run's ID: the fingerprints of the variables that it changed in this kernel, as it failed."""
_runs_in_cell: list[Any] = [None, 0]


def part_for(facts: Facts) -> RunPart | None:
    has_work = any(each.holds_results for each in facts.parts.values())
    if not (has_work or _may_train(facts)):
        return None
    _runs_in_cell[:] = facts.typed, _runs_in_cell[1] + 1 if _runs_in_cell[0] is facts.typed else 0
    is_wished = wishes and wishes[0].latest["number"] == _runs_in_cell[1]
    wish = wishes.pop() if is_wished else None
    if not (wish or facts.settings.checkpoint_every):
        return None
    return Part(facts, _runs_in_cell[1], wish, has_work)


def _may_train(facts: Facts) -> bool:
    if facts.is_a_script:
        return True
    if not SIGNS_OF_TRAINING.isdisjoint(Reach(facts.code, facts.namespace).words):
        return True
    statements = facts.tree.body if facts.tree else ()
    imports = [it for it in statements if isinstance(it, ast.Import | ast.ImportFrom)]
    homes = {getattr(it, "module", None) or each.name for it in imports for each in it.names}
    return any(_is_users_module(each.partition(".")[0]) for each in homes)


def _is_users_module(name: str) -> bool:
    with contextlib.suppress(ValueError):
        spec = importlib.util.find_spec(name)
        return bool(spec and spec.has_location and sources.is_users_file(spec.origin or ""))
    return False


class Part(RunPart):
    def __init__(self, facts: Facts, number: int, wish: Wish | None, has_work: bool) -> None:
        about = {"flags": facts.typed.flags, "cell": facts.typed.text, "number": number}
        about |= {"notebook": notebooks.at_start(), "python": "{}.{}".format(*sys.version_info)}
        about |= {"pool": str(facts.layout), "pool_flags": _flags_for(facts.layout)}
        self._order = messages.Order(
            wish.folder.id if wish else f"c{os.urandom(3).hex()}",
            facts.settings.checkpoint_every,
            about,
            facts.tree or ast.parse(facts.source),
            bool(facts.layout.hosts),
            os.urandom(6).hex(),
        )
        self._folder = Folder.at_home(self._order.id)
        self._others = [*facts.parts.values()] if has_work else []
        self._inputs: Inputs | None = None
        self._is_reading = self._is_writing = self._is_cut_off = False
        self._quiet: set[int] = set()
        self._count = facts.selected
        self._saved_at = time.monotonic()
        self._restarts, self._notices = 0, list[str]()
        self._was_killed, self._first_step = False, wish.latest["step"] if wish else 0
        namespace, read = facts.namespace, facts.read - {names.CALL}
        _inputs_of[self._order.attempt] = lambda: checks.fingerprints(namespace, read).inputs()
        jobs = {each.job for each in facts.layout.hosts} - {"", os.environ.get("SLURM_JOB_ID")}
        self._requested_job = min(jobs, default="")
        if self._requested_job:
            arguments = self._folder, namespace, read, facts.settings
            _leave_inputs[self._order.attempt] = lambda: successor.leave_inputs(*arguments)
        if wish:
            self._resume(wish, facts, checks.fingerprints(namespace, read))

    def _resume(self, wish: Wish, facts: Facts, found: Fingerprints) -> None:
        latest, order = wish.latest, self._order
        own = _brought_back.get(order.id, {})
        notices = checks.require_same(wish.folder, latest, facts, found, own, wish.accepts_changes)
        order.is_resumed, order.accepts_changes = True, wish.accepts_changes
        self._inputs = Inputs(latest["inputs"] or found.by_name, frozenset(found.large))
        self._restarts = wish.restarts
        self._notices = [*wish.notices, *notices]
        self._notices += [f"Going on from item {latest['step']:,}."] * bool(self._others)
        for each in self._others:
            each.take_work(wish.folder.get_object(wish.folder.read("save-work.0")["state"]))

    def prepare(self, cell: Execute, report: RunReport) -> None:
        report.notices += self._notices
        if not self._others:
            cell.features.append("checkpoint")
            cell.orders["checkpoint"] = dataclasses.replace(self._order)
        self._order.tree = None
        if self._order.is_resumed:
            cell.checks -= _AUDITS_OF_A_WHOLE_RUN

    def leave(self, detached_as: str) -> list[str]:
        self._read_inputs()
        self._inputs = self._inputs and self._inputs._replace(detached_as=detached_as)
        if detached_as and (leave_inputs := _leave_inputs.pop(self._order.attempt, None)):
            try:
                leave_inputs()
            except (OSError, CannotTravel) as error:
                return [f"Without this kernel, the run cannot go on in another job: {error}"]
        return []

    def _read_inputs(self) -> None:
        found = Inputs({}, frozenset())
        if self._inputs is None:
            with reporting("checkpoint", self._notices.append):
                found = _inputs_of[self._order.attempt]()
            self._inputs = found
        self._note_remote(None)

    def _note_remote(self, latest: Json | None) -> None:
        """With None, notes that the hosts may take one that this kernel will never hear of."""
        if (
            not self._order.is_remote
            or self._others
            or (not latest and self._folder.has_checkpoint)
        ):
            return
        guess = {"name": "", "step": 0, "time": time.time(), "ranks": [*range(self._count)]}
        guess |= {"inputs": self._inputs.fingerprints if self._inputs else {}}
        with contextlib.suppress(OSError):
            self._folder.make()
            self._folder.write("told", latest or self._order.about | guess)

    def answer(self, rank: int, request: messages.Request) -> Inputs | None:
        if request == "replaying":
            self._quiet.add(rank)
        elif request == "resumed":
            self._quiet.discard(rank)
        elif isinstance(request, dict):
            self._note_remote(request)
        elif self._inputs is None and not self._is_reading:
            self._is_reading = True
            in_background(self._read_inputs)
        return self._inputs if request == "inputs" else None

    def mutes(self, rank: int) -> bool:
        return rank in self._quiet

    def progress(self) -> None:
        """A map's results are here, not on the ranks."""
        is_due = 0 < self._order.every < time.monotonic() - self._saved_at
        if self._others and is_due and not self._is_writing:
            self._is_writing = True
            in_background(self._save_work)

    def _save_work(self) -> None:
        with contextlib.suppress(OSError):
            self._read_inputs()
            assert self._inputs
            count, work = next(filter(None, (each.finished_work() for each in self._others)))
            self._folder.make()
            state = self._folder.put_object(work)
            self._folder.flush_blobs()
            self._folder.write("save-work.0", {"state": state, "blobs": [state]})
            latest = {"name": "save-work", "step": count, "time": time.time(), "ranks": [0]}
            latest |= {"inputs": self._inputs.fingerprints, "is_a_map": True}
            self._folder.write("latest", self._order.about | latest)
            self._folder.keep_only("save-work")
        self._saved_at, self._is_writing = time.monotonic(), False

    def conclude(
        self, results: dict[int, Any], report: RunReport, layout: Layout, has_failed: bool
    ) -> None:
        while self._is_writing:
            time.sleep(0.01)
        self._is_cut_off = has_failed and self._order.is_remote and len(results) < self._count
        if self._is_cut_off and self._order.every:
            self._read_inputs()
        self._order.every = 0
        if self._others or self._order.is_remote or has_failed:
            self._folder.end_life()

    def hint(self, error: BaseException, raised: str) -> str:
        if isinstance(error, KeyboardInterrupt) or not self._folder.has_checkpoint:
            return ""
        with contextlib.suppress(StateError):
            latest = self._folder.latest()
            place = f"{'item' if self._others else 'step'} {latest['step']:,}"
            if not latest["name"] or not self._folder.is_here:
                words = f"`%ddp resume {self._order.id}` goes on from the hosts' last checkpoint"
                return (
                    f"{words}."
                    if latest["name"]
                    else f"{words}, if they have one." * self._is_cut_off
                )
            if latest.get("obstacle"):
                return f"`%ddp resume {self._order.id}` brings the models of {place}."
            return f"`%ddp resume {self._order.id}` goes on from the checkpoint of {place}."
        return ""

    def settle(self, ending: Ending) -> None:
        name = self._order.id
        _inputs_of.pop(self._order.attempt, None)
        _leave_inputs.pop(self._order.attempt, None)
        if not self._folder.path.exists():
            return
        is_done = ending.error is None or (
            isinstance(ending.error, KeyboardInterrupt) and not self._order.is_resumed
        )
        if not (self._is_whole() or self._is_cut_off):
            self._folder.delete()
        elif is_done and ending.when_safe:
            ending.when_safe(self._folder.delete)
        else:
            changed = Fingerprints(ending.namespace, ending.returned)
            _brought_back.setdefault(name, {}).update(changed.by_name)
        self._was_killed = ending.was_killed

    def _is_whole(self) -> bool:
        """Whether a checkpoint is known to exist. A damaged one counts, so that it is kept."""
        with contextlib.suppress(StateError):
            return self._folder.has_checkpoint and bool(self._folder.latest()["name"])
        return True

    def _has_run_out(self) -> bool | None:
        return allocation.has_run_out(self._requested_job) if self._requested_job else None

    def _can_go_on(self) -> bool:
        with contextlib.suppress(StateError):
            return self._folder.has_checkpoint and not self._folder.latest().get("obstacle")
        return False

    def again_without_a_kernel(self) -> None:
        has_advanced = self._can_go_on() and self._folder.latest()["step"] > self._first_step
        if has_advanced and (self._folder.path / "inputs").exists() and self._has_run_out():
            successor.start(self._folder, self._order.about["notebook"])

    def again(self, error: BaseException) -> Callable[[], None] | None:
        if (
            not (self._was_killed and self._can_go_on())
            or (ran_out := self._has_run_out()) is False
        ):
            return None
        if ran_out and self._folder.latest()["step"] > self._first_step:
            self._restarts = 0  # a run may need any number of jobs
        if self._restarts == _MOST_RESTARTS:
            return None
        from nb_ddp.features.checkpoint import commands  # a keeper has no need of it

        words = (
            f"The run has started again by itself ({self._restarts + 1} of at most "
            f"{_MOST_RESTARTS} times), because {text.message(error).splitlines()[0]}"
        )
        latest = self._folder.latest()
        wish = Wish(self._folder, latest, self._order.accepts_changes, self._restarts + 1)
        wish.notices.append(words)
        is_leaving = {"--background", "--detach"} & {*(latest["flags"] or "").split()}
        return lambda: commands.resume(wish, [] if is_leaving else ["--background"])


def _flags_for(layout: Layout) -> str:
    words = f"--{'gpus' if layout.gpus else 'cpus'} {layout.local_size}"
    if layout.hosts and layout.hosts[0].job:
        return f"{words} --nodes {len(layout.hosts)}"
    return words + f" --hosts {','.join(it.name for it in layout.hosts)}" * bool(layout.hosts)
