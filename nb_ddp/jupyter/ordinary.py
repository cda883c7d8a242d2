"""Hooks around ordinary cells, so that they never read a stale value without a warning."""

import ast
import contextlib
import re
import sys
import types
from typing import TYPE_CHECKING, Any

from nb_ddp.base import sources, text
from nb_ddp.errors import DDPError
from nb_ddp.jupyter import current
from nb_ddp.jupyter.routing import Switch
from nb_ddp.model import names, spellings, writes
from nb_ddp.model.delta import Held
from nb_ddp.model.handle import Handle

if TYPE_CHECKING:
    from nb_ddp.session.session import Session

_COMMAND = re.compile(r"(\s*#.*\n)*\s*%ddp\b[^\n]*\s*\Z")
_PEEK = re.compile(r"""peek\(\s*["'][^)]*""")
_BY_NAME = re.compile(r"\b(?:eval|exec|globals\(\)|locals\(\)|vars\(\))(?:\.get)?[(\[](.*)")
_MAY_WRITE = re.compile(r"[].][^=\n]*=|\(")
_RUNS_THERE = frozenset({"generate", "eval", "no_grad", "inference_mode"})
_OF_A_RUN = frozenset({"generate", "eval", "device", "dtype", "config", "generation_config"})


def _words(trees: list[Any]) -> set[str | None]:
    nodes = (node for tree in trees if tree for node in ast.walk(tree))
    return {getattr(node, "attr", None) or getattr(node, "id", None) for node in nodes}


def _sharded_models(session: "Session") -> set[str]:
    """Those of which the kernel has a whole copy."""
    if session.pool is None or session.pool.damage:
        return set()
    state = session.pools.state
    found = state.shared_names.intersection(state.sharded_models) if state.sharded_models else ()
    return {name for name in found if not state.is_newer_here(name)}


def _only_run(models: dict[str, Held], trees: list[Any]) -> set[str]:
    """The models that this code mentions, and only ever calls or asks what a call needs.

    A result from the ranks has no autograd graph, so code that may need one gets the model itself.
    """
    nodes = [node for tree in trees if tree for node in ast.walk(tree)]
    words = _words(trees)
    if words & {"backward", "autograd"}:
        return set()
    has_no_graph = bool(words & {"no_grad", "inference_mode"})
    callable_there = {name for name, it in models.items() if it.is_sharded or has_no_graph}
    runs = {it.func for it in nodes if isinstance(it, ast.Call)}
    runs = {it for it in runs if getattr(it, "id", None) in callable_there}
    runs |= {it.value for it in nodes if isinstance(it, ast.Attribute) and it.attr in _OF_A_RUN}
    uses = [node for node in nodes if isinstance(node, ast.Name) and node.id in models]
    return {it.id for it in uses} - {it.id for it in uses if it not in runs}


