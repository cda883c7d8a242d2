"""One cell in a rank: follows its loops, takes its checkpoints, and resumes from one."""

import builtins
import contextlib
import functools
import io
import threading
from collections.abc import Iterator
from typing import Any

import torch

from nb_ddp.base.rewritten import LOOPS
from nb_ddp.compat import library_state
from nb_ddp.compat.adapters.base import mode
from nb_ddp.compat.internals import modules
from nb_ddp.errors import StateError
from nb_ddp.features.checkpoint import (
    frameworks,
    handlers,
    hooks,
    kinds,
    loops,
    messages,
    place,
    variables,
)
from nb_ddp.features.checkpoint.capture import RUNNING, Capture
from nb_ddp.features.checkpoint.disk import databases
from nb_ddp.features.checkpoint.disk.since import Since
from nb_ddp.features.checkpoint.findings import Findings, as_plain_data
from nb_ddp.features.checkpoint.frameworks import deepspeed
from nb_ddp.features.checkpoint.kinds import Description
from nb_ddp.features.checkpoint.loops import Loops
from nb_ddp.features.checkpoint.memory import Content
from nb_ddp.features.checkpoint.passes import Passes
from nb_ddp.features.checkpoint.replay import Replay, running_iterators
from nb_ddp.features.checkpoint.rewriting import TrainingLoops
from nb_ddp.features.checkpoint.saver import Saver
from nb_ddp.features.checkpoint.snapshot import Snapshot
from nb_ddp.features.checkpoint.streams import Streams
from nb_ddp.features.checkpoint.variables import CLOCKS, MODELS, Variables
from nb_ddp.model.protocol import Execute
from nb_ddp.rank import events
from nb_ddp.rank.events import Order
from nb_ddp.rank.notebook import link
from nb_ddp.rank.parts import RankPart, Tools

_NO_LOOP = "its steps are in no loop of the notebook's, nor in a trainer that can resume"


