"""Decides whether a run takes checkpoints, checks one before a resume, and removes them."""

import contextlib
import dataclasses
import os
import sys
import time
from collections.abc import Callable
from typing import Any

from nb_ddp.base import text
from nb_ddp.base.threads import in_background
from nb_ddp.compat import notebooks
from nb_ddp.errors import StateError
from nb_ddp.features.checkpoint import checks, messages, reach
from nb_ddp.features.checkpoint.inputs import Fingerprints
from nb_ddp.features.checkpoint.messages import Inputs
from nb_ddp.features.checkpoint.reach import SIGNS_OF_TRAINING
from nb_ddp.features.checkpoint.store import UNSAVED, Folder, Json
from nb_ddp.features.checkpoint.successor import Legacy
from nb_ddp.features.checkpoint.wishes import Wish, wishes
from nb_ddp.features.checkpoint.work import Work
from nb_ddp.model import names
from nb_ddp.model.layout import Layout
from nb_ddp.model.parts import Ending, Facts, RunPart
from nb_ddp.model.protocol import Execute
from nb_ddp.model.reach import Reach
from nb_ddp.model.report import RunReport
from nb_ddp.pool.remote import allocation
from nb_ddp.state import CannotTravel

_MOST_RESTARTS = 3
_MAP_SAVES_WITHIN = 10.0
_AUDITS_OF_A_WHOLE_RUN = frozenset(
    {"optimizer", "schedule", "same_batches", "sampler_epoch", "data", "noise", "file_race"}
)
"""They would take the passes that a resumed cell skips or repeats for mistakes."""


_facts: dict[str, Facts] = {}
"""By a run's attempt. A part cannot hold the namespace, since it may go to a keeper."""
_brought_back: dict[str, dict[str, str]] = {}
"""By a run's ID: the fingerprints of the variables that it changed in this kernel, as it failed."""
_runs_in_cell: list[Any] = [None, 0]
"""The notebook's running cell, and the number of its latest run, since it may make several."""


def part_for(facts: Facts) -> RunPart | None:
    holder = next((each for each in facts.parts.values() if each.holds_results), None)
    if not (holder or _may_train(facts)):
        return None
    _runs_in_cell[:] = facts.typed, _runs_in_cell[1] + 1 if _runs_in_cell[0] is facts.typed else 0
    is_wished = wishes and (wishes[0].is_repeat or wishes[0].latest["number"] == _runs_in_cell[1])
    wish = wishes.pop() if is_wished else None
    if not (wish or facts.settings.checkpoint_every):
        return None
    return Part(facts, _runs_in_cell[1], wish, holder)


def _may_train(facts: Facts) -> bool:
    words = Reach(facts.code, facts.namespace).words
    return bool(facts.script or words & SIGNS_OF_TRAINING or reach.users_imports(facts.tree))


