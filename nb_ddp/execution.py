"""Runs one thing on the engine's pool, under a view, and replaces a pool that it leaves damaged."""

import contextlib
import copy
import threading
from collections.abc import Callable, Collection, Iterator
from typing import Any

from nb_ddp import text, views
from nb_ddp.accelerators.runtime import names_a_gpu
from nb_ddp.cells import Cell
from nb_ddp.diagnose import footer, rank_names
from nb_ddp.diagnose.lines import Lines
from nb_ddp.engine import Engine
from nb_ddp.errors import DDPError, PreflightError, StateError, releasing_frames, without_frames
from nb_ddp.options import BadOption, Options
from nb_ddp.pool import interrupts
from nb_ddp.pool.record import RunRecord
from nb_ddp.pool.run import NOTHING, Ending, Run
from nb_ddp.pool.tenancy import Tenancy
from nb_ddp.state import names
from nb_ddp.state.outgoing import Outgoing


@releasing_frames()
def execute(engine: Engine, cell: Cell, options: Options) -> Ending:
    request = options.request
    if request.ranks_per_host:
        _check_ranks(options, request.ranks_per_host * request.host_count)
    for name in options.send:
        if name not in engine.namespace:
            raise BadOption(f"--in names `{name}`, which the notebook does not have.")
    notices = engine.start(request, options.fresh)
    tenancy = engine.tenancy
    assert tenancy is not None
    layout = tenancy.pool.layout
    _check_ranks(options, layout.size)
    if layout.is_rehearsal:
        notices.append(f"REHEARSAL: {layout.lack_of_gpus}, so the cell runs on {layout}.")
    with _showing(engine, cell.filename, options.plain) as (record, redraw):
        if engine.last_run and engine.last_run.ranks is not tenancy.pool.statuses:
            engine.last_run.close_logs()
        engine.last_run = record
        record.notices += notices
        record.selected = tuple(sorted(options.ranks or range(layout.size)))
        plan = _plan(engine, record, redraw, names.usage(cell.code), options.send)
        record.notices += [
            *plan.notices,
            *rank_names.notices(plan.read, engine.namespace, layout),
        ]
        if layout.size > 1:
            record.warnings += engine.uneven.warnings(plan, engine.namespace)
        ending = Run(tenancy, record, redraw).execute(cell, options, plan)
        with interrupts.diverted(lambda: None):  # the cell is over already
            label = engine.cell_name(cell.filename) or "the code that made it"
            engine.uneven.note(ending, names.usage(cell.code).writes, label, engine.namespace)
            _conclude(engine, ending, record)
        record.has_failed = ending.error is not None
        engine.metrics = record.metrics or engine.metrics
    if ending.error:
        raise (ending.error if isinstance(ending.error, DDPError) else without_frames(ending.error))
    return ending


@releasing_frames()
def pull(engine: Engine, wanted: Collection[str]) -> list[str]:
    tenancy = _running_pool(engine)
    with _showing(engine, "", plain=True) as (record, redraw):
        plan = _plan(engine, record, redraw)
        results = Run(tenancy, record, redraw).pull(plan, frozenset(wanted))
    if results is None:
        raise StateError(f"rank 0 cannot send anything: {tenancy.damage or 'it failed'}.")
    engine.uneven.note_arrivals(results.returned, engine.namespace)
    problems = [f"rank 0 has no variable `{name}`" for name in results.unknown]
    problems += [f"{n}: {footer.reason(engine.held[n])}" for n in wanted if n in engine.held]
    if problems:
        raise StateError("not everything could come back.\n  " + "\n  ".join(problems))
    return results.returned


@releasing_frames()
def gather(engine: Engine, name: str) -> list[Any]:
    tenancy = _running_pool(engine)
    if tenancy.damage:
        raise StateError(f"the ranks' variables are gone: {tenancy.damage}.")
    reads = names.usage(compile(name, "<gather>", "exec"))
    with _showing(engine, "", plain=True) as (record, redraw):
        plan = _plan(engine, record, redraw, reads)
        return Run(tenancy, record, redraw).gather(plan, name)


def _running_pool(engine: Engine) -> Tenancy:
    if engine.tenancy is None:
        raise PreflightError("no pool is running. Run a %%ddp cell first.")
    return engine.tenancy


