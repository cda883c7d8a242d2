"""Gives the kernel a handle for each variable that cannot leave the ranks, and runs their uses.

Each use is a small cell, whose result goes into a hidden variable. So it comes back, or stays and
gets a handle in turn, as any variable does.
"""

import copy
import itertools
import queue
import sys
import weakref
from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Any, Protocol

from nb_ddp.errors import PreflightError
from nb_ddp.model import cells, names, protocol
from nb_ddp.model.delta import Held
from nb_ddp.model.handle import Absent, Handle, Outlet, Place, Unreachable, place_of
from nb_ddp.model.layout import Layout
from nb_ddp.model.options import Options
from nb_ddp.model.parts import RunPart
from nb_ddp.model.report import RunReport
from nb_ddp.state import KernelState

_numbers = itertools.count()
_FORGET_TRAINED = f"{names.HELPER}.trained.clear()"


class Requests(Protocol):
    """What handles need of the session."""

    def execute_aside(self, cell: cells.Cell, options: Options) -> None: ...

    def pull(self, wanted: Collection[str]) -> list[str]: ...

    def describe(self, question: protocol.Describe) -> protocol.Described | None: ...


class _Use(RunPart):
    def __init__(self, is_silent: bool, is_model: bool, queues: Sequence[Any] = ()) -> None:
        self.is_silent, self._is_model, self._queues = is_silent, is_model, queues

    def answer(self, rank: int, request: tuple[int, Any]) -> None:
        if not rank:
            self._queues[request[0]].put(request[1])

    def prepare(self, cell: protocol.Execute, report: RunReport) -> None:
        # The ranks that share a model must sample the same tokens, and one of them shows them.
        if self._is_model:
            cell.has_own_noise, report.has_one_voice = False, True

    def mutes(self, rank: int) -> bool:
        return rank > 0 and (self.is_silent or self._is_model)

    def conclude(
        self, results: dict[int, Any], report: RunReport, layout: Layout, has_failed: bool
    ) -> None:
        if self.is_silent:
            report.summaries.clear()


