"""A GPU machine that has no Jupyter: the doctor, and this suite itself."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
from simulator import faults

JUPYTER = ("IPython", "anywidget", "comm", "ipykernel", "ipywidgets", "jupyter_client", "zmq")


def python(*arguments, hidden=(), folder=None, **variables):
    """Runs a Python in which these modules cannot be imported, nor in its children."""
    if hidden:
        (folder / "sitecustomize.py").write_text(
            f"import sys; sys.modules.update(dict.fromkeys({hidden}))"
        )
        variables["PYTHONPATH"] = os.pathsep.join([str(folder), os.environ.get("PYTHONPATH", "")])
    return subprocess.run(
        [sys.executable, *arguments],
        cwd=Path(__file__).parents[2],
        env=os.environ | {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"} | variables,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        timeout=150,
    )


def suite(*arguments, **options):
    return python("-m", "pytest", "-qp", "pytest_timeout", "tests/gpu", *arguments, **options)


@pytest.mark.slow_on_gpus
def test_the_suite_runs_without_ipython(tmp_path):
    done = suite("-k", "cuda_never_starts_here", hidden=JUPYTER, folder=tmp_path)
    assert done.returncode == 0 and "1 passed" in done.stdout, done.stdout


def test_without_traitlets_the_suite_says_what_to_install(tmp_path):
    done = suite(hidden=(*JUPYTER, "traitlets"), folder=tmp_path)
    assert done.returncode != 0
    assert done.stdout.splitlines() == ["Exit: The GPU tests need more: pip install traitlets"]


DOCTOR_BESIDE_A_TENANT = """
import os, subprocess, sys, torch
held = torch.empty(3 << 30, dtype=torch.uint8, device="cuda:1")
print("tenant", os.getpid(), flush=True)
subprocess.run([sys.executable, "-c", "from nb_ddp.cli import main; main()", "doctor"])
"""


@pytest.mark.skipif(not faults.is_simulated(), reason="it needs to know how the cards are numbered")
@pytest.mark.slow_on_gpus
def test_the_doctor_pairs_cudas_gpus_with_nvmls_by_uuid():
    report = python("-c", DOCTOR_BESIDE_A_TENANT, **faults.new_machine(), SIMULATED_GPUS="2").stdout
    (pid,) = re.findall(r"tenant (\d+)", report)
    assert f"GPU 1 has 3.0 GiB of 16.0 GiB in use: pid {pid} holds 3.0 GiB" in report
    assert re.search("GPU 0 +Simulated GPU, sm_90, physical 1, GPU-a1a1a1a1-", report)
    assert re.search("GPU 1 +Simulated GPU, sm_90, physical 0, GPU-a0a0a0a0-", report)
