"""The self-test's checks. This process acts as the kernel, and prints a row for each check."""

import contextlib
import faulthandler
import inspect
import io
import json
import math
import os
import re
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import Any

from nb_ddp.base import text
from nb_ddp.doctor import training
from nb_ddp.doctor.selftest import ROW_MARK, Row
from nb_ddp.doctor.training import FAULTY_STEP, FOR_EVER
from nb_ddp.errors import DDPError, HangError, RankError
from nb_ddp.model import cells
from nb_ddp.model.layout import Layout
from nb_ddp.model.options import Options, Request
from nb_ddp.session.session import Session
from nb_ddp.settings import DDP
from nb_ddp.views.choice import open_view

State = Mapping[str, list[float]]

# Rounding stays near 1e-15. One step on gradients that were not averaged gives about 1e-4.
TOLERANCE = 1e-9
_CELL_MAY_TAKE = 120.0
_PARTS = "model, optimizer, scheduler"


class Failed(Exception):
    pass


class Skipped(Exception):
    pass


def compare(holder: str, state: State, twin: State) -> float:
    """Returns the largest difference from the twin, or raises if it is more than rounding."""
    largest = 0.0
    for part, wanted in twin.items():
        if len(state[part]) != len(wanted):
            raise Failed(f"{holder}'s {part}: {len(state[part])} numbers, not {len(wanted)}")
        gaps = [abs(own - other) for own, other in zip(state[part], wanted, strict=True)]
        gap = math.nan if any(map(math.isnan, gaps)) else max(gaps, default=0.0)
        if not gap <= TOLERANCE:
            steps = text.count(int(twin["scheduler"][0]), "step")
            raise Failed(f"{holder}'s {part}: off by {gap:.0e} from the twin's after {steps}")
        largest = max(largest, gap)
    return largest