class Part(RunPart):
    def __init__(self, facts: Facts, number: int, wish: Wish | None, holder: Any) -> None:
        about = {"flags": facts.typed.flags, "cell": facts.typed.text, "number": number}
        if wish and wish.is_repeat:  # the notebook has gone on to other cells
            about = {key: wish.latest[key] for key in about}
        about |= {"notebook": notebooks.at_start(), "python": "{}.{}".format(*sys.version_info)}
        about |= {"pool": str(facts.layout), "pool_flags": _flags_for(facts.layout)}
        about |= {"is_on_hosts": bool(facts.layout.hosts)}
        self._order = messages.Order(
            wish.folder.id if wish else f"c{os.urandom(3).hex()}",
            facts.settings.checkpoint_every,
            about,
            bool(facts.layout.hosts) and not holder,
            os.urandom(6).hex(),
        )
        self._folder, self._count = Folder.at_home(self._order.id), facts.selected
        self._work = Work(self._folder, holder) if holder else None
        self._inputs: Inputs | None = None
        self._legacy: Legacy | None = None
        self._is_busy = self._is_over = self._is_cut_off = self._was_killed = False
        self._quiet: set[int] = set()
        self._began = self._saved_at = time.monotonic()
        self._notices: list[str] = []
        self._restarts = wish.restarts if wish else 0
        self._first_step: int = wish.latest["step"] if wish else 0
        jobs = {each.job for each in facts.layout.hosts} - {"", os.environ.get("SLURM_JOB_ID")}
        self._requested_job = min(jobs, default="")
        if wish:
            self._resume(wish, facts)
        _facts.clear()
        _facts[self._order.attempt] = facts

    def _resume(self, wish: Wish, facts: Facts) -> None:
        latest, order, found = wish.latest, self._order, checks.fingerprints(facts)
        own = _brought_back.get(order.id, {})
        if wish.has_copied_inputs:
            own = {name: it for name, it in found.by_name.items() if name.isidentifier()}
        notices = checks.require_same(wish.folder, latest, facts, found, own, wish.accepts_changes)
        order.is_resumed, order.accepts_changes = True, wish.accepts_changes
        self._inputs = Inputs(latest["inputs"] or found.by_name, frozenset(found.large))
        self._notices = [*wish.notices, *notices]
        self._notices += checks.bring_interim(wish.folder, latest, facts.namespace, found)
        if self._work:
            self._work.resume(wish.folder)
            self._notices.append(f"Going on with {latest['step']:,} items done.")
        elif not order.is_remote:
            self._notices.append(f"Going on from step {latest['step']:,}.")

    def prepare(self, cell: Execute, report: RunReport) -> None:
        report.notices += self._notices
        self._notices = report.notices
        if not self._work:
            cell.features.append("checkpoint")
            cell.is_rewritten = True
            cell.orders["checkpoint"] = dataclasses.replace(self._order)
        if self._order.is_resumed:
            cell.checks -= _AUDITS_OF_A_WHOLE_RUN

    def leave(self, detached_as: str) -> list[str]:
        self._await_thread()
        self._inputs = self._read_inputs()._replace(detached_as=detached_as)
        if not detached_as or self._order.about["flags"] is None or not self._order.every:
            return []
        try:
            (legacy := Legacy(detached_as)).write(_facts[self._order.attempt])
        except (OSError, CannotTravel) as error:
            legacy.delete()
            return [f"If it is killed, only this kernel can start the run again: {error}"]
        self._legacy = legacy
        return []

    def _in_a_thread(self, work: Callable[[], object]) -> None:
        def run() -> None:
            try:
                work()
            finally:
                self._is_busy = False

        if not (self._is_busy or self._is_over):
            self._is_busy = True
            in_background(run)

    def _await_thread(self) -> None:
        while self._is_busy:
            time.sleep(0.005)

    def _read_inputs(self) -> Inputs:
        """If that fails, a checkpoint holds all inputs, and none is compared."""
        if self._inputs is None:
            found = Inputs({}, frozenset())
            with contextlib.suppress(Exception):
                facts = _facts[self._order.attempt]
                found = checks.fingerprints(facts, lambda: self._is_over).inputs()
            self._inputs = found
        if (
            not self._folder.has_checkpoint
        ):  # the hosts may take one that this kernel never hears of
            guess = {"name": "", "step": 0, "time": time.time(), "ranks": [*range(self._count)]}
            self._note_remote(self._order.about | guess | {"inputs": self._inputs.fingerprints})
        return self._inputs

    def _note_remote(self, latest: Json) -> None:
        if self._order.is_remote:
            with contextlib.suppress(OSError):
                self._folder.make()
                self._folder.write("told", latest)

    def answer(self, rank: int, request: messages.Request) -> Inputs | None:
        if request == "replaying":
            self._quiet.add(rank)
        elif request == "resumed":
            self._quiet.discard(rank)
        elif isinstance(request, dict):
            self._note_remote(request)
        elif self._inputs is None:
            self._in_a_thread(self._read_inputs)
        return self._inputs if request == "inputs" else None

    def mutes(self, rank: int) -> bool:
        return rank in self._quiet

    def progress(self) -> None:
        if self._work and self._order.every:
            # Each result is written once, so a map can afford frequent checkpoints.
            share = (self._saved_at - self._began) / 20
            every = min(self._order.every, max(1.0, share), _MAP_SAVES_WITHIN)
            if time.monotonic() > self._saved_at + every:
                self._in_a_thread(self._save_work)

    def _save_work(self) -> None:
        assert self._work
        try:
            self._work.save(self._order.about | {"inputs": self._read_inputs().fingerprints})
        except OSError as error:
            if not any(each.startswith(UNSAVED) for each in self._notices):
                self._notices.append(self._folder.unsaved(error.strerror or str(error)))
        self._saved_at = time.monotonic()

    def conclude(
        self, results: dict[int, Any], report: RunReport, layout: Layout, has_failed: bool
    ) -> None:
        self._is_cut_off = has_failed and self._order.is_remote and len(results) < self._count
        has_lost_work = bool(self._work and self._order.every) and has_failed
        self._is_over = not (self._is_cut_off or has_lost_work)
        self._await_thread()  # the results are about to change what it reads
        if has_lost_work:
            self._save_work()
        if self._is_cut_off:
            self._read_inputs()
        if self._work or self._order.is_remote or has_failed:
            self._folder.end_life()

    def hint(self, error: BaseException, raised: str) -> str:
        if isinstance(error, KeyboardInterrupt) or not (latest := self._latest()):
            return ""
        if self._is_needless(was_killed=not raised):
            return ""
        command = f"`%ddp resume {self._order.id}`"
        if not latest["name"]:
            return f"{command} goes on if the hosts have taken a checkpoint." * self._is_cut_off
        if raised == StateError.__name__ and self._order.is_resumed and not self._work:
            facts = _facts.get(self._order.attempt)  # a keeper has none
            if facts and self._folder.is_here:
                found = checks.fingerprints(facts)
                return checks.bring_models(self._folder, latest, facts.namespace, found)
        if latest.get("obstacle"):
            return f"{command} brings the models of step {latest['step']:,}."
        place = f"{'item' if self._work else 'step'} {latest['step']:,}"
        later = "" if self._folder.is_here else ", or from a later one"
        words = f"{command} goes on from the checkpoint of {place}{later}."
        may_restart = self._legacy and not raised and self._restarts < _MOST_RESTARTS
        return words + " If it was killed with no kernel, `%ddp ls` shows its next try." * bool(
            may_restart
        )

    def _latest(self) -> Json | None:
        with contextlib.suppress(StateError):
            return self._folder.latest()
        return None

    def settle(self, ending: Ending) -> None:
        _facts.clear()
        self._was_killed = ending.was_killed
        if self._legacy:
            self._legacy.delete()
        if not self._folder.path.exists():
            return
        is_guess = (latest := self._latest()) and not (latest["name"] or self._is_cut_off)
        is_stopped = isinstance(ending.error, KeyboardInterrupt) and not self._order.is_resumed
        if is_guess or not self._folder.has_checkpoint or self._is_needless(ending.was_killed):
            self._folder.delete()
        elif (ending.error is None or is_stopped) and ending.when_safe:
            ending.when_safe(self._folder.delete)
        else:
            call = checks.of_the_call(ending.namespace) if names.CALL in ending.returned else {}
            changed = Fingerprints(ending.namespace | call, [*ending.returned, *call])
            _brought_back.setdefault(self._order.id, {}).update(changed.by_name)

    def _is_needless(self, was_killed: bool) -> bool:
        """A map's early checkpoints are only against a crash. Its own error has its results."""
        is_early = time.monotonic() < self._began + self._order.every
        return bool(self._work) and is_early and not (was_killed or self._order.is_resumed)

    def settle_without_a_kernel(self, error: BaseException | None, was_killed: bool) -> None:
        if self._legacy and error and was_killed and (wish := self._wish_after(error)):
            self._legacy.hand_on(wish)
        elif self._legacy:
            self._legacy.delete()

    def again(self, error: BaseException, repeat: Callable[[], None]) -> Callable[[], None] | None:
        if not (self._was_killed and (wish := self._wish_after(error))):
            return None
        from nb_ddp.features.checkpoint import commands  # a keeper has no need of it

        if wish.latest["flags"] is None:
            return lambda: commands.resume_by(repeat, wish)
        is_leaving = {"--background", "--detach"} & {*wish.latest["flags"].split()}
        return lambda: commands.resume(wish, [] if is_leaving else ["--background"])

    def _wish_after(self, error: BaseException) -> Wish | None:
        """For a run that was killed, if it may start again by itself."""
        if not (latest := self._latest()) or latest.get("obstacle"):
            return None
        has_run_out = allocation.has_run_out(self._requested_job) if self._requested_job else None
        if has_run_out and latest["step"] > self._first_step:
            self._restarts = 0  # a run may need any number of jobs
        if has_run_out is False or self._restarts == _MOST_RESTARTS:
            return None
        wish = Wish(self._folder, latest, self._order.accepts_changes, self._restarts + 1)
        wish.notices.append(
            f"The run has started again by itself ({wish.restarts} of at most {_MOST_RESTARTS} "
            f"times), because {text.message(error).splitlines()[0]}"
        )
        return wish


def _flags_for(layout: Layout) -> str:
    words = f"--{'gpus' if layout.gpus else 'cpus'} {layout.local_size}"
    if layout.hosts and layout.hosts[0].job:
        return f"{words} --nodes {len(layout.hosts)}"
    return words + f" --hosts {','.join(it.name for it in layout.hosts)}" * bool(layout.hosts)
