"""Moves state between the kernel and one pool."""

import contextlib
import sys
import time
from collections.abc import Callable, Collection, Iterator
from dataclasses import replace
from functools import cached_property
from typing import Any

from nb_ddp.base import interrupts, system, text
from nb_ddp.base.buffers import BufferWriter
from nb_ddp.base.channel import Delivery
from nb_ddp.base.threads import in_background
from nb_ddp.compat.accelerators.runtime import is_started, names_a_gpu
from nb_ddp.diagnose import footer
from nb_ddp.diagnose.differences import agrees
from nb_ddp.errors import DDPError, StateError
from nb_ddp.model import names, protocol
from nb_ddp.model.delta import Delta, Refusals, Results, Wanted
from nb_ddp.model.set_up import ASSIGNED, ModuleAttribute
from nb_ddp.output.record import RunRecord
from nb_ddp.pool.exchange import REDRAW_EVERY, Exchange
from nb_ddp.pool.shards import ShardRelay
from nb_ddp.session.kept import Versions
from nb_ddp.session.kernel_edits import KernelEdits
from nb_ddp.session.pools import Pools
from nb_ddp.state import CannotTravel, Outgoing, unpack_copy

_SHOW_PROGRESS_FROM = 64 << 20


class Transfer:
    def __init__(self, pools: Pools, record: RunRecord, redraw: Callable[[], None]) -> None:
        self._pools, self._state, self._record, self._redraw = pools, pools.state, record, redraw
        self._draw_at = time.monotonic() + REDRAW_EVERY

    @cached_property
    def exchange(self) -> Exchange:
        """The first use waits until the ranks are up, so a plan can be made while they start."""
        return self._pools.connect(self._record, self._redraw)

    def plan(self, used: names.Usage = names.NOTHING, also: Collection[str] = ()) -> Outgoing:
        self._pools.room.take_back()
        plan, kept = self._plan(used, also), self._pools.kept
        if kept and (due := kept.due(plan.read, self._pools.require().layout.size)):
            self._give_back(due)
            return self._plan(used, also)
        return plan

    def _give_back(self, due: dict[str, Versions]) -> None:
        """Gives each rank the values that the rank with the same number had in an earlier pool."""
        namespace, pool = self._state.namespace, self._pools.require()
        namespace[names.PARTS] = {name: each.own for name, each in due.items()}
        try:
            with self.sent(self._plan(names.NOTHING, [*due.keys() & namespace, names.PARTS])):
                self.exchange.ask(pool.living, protocol.TakeParts(), protocol.Inspected)
        finally:
            del namespace[names.PARTS]
        self._state.note_local(due)
        self._pools.has_variables = True
        self._pools.kept.drop(due)
        if shown := footer.worth_naming(due, namespace):
            self._record.notices.append(f"Restored each rank's own {text.listing(shown, 8)}.")
        self.raise_interrupt()

    def _plan(self, used: names.Usage, also: Collection[str]) -> Outgoing:
        namespace = self._state.namespace
        withheld = {"device"} if names_a_gpu(namespace.get("device")) else set()
        if getattr(namespace.get("open"), "__wrapped__", None) is not None:
            withheld.add("open")  # this is IPython's wrapper of the built-in `open`
        withheld |= self._pools.own_names()
        found = self._pools.read_set_up()
        self._state.settings.imports = tuple(found.imports)
        namespace |= (assigned := found.variables())
        while True:
            try:
                with interrupts.abortable():
                    return self._state.plan(used, [*also, *assigned], withheld, self._show_search)
            except StateError as error:
                # The cell may not need this assignment to a module, so go on without it.
                path = error.path
                name = max(filter(path.startswith, assigned), key=len, default=None)
                if name is None:
                    raise
                del assigned[name]
                self._give_up(name, path[len(name) :])

    def _give_up(self, variable: str, why: str) -> None:
        place = ModuleAttribute.of(variable)
        self._state.namespace.pop(variable, None)
        if self._pools.read_set_up().assigned.pop(place, "gone") is None:
            self._record.notices.append(
                f"This assignment cannot be repeated on the ranks: {place}{why}. "
                "Make it in a `%%ddp --everywhere` cell."
            )

    def _show_search(self, name: str | None, count: int) -> None:
        interrupts.check()
        if time.monotonic() >= self._draw_at:
            record, pool = self._record, self._pools.require()
            record.pool, record.ranks = str(pool.layout), pool.statuses
            doing = f"preparing `{name}`" if name else "looking for changes"
            record.activity = f"{doing}: {count:,} objects so far"
            self._redraw()
            self._draw_at = time.monotonic() + REDRAW_EVERY

    def require_modules(self, plan: Outgoing, source: str) -> None:
        if requirements := self._pools.requirements:
            with self.exchange.counting_interrupts():
                search = self._state.settings.search_changes()
                self._record.warnings += requirements.check(self.exchange, plan, source, search)
            self.raise_interrupt()

    def raise_interrupt(self) -> None:
        if self.exchange.interrupts:
            raise KeyboardInterrupt

    @contextlib.contextmanager
    def sent(
        self, plan: Outgoing, for_a_cell: bool = False, makes_room: bool = False
    ) -> Iterator[protocol.Prepare | None]:
        """Brings the ranks up to date. Inside the context, an interrupt cannot leave half a change.

        If a cell needs no new value, this may yield a request that must be sent with that cell.
        """
        exchange, total = self.exchange, plan.size

        def show_progress(written: int) -> None:
            interrupts.check()
            self._record.progress = min(1, written / total)
            exchange.redraw_if_due()

        with contextlib.closing(BufferWriter(show_progress)) as out:
            delta = self._write(plan, out)
            if makes_room:
                self._pools.room.make()
            with exchange.counting_interrupts():
                try:
                    request = protocol.Prepare(delta, self._state.settings.changes())
                    if for_a_cell and self._cannot_fail(request):
                        self._state.delivered(plan, Refusals())
                        yield request
                    else:
                        self._deliver(plan, request, out)
                        yield None
                except (Exception, GeneratorExit) as error:
                    # The ranks may be in the middle of a cell, or have half of a change.
                    if not isinstance(error, DDPError):
                        exchange.pool.retired_because = f"nb_ddp failed ({text.error(error)})"
                    raise

    def pull(self, wanted: Collection[str]) -> Results | None:
        with self.sent(self.plan()):
            results = self.bring(wanted)
        self.raise_interrupt()
        return results

    def bring(self, wanted: Collection[str]) -> Results | None:
        results = self.request_results(Wanted(frozenset(wanted)))
        if results:
            _compare_pulled(self._pools, self.exchange, results.returned)
        return results

    def _write(self, plan: Outgoing, out: BufferWriter) -> Delta:
        """Serializes the changes, which is the slow part. An interrupt here changes nothing."""
        size, ranks = plan.size, self.exchange.pool.layout.size
        if size >= _SHOW_PROGRESS_FROM:
            self._require_memory(plan)
            self._record.activity = f"sending {text.size(size)}"
        try:
            with interrupts.abortable():
                return self._state.delta(plan, out, with_routes=ranks > 1)
        except OSError as error:
            raise StateError(f"writing {text.size(size)} for the ranks failed: {error}") from None

    def _require_memory(self, plan: Outgoing) -> None:
        pool = self.exchange.pool
        for need, (free, host) in (
            (plan.size + pool.layout.local_size * plan.private_size, pool.launcher.free_memory()),
            (plan.size, (system.free_memory(), "")),
        ):
            if need > free:
                own = (name for name in plan.names if not name.startswith(ASSIGNED))
                raise StateError(
                    f"sending {text.listing(own)} needs {text.size(need)} of memory, and "
                    f"{text.size(free)} is free{host and f' on host {host}'}. Load it inside the "
                    "cell, each rank its own part, or keep it in a file (`np.memmap`, a Hugging "
                    "Face data set on disk)."
                )

    def _cannot_fail(self, request: protocol.Prepare) -> bool:
        pool, delta = self.exchange.pool, request.delta
        # Another host's clock cannot tell whether an interrupt came after the cell was sent.
        is_quiet = pool.is_at_rest and not (pool.has_threads or pool.layout.hosts)
        return is_quiet and not (request.settings or delta.records or delta.bindings)

    def _deliver(self, plan: Outgoing, request: protocol.Prepare, out: BufferWriter) -> None:
        exchange, changes = self.exchange, request.settings
        ranks, exchange.pool.is_at_rest = exchange.pool.living, False
        if self._state.settings.has_imports(changes):
            self._record.activity = self._record.activity or "importing what the notebook imports"
        exchange.request(ranks, request, out.descriptors)
        out.close()
        self._record.progress = None
        replies = {rank: reply.message for rank, reply in exchange.replies(ranks).items()}
        prepared = {r: each for r, each in replies.items() if isinstance(each, protocol.Prepared)}
        reloaded = {name for each in prepared.values() for name in each.reloaded}
        lacking = {
            r: each.refusals.lacking for r, each in prepared.items() if each.refusals.lacking
        }
        for rank, uids in lacking.items():
            with contextlib.closing(BufferWriter()) as extra:
                with self._pools.room.lent_back():
                    request = protocol.Prepare(self._state.delta_for(uids, plan, extra), {}, True)
                exchange.request([rank], request, extra.descriptors)
        replies |= {rank: reply.message for rank, reply in exchange.replies(lacking).items()}
        self._record.activity = ""

        refusals, problems = Refusals(), {}
        for rank, reply in replies.items():
            is_whole = isinstance(reply, protocol.Trouble)
            own = plan.refused_whole(reply.text) if is_whole else reply.refusals
            refusals.nodes |= own.nodes
            refusals.names |= own.names
            if is_whole:
                problems[rank] = reply.text
            elif own.names and all(name.startswith(ASSIGNED) for name in own.names):
                for name, why in own.names.items():
                    self._give_up(name, f" ({why})")
            elif own.nodes:
                named = [f"`{name}`: {why}" for name, why in own.names.items()]
                problems[rank] = (named or list(own.nodes.values()))[0]
        self._state.delivered(plan, refusals)
        if problems:
            raise StateError(
                f"{exchange.pool.layout.name_ranks(problems)} could not rebuild what the cell "
                "reads.\n"
                f"  {next(iter(problems.values()))}\nCreate it inside the cell, or make it "
                "importable from the kernel's `sys.path`.\nThe cell has not run."
            )
        self._state.settings.agree(changes)
        self._record.notices += self._state.settings.notices(
            changes, self._pools.read_set_up().words
        )
        if reloaded:
            self._record.notices.append(f"The ranks reloaded {text.listing(sorted(reloaded))}.")

    def request_results(
        self, wanted: Wanted, keeps_trained: bool = False, kernel_edits: KernelEdits | None = None
    ) -> Results | None:
        """Fetches rank 0's changes and applies them. Returns None if rank 0 could not send them."""
        exchange = self.exchange
        if 0 not in exchange.pool.living:
            return None
        self._record.activity = "bringing results back"
        if exchange.pool.layout.hosts:
            wanted = replace(wanted, free_memory=system.free_memory())
        exchange.request([0], protocol.Collect(wanted, keeps_trained))
        relay = ShardRelay(exchange)
        reply = relay.reply_of_rank_0()
        if reply is None:
            return None
        with contextlib.closing(reply):
            if not isinstance(reply.message, protocol.Collected):
                self._record.warnings.append(f"Nothing came back from rank 0: {reply.message.text}")
                return None
            results: Results = reply.message.results
            pieces, as_they_are = relay.pieces(results.sharded), contextlib.nullcontext(results)
            gpu, keeps_state_on_cpu = self._place_for(results)
            with (
                kernel_edits.around(self._state, results)
                if kernel_edits
                else as_they_are as results
            ):
                refusals = self._state.take(
                    results, reply.descriptors, pieces, gpu, keeps_state_on_cpu
                )
            if self._pools.is_for_one_gpu:
                self._pools.displaced.note(self._state.displaced, results.returned)
            self._pools.handles.follow(kernel_edits.assigned if kernel_edits else ())
            exchange.request([0], protocol.Receipt(refusals))
            if forgotten := results.delta.forgotten:
                exchange.request({*exchange.pool.living} - {0}, protocol.Forget(forgotten))
            # Do this last, so that the kernel's imports above cannot disturb the random state.
            if wanted.only != frozenset():
                self._record.warnings += self._state.settings.apply(results.settings, load=False)
            if results.delta.size >= _SHOW_PROGRESS_FROM:  # freeing that much takes a while
                in_background(Delivery(None, reply.descriptors).close)
                reply.descriptors = []
        self._record.activity = ""
        return results

    def _place_for(self, results: Results) -> tuple[Any, bool]:
        """The GPU for new tensors if any, and whether a sharded model's state is kept off it."""
        room, size, state = self._pools.room, results.delta.size, results.sharded_state
        is_for_gpu = self._pools.is_for_one_gpu and _expects_a_gpu(self._state.namespace, results)
        if state and not room.could_hold(size):
            return room.for_results(size - state, is_for_gpu), True
        gpu = room.for_results(size, is_for_gpu)
        return gpu, bool(state and is_for_gpu and gpu is None)

    def rescue(self, donor: int) -> list[str]:
        """Copies that rank's replicas into the kernel, and returns their names."""
        with self._record.doing(f"rescuing the weights from rank {donor}"):
            self.exchange.request([donor], protocol.Rescue(self._state.shared_names))
            reply = self.exchange.replies([donor]).get(donor)
        if reply is None:
            return []
        with contextlib.closing(reply):
            try:
                if isinstance(reply.message, protocol.Trouble):
                    raise CannotTravel(reply.message.text)
                if reply.message.delta is None:
                    return []
                delta, kept = reply.message.delta, reply.message.kept
                self._pools.room.take_back(delta.size)
                return self._state.take_replicas(delta, kept, reply.descriptors)
            except Exception as error:  # rebuilding runs the user's own classes
                self._record.warnings.append(f"Rank {donor}'s weights cannot be rescued: {error}")
                return []

    def fetch(self, name: str, ranks: Collection[int]) -> list[Any]:
        """Returns a copy of each rank's value of the variable."""
        self.exchange.request(ranks, protocol.Fetch(name, self._state.shared_names))
        replies = self.exchange.replies(ranks, has_results=True)
        try:
            if missing := [
                r for r, each in replies.items() if each.message == protocol.Fetched(None)
            ]:
                raise StateError(f"there is no variable `{name}` on {text.ranks(missing)}.")
            return [self._rebuild(name, rank, replies.get(rank)) for rank in sorted(ranks)]
        finally:
            for reply in replies.values():
                reply.close()

    def _rebuild(self, name: str, rank: int, reply: Any) -> Any:
        try:
            if reply is None:
                raise CannotTravel(f"the rank {self.exchange.pool.deaths.get(rank)}")
            if isinstance(reply.message, protocol.Trouble):
                raise CannotTravel(reply.message.text)
            return unpack_copy(reply.message.delta, self._state.namespace, reply.descriptors)[name]
        except CannotTravel as error:
            reason = str(error).replace("_nb_ddp_value", "result")
            raise StateError(f"rank {rank}'s value cannot come back.\n  {reason}") from None


def _expects_a_gpu(namespace: dict[str, Any], results: Results) -> bool:
    """Whether ordinary cells use the GPU, or have a `device` for it."""
    torch = sys.modules.get("torch")
    is_named = "device" in results.returned or any(map(names_a_gpu, list(namespace.values())))
    return bool(torch and (is_started(torch) or is_named))


def _compare_pulled(pools: Pools, exchange: Exchange, pulled: list[str]) -> None:
    """Compares the pulled variables between ranks, which was put off while they stayed there."""
    pool, differences = exchange.pool, pools.differences
    if due := differences.take_postponed(pulled):
        request = protocol.Inspect(list(due), [])
        reports = {} if pool.damage else exchange.ask(pool.living, request, protocol.Inspected)
        for name, label in due.items():
            agreement = {name: agrees(name, reports, pool.layout.size)}
            differences.note(agreement, [name], label, pools.namespace)
    differences.note_arrivals(pulled, pools.namespace)
