"""`doctor --selftest` on CPU ranks."""

import json
import math
import os
import re
import subprocess
import sys
import textwrap
import time
from pathlib import Path

import pytest
from notebook_driver import DEADLINE, survivors

from nb_ddp.doctor import checks, training

pytestmark = pytest.mark.slow_on_gpus

CHECKS = [
    "pool",
    "bandwidth",
    "training",
    "auto",
    "interrupt",
    "slow",
    "error",
    "hang",
    "launch",
    "transfer",
    "timeout",
    "crash",
]
DOCTOR = [Path(sys.executable).with_name("nb-ddp"), "doctor"]
# In the ranks: a link that flips a value, and a stop that leaves the optimizer slightly wrong.
SABOTAGE = """
    import os, sys, time

    if "RANK" in os.environ:
        import torch.distributed as dist

        def all_reduce(tensor, *args, real=dist.all_reduce, **kwargs):
            work = real(tensor, *args, **kwargs)
            if tensor.numel() > 10**6 and dist.get_rank() == 1:
                tensor[-1] += 1
            return work

        def sleep(seconds, real=time.sleep):
            if seconds > 1000:
                next(iter(sys.modules["__main__"].optimizer.state.values()))["exp_avg"] += 1e-7
            real(seconds)

        dist.all_reduce, time.sleep = all_reduce, sleep
"""


def doctor(*words, **variables):
    options = {"capture_output": True, "text": True, "timeout": 170}
    return subprocess.run([*DOCTOR, *words], env=os.environ | variables, **options)


@pytest.mark.slow
def test_it_passes_and_leaves_the_notebook_alone(nb):
    nb.run("import random; model = 'mine'; torch.manual_seed(1); random.seed(1)")
    nb.run("%%ddp\nown = rank")
    look = "model, torch.get_rng_state().tolist(), random.getstate(), dict(os.environ)"
    names = "[name for name in globals() if name[0] != '_']"
    before = nb.value(f"{look}, {names}"), nb.on_ranks("own, os.getpid()"), {*nb.descendants()}
    shown = nb.run("%ddp doctor --selftest", deadline=170).text
    machine, table, block = re.split("--- self-test\n|\nFor a bug report:\n", shown)
    rows = [("skipped" if it == "slow" else "ok", it) for it in CHECKS]
    assert re.findall(r"^(\w+) +(\w+) ", table.partition("The self")[0], re.M) == rows, shown
    assert "2 CPU ranks (gloo)" in table and "The self-test passed." in table
    assert nb.value("torch.__version__") in machine
    fence, versions, _, pool, passed, skipped, end = block.splitlines()
    assert f"torch {nb.value('torch.__version__')}" in versions and "nb_ddp 0." in versions
    assert pool.startswith("2 CPU ranks") and (fence, skipped, end) == (
        "```",
        "skipped: slow",
        "```",
    )
    assert passed == f"ok: {', '.join(it for it in CHECKS if it != 'slow')}"
    after = nb.value(f"{look}, {names}"), nb.on_ranks("own, os.getpid()"), {*nb.descendants()}
    assert after == before


@pytest.mark.slow
def test_a_wrong_sum_and_a_wrong_recovery_fail_their_rows(tmp_path):
    (tmp_path / "sitecustomize.py").write_text(textwrap.dedent(SABOTAGE))
    path = os.pathsep.join([str(tmp_path), *sys.path])
    done = doctor("--selftest", "--cpus", "2", "--json", PYTHONPATH=path)
    report = json.loads(done.stdout)
    rows = report["selftest"]["rows"]
    assert {row["topic"]: row["text"] for row in rows if row["level"] == "FAILED"} == {
        "bandwidth": "an all-reduce gave wrong sums on rank 1",
        "timeout": "the kernel's optimizer: off by 1e-07 from the twin's after 3 steps",
    }
    assert [row["topic"] for row in rows] == CHECKS and report["machine"]["cores"]
    assert (done.returncode, report["selftest"]["passed"]) == (1, False)


@pytest.mark.parametrize("part", ["weights", "optimizer", "scheduler"])
def test_each_part_of_the_state_is_compared(part):
    twin = training.twin_after(3, ranks=2)
    assert checks.compare("rank 1", twin, twin) == 0
    a_step_on = training.twin_after(4, ranks=2)[part]
    for wrong in a_step_on, [*twin[part][:-1], math.nan], []:
        with pytest.raises(checks.Failed, match=f"rank 1's {part}"):
            checks.compare("rank 1", twin | {part: wrong}, twin)


@pytest.mark.slow
def test_an_interrupt_leaves_no_process(nb):
    nb.run("%%ddp\npass")
    before = {*nb.descendants()}
    cell, deadline = nb.start("%ddp doctor --selftest --cpus 1"), time.monotonic() + DEADLINE
    while len(started := {*nb.descendants()} - before) < 5:  # with server, reaper, agent and rank
        assert time.monotonic() < deadline
        time.sleep(0.05)
    nb.interrupt()
    assert nb.wait(cell).traceback == "KeyboardInterrupt: the self-test was stopped."
    assert survivors(started, within=0) == [] and {*nb.descendants()} == before


@pytest.mark.slow
def test_a_pool_that_is_refused_and_flags_that_are_wrong():
    done = doctor("--selftest", "--cpus", "5000")
    assert re.search(
        r"^FAILED +pool +PreflightError: 5000 ranks.*\nThe self-test FAILED: pool",
        done.stdout,
        re.M,
    )
    assert done.returncode == 1 and "\nFAILED pool: PreflightError: 5000 ranks" in done.stdout
    for words, complaint in (("--selftest --gpus x", "whole number"), ("--gpus 2", "--selftest")):
        done = doctor(*words.split())
        assert (done.returncode, done.stdout) == (1, "") and complaint in done.stderr
