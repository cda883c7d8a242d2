"""Rank 0's side: what comes back to the kernel, and what stays and why."""

import contextlib
import sys
import types
from collections.abc import Collection
from typing import Any

from nb_ddp.base import collector, system, text
from nb_ddp.base.buffers import BufferWriter
from nb_ddp.compat.adapters.machinery import holds_no_work
from nb_ddp.model.delta import Delta, Held, Refusals, Results, Wanted
from nb_ddp.model.names import RANK_NAMES, may_travel, usage
from nb_ddp.state import moves, packing, sharding
from nb_ddp.state.kinds.base import Bound
from nb_ddp.state.kinds.code import reads_notebook
from nb_ddp.state.nodes import Node, walk
from nb_ddp.state.packing import Packing
from nb_ddp.state.receiver import Receiver
from nb_ddp.state.side import Side


class FirstRank(Side):
    def __init__(self, namespace: dict[str, Any]) -> None:
        super().__init__(namespace, on_rank=True)
        self._last_roots: dict[str, Node] = {}
        self._held: dict[str, Held] = {}
        self._copies: dict[Node, Node] = {}
        self._in_flight: tuple[Packing, list[str], set[Node]] | None = None

    def receive(self, delta: Delta, receiver: Receiver) -> Refusals:
        refusals = super().receive(delta, receiver)
        bound = self.bound
        for name in (*delta.unbound, *delta.bindings):
            self._held.pop(name, None)
            self._last_roots.pop(name, None)
            if name in bound:
                self._last_roots[name] = bound[name]
        self._release_tensors(delta.forgotten)
        return refusals

    def _release_tensors(self, forgotten: Collection[int]) -> None:
        """A model that the kernel has replaced must not take the memory of its successor."""
        nodes = self.graph.nodes
        if any(
            kind.counts_writes for uid in forgotten if uid in nodes and (kind := nodes[uid].kind)
        ):
            agreed = (node for node in nodes.values() if node.base)
            self.graph.keep_only(self.still_needed([*self._last_roots.values(), *agreed]))

    def _roots(self, never: Collection[str] = ()) -> dict[str, Node]:
        sharding.prepare(self.graph)
        self.graph.begin_scan()
        return {
            name: self.graph.node_for(value)
            for name, value in list(self.namespace.items())
            if may_travel(name) and name not in never
        }

    @collector.paused()
    def ahead_of_kernel(self, also: Collection[str]) -> list[str]:
        """Returns the variables that may be newer than the kernel's. `results` is unaffected."""
        graph, roots, bound = self.graph, self._roots(), self.bound
        graph.scan(reversed(roots.values()))
        graph.finish_scan()
        ahead = graph.ancestors(graph.pending())
        return [n for n, it in roots.items() if bound.get(n) is not it or it in ahead or n in also]

    @collector.paused()
    def results(
        self, wanted: Wanted, out: BufferWriter, ask: sharding.Ask, damaged: Collection[Any] = ()
    ) -> Results:
        """Packs rank 0's changes, except for variables that refer to a `damaged` object."""
        graph, roots = self.graph, self._roots(wanted.never)
        named = set(graph.scan(reversed(roots.values())))
        sharded = sharding.conduct(graph, roots, ask)
        graph.finish_scan()
        while True:
            with contextlib.suppress(packing.Fault):  # the next round leaves that object out
                return self._answer(wanted, out, roots, named, sharded, damaged)

    def _answer(
        self,
        wanted: Wanted,
        out: BufferWriter,
        roots: dict[str, Node],
        named: set[Node],
        sharded: Collection[Node],
        damaged: Collection[Any],
    ) -> Results:
        graph, bound = self.graph, self.bound
        touched = graph.ancestors(graph.changed)
        pending = graph.pending()
        self._copies = moves.unchanged_copies(pending)
        ahead = graph.ancestors(pending)
        stuck = packing.blocked(graph)
        unsound = graph.ancestors(node for obj in damaged if (node := graph.find(obj)))

        held: dict[str, Held] = {}
        chosen: list[str] = []
        deleted = [n for n in bound if n not in self.namespace and n not in RANK_NAMES]
        differing = [n for n, node in roots.items() if bound.get(n) is not node or node in ahead]
        for name in (*differing, *deleted):
            node = roots.get(name)
            is_news = self._last_roots.get(name) is not node or node in touched
            earlier = None if is_news else self._held.get(name)
            if earlier and earlier.why == "stuck" and packing.FAULT in earlier.detail:
                earlier = None
            if node in unsound:
                held[name] = Held("damaged")
            elif name in wanted.only if wanted.only is not None else earlier is None:
                chosen.append(name)
            else:
                held[name] = Held(earlier.why, earlier.detail, False) if earlier else Held("asked")
        unbound = [name for name in chosen if name not in roots]
        sendable = {name: roots[name] for name in chosen if name in roots}
        # An object that no variable leads to any more may still have a holder in the kernel.
        strays = [node for node in pending if node not in named and wanted.only is None]
        strays = [] if unsound else strays
        sending = self._within_limit(sendable, strays, stuck, wanted, held)
        for name, node in sendable.items():
            if name not in held and stuck and not stuck.isdisjoint(walk([node])):
                held[name] = Held("stuck", packing.explain(name, node) or "")
                held[name].is_news = not isinstance(node.problem, Bound)
                if part := _model_in(node.obj):
                    model = graph.find(getattr(node.obj, part))
                    comes_back = model and (model.base or model in sending)
                    held[name].is_news |= not (comes_back or self._last_roots.get(name) is node)
                    is_handle = bound.get(name) is not node or isinstance(node.problem, Bound)
                    held[name].detail += (
                        f"; ordinary cells can use it, and `{name}.{part}` too"
                        if is_handle
                        else f"; `%ddp pull {name}.{part}` fetches its model"
                    )
        joint = set(sharded)
        for name in held.keys() & roots.keys():
            held[name].is_rebound = bound.get(name) is not roots[name]
            is_whole = held[name].is_rebound or isinstance(roots[name].problem, Bound)
            held[name].is_partial = held[name].why == "stuck" and not is_whole
            held[name].is_work = not holds_no_work(roots[name].obj)
            held[name].is_sharded = bool(joint) and not joint.isdisjoint(walk([roots[name]]))
            self._describe(held[name], roots[name], ahead, named)

        delta = sending.delta(out)
        delta.unbound = unbound
        delta.imports = packing.submodules(sending.bindings.values(), wanted.words)
        agreed = {k: v for k, v in bound.items() if k not in unbound} | sending.bindings
        kept = self.still_needed([*roots.values(), *agreed.values()], sending, named, pending)
        delta.forgotten = self.forgotten_without(kept)
        graph.changed.clear()
        self._last_roots, self._held, self._in_flight = roots, held, (sending, unbound, kept)
        unknown = [n for n in wanted.only or () if n not in self.namespace and n not in deleted]
        returned = [name for name in sendable if name not in held]
        joined = [node.uid for node in sharded if node in sending and node not in self._copies]
        without_work = [name for name in returned if holds_no_work(roots[name].obj)]
        made = Results(delta, returned, held, unknown, joined, without_work)
        made.sharded_state = sharding.size_beside_weights(graph.nodes[uid] for uid in joined)
        made.sharded_models = [n for n, it in roots.items() if sharded and _has_dtensors(it.obj)]
        return made

    def unclaimed(self, objects: Collection[Any]) -> set[int]:
        """Returns the ids of the objects that the kernel lacks, and that no variable can bring."""
        new = [it for it in objects if not ((node := self.graph.find(it)) and node.base)]
        stuck = {name for name, held in self._held.items() if held.why == "stuck"}
        roots = [node for name, node in self._last_roots.items() if name not in stuck]
        reached = {id(node.obj) for node in walk(roots)} if new else set()
        return set(map(id, new)) - reached

    def acknowledge(self, refusals: Refusals) -> None:
        """Records that the kernel has applied the results, except for those in `refusals`."""
        if self._in_flight:
            sending, unbound, kept = self._in_flight
            self._in_flight = None
            self.commit(sending, unbound, refusals)
            self._held |= {name: Held("stuck", why) for name, why in refusals.names.items()}
            self.graph.keep_only(kept)

    def _pack(self, roots: dict[str, Node], strays: list[Node], stuck: Collection[Node]) -> Packing:
        changed = [node for node in walk(roots.values()) if node.is_pending]
        bound = self.bound
        return Packing(
            self.graph,
            [node for node in (*changed, *strays) if node not in stuck],
            {n: v for n, v in roots.items() if bound.get(n) is not v and v not in stuck},
            copies=self._copies,
        )

    def _within_limit(
        self,
        roots: dict[str, Node],
        strays: list[Node],
        stuck: set[Node],
        wanted: Wanted,
        held: dict[str, Held],
    ) -> Packing:
        """As many variables as fit, smallest first. The rest go into `held`."""
        everything = self._pack(roots, strays, stuck)
        # The bytes exist twice for a moment: in transit, and in the kernel.
        room, limit = everything.size, wanted.limit
        if room > 1 << 24:
            room = min(system.free_memory(), wanted.free_memory) // 2
        budget = room if limit is None else min(limit, room)
        if everything.size <= budget:
            return everything
        sizes = {name: self._pack({name: node}, [], stuck).size for name, node in roots.items()}
        fitting: dict[str, Node] = {}
        for name in sorted(roots, key=sizes.__getitem__):
            attempt = fitting | {name: roots[name]}
            surely_fits = sum(sizes[key] for key in attempt) <= budget
            if surely_fits or self._pack(attempt, [], stuck).size <= budget:
                fitting = attempt
            elif limit is not None:
                held[name] = Held("size", text.size(sizes[name]))
            else:
                need, free = text.size(2 * sizes[name]), text.size(2 * room)
                held[name] = Held("size", f"it needs {need} of memory, and {free} is free")
        with_strays = self._pack(fitting, strays, stuck)
        return with_strays if with_strays.size <= budget else self._pack(fitting, [], stuck)

    def _describe(self, held: Held, root: Node, ahead: set[Node], named: set[Node]) -> None:
        owner = root.obj.__self__ if type(root.obj) is types.MethodType else root.obj
        held.type_name, held.identity = type(root.obj).__name__, root.uid
        held.holds_a_model = held.why == "stuck" and bool(_model_in(root.obj))
        held.is_model = isinstance(owner, sys.modules["torch"].nn.Module)
        inside = list(walk([root]))
        functions = [node.obj for node in inside if reads_notebook(node.obj)]
        held.reads = frozenset().union(*(usage(f.__code__).reads for f in functions))
        held.stale = [node.uid for node in inside if node in ahead and node.base]
        agreed = walk([root], lambda node: [it for _, it in node.base.links] if node.base else ())
        held.replaced = [node.uid for node in agreed if node not in named]


def _model_in(obj: Any) -> str | None:
    """Returns the name of the attribute in which a trainer object keeps its model, if any."""
    for name in ("lightning_module", "model"):
        with contextlib.suppress(Exception):
            if isinstance(getattr(obj, name), sys.modules["torch"].nn.Module):
                return name
    return None


def _has_dtensors(obj: Any) -> bool:
    is_model = issubclass(type(obj), sys.modules["torch"].nn.Module)
    return is_model and any(type(each).__name__ == "DTensor" for each in obj.parameters())
