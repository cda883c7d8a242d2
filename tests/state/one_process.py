"""A kernel and its ranks as namespaces of this process, which exchange state with no pool."""

import ast
import contextlib
import io
import pickle
import random
import sys
import textwrap
import types
import weakref
from unittest import mock

import cloudpickle
import numpy
import torch
from notebook_driver import PRELUDE, Cell

from nb_ddp.base.buffers import BufferWriter
from nb_ddp.diagnose import footer
from nb_ddp.model import cells, names, options
from nb_ddp.model.delta import Refusals, Wanted
from nb_ddp.state import KernelState, RankState


class Process:
    """What each would have of its own: `__main__`, random streams and cloudpickle's classes."""

    def __init__(self, **variables):
        self.main = types.ModuleType("__main__")
        self.namespace = vars(self.main)
        self.namespace.update(variables)
        self._streams = self._swap_streams(None)
        self._classes = mock.patch.multiple(
            cloudpickle.cloudpickle,
            _DYNAMIC_CLASS_TRACKER_BY_CLASS=weakref.WeakKeyDictionary(),
            _DYNAMIC_CLASS_TRACKER_BY_ID=weakref.WeakValueDictionary(),
        )

    @staticmethod
    def _swap_streams(new):
        old = random.getstate(), numpy.random.get_state(), torch.get_rng_state()
        if new:
            random.setstate(new[0]), numpy.random.set_state(new[1]), torch.set_rng_state(new[2])
        return old

    def __enter__(self):
        self._outer = sys.modules["__main__"], self._swap_streams(self._streams)
        sys.modules["__main__"] = self.main
        self._classes.start()

    def __exit__(self, *_):
        self._classes.stop()
        sys.modules["__main__"] = self._outer[0]
        self._streams = self._swap_streams(self._outer[1])

    def execute(self, code, cell, label=""):
        """Returns the names that it assigned."""
        before = {name: id(value) for name, value in self.namespace.items()}
        with self, contextlib.redirect_stdout(io.StringIO()) as printed:
            try:
                exec(code, self.namespace)
            except Exception as error:
                cell.error, cell.traceback = type(error).__name__, repr(error)
        cell.text += textwrap.indent(printed.getvalue(), label)
        self.namespace.pop(names.VALUE, None)
        return {name for name, value in self.namespace.items() if before.get(name) != id(value)}


def sent(message):
    return pickle.loads(pickle.dumps(message))


class OneProcess:
    """It has the methods of `notebook_driver.Notebook`, so that tests read alike."""

    limit = None

    def __init__(self, size=2):
        self._kernel = Process()
        self._state = KernelState(self._kernel.namespace)
        processes = [Process(rank=rank, world_size=size) for rank in range(size)]
        self._ranks = [(it, RankState(it.namespace, rank)) for rank, it in enumerate(processes)]
        self.run(PRELUDE.replace("%load_ext nb_ddp", ""))

    def attempt(self, source):
        source, cell = textwrap.dedent(source).lstrip("\n"), Cell("")
        first, _, body = source.partition("\n")
        if first.startswith("%%ddp"):
            self._run_on_ranks(body, options.parse_options(first.removeprefix("%%ddp")), cell)
            return cell
        code = cells.compile_cell(source, "<cell>", str).code
        self._kernel.execute(code, cell)
        if cell.error is None:
            self._state.note_assignments(names.usage(code).certain)
            self._state.note_writes(ast.parse(source))
        self._state.release_deleted()
        return cell

    def _run_on_ranks(self, body, asked, cell):
        state, code = self._state, cells.compile_cell(body, "<cell>", str).code
        used = names.usage(code)
        with self._kernel:
            plan = state.plan(used, asked.send, (), lambda *_: None)
        self._send(plan)
        assigned = [
            process.execute(code, cell, f"[rank {rank}] ")
            if asked.ranks is None or rank in asked.ranks
            else set()
            for rank, (process, _) in enumerate(self._ranks)
        ]
        state.note_partly_assigned(set.union(*assigned) - set.intersection(*assigned))
        only = None if asked.bring is None else frozenset(asked.bring)
        results = self._collect(Wanted(only, self.limit, words=used.words))
        state.note_local(set.union(*assigned))
        lines = plan.notices + footer.describe(plan, results, state.held, state.namespace, [])
        cell.text += "".join(f"[ddp] {line}\n" for line in lines)

    def _send(self, plan):
        state = self._state
        with contextlib.closing(BufferWriter()) as out:
            with self._kernel:
                delta, changes = state.delta(plan, out, with_routes=True), state.settings.changes()
            for process, rank in self._ranks:
                with process:
                    rank.follow_settings(sent(changes))
                    refusals = rank.receive(sent(delta), out.descriptors, is_last_try=False)
                if refusals.lacking:
                    with self._kernel:
                        whole = state.delta_for(refusals.lacking, plan, out)
                    with process:
                        refusals = rank.receive(sent(whole), out.descriptors, is_last_try=True)
                assert refusals == Refusals(), refusals
        state.delivered(plan, Refusals())
        state.settings.agree(changes)

    def _collect(self, wanted):
        process, first = self._ranks[0]
        with contextlib.closing(BufferWriter(share=False)) as out:
            with process:
                results = sent(first.results(wanted, out, ask=None))
            with self._kernel:
                refusals = self._state.take(results, out.descriptors, {})
                self._state.settings.apply(results.settings, load=False)
        first.acknowledge(sent(refusals))
        return results

    def run(self, source):
        cell = self.attempt(source)
        assert cell.error is None, cell.text + cell.traceback
        return cell

    def value(self, expression):
        return ast.literal_eval(self.run(f"print(repr(({expression})))").text)

    def on_ranks(self, expression):
        cell = self.run(f"%%ddp\nprint(repr(({expression})))")
        return [ast.literal_eval(*cell.lines(rank)) for rank in range(len(self._ranks))]