class Handles:
    """It lives as long as one pool."""

    def __init__(self, state: KernelState, ranks: str, session: Requests) -> None:
        self._state, self._ranks, self._session = state, ranks, session
        self._namespace = state.namespace
        self._named: dict[str, Handle] = {}
        self._lent: dict[str, list[Any]] = {}
        """The names that are handles for one cell, each with the kernel's own value, if any."""
        self._dead: list[Place] = []
        self._is_alive = True
        self.modes: tuple[str, ...] = ()
        """Those of the latest cell."""

    def close(self) -> None:
        self._take_back()
        self._is_alive, self._named = False, {}

    def follow(self, spared: Collection[str] = ()) -> None:
        """Call this when rank 0's results have been applied."""
        held = {
            name: it
            for name, it in self._state.held.items()
            if it.why == "stuck" and not it.is_partial and not name.startswith("_")
        }
        for name in self._named.keys() - self._lent.keys():
            if name not in held or held[name].identity != place_of(self._named[name]).held.identity:
                handle, node = self._named.pop(name), self._state.bound.get(name)
                if self._namespace.get(name) is handle:
                    self._state.stand_in(name, [node.obj] if node else [])
        for name in held.keys() - self._named.keys() - set(spared):
            self._named[name] = self._make(name, name, held[name], self.modes)
            self._state.stand_in(name, [self._named[name]])

    def _make(self, variable: str, label: str, held: Held, modes: tuple[str, ...]) -> Handle:
        place = Place(variable, label, held, modes, self)
        weakref.finalize(handle := Handle(place), self._dead.append, place).atexit = False
        return handle

    def lend(self, name: str, held: Held) -> None:
        """Makes a model that is sharded or has stayed for its size a handle, until `settle`."""
        self._lent[name] = [self._namespace[name]] if name in self._namespace else []
        self._named[name] = self._make(name, name, held, self.modes)
        self._state.stand_in(name, [self._named[name]])

    def _take_back(self) -> None:
        while self._lent:
            name, own = self._lent.popitem()
            if self._namespace.get(name) is self._named.pop(name):
                self._state.stand_in(name, own)

    def settle(self) -> None:
        """After an ordinary cell: keeps what a second name leads to, and frees what none does."""
        self._pin_aliases(self._named)
        if gone := self._unbound() - self._lent.keys():
            self._state.release_deleted()
            self._named = {name: it for name, it in self._named.items() if name not in gone}
        self._take_back()
        freed = []
        while self._dead:
            place = self._dead.pop()
            freed += [place.held] * (place.variable != place.label or place.label in gone)
            for name in {place.variable, *place.parts.values()} - {place.label}:
                self._state.forget(name)
        if any(each.type_name != "method" for each in freed):
            # The ranks also hold what the last cell has trained, in case no variable does.
            source = _FORGET_TRAINED if any(each.holds_a_model for each in freed) else "pass"
            self._run(source, (), _Use(is_silent=True, is_model=False))

    def _unbound(self) -> set[str]:
        return {name for name, it in self._named.items() if self._namespace.get(name) is not it}

    def _pin_aliases(self, among: Collection[str]) -> None:
        for name in list(among):
            known = self._namespace.get(name), self._state.variables[name].shadowed_value
            holders = 2 * sum(each is self._named[name] for each in known) + 2
            is_named = place_of(self._named[name]).variable == name
            if is_named and sys.getrefcount(self._named[name]) > holders:
                self._pin(name)

    def _pin(self, name: str) -> None:
        """Gives the object a variable of its own, which outlasts any change to `name`."""
        handle, hidden = self._named[name], _hidden()
        own = [self._namespace[name]] if name in self._namespace else []
        self._state.stand_in(name, [handle])
        try:
            self._run(_assigning(hidden, name, name), (), _Use(is_silent=True, is_model=False))
            place_of(handle).variable = hidden
        finally:
            del self._namespace[name]
            self._namespace.update(zip([name], own, strict=False))

    def describe(self, place: Place) -> str:
        where = f"on {self._ranks}" if self._is_alive else "lost with its pool"
        why = f": {place.held.reason}" * (self._is_alive and place.variable == place.label)
        return f"<{place.held.type_name} `{place.label}`, {where}{why}>"

    def attributes(self, place: Place) -> list[str]:
        """For completion, which must not wait for a run in the background."""
        found = self._is_alive and self._session.describe(protocol.Describe(place.variable, None))
        return list(found.attributes) if found else []

    def require_alive(self, place: Place) -> None:
        if not self._is_alive:
            raise Unreachable(
                f"`{place.label}` lived on the ranks, and their pool has ended. Run the cell that "
                "made it again."
            )

    def read(self, place: Place, template: str, *values: Any) -> Any:
        self._pin_aliases(self._unbound())
        arguments = (f"{names.CALL}[{at}]" for at in range(len(values)))
        source = f"{names.HELPER}.attempt(lambda: {template.format(place.variable, *arguments)})"
        label = template.format(place.label, *(f"{it!r:.40}" for it in values))
        try:
            return self._use(place, source, label, values, _Use(True, place.held.is_model))
        except PreflightError as error:
            raise Unreachable(*error.args) from None

    def call(self, place: Place, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        self._pin_aliases(self._unbound())
        source = f"{names.HELPER}.call({place.variable}, *{names.CALL})"
        queues: list[Any] = []
        values = (
            tuple(_with_outlets(each, queues) for each in args),
            {key: _with_outlets(each, queues) for key, each in kwargs.items()},
        )
        use = _Use(False, place.held.is_model, queues)
        return self._use(place, source, f"{place.label}(...)", values, use)

    def _use(self, place: Place, source: str, label: str, values: Any, use: _Use) -> Any:
        self.require_alive(place)
        result, namespace = _hidden(), self._namespace
        try:
            namespace.update({names.CALL: values} if values else {})
            self._run(_assigning(result, source, place.variable), place.modes, use, label)
        except BaseException:
            self._state.forget(result)
            raise
        finally:
            namespace.pop(names.CALL, None)
        self.require_alive(place)
        if (held := self._state.held.get(result)) and (held.why == "stuck" or held.is_model):
            return self._make(result, label, held, place.modes)
        if held:
            self._session.pull([result])
        value = namespace[result]
        if not label.endswith(")"):  # an attribute or an item, which the kernel may change
            result, place.parts[label] = place.parts.get(label, ""), result
        self._state.forget(result)
        if type(value) is Absent:
            raise value.error
        return value

    def _run(self, source: str, modes: tuple[str, ...], use: _Use, label: str = "") -> None:
        cell = cells.own_cell(source, protocol.AFTERWARDS)
        cell = replace(
            cell, source=label or source, parts={"handle": use}, is_a_glance=use.is_silent
        )
        # For a lent model that the kernel has too, the ranks must be told of no other value.
        lent = {name: self._named[name] for name in self._lent.keys() - self._state.held.keys()}
        lent = {name: it for name, it in lent.items() if self._namespace.get(name) is it}
        try:
            self._namespace.update({name: own for name in lent for own in self._lent[name]})
            self._session.execute_aside(cell, Options(features=modes, plain=use.is_silent))
        finally:
            self._namespace.update({name: it for name, it in lent.items() if name in self._lent})


def _with_outlets(argument: Any, queues: list[Any]) -> Any:
    """A streamer hands its text to a queue, which another thread of the kernel reads meanwhile."""
    if type(argument) in (queue.Queue, queue.SimpleQueue):
        queues.append(argument)
        return Outlet(len(queues) - 1)
    own = {} if isinstance(argument, Handle | type) else getattr(argument, "__dict__", {})
    held = {name: it for name, it in own.items() if type(it) in (queue.Queue, queue.SimpleQueue)}
    if held:
        argument = copy.copy(argument)
        vars(argument).update({name: _with_outlets(it, queues) for name, it in held.items()})
    return argument


def _hidden() -> str:
    return f"{names.PART}{next(_numbers)}"


def _assigning(name: str, source: str, needed: str) -> str:
    """Some ranks may lack the variable, as after `if rank == 0: run = wandb.init()`."""
    return f"if {names.HELPER}.has({needed!r}): {name} = {source}"
