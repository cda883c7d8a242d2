"""`nb-ddp doctor --selftest` on GPUs."""

import json
import subprocess
import sys

import pytest

from nb_ddp.compat import machine

pytestmark = pytest.mark.slow_on_gpus

# The caller must need no torch, so that a kernel's CUDA cannot start.
MAIN = "import sys, nb_ddp.cli as c; status = c.main(); sys.exit(status + ('torch' in sys.modules))"


def selftest(*flags):
    command = [sys.executable, "-c", MAIN, "doctor", "--selftest", "--json", *flags]
    done = subprocess.run(command, capture_output=True, text=True, timeout=170)
    assert done.returncode == 0, done.stdout + done.stderr
    rows = json.loads(done.stdout)["selftest"]["rows"]
    levels = {level: [] for level in ("ok", "skipped", "warning")}
    for row in rows:
        levels[row["level"]].append(row["topic"])
    return rows[0]["text"], levels


@pytest.mark.skipif(len(machine.snapshot().gpus) < 2, reason="this needs two GPUs")
def test_two_gpus_pass_every_check():
    pool, levels = selftest("--devices", "1,0")
    assert pool.startswith("2 GPU ranks (") and "on GPU 1, 0" in pool
    assert (len(levels["ok"]), levels["skipped"]) == (12, [])


def test_one_gpu_skips_what_takes_two():
    pool, levels = selftest("--gpus", "1")
    assert pool.startswith("1 GPU rank (")
    assert levels["ok"] == ["pool", "training", "interrupt", "slow", "error", "timeout"]
    assert levels["skipped"] == ["bandwidth", "auto", "hang", "launch", "transfer", "crash"]
