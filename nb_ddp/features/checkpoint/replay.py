"""A resumed cell's way back to its checkpoint, in one rank."""

import contextlib
import pickle
import sys
import time
from collections.abc import Callable, Collection
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

from nb_ddp.base import text
from nb_ddp.compat.internals import modules
from nb_ddp.errors import StateError
from nb_ddp.features.checkpoint import handlers, hooks, messages, place, store, variables
from nb_ddp.features.checkpoint.capture import RUNNING
from nb_ddp.features.checkpoint.disk import data_files, guard
from nb_ddp.features.checkpoint.disk.open_databases import OpenDatabases
from nb_ddp.features.checkpoint.disk.since import REPLAY, Since
from nb_ddp.features.checkpoint.frameworks import deepspeed
from nb_ddp.features.checkpoint.frameworks.trainers import Saved
from nb_ddp.features.checkpoint.loops import Loop, Loops
from nb_ddp.features.checkpoint.meetings import Meetings
from nb_ddp.features.checkpoint.passes import Passes
from nb_ddp.features.checkpoint.reading import Checkpoint
from nb_ddp.features.checkpoint.restoring import Restoring
from nb_ddp.features.checkpoint.store import Folder
from nb_ddp.features.checkpoint.streams import Streams
from nb_ddp.features.checkpoint.tensors import Tensors
from nb_ddp.features.checkpoint.variables import CLOCKS, MODELS, Variables
from nb_ddp.rank.notebook import link
from nb_ddp.rank.parts import Tools

_DEEPEST = 20_000
_THREADS_MAY_TAKE = 10.0


def running_iterators(running: list[Loop]) -> dict[str, Any]:
    return {f"{RUNNING}{at}": each.iterator for at, each in enumerate(running)}