def _plan(
    engine: Engine,
    record: RunRecord,
    redraw: Callable[[], None],
    used: names.Usage = NOTHING,
    also: Collection[str] = (),
) -> Outgoing:
    withheld = {"device"} if names_a_gpu(engine.namespace.get("device")) else set()
    if getattr(engine.namespace.get("open"), "__wrapped__", None) is not None:
        withheld.add("open")  # IPython's guard around the built-in
    tenancy = _running_pool(engine)
    return tenancy.state.plan(used, also, withheld, tenancy.reporter(record, redraw))


@contextlib.contextmanager
def _showing(
    engine: Engine, filename: str, plain: bool
) -> Iterator[tuple[RunRecord, Callable[[], None]]]:
    if not engine.in_use.acquire(blocking=False):
        raise PreflightError("the pool is busy with a call from another thread.")
    tenancy = _running_pool(engine)
    try:
        record = engine.record = RunRecord(Lines(filename, engine.cell_name))
        view = views.open_view(record, plain or engine.settings.plain)
        try:
            yield record, view.draw
        except (DDPError, KeyboardInterrupt) as error:
            record.has_failed = True
            with interrupts.diverted(lambda: None):
                tenancy.state.drop_unsent()
            if isinstance(error, DDPError):
                raise
            raise interrupts.before_the_cell() from None
        finally:
            tenancy.detach()
            record.activity, record.progress = "", None
            view.close()
    finally:
        engine.record = None
        engine.in_use.release()


def _conclude(engine: Engine, ending: Ending, record: RunRecord) -> None:
    """Replace a damaged pool, and tell the user what is left."""
    tenancy = _running_pool(engine)
    remarks, loss = ending.remarks, tenancy.pool.loss
    if loss and ending.error:
        said = str(ending.error)
        headline = "" if said.startswith(loss[0]) else f"{loss[0]}. That led to:\n"
        ending.error.args = (f"{headline}{said}\nHint: {loss[1]}",)
    if damage := tenancy.damage:
        if (tenancy.retired_because and not loss) or not ending.error:
            remarks.append(f"{damage[0].upper()}{damage[1:]}.")
        if ending.has_results:
            remarks.append(
                "Rank 0's results are in the kernel; what only the other ranks had is lost."
            )
        elif not ending.rescued:
            remarks.append("This cell's results are lost. The kernel's variables are as they were.")
        if ending.rescued:
            remarks.append(f"Rescued into the kernel: {ending.rescued}.")
            remarks += [] if ending.has_results else ["This cell's other results are lost."]
        remarks += _replace(engine, tenancy)
        remarks.append(
            "The next cell chooses among the GPUs that are left."
            if loss
            else "A new pool is starting."
        )
    elif ending.error:
        remarks.append("Every variable is still there, and the pool is ready.")
    if ending.error:
        ending.error.args = (f"{ending.error}\n{' '.join(remarks)}",)
    elif remarks:
        record.warnings.append(" ".join(remarks))


def _replace(engine: Engine, tenancy: Tenancy) -> list[str]:
    """Unlike `Engine.stop`, this rescues all that it can, and does not wait for the old ranks."""
    record = engine.record
    assert record is not None
    rescuable = frozenset(engine.deferred())
    if rescuable and 0 in tenancy.pool.living:
        unseen = RunRecord(record.lines), lambda: None
        with contextlib.suppress(DDPError):
            plan = _plan(engine, *unseen)
            Run(tenancy, *unseen).pull(plan, rescuable)
    engine.uneven.note_arrivals(rescuable - engine.held.keys(), engine.namespace)
    lost = engine.only_on_ranks()
    record.ranks = [copy.copy(status) for status in record.ranks]
    old = tenancy.pool
    threading.Thread(target=old.stop, name="nb_ddp stop", daemon=True).start()
    tenancy.state.graph.keep_only(set())
    if not old.loss:
        engine.tenancy = Tenancy(old.layout, engine.namespace, engine.settings, replaces=old)
    return [f"Also lost: the newest {text.listing(lost, 20)}."] if lost else []


def _check_ranks(options: Options, size: int) -> None:
    if options.ranks and max(options.ranks) >= size:
        raise BadOption(
            f"--ranks names {max(options.ranks)}, but the pool has {text.ranks(range(size))}."
        )
