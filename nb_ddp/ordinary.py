"""What happens around ordinary cells, so that they never see a stale value in silence."""

import ast
import re
import sys
from typing import Any

from nb_ddp import text
from nb_ddp.diagnose import footer
from nb_ddp.engine import Engine
from nb_ddp.errors import DDPError
from nb_ddp.state import names

_OURS = re.compile(r"(\s*#.*\n)*\s*(%%ddp\b|%ddp\b[^\n]*\s*\Z)")


class OrdinaryCells:
    def __init__(self, shell: Any, engine: Engine) -> None:
        self._shell = shell
        self._engine = engine

    def before(self, info: Any) -> None:
        engine = self._engine
        if not engine.held.keys() - {names.VALUE} or _OURS.match(info.raw_cell or ""):
            return
        reads = self._reads(info.raw_cell)
        tried: set[str] = set()
        # What is fetched may be code that reads more.
        while True:
            needed, is_dynamic = self._held_within_reach(reads)
            wanted = [
                n for n in engine.deferred() if (n in needed or is_dynamic) and n not in tried
            ]
            if not wanted:
                break
            tried.update(wanted)
            try:
                engine.pull(wanted)
                print(f"[ddp] fetched from rank 0: {text.listing(wanted)}")
            except DDPError as error:
                print(f"[ddp] {error}", file=sys.stderr)
        for name in needed:
            held = engine.held[name]
            what = "Part of" if held.is_partial else "The newest"
            print(
                f"[ddp] {what} `{name}` is only on the ranks ({footer.reason(held)}).",
                file=sys.stderr,
            )

    def _held_within_reach(self, reads: set[str]) -> tuple[list[str], bool]:
        """The held variables that code with these reads may use, and whether it uses `eval`."""
        from nb_ddp.state import reach

        engine = self._engine
        if engine.tenancy is None:
            return [], False
        state = engine.tenancy.state
        state.release_deleted()
        read, objects = reach.reach(reads, engine.namespace)
        # Of a value that cannot travel, all that could has come, so only its own name is stale.
        needed = [
            name
            for name, held in state.held.items()
            if name in read
            or (held.why != "stuck" and any(id(o) in objects for o in state.stale_objects(name)))
        ]
        return [n for n in needed if n != names.VALUE], not read.isdisjoint(reach.DYNAMIC_ACCESS)

    def after(self, result: Any) -> None:
        engine = self._engine
        engine.uneven.forget_replaced(engine.namespace)
        if engine.tenancy is None or result is None or engine.record is not None:
            return
        source = result.info.raw_cell or ""
        state = engine.tenancy.state
        names_any = not state.bound.keys().isdisjoint(re.findall(r"\w+", source))
        if result.success and names_any and "=" in source and not _OURS.match(source):
            state.note_assignments(self._usage(source).certain)
        state.release_deleted()

    def _reads(self, source: str) -> set[str]:
        used = self._usage(source)
        # A magic's code is a string to the compiler, so every word of it counts.
        return set(re.findall(r"\w+", source) if "get_ipython" in used.reads else used.reads)

    def _usage(self, source: str) -> names.Usage:
        try:
            python = self._shell.transform_cell(source)
            return names.usage(compile(python, "<cell>", "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT))
        except (SyntaxError, ValueError):
            return names.usage(compile("", "<cell>", "exec"))