class OrdinaryCells:
    def __init__(self, shell: Any, switch: Switch) -> None:
        self._shell, self._switch = shell, switch
        self._is_switched = False

    def before(self, info: Any) -> None:
        self._is_switched = self._switch.is_armed
        if (session := current.opened) is None:
            return
        is_ours = self._is_ours(info.raw_cell or "")
        if not is_ours and "differs" in session.settings.checks:
            self._note_sharded(info.raw_cell or "", session.pools.differences.sharded_loaders)
        if not is_ours and session.background:
            self._wait_if_needed(session, info.raw_cell or "")
        has_remote = session.held.keys() - {names.VALUE} or _sharded_models(session)
        if has_remote and not (is_ours or session.running):
            self._fetch_held(session, info.raw_cell)
        if not is_ours and (displaced := session.pools.displaced) and not session.background:
            used = self._usage(info.raw_cell or "")
            if notice := displaced.before_cell(used, session.namespace):
                print(f"[ddp] {notice}")

    def _fetch_held(self, session: "Session", source: str) -> None:
        reads = self._reads(source)
        tried = self._lend_models(session, source, reads)
        # Repeat, since a fetched value may be code that reads further variables.
        while True:
            state = session.pools.state
            needed, is_dynamic = state.held_within_reach(reads)
            wanted = [n for n in state.deferred if (n in needed or is_dynamic) and n not in tried]
            if not wanted:
                break
            tried.update(wanted)
            try:
                session.pull(wanted)
                print(f"[ddp] fetched from rank 0: {text.listing(wanted)}")
            except DDPError as error:
                print(f"[ddp] {error}", file=sys.stderr)
        for name in (it for it in needed if type(session.namespace.get(it)) is not Handle):
            held = session.held[name]
            what = "Part of" if held.is_partial else "The newest"
            print(
                f"[ddp] {what} `{name}` is only on the ranks ({held.reason}).",
                file=sys.stderr,
            )

    def _lend_models(self, session: "Session", source: str, reads: set[str]) -> set[str]:
        """A model that is sharded or large is not fetched for a cell that only runs it."""
        from nb_ddp.state import reach  # already loaded with the session

        state, namespace = session.pools.state, session.namespace
        models = {name: it for name, it in state.held.items() if it.why == "size" and it.is_model}
        for name in (twins := _sharded_models(session)):
            models[name] = Held("size", type_name=type(namespace[name]).__name__, is_model=True)
        if not models:
            return set()
        reached, objects = reach(reads, namespace)
        functions = (it for it in objects.values() if isinstance(it, types.FunctionType))
        trees = [
            tree
            for each in functions
            if each.__globals__ is namespace
            for tree in sources.statements_of(each.__code__)
        ]
        trees.append(sources.parse(source))
        lent = _only_run({it: models[it] for it in models.keys() & reached}, trees)
        # The kernel's own copy answers small questions, and serves once the kernel has changed it.
        if lent & twins:
            words = _words(trees)
            is_run = words & _RUNS_THERE and not words & {"nb_ddp", "get_ipython"}
            lent -= twins & state.changed_in_place() if is_run else twins
        for name in lent:
            session.pools.handles.lend(name, models[name])
        return lent

    def _wait_if_needed(self, session: "Session", source: str) -> None:
        """Waits for the background run if the cell reads what that changes."""
        run, source = session.background, _PEEK.sub("peek(", source)
        reads = {*self._reads(source), *re.findall(r"\w+", " ".join(_BY_NAME.findall(source)))}
        tree = sources.parse(source)
        if run and (stale := run.changes.read_by(reads, tree, run.kernel_edits.assigned)):
            way = f'`nb_ddp.peek("{stale[0]}")`' if stale[0].isidentifier() else "`nb_ddp.peek`"
            shown = text.listing((f"`{name}`" for name in stale), 4)
            other = f"After an interrupt, {way} gives a copy at its next optimizer step."
            session.wait(True, f"It is changing {shown}. {other} ")

    def _note_sharded(self, source: str, loaders: dict[str, int]) -> None:
        reads, seen = self._reads(source) if loaders else set(), set[str]()
        while reads:
            seen.add(name := reads.pop())
            if isinstance(value := self._shell.user_ns.get(name), types.FunctionType):
                is_notebooks = value.__globals__ is self._shell.user_global_ns
                reads |= names.usage(value.__code__).reads - seen if is_notebooks else set()
        for name in sorted(seen & loaders.keys()):
            print(
                f"[ddp] `{name}` is sharded: here it gives only rank 0's part, 1/{loaders[name]} "
                "of the data. For all of it, make a DataLoader with no DistributedSampler.",
                file=sys.stderr,
            )

    def after(self, result: Any) -> None:
        if (session := current.opened) is None:
            return
        session.pools.differences.forget_replaced(session.namespace)
        if result and (error := result.error_in_exec) and not isinstance(error, DDPError):
            from nb_ddp.diagnose.hints import hint_in_kernel  # already loaded with the session

            if hint := hint_in_kernel(error):
                print(f"[ddp] Hint: {hint}", file=sys.stderr)
        if result is None or (session.running and not session.background):
            return
        source = result.info.raw_cell or ""
        if session.background and result.success and not self._is_ours(source):
            session.background.kernel_edits.assigned |= self._usage(source).certain
        if session.pools.kept:
            is_certain = result.success and not self._is_ours(source)
            session.pools.kept.drop(self._usage(source).certain if is_certain else ())
        if session.pool is None:
            return
        if not session.background:
            session.pools.handles.settle()
        state = session.pools.state
        names_any = not state.bound.keys().isdisjoint(re.findall(r"\w+", source))
        if result.success and not self._is_ours(source):
            if names_any and "=" in source:
                state.note_assignments(self._usage(source).certain)
            if session.pool.layout.size > 1 and _MAY_WRITE.search(source):
                with contextlib.suppress(SyntaxError, ValueError):
                    tree = ast.parse(self._shell.transform_cell(source))
                    state.note_writes(tree)
                    found = writes.possible(tree, session.namespace)
                    session.pools.maybe_reset |= found & state.shared_names
        if not session.background:
            state.release_deleted()

    def _is_ours(self, source: str) -> bool:
        return bool(self._is_switched or spellings.header(source) or _COMMAND.match(source))

    def _reads(self, source: str) -> set[str]:
        used = self._usage(source)
        # A magic's code is a string to the compiler, so every word of it counts.
        code = " ".join(used.strings) if "get_ipython" in used.reads else ""
        return {*used.reads, *re.findall(r"\w+", code)}

    def _usage(self, source: str) -> names.Usage:
        try:
            python = self._shell.transform_cell(source)
            return names.usage(compile(python, "<cell>", "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT))
        except (SyntaxError, ValueError):
            return names.NOTHING
