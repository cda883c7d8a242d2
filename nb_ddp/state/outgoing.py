"""The kernel's side: what a cell needs on the ranks, and taking the results in."""

import re
import sys
from collections import deque
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from nb_ddp.errors import StateError
from nb_ddp.state import collector, packing, routes
from nb_ddp.state.buffers import BufferWriter
from nb_ddp.state.graph import Node, walk
from nb_ddp.state.kinds.code import reads_notebook
from nb_ddp.state.names import HOUSEKEEPING, RANK_NAMES, Usage, usage
from nb_ddp.state.packing import Packing
from nb_ddp.state.parcel import Parcel, Refusals
from nb_ddp.state.replica import Replica
from nb_ddp.state.results import Held, Results
from nb_ddp.state.site import Site

Report = Callable[[str | None, int], None]
"""Takes the variable that is being searched, if any, and the number of objects met so far."""

_ABSENT = object()
_OUTPUT_HISTORY = re.compile(r"_+\d*|_i+\d*")


@dataclass
class Outgoing:
    packing: Packing
    unbound: list[str]
    defaults: set[str]
    kept: set[Node]
    imports: list[str]
    read: set[str]
    """Every name that the cell may read, through the code that it calls too."""
    names: list[str]
    """Variables that go out, whole or in part."""
    overwritten: frozenset[str]
    """Names that the cell assigns before any line of its own reads them."""
    constants: set[str] = field(default_factory=set)
    notices: list[str] = field(default_factory=list)