class Checks:
    """Each public method returns its row's text, or raises."""

    def __init__(self, request: Request, settings: DDP) -> None:
        self.remarks: list[str] = []
        """The notices and warnings that the cells have shown."""
        self._request = request
        self._session = Session(vars(sys.modules["__main__"]), settings, open_view)
        self._in_kernel(inspect.getsource(training), "<self-test>")

    def pool(self) -> str:
        began = time.monotonic()
        self._session.start(self._request)
        versions = self._on_ranks("runtime.collectives_version(torch, device)")
        layout = self._layout
        library = f", {layout.library.upper()} {versions[0]}" * (layout.backend != "gloo")
        numbers = dict.fromkeys(str(gpu.index) for gpu in layout.gpus)
        gpus = f", on GPU {', '.join(numbers)}" * bool(numbers)
        return f"{layout}{gpus}{library}, started in {time.monotonic() - began:.1f} s"

    def bandwidth(self) -> str:
        ranks = self._require_peers()
        size = (16 if self._layout.backend == "gloo" else 64) << 20
        results = self._on_ranks(f"time_all_reduce(device, {size})")
        if wrong := [rank for rank, (count, _) in enumerate(results) if count]:
            raise Failed(f"an all-reduce gave wrong sums on {text.ranks(wrong)}")
        seconds = max(each for _, each in results)
        bus = size * 2 * (ranks - 1) / ranks / seconds  # the formula that nccl-tests uses
        return f"{bus / 1e9:.2f} GB/s of bus bandwidth in an all-reduce of {text.size(size)}"

    def training(self) -> str:
        self._in_kernel(f"{_PARTS} = problem()")
        self._execute(_training_cell(20))
        gap = self._compare_all(20)
        return f"20 steps equal those of a one-process twin, to {gap:.0e}"

    def auto(self) -> str:
        self._require_peers()
        self._in_kernel(f"{_PARTS} = problem()")
        self._execute(_cell(f"train_on_one_device({_PARTS}, device, 20)"), auto=True)
        return f"20 steps of a one-device loop equal the twin's, to {self._compare_all(20):.0e}"

    def interrupt(self) -> str:
        return self._interrupted("ask_for_interrupt")

    def slow(self) -> str:
        if self._layout.backend == "gloo":
            raise Skipped("It takes a GPU for each rank.")
        return f"during a long step on the GPUs, {self._interrupted('slow_step')}"

    def error(self) -> str:
        last = self._layout.size - 1
        self._stopped(RankError, f"rank {last}.* raised KeyError", fault="fail")
        return f"rank {last} raised; {self._recovered(FAULTY_STEP, FAULTY_STEP)}"

    def hang(self) -> str:
        last = self._require_peers() - 1
        steps = f"{FAULTY_STEP} if rank == {last} else FOR_EVER"
        took = self._stopped(HangError, "different numbers of batches", steps)
        return f"proven and repaired in {took:.1f} s; {self._recovered(FAULTY_STEP, FAULTY_STEP)}"

    def launch(self) -> str:
        self._require_peers()
        took = self._stopped(HangError, "never join", FAULTY_STEP, then="launch_behind_a_hang")
        recovery = self._recovered(FAULTY_STEP, FAULTY_STEP)
        return f"a hang followed by a kernel's first launch was named in {took:.1f} s; {recovery}"

    def transfer(self) -> str:
        last = self._require_peers() - 1
        self._stopped(RankError, f"rank {last}.* raised KeyError", fault="transfer_and_fail")
        return f"rank {last} raised after a send; {self._recovered(FAULTY_STEP, FAULTY_STEP)}"

    def timeout(self) -> str:
        self._stopped(HangError, "past its timeout", fault="stall", timeout=2)
        return f"rank 0 stalled; {self._recovered(0, FAULTY_STEP)}"

    def crash(self) -> str:
        self._require_peers()
        self._stopped(RankError, "rank 0.* was killed", fault="crash", keeps_ranks=False)
        # A peer may not have received all of the dead rank's last step.
        return f"rank 0 was killed; {self._recovered(FAULTY_STEP - 1, FAULTY_STEP)}"

    @property
    def _layout(self) -> Layout:
        if self._session.pool is None:
            raise Failed("the pool is gone")
        return self._session.pool.layout

    def _require_peers(self) -> int:
        if self._layout.size == 1:
            sharing = " `--gpus 2 --share-gpu` runs it over gloo." * bool(self._layout.gpus)
            raise Skipped(f"It takes two ranks.{sharing}")
        return self._layout.size

    def _in_kernel(self, source: str, filename: str = "<self-test setup>") -> None:
        exec(cells.compile_cell(f"{source}\npass", filename, str).code, self._session.namespace)

    def _on_ranks(self, expression: str) -> list[Any]:
        return self._execute(replace(_cell(expression), in_notebook=False))

    def _execute(
        self, cell: cells.Cell, timeout: float = _CELL_MAY_TAKE, auto: bool = False
    ) -> list[Any]:
        try:
            options = Options(timeout=timeout, plain=True, features=("auto",) * auto)
            return self._session.execute(cell, options).values
        finally:
            if record := self._session.last_run:
                self.remarks += [*record.notices, *record.warnings]

    def _interrupted(self, fault: str) -> str:
        with self._interrupting() as sent:
            self._stopped(KeyboardInterrupt, "", fault=fault)
        took = time.monotonic() - sent[0]
        return f"stopped in {took:.1f} s; {self._recovered(FAULTY_STEP, FOR_EVER)}"

    def _stopped(
        self,
        expected: type[BaseException],
        pattern: str,
        steps: object = FOR_EVER,
        fault: str = "None",
        timeout: float = _CELL_MAY_TAKE,
        keeps_ranks: bool = True,
        then: str = "",
    ) -> float:
        """Trains a new model until the expected error occurs. Returns the seconds that took."""
        self._in_kernel(f"{_PARTS} = problem()")
        before, began = self._on_ranks("os.getpid()"), time.monotonic()
        try:
            self._execute(_training_cell(steps, fault, then), timeout)
        except expected as error:
            took = time.monotonic() - began
            if not re.search(pattern, str(error)):
                raise
            if keeps_ranks and self._on_ranks("os.getpid()") != before:
                raise Failed(f"the ranks were lost, after {text.error(error)}") from None
            return took
        raise Failed(f"the cell raised no {expected.__name__}")

    def _recovered(self, least: int, most: int) -> str:
        steps = self._session.namespace["scheduler"].last_epoch
        if not least <= steps <= most:
            wanted = f"at least {least}" if steps < least else f"at most {most}"
            raise Failed(f"the kernel has the state after {steps} steps, not after {wanted}")
        self._compare_all(steps)
        self._execute(_training_cell(2))
        self._compare_all(steps + 2)
        return f"all equal the twin after {text.count(steps, 'step')}, and after 2 more"

    def _compare_all(self, steps: int) -> float:
        """Checks the kernel's state first, since the next cell may bring it something newer."""
        twin = training.twin_after(steps, self._layout.size)
        own = training.state_of(*(self._session.namespace[name] for name in _PARTS.split(", ")))
        gaps = [compare("the kernel", own, twin)]
        states = self._on_ranks(f"state_of({_PARTS})")
        return max(gaps + [compare(f"rank {rank}", it, twin) for rank, it in enumerate(states)])

    @contextlib.contextmanager
    def _interrupting(self) -> Iterator[list[float]]:
        """Interrupts this process once a rank has logged something. Yields a list for the time."""
        sent: list[float] = []
        is_over = threading.Event()

        def strike() -> None:
            while not sent and not is_over.wait(0.01):
                if (record := self._session.running) and record.metrics:
                    sent.append(time.monotonic())
                    os.kill(os.getpid(), signal.SIGINT)

        thread = threading.Thread(target=strike)
        thread.start()
        try:
            yield sent
        finally:
            is_over.set()
            thread.join()


