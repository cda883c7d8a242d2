"""The kernel's side: finds what a cell needs on the ranks, and applies the results."""

import ast
import contextlib
import re
import sys
import weakref
from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from nb_ddp.base import collector
from nb_ddp.base.buffers import BufferWriter
from nb_ddp.compat import adapters
from nb_ddp.errors import StateError
from nb_ddp.model import replay
from nb_ddp.model.delta import Delta, Held, Pieces, Refusals, Results
from nb_ddp.model.names import (
    DYNAMIC_ACCESS,
    HELPER,
    HOUSEKEEPING,
    PART,
    RANK_NAMES,
    VALUE,
    Usage,
    usage,
)
from nb_ddp.state import packing, rescue, routes, unpacking
from nb_ddp.state.kinds.code import reads_notebook
from nb_ddp.state.nodes import REWRITTEN, Node, walk
from nb_ddp.state.outgoing import Outgoing
from nb_ddp.state.packing import Packing
from nb_ddp.state.process_settings import ProcessSettings
from nb_ddp.state.reachable import reach
from nb_ddp.state.side import Side, Variable

Report = Callable[[str | None, int], None]
"""Called with the variable being scanned, if any, and the number of objects met so far."""

_ABSENT = object()
_OUTPUT_HISTORY = re.compile(r"_+\d*|_i+\d*")