class KernelState(Replica):
    """Lives as long as one pool."""

    def __init__(self, namespace: dict[str, Any]) -> None:
        super().__init__(namespace, on_rank=False)
        self.held: dict[str, Held] = {}
        self._shadowed: dict[str, Any] = {}
        """For names that a rank assigned and the kernel did not get: the kernel's value then."""
        self._rewritten: set[str] = set()
        self._owed: set[str] = set()
        """The kernel's variables that some ranks assigned before the others had got them."""
        self._to_unbind: set[str] = set()
        self._to_forget: list[int] = []

    def note_assignments(self, names: Iterable[str]) -> None:
        """An ordinary cell assigned these. `n = 0` must go out even if rank 0 has 0 already."""
        self._rewritten.update(name for name in names if name in self.bound)

    @collector.paused()
    def plan(
        self, cell: Usage, also: Collection[str], withheld: Collection[str], report: Report
    ) -> Outgoing:
        """`also` names go to any rank that lacks them. `withheld` names never go."""
        graph, namespace = self.graph, self.namespace
        self._drop_overwritten()
        graph.begin_scan()
        roots, callers, words = self._scan_reads([*sorted(cell.reads), *also], withheld, report)
        read = set(graph.visited)
        graph.finish_scan(partial(report, None))
        stuck = packing.blocked(graph)
        for name, node in list(roots.items()):
            if stuck and not stuck.isdisjoint(walk([node])):
                # Where the cell assigns a name itself, its old value is probably never read.
                if name in cell.direct or name in also or name not in cell.writes:
                    raise _cannot_go(name, node, callers, name in cell.writes)
                del roots[name]
        # Further names for what the ranks have anyway cost nothing, and keep it reachable.
        for name, value in namespace.items():
            node = graph.find(value)  # type: ignore[assignment]
            if node and name not in roots and name not in withheld and name not in self.held:
                is_there = not packing.is_described(node) or (node in read and node not in stuck)
                is_alias = is_there and not _is_portable(node) and not _is_internal(name)
                if is_alias or (self.bound.get(name) is node and name not in self._rewritten):
                    roots[name] = node

        bindings = {
            name: node
            for name, node in reversed(roots.items())  # what code reads, before the code's users
            if self.bound.get(name) is not node or name in self._rewritten
        }
        defaults = {*also, *self._owed.intersection(callers)} & roots.keys() - bindings.keys()
        defaults |= bindings.keys() & self._shadowed.keys()
        bindings |= {name: roots[name] for name in defaults}
        staying = roots | {name: self.bound[name] for name in self.held if name in self.bound}
        unbound = sorted((self.bound.keys() - staying.keys() | self._to_unbind) - bindings.keys())
        pending = [node for node in graph.nodes.values() if node.is_pending]
        sending = Packing(graph, [node for node in pending if node not in stuck], bindings)
        patched = graph.ancestors(sending.patches)
        plan = Outgoing(
            sending,
            unbound,
            defaults,
            self.still_needed(staying.values(), sending),
            packing.submodules(read, words | cell.words),
            set(callers),
            [n for n in roots if n in callers and (n in bindings or roots[n] in patched)]
            + [n for n in staying if n not in callers and staying[n] in patched],
            cell.writes - cell.direct,
        )
        plan.constants = {
            constant
            for node in read
            if reads_notebook(node.obj)
            for constant in usage(node.obj.__code__).strings
        }
        behind = graph.ancestors(stuck.intersection(pending, graph.changed))
        plan.notices = [
            f"The ranks keep an older `{name}`: {packing.explain(name, node)}."
            for name, node in staying.items()
            if node in behind
        ] + [
            f"`{name}` arrives without the autograd graph that made it."
            for name in bindings
            if name in callers and bindings[name].base is None and _has_graph(namespace[name])
        ]
        return plan

    def _scan_reads(
        self, names: list[str], withheld: Collection[str], report: Report
    ) -> tuple[dict[str, Node], dict[str, str | None], set[str]]:
        roots: dict[str, Node] = {}
        callers: dict[str, str | None] = {}
        words: set[str] = set()
        queue: deque[tuple[str, str | None]] = deque((name, None) for name in names)
        while queue:
            name, caller = queue.popleft()
            if name in callers or name in HOUSEKEEPING:
                continue
            callers[name] = caller
            if name in self.held:
                queue += ((inner, name) for inner in sorted(self.held[name].reads))
            elif name in self.namespace and name not in withheld:
                roots[name] = self.graph.node_for(self.namespace[name])
                for node in self.graph.scan([roots[name]], pulse=partial(report, name)):
                    if reads_notebook(node.obj):
                        used = usage(node.obj.__code__)
                        queue += ((inner, name) for inner in sorted(used.reads))
                        words |= used.words
        return roots, callers, words

    def parcel(self, plan: Outgoing, out: BufferWriter, with_routes: bool) -> Parcel:
        return self._wrap(plan, plan.packing, out, with_routes)

    def parcel_for(self, missing: list[int], plan: Outgoing, out: BufferWriter) -> Parcel:
        """For a rank that could not find these objects."""
        return self._wrap(plan, routes.make_up_for(missing, plan.packing, self.bound), out, True)

    def _wrap(self, plan: Outgoing, sent: Packing, out: BufferWriter, with_routes: bool) -> Parcel:
        parcel = sent.parcel(out)
        parcel.unbound, parcel.defaults, parcel.imports = plan.unbound, plan.defaults, plan.imports
        parcel.forgotten = self._to_forget + self.forgotten_without(plan.kept)
        if with_routes and parcel.needs:
            needs = [self.graph.nodes[uid] for uid in parcel.needs]
            parcel.edges = routes.edges_to(needs, self.graph, self.bound)
        return parcel

    def delivered(self, plan: Outgoing, refusals: Refusals) -> None:
        self.commit(plan.packing, plan.unbound, refusals)
        routes.note_origins(plan.packing.bindings, plan.packing.patches)
        for name in plan.packing.bindings:
            self._shadowed.pop(name, None)
            self._owed.discard(name)
        self._rewritten.clear()
        self._to_unbind.clear()
        self._to_forget = []
        self.graph.changed.clear()
        self.graph.keep_only(plan.kept)

    def drop_unsent(self) -> None:
        """A plan was given up, and what only it met must not be kept alive."""
        exchanged = [node for node in self.graph.nodes.values() if node.base]
        self.graph.keep_only(self.still_needed([*self.bound.values(), *exchanged]))

    def take(self, results: Results, site: Site) -> Refusals:
        refusals = self.receive(results.parcel, site)
        routes.note_origins(
            {name: self.bound[name] for name in results.parcel.bindings if name in self.bound},
            [self.graph.nodes[uid] for uid in results.parcel.patches if uid in self.graph.nodes],
        )
        refused = {
            name: Held("stuck", f"the kernel cannot rebuild it: {why}")
            for name, why in refusals.names.items()
        }
        if reasons := [refusals.nodes[u] for u in results.parcel.patches if u in refusals.nodes]:
            patches = [self.graph.nodes[u] for u in refusals.nodes if u in self.graph.nodes]
            behind = self.graph.ancestors(patches)
            why = Held("stuck", f"the kernel cannot apply its changes: {reasons[0]}")
            refused |= {name: why for name, node in self.bound.items() if node in behind}
        refusals.names = {name: held.detail for name, held in refused.items()}
        for name in (*results.returned, *results.parcel.unbound):
            self._shadowed.pop(name, None)
        self.held = results.held | refused
        self.note_local(self.held)
        if results.parcel.forgotten:
            self._collect_garbage()
        return refusals

    @property
    def local_names(self) -> set[str]:
        return set(self._shadowed)

    def note_partly_assigned(self, names: set[str]) -> None:
        self._owed |= names & self.namespace.keys() - self.bound.keys()

    def note_local(self, names: Iterable[str]) -> None:
        """Some rank has its own value of these, which the kernel's older one must not replace."""
        for name in names:
            if name in self.held or (name not in self.bound and name not in RANK_NAMES):
                self._shadowed[name] = self.namespace.get(name, _ABSENT)

    def _drop_overwritten(self) -> None:
        for name, value in list(self._shadowed.items()):
            if self.namespace.get(name, _ABSENT) is not value or name in self._rewritten:
                del self._shadowed[name]
                self.held.pop(name, None)
                self._to_unbind.add(name)
                self._rewritten.add(name)

    def release_deleted(self) -> None:
        """Let go of values that the notebook has dropped, so that `del` frees their memory."""
        self._drop_overwritten()
        dead = [
            name
            for name, node in self.bound.items()
            if self.namespace.get(name, _ABSENT) is not node.obj and sys.getrefcount(node.obj) <= 2
        ]
        if dead:
            for name in dead:
                del self.bound[name]
            self._to_unbind.update(dead)
            self._collect_garbage()

    def _collect_garbage(self) -> None:
        kept = self.still_needed(self.bound.values())
        self._to_forget += self.forgotten_without(kept)
        self.graph.keep_only(kept)

    def stale_objects(self, name: str) -> list[Any]:
        nodes = self.graph.nodes
        return [nodes[uid].obj for uid in self.held[name].stale if uid in nodes]


def _is_portable(node: Node) -> bool:
    return bool(node.kind and node.kind.portable)


def _is_internal(name: str) -> bool:
    return name in HOUSEKEEPING or name in RANK_NAMES or bool(_OUTPUT_HISTORY.fullmatch(name))


def _has_graph(value: Any) -> bool:
    torch = sys.modules.get("torch")
    return bool(torch and isinstance(value, torch.Tensor) and value.grad_fn is not None)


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
    return StateError(
        f"the cell reads something that cannot go to the ranks.\n  {' -> '.join(chain)}\n"
        f"{advice}\nThe cell has not run."
    )