class Replay:
    def __init__(
        self,
        tools: Tools,
        order: messages.Order,
        ranks: tuple[int, ...],
        loops: Loops,
        passes: Passes,
        random: Streams,
        since: Since,
        go_on: Callable[[str, int], None],
    ) -> None:
        self._tools, self._order, self._go_on = tools, order, go_on
        self._loops, self._passes, self._random = loops, passes, random
        self._meetings = Meetings(order, ranks, lambda: time.sleep(0.005))
        self._is_first = ranks[0] == place.RANK
        self._since, self._aside = since, since.aside
        self._guard = guard.Guard(Folder.at_home(order.id), self._aside)
        self._watching = contextlib.ExitStack()

    def __enter__(self) -> "Replay":
        folder = self._aside(lambda: Folder.to_read(self._order.id))
        own = self._aside(folder.latest) if self._is_first and folder.is_here else None
        ended = self._aside(folder.last_written)
        if not (latest := self._meetings.share("resume", own)[0]):
            raise StateError(f"the first host has no checkpoint in {folder.path}.")
        if latest["obstacle"]:
            raise StateError(f"the run cannot go on exactly: {latest['obstacle']}.")
        if self._is_first and self._order.is_remote:  # the kernel may not know of this checkpoint
            self._tools.notify(f"Going on from step {latest['step']:,}.")
        rank = place.RANK
        if latest["has_one_voice"]:  # each host's first rank has written what all ranks share
            leader = rank - place.LOCAL_RANK
            is_shared = self._aside((folder.path / f"{latest['name']}.0").exists)
            rank = 0 if is_shared else leader
        self._checkpoint = Checkpoint(folder, latest["name"], rank, self._aside)
        state = self._checkpoint.state
        self.path, self.trained = state["path"], set(state["trained"])
        self.findings, self.repeated = state.get("findings", []), state.get("repeated", [])
        hooks.handle_class().next_id += state.get("hooks made", 0)  # no saved key is used again
        self._frameworks_folder: Path = folder.path / latest["framework"]
        self.data_files: dict[str, str] = latest.get("data_files", {})
        if self._is_first and self._order.is_remote:
            self._aside(lambda: store.verify_files(folder, latest))
            self._require_same_data(self.data_files)
        since, watchers = self._since, self._tools.rewriting.watchers
        since.run_began = state.get("began", 0.0)
        self._databases = OpenDatabases(self._meetings, state.get("databases", []))
        self._aside(lambda: self._databases.judge(ended, self._order.accepts_changes))
        if not place.LOCAL_RANK:
            notices = self._aside(lambda: since.spare_later_changes(latest["name"], ended))
            for each in notices + self._aside(self._databases.spare):
                self._tools.notify(each)
        self._watching.enter_context(self._guard.watching(since.writers, watchers, since.run_began))
        return self

    def _require_same_data(self, stamps: dict[str, str]) -> None:
        """The kernel cannot see this host's files."""
        if changed := self._aside(lambda: data_files.named(data_files.changed(stamps))):
            words = f"Changed since the run began: {text.listing(changed)}."
            if not self._order.accepts_changes:
                raise StateError(f"the run cannot go on exactly. {words} `--force` goes on anyway.")
            self._tools.notify(words)

    def __exit__(self, *_: object) -> None:
        self._watching.close()
        self._speak()
        if self._loops.replay:
            self._spare_open_files()
            self._aside(self._guard.copies.put_back)

    def for_trainer(self) -> Saved:
        places = self._checkpoint.state.get("places", [])
        return Saved(self._frameworks_folder, places, self._restore_random)

    def _restore_random(self) -> None:
        self._random.write(pickle.loads(self._checkpoint.state["random"]))

    def without_loading(self) -> AbstractContextManager[None]:
        return self._passes.without_loading()

    def cut_short(self) -> None:
        """What the cell prints from here to the checkpoint is of a training that did not happen."""
        if not self._guard.is_cut_short:
            self._guard.is_cut_short = True
            self._since.note_for(REPLAY)
            _tell("replaying")

    def _speak(self) -> None:
        if self._guard.is_cut_short:
            self._guard.is_cut_short = False
            _tell("resumed")

    def restore(self, is_final: bool) -> None:
        checkpoint, running = self._checkpoint, self._loops.running[1:]
        framework = running[-1].framework if running else None
        device, roots = self._tools.device, checkpoint.state["roots"]
        tensors = Tensors(checkpoint, device, is_final, self._order.accepts_changes)
        untouched = (framework.model,) if framework else ()
        undue = () if is_final else checkpoint.state.get("made", ())
        restoring = Restoring(checkpoint, tensors, self._passes, untouched, undue)
        callbacks = framework.callbacks if framework else {}
        found = Variables(self._tools.rewriting)
        iterators = running_iterators(running) if is_final else {}
        limit = sys.getrecursionlimit()
        sys.setrecursionlimit(max(limit, _DEEPEST))
        try:
            known = {MODELS: found.models()} | iterators | found.values | callbacks
            for key, value in known.items():
                restoring.claim(roots.get(key), value, key in iterators)
            for reference, order in checkpoint.state["buckets"].items() if is_final else ():
                if wrapper := restoring.claimed.get(reference):
                    modules.repeat_order_of_gradients(wrapper, order)
            values = {}
            for key in filter(found.has_place_for, roots):
                if restoring.can_give(roots[key]):
                    values[key] = restoring.value(roots[key])
                else:
                    restoring.require(roots[key], variables.shown(key))
            for key, iterator in iterators.items():
                if (
                    not restoring.can_give(roots[key])
                    or restoring.value(roots[key]) is not iterator
                ):
                    raise StateError("a loop goes over something else than at the checkpoint.")
            for key in callbacks:
                if roots.get(key) in restoring.claimed:
                    restoring.value(roots[key])
            restoring.finish()
            hooks.write_handles(checkpoint.state.get("hook handles", {}), restoring.restored)
            found.assign(values | (self._moved_readings(found, values) if is_final else {}))
            if is_final:
                found.delete_all_but(roots)
                self._finish(restoring)
        finally:
            sys.setrecursionlimit(limit)

    def _moved_readings(self, found: Variables, values: dict[str, Any]) -> dict[str, Any]:
        """So that a time limit does not count the time in which the run lay still."""
        now = {name: read() for name, read in CLOCKS.items()}
        if self._checkpoint.manifest["has_one_voice"]:
            now = self._meetings.share("clocks", now)[0]
        then, readings = self._checkpoint.state["clocks"], found.readings()
        return {
            key: value + now[clock] - then[clock]
            for key, value in values.items()
            if type(value) is float and (clock := readings.get(variables.shown(key)))
        }

    def _finish(self, restoring: Restoring) -> None:
        state = self._checkpoint.state
        if self._tools.draws and "held" in state["roots"]:
            self._tools.draws.held.write(restoring.value(state["roots"]["held"]))
        self._since.writers.catch_up(_THREADS_MAY_TAKE)
        self._watching.close()
        deepspeed.load(
            [restoring.value(it) for it in state.get("engines", ())], self._frameworks_folder
        )
        for path in self._databases.put_back(restoring.databases):
            self._guard.copies.drop(path)
            self._since.drop(self._checkpoint.name, path)
        self._restore_files(restoring.files)
        if "handlers" in state:
            handlers.remove_surplus(state["handlers"])
        self._restore_random()
        self._speak()
        if notebook := link.current():
            notebook.go_on_from(state["points"])
        self._go_on(self._checkpoint.name, self._checkpoint.manifest["step"])

    def _spare_open_files(self, known: Collection[Any] = ()) -> None:
        self._since.note_for("", known)
        for notice in self._aside(self._guard.spare_open_ones):
            self._tools.notify(notice)

    def _judge_new_files(self) -> None:
        shared = self._meetings.share("new files", self._aside(self._guard.new_files))
        new = [it for each in shared for it in each]
        listed = {} if place.LOCAL_RANK else self._checkpoint.state.get("present", {})
        own = self._aside(lambda: guard.remove_wrong(new, listed, self._order.accepts_changes))
        if missing := sorted({it for each in self._meetings.share("missing", own) for it in each}):
            named = text.listing(data_files.named(missing))
            raise StateError(
                f"the run cannot go on exactly: it misses {named}, which it wrote after a training "
                "that is not repeated. Put that back, or add `--force` to go on with what the cell "
                "writes there without that training."
            )

    def _restore_files(self, open_files: list[tuple[Any, Any]]) -> None:
        """First to their state at the run's end, and then to that at the checkpoint."""
        since, name = self._since, self._checkpoint.name
        self._spare_open_files([file for file, _ in open_files])
        self._judge_new_files()
        own, earlier = self._aside(lambda: (since.read(REPLAY), since.read(name)))

        def take_back() -> list[str]:
            found = [*since.take_back(own), *map(str, self._guard.copies.put_back())]
            return found + since.take_back(earlier)

        changed: list[Path] = []
        firsts = self._meetings.share("notes are read", None if place.LOCAL_RANK else place.RANK)
        for turn in (it for it in firsts if it is not None):  # hosts may share a file or not
            found = self._aside(take_back) if turn == place.RANK else []
            for each in self._meetings.share(f"turn {turn}", found):
                changed += map(Path, each)
        self._aside(lambda: guard.go_on_writing(changed, open_files))
        self._aside(lambda: since.allow_again(earlier))
        self._meetings.share("files are back", True)
        since.note_for(name, is_in_a_trainer=bool(self._loops.running[-1].framework))


def _tell(request: messages.Request) -> None:
    for each in sys.stdout, sys.stderr:
        each.flush()
    if notebook := link.current():
        notebook.request("checkpoint", request)