class KernelState(Side):
    """The kernel's record of what one pool's ranks have. It lives as long as that pool."""

    def __init__(self, namespace: dict[str, Any], remote_root: str | None = None) -> None:
        """`remote_root`: the working directory, if the ranks are on other machines."""
        super().__init__(namespace, on_rank=False)
        self.settings = ProcessSettings(remote_root)
        self._to_forget: list[int] = []
        self.displaced: list[weakref.ref[Any]] = []
        """The new tensors of the latest results that were on a GPU, and are now on the CPU."""
        self.sharded_models: list[str] = []
        namespace.setdefault(HELPER, None)  # it is gone after a `%reset`

    @property
    def held(self) -> dict[str, Held]:
        """The variables whose newest value is only on rank 0, in rank 0's order.

        Safe to call from any thread.
        """
        return {name: it.held for name, it in self.variables.copy().items() if it.held}

    @property
    def deferred(self) -> list[str]:
        """The held variables that stayed for their size, and are fetched once they are needed."""
        return [name for name, held in self.held.items() if held.why == "size"]

    @property
    def local_names(self) -> set[str]:
        return self._names(lambda it: it.is_shadowed)

    @property
    def shared_names(self) -> frozenset[str]:
        """The names for which the kernel and rank 0 have the same value."""
        return frozenset(self._names(lambda it: it.agreed and not it.held) & self.namespace.keys())

    def is_newer_here(self, name: str) -> bool:
        """Whether the name has been bound in the kernel since the ranks last had it from there."""
        value, it = self.namespace.get(name, _ABSENT), self.variables.get(name, Variable())
        known = it.shadowed_value if it.is_shadowed else it.agreed.obj if it.agreed else _ABSENT
        return it.is_rewritten or (value is not known and name not in RANK_NAMES)

    def _names(self, test: Callable[[Variable], object]) -> set[str]:
        return {name for name, variable in self.variables.items() if test(variable)}

    def note_assignments(self, names: Iterable[str]) -> None:
        """An ordinary cell assigned these. `n = 0` must go out even if rank 0 has 0 already."""
        for name in self.bound.keys() & names:
            self.variables[name].is_rewritten = True

    @collector.paused()
    def changed_in_place(self) -> set[str]:
        """Variables whose objects differ from what the ranks were sent."""
        graph = self.graph
        graph.begin_scan()
        graph.finish_scan()
        changed = graph.ancestors(graph.pending())
        return {name for name, node in self.bound.items() if node in changed}

    def note_all_written(self) -> None:
        """Makes the next plan resend all that the ranks have, overwriting their own changes."""
        self.note_assignments(self.bound)
        for node in self.graph.nodes.values():
            if node.base and not _is_portable(node):
                node.base = replace(node.base, stamp=REWRITTEN)

    def note_writes(self, cell: ast.Module) -> None:
        """Like `note_assignments`, for `stats["n"] = 0` or `seen.clear()` in a successful cell."""
        for holder, keys in replay.certain_writes(cell, self.namespace):
            self.graph.note_write(holder, keys)

    @collector.paused()
    def plan(
        self, cell: Usage, also: Collection[str], withheld: Collection[str], report: Report
    ) -> Outgoing:
        """Plans what to send.

        The names in `also` go to any rank that lacks them. The names in `withheld` never go.
        """
        graph, namespace = self.graph, self.namespace
        self._drop_overwritten()
        bound, held, rewritten = self.bound, self.held, self._names(lambda it: it.is_rewritten)
        graph.begin_scan()
        roots, callers, code = self._scan_reads([*sorted(cell.reads), *also], withheld, report)
        read = set(graph.visited)
        graph.finish_scan(partial(report, None))
        stuck = packing.blocked(graph)
        for name, node in list(roots.items()):
            if stuck and not stuck.isdisjoint(walk([node])):
                # Where the cell assigns a name itself, its old value is probably never read.
                if name in cell.direct or name in also or name not in cell.writes:
                    raise _cannot_go(name, node, callers, name in cell.writes)
                del roots[name]
        # Aliases of objects that the ranks have anyway cost nothing, and keep those reachable.
        # A string does not count as an alias, and IPython adds one with each cell.
        for name in [n for n, it in namespace.items() if type(it) is not str or n in bound]:
            node = graph.find(namespace[name])  # type: ignore[assignment]
            if node and name not in roots and name not in withheld and name not in held:
                owner = node.owner
                is_there = not packing.is_described(owner) or (owner in read and owner not in stuck)
                is_alias = is_there and not _is_portable(owner) and not _is_internal(name)
                if is_alias or (bound.get(name) is node and name not in rewritten):
                    roots[name] = node

        bindings = {
            name: node
            # Reversed, so that globals are bound before the code that reads them.
            for name, node in reversed(roots.items())
            if bound.get(name) is not node or name in rewritten
        }
        owed = self._names(lambda it: it.is_owed).intersection(callers)
        defaults = {*also, *owed} & roots.keys() - bindings.keys()
        defaults |= bindings.keys() & self.local_names
        bindings |= {name: roots[name] for name in defaults}
        staying = roots | {name: bound[name] for name in held if name in bound}
        gone = bound.keys() - staying.keys() | self._names(lambda it: it.must_unbind)
        unbound = sorted(gone - bindings.keys())
        pending = graph.pending()
        # Rank 0 would write to the old object, and the other ranks to the one now in its place.
        replaced = {uid: n for n, it in held.items() if n != VALUE for uid in it.replaced}
        stuck |= (outdated := {node for node in pending if node.uid in replaced})
        with self._naming_faults(staying):
            sending = Packing(graph, [node for node in pending if node not in stuck], bindings)
        patched = graph.ancestors(sending.patches)
        plan = Outgoing(
            sending,
            unbound,
            defaults,
            self.still_needed(staying.values(), sending, set() if stuck else read, pending),
            packing.submodules(read, cell.words.union(*(used.words for used in code))),
            set(callers),
            [n for n in roots if n in callers and (n in bindings or roots[n] in patched)]
            + [n for n in staying if n not in callers and staying[n] in patched],
            cell.writes - cell.direct,
        )
        plan.constants = {constant for used in code for constant in used.strings}
        behind = graph.ancestors(stuck.intersection(pending, graph.changed) - outdated)
        plan.notices = [
            f"The ranks keep an older `{name}`: {packing.explain(name, node)}."
            for name, node in staying.items()
            if node in behind
        ]
        plan.notices += [
            f"Your change to `{name}` has not reached the ranks, which had replaced that part of "
            f"it. Run `%ddp pull {name}`, and then make the change again."
            for name in sorted({replaced[node.uid] for node in outdated & graph.changed})
        ]
        cut = graph.ancestors(node for node in sending if _has_graph(node))
        plan.notices += [
            f"`{name}` arrives without the autograd graph that made it."
            for name in plan.names
            if name in callers and roots.get(name) in cut
        ]
        return plan

    @contextlib.contextmanager
    def _naming_faults(self, roots: dict[str, Node]) -> Iterator[None]:
        try:
            yield
        except packing.Fault as fault:
            named = (name for name, node in roots.items() if fault.node in walk([node]))
            name = next(named, "an object")
            raise _cannot_go(name, roots.get(name, fault.node), {name: None}, False) from None

    def _scan_reads(
        self, names: list[str], withheld: Collection[str], report: Report
    ) -> tuple[dict[str, Node], dict[str, str | None], list[Usage]]:
        roots: dict[str, Node] = {}
        callers: dict[str, str | None] = {}
        code: list[Usage] = []
        held = self.held
        queue: deque[tuple[str, str | None]] = deque((name, None) for name in names)
        while queue:
            name, caller = queue.popleft()
            if name in callers or name in HOUSEKEEPING:
                continue
            callers[name] = caller
            if name in held:
                queue += ((inner, name) for inner in sorted(held[name].reads))
            elif name in self.namespace and name not in withheld:
                roots[name] = self.graph.node_for(self.namespace[name])
                pulse = partial(report, name)
                for node in self.graph.scan([roots[name]], pulse=pulse, is_last=False):
                    if reads_notebook(node.obj):
                        code.append(used := usage(node.obj.__code__))
                        queue += ((inner, name) for inner in sorted(used.reads))
        return roots, callers, code

    def delta(self, plan: Outgoing, out: BufferWriter, with_routes: bool) -> Delta:
        return self._wrap(plan, plan.packing, out, with_routes)

    def delta_for(self, missing: list[int], plan: Outgoing, out: BufferWriter) -> Delta:
        """Returns the delta for a rank that could not find the `missing` objects."""
        whole = routes.make_up_for(missing, plan.packing, self._route_starts())
        return self._wrap(plan, whole, out, True)

    def _route_starts(self) -> dict[str, Node]:
        rebound = {name for name, held in self.held.items() if held.is_rebound}
        return {name: node for name, node in self.bound.items() if name not in rebound}

    def _wrap(self, plan: Outgoing, sent: Packing, out: BufferWriter, with_routes: bool) -> Delta:
        with self._naming_faults(sent.bindings | self.bound):
            delta = sent.delta(out)
        delta.unbound, delta.defaults, delta.imports = plan.unbound, plan.defaults, plan.imports
        delta.forgotten = self._to_forget + self.forgotten_without(plan.kept)
        if with_routes and delta.needs:
            needs = [self.graph.nodes[uid] for uid in delta.needs]
            delta.edges = routes.edges_to(needs, self.graph, self._route_starts())
            delta.needed_rows, delta.blanks = sent.needed_rows(), routes.filled_blanks(sent)
        return delta

    def delivered(self, plan: Outgoing, refusals: Refusals) -> None:
        self.commit(plan.packing, plan.unbound, refusals)
        routes.note_origins(plan.packing.bindings, plan.packing.patches)
        for name in plan.packing.bindings:
            self.variables[name].unshadow()
            self.variables[name].is_owed = False
        for variable in self.variables.values():
            variable.is_rewritten = variable.must_unbind = False
        for name in plan.unbound:
            if name.startswith(PART):
                del self.variables[name]
        self._to_forget = []
        self.graph.changed.clear()
        self.graph.keep_only(plan.kept)

    def drop_unsent(self) -> None:
        """Releases the objects that only an abandoned plan had scanned, so they can be freed."""
        exchanged = [node for node in self.graph.nodes.values() if node.base]
        self.graph.keep_only(self.still_needed([*self.bound.values(), *exchanged]))

    def take(
        self,
        results: Results,
        descriptors: Sequence[int],
        pieces: Pieces,
        gpu: Any = None,
        keeps_state_on_cpu: bool = False,
    ) -> Refusals:
        """Applies rank 0's changes to the kernel's variables. New GPU tensors go to `gpu`."""
        self.settings.follow_search(results.settings)
        receiver = unpacking.receiver_for(self.namespace, descriptors, share=False, gpu=gpu)
        receiver.pieces, receiver.placement.keeps_state_on_cpu = pieces, keeps_state_on_cpu
        refusals, bound = self.receive(results.delta, receiver), self.bound
        self.displaced = list(map(weakref.ref, receiver.placement.displaced()))
        self.sharded_models = results.sharded_models
        routes.note_origins(
            {name: bound[name] for name in results.delta.bindings if name in bound},
            [self.graph.nodes[uid] for uid in results.delta.patches if uid in self.graph.nodes],
        )
        refused = {
            name: Held("stuck", f"the kernel cannot rebuild it: {why}")
            for name, why in refusals.names.items()
        }
        if reasons := [refusals.nodes[u] for u in results.delta.patches if u in refusals.nodes]:
            patches = [self.graph.nodes[u] for u in refusals.nodes if u in self.graph.nodes]
            behind = self.graph.ancestors(patches)
            why = Held("stuck", f"the kernel cannot apply its changes: {reasons[0]}")
            refused |= {name: why for name, node in bound.items() if node in behind}
        for name in refused.keys() & results.without_work:
            refused[name] = replace(refused[name], is_work=False)
        refusals.names = {name: held.detail for name, held in refused.items()}
        for name in (*results.returned, *results.delta.unbound):
            self.variables[name].unshadow()
        for variable in self.variables.values():
            variable.held = None
        for name, held in (results.held | refused).items():
            self.variables[name] = self.variables.pop(name, Variable())
            self.variables[name].held = held
        self.note_local(self.held)
        if results.delta.forgotten:
            self._collect_garbage()
        adapters.after_results()
        return refusals

    def take_replicas(
        self, delta: Delta, kept: Collection[str], descriptors: Sequence[int]
    ) -> list[str]:
        """Applies a surviving rank's replicas instead of rank 0's results. Returns their names."""
        return rescue.apply(delta, kept, self.namespace, descriptors)

    def note_partly_assigned(self, names: set[str]) -> None:
        for name in names & self.namespace.keys():
            self.variables[name].is_owed |= self.variables[name].agreed is None

    def note_local(self, names: Iterable[str]) -> None:
        """Notes that a rank has assigned these, so the kernel's older values must not be sent."""
        for name in names:
            variable = self.variables[name]
            if variable.held or not (variable.agreed or name in RANK_NAMES):
                variable.is_shadowed = True
                variable.shadowed_value = self.namespace.get(name, _ABSENT)

    def stand_in(self, name: str, value: list[Any]) -> None:
        """Binds the name to that one value, or to none. It does not count as an assignment."""
        self.namespace.pop(name, None)
        self.namespace.update(zip([name], value, strict=False))
        self.variables[name].shadowed_value = self.namespace.get(name, _ABSENT)

    def forget(self, name: str) -> None:
        """Deletes a variable here, and on the ranks with the next request."""
        self.namespace.pop(name, None)
        if it := self.variables.get(name):
            it.unshadow()
            it.held, it.must_unbind = None, True

    def _drop_overwritten(self) -> None:
        was_reset = HELPER not in self.namespace
        self.namespace.setdefault(HELPER, None)
        for name, it in self.variables.items():
            is_replaced = was_reset or self.namespace.get(name, _ABSENT) is not it.shadowed_value
            if it.is_shadowed and (is_replaced or it.is_rewritten):
                it.unshadow()
                it.held, it.must_unbind, it.is_rewritten = None, True, True

    def release_deleted(self) -> None:
        """Let go of values that the notebook has dropped, so that `del` frees their memory."""
        self._drop_overwritten()
        dead = [
            name
            for name, node in self.bound.items()
            if self.namespace.get(name, _ABSENT) is not node.obj and sys.getrefcount(node.obj) <= 2
            if not self.variables[name].held
        ]
        if dead:
            for name in dead:
                self.variables[name].agreed, self.variables[name].must_unbind = None, True
            self._collect_garbage()

    def release_all(self) -> None:
        self.graph.keep_only(set())

    def _collect_garbage(self) -> None:
        kept = self.still_needed(self.bound.values())
        self._to_forget += self.forgotten_without(kept)
        self.graph.keep_only(kept)

    def held_within_reach(self, reads: Iterable[str]) -> tuple[list[str], bool]:
        """The held variables that code with these reads may use, and whether it uses `eval`."""
        self.release_deleted()
        (read, objects), nodes = reach(reads, self.namespace), self.graph.nodes

        def is_reached(held: Held) -> bool:
            # A value that cannot travel has had all possible changes applied, so only reading it by
            # name is stale.
            stale = () if held.why == "stuck" else held.stale
            return any(
                id(it) in objects for uid in nodes.keys() & stale for it in nodes[uid].objects
            )

        needed = [name for name, held in self.held.items() if name in read or is_reached(held)]
        needed = [name for name in needed if name != VALUE and not name.startswith(PART)]
        return needed, not read.isdisjoint(DYNAMIC_ACCESS)


def _is_portable(node: Node) -> bool:
    return bool(node.kind and node.kind.portable)


def _is_internal(name: str) -> bool:
    return name in HOUSEKEEPING or name in RANK_NAMES or bool(_OUTPUT_HISTORY.fullmatch(name))


def _has_graph(node: Node) -> bool:
    is_tensor = node.base is None and node.kind and node.kind.counts_writes
    return bool(is_tensor and node.obj.grad_fn is not None)


def _cannot_go(
    name: str, node: Node, callers: dict[str, str | None], is_assigned: bool
) -> StateError:
    advice = (
        f"The cell assigns `{name}`, but might read it first. "
        f"If the old value is not needed, run `del {name}`."
        if is_assigned
        else "Create it inside the cell, or keep it out of what the cell reads "
        "(in a class of your own, leave it out in `__getstate__`)."
    )
    chain = [packing.explain(name, node) or name]
    while (caller := callers[name]) is not None:
        chain.insert(0, name := caller)
    path = " -> ".join(chain)
    error = StateError(
        f"the cell reads something that cannot go to the ranks.\n  {path}\n"
        f"{advice}\nThe cell has not run."
    )
    error.path = path
    return error