class Part(RankPart):
    def __init__(self, tools: Tools, cell: Execute) -> None:
        self._tools, self._cell = tools, cell
        self._order: messages.Order = cell.orders["checkpoint"]
        self._rewrite, self._random = TrainingLoops(), Streams(tools)
        self._passes, steps = Passes(self._random), tools.steps
        findings = Findings(tools.rewriting)
        self._loops = Loops(lambda: (steps.progress.steps, steps.passes), self._offer, findings)
        self._saver = Saver(tools, self._order, cell.selected, self._want)
        self._since = Since(self._saver.folder, lambda: self._saver.kept)
        self._earlier_steps = 0

    def result(self) -> bool:
        """Tells the kernel that this rank has got to the cell's end."""
        return True

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            self._follow_loops(stack)
            self._passes.install(stack, self._order.is_resumed)
            self._at_steps = [
                stack.enter_context(event.subscribed(Order.CHECKPOINTS, handler))
                for event, handler in (
                    (events.STEP_ENDS, self._offer_interim),
                    (events.BACKWARD, self._before_backward),
                )
            ]
            self._want(False)
            stack.enter_context(self._since.watching(self._tools.rewriting.watchers))
            if notebook := link.current():
                stack.enter_context(notebook.keeping_points(self._order.is_resumed))
            if self._order.every:
                stack.enter_context(self._saver.running())
                handler = self._saver.save_before_the_end
                stack.enter_context(events.LINK_LOST.subscribed(Order.CHECKPOINTS, handler))
            if self._order.is_resumed:
                facts = self._loops, self._passes, self._random, self._since
                self._replay = Replay(
                    self._tools, self._order, self._cell.selected, *facts, self._go_on
                )
                self._loops.replay = stack.enter_context(self._replay)
            yield
            if self._loops.replay:
                raise StateError(loops.ASTRAY)
        if self._order.is_remote and not (self._saver.folder.path / "told").exists():
            self._saver.folder.delete()  # the kernel cannot reach this host's disk

    def _follow_loops(self, stack: contextlib.ExitStack) -> None:
        setattr(builtins, LOOPS, self._loops)
        stack.callback(setattr, self._loops, "thread", None)
        facts = self._loops, self._passes, self._random
        stack.enter_context(frameworks.following(*facts, lambda: self._replay.for_trainer()))
        self._tools.rewriting.rewrites.append(self._rewrite)

    def _go_on(self, name: str, steps: int) -> None:
        self._earlier_steps = steps - self._tools.steps.progress.steps
        self._saver.data_files.go_on(self._since.run_began, self._replay.data_files)
        self._saver.kept, self._saver.is_ready = name, True

    def _want(self, is_wanted: bool) -> None:
        self._loops.is_wanted = is_wanted
        for each in self._at_steps:
            each.turn(is_wanted)

    def _offer(self) -> None:
        self._saver.offer(self._take)

    def _offer_interim(self, clock: int = 0) -> None:
        take = functools.partial(self._take, has_only_models=True)
        self._saver.offer_interim(clock, take, is_in_a_loop=len(self._loops.running) > 1)

    def _before_backward(self, run: Any, *args: Any, **kwargs: Any) -> Any:
        """A library's optimizer may be none of torch's, and so end no step."""
        if threading.get_ident() == self._loops.thread and not torch.compiler.is_compiling():
            self._offer_interim(clock=1)
        return run(*args, **kwargs)

    def _take(self, name: str, has_only_models: bool = False) -> Snapshot:
        running = [] if has_only_models else self._loops.running[1:]
        found = Variables(self._tools.rewriting)
        framework = running[-1].framework if running else None
        own_files = self._saver.folder.path / f"{name}.files"
        if framework:
            framework.save(own_files)
        opened: dict[object, Description] = {}

        def revise(value: Any, it: Description) -> Description:
            if framework and value is framework.trainer and it.kind == "holder":
                kept = it.parts.keys() & library_state.OF_A_RUNNING_TRAINER
                return it._replace(parts={name: it.parts[name] for name in sorted(kept)})
            if it is kinds.KEPT and type(value).__name__ == "memmap":  # it may be from the kernel
                self._saver.data_files.note(value.filename)
            if not (running and it is kinds.KEPT and (database := databases.behind(value))):
                return it
            if database.identity not in opened:
                opened[database.identity] = _describe_database(database)
            return opened[database.identity]

        capture, obstacle = Capture(self._passes.describe, revise), _NO_LOOP
        models = found.models() | ({"trainer.model": framework.model} if framework else {})
        if not running:
            models = found.in_libraries_objects() | models
            known = set(map(id, models.values()))
            others = (*self._tools.replicas.trained, *self._tools.steps.optimizers)
            models |= {type(it).__name__: it for it in others if id(it) not in known}
        capture.add(MODELS, models)
        if running:
            obstacle = variables.obstacle(
                self._rewrite.training, running[-1].key.startswith(loops.TRAINER)
            )
            callbacks = framework.callbacks if framework else {}
            for key, value in (running_iterators(running) | found.values | callbacks).items():
                capture.add(key, value)
            if self._tools.draws:
                capture.add("held", self._tools.draws.held.read())
            self._since.note_for(name, capture.objects.values(), bool(framework))
        loose = deepspeed.among(capture) if running and not framework else {}
        obstacle = deepspeed.save([*loose.values()], own_files) or obstacle
        has_one_voice = mode.is_alone and self._cell.has_one_device
        if has_one_voice and place.LOCAL_RANK:
            capture.drop_shared_contents()
        notebook = link.current()
        made = {at: it for at, it in capture.objects.items() if self._loops.has_made(it)}
        repeated, unrepeatable = self._loops.to_repeat(made.values())
        obstacle = obstacle or unrepeatable * bool(running)
        state = {
            "made": [*made],
            "repeated": repeated,
            "databases": [it.data for _, it in capture.records() if it.kind == "database"],
            "path": [each.position() for each in running],
            "trained": sorted(self._loops.trained | {it.key for it in running}),
            "findings": [
                as_plain_data(each.findings | each.earlier) for each in self._loops.running
            ],
            "random": kinds.dumps(self._random.read()),
            "points": list(notebook.points or ()) if notebook else [],
            "engines": [*loose],
            "began": self._since.run_began,
            "places": framework.places() if framework else [],
            "handlers": handlers.count(),
            "hook handles": hooks.read_handles(capture.objects),
            "hooks made": hooks.handle_class().next_id,
            "clocks": {clock: read() for clock, read in CLOCKS.items()},
            "buckets": {
                at: order
                for at, each in capture.objects.items()
                if kinds.is_trained(each) and (order := modules.order_of_gradients(each))
            },
        }
        summary = {
            "name": name,
            "step": self._earlier_steps
            + (self._tools.steps.progress.steps or self._tools.steps.passes),
            "ranks": self._cell.selected,
            "has_one_voice": has_one_voice,
            "has_only_models": has_only_models,
            "framework": own_files.name if framework or loose else "",
            "obstacle": obstacle or _unsaved_stream(capture),
            "unsaved": _unsaved(capture),
        }
        given = self._saver.inputs.large if self._saver.inputs else ()
        saver = self._saver
        return Snapshot(saver.folder, summary, state, capture, given, saver.stored, saver.host)


def _describe_database(database: databases.Database) -> Description:
    facts, content = database.read()
    return Description("database", tuple(facts), {}, Content(content) if content else None)


def _unsaved_stream(capture: Capture) -> str:
    """An iterator that a library keeps elsewhere, as in a thread, cannot be put back."""
    for reference, value in capture.objects.items():
        name, at = reference
        if _is_compressing(value):
            return (
                f"`{variables.shown(name)}` has a compressed file open, which cannot be continued"
            )
        is_kept = capture.tables[name][at].kind == "kept"
        if is_kept and hasattr(type(value), "__next__") and not hasattr(value, "fileno"):
            holder = "a loop's" if name.startswith(RUNNING) else f"`{variables.shown(name)}` has a"
            return f"{holder} `{type(value).__name__}` cannot be saved"
    return ""


def _is_compressing(value: Any) -> bool:
    file = value.buffer if type(value) is io.TextIOWrapper else value
    is_compressed = type(file).__module__ in ("gzip", "bz2", "lzma") and isinstance(file, io.IOBase)
    return is_compressed and not file.closed and file.writable()


def _unsaved(capture: Capture) -> list[str]:
    """The classes of objects that may have a state, and cannot be saved."""
    found = ((capture.tables[name][at], it) for (name, at), it in capture.objects.items())
    kept = ((record.cls, it) for record, it in found if record.kind == "kept")
    return sorted({cls[1] for cls, it in kept if library_state.may_have_one(it, *cls)})