def _cell(source: str) -> cells.Cell:
    return cells.compile_cell(source, "<self-test cell>", str)


def _training_cell(steps: object, fault: str = "None", then: str = "") -> cells.Cell:
    return _cell(f"train({_PARTS}, device, {steps}, {fault})" + f"\n{then}(device)" * bool(then))


def _row(check: Callable[[], str]) -> Row:
    printed = io.StringIO()
    try:
        with contextlib.redirect_stdout(printed), contextlib.redirect_stderr(printed):
            return Row("ok", check.__name__, check())
    except Skipped as reason:
        return Row("skipped", check.__name__, str(reason))
    except (Failed, DDPError, KeyboardInterrupt) as error:
        words = str(error) if isinstance(error, Failed) else text.error(error)
        output = [line for line in printed.getvalue().splitlines() if line.startswith("[rank ")]
        return Row("FAILED", check.__name__, "\n".join([words, *output[-12:]]))


def _end_with(parent: int) -> None:
    while os.getppid() == parent:
        time.sleep(0.25)
    os._exit(1)


def main() -> None:
    order = json.load(sys.stdin)
    threading.Thread(target=_end_with, args=(order["parent"],), daemon=True).start()
    os.environ.update(order["variables"])
    settings = DDP(**order["settings"])
    asked: dict[str, Any] = order["request"]
    asked |= {name: tuple(it) for name, it in asked.items() if isinstance(it, list)}
    checks = Checks(Request(**asked), settings)
    shown: set[Row] = set()
    for check in (
        *(checks.pool, checks.bandwidth, checks.training, checks.auto),
        *(checks.interrupt, checks.slow, checks.error, checks.hang, checks.launch),
        *(checks.transfer, checks.timeout, checks.crash),
    ):
        # If nb_ddp itself hangs, dump its stacks as the report.
        limit = 2 * (settings.startup_timeout + _CELL_MAY_TAKE)
        faulthandler.dump_traceback_later(limit, exit=True)
        result = _row(check)
        for row in (result, *(Row("warning", "notice", words) for words in checks.remarks)):
            if row not in shown:
                shown.add(row)
                print(f"\n{ROW_MARK}{json.dumps(row)}", flush=True)
        if result[:2] == ("FAILED", "pool"):
            break
