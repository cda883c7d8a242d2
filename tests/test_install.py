"""Installed outside the checkout, the package runs the quickstart."""

import os
import re
import shutil
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest

CHECKOUT = Path(__file__).parent.parent


def call(*command, cwd):
    env = {key: value for key, value in os.environ.items() if key != "PYTHONPATH"}
    done = subprocess.run(command, cwd=cwd, env=env, capture_output=True, text=True, timeout=500)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.mark.timeout(600)
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_the_quickstart(tmp_path, source):
    from nb_ddp.compat import machine

    if len(machine.snapshot().gpus) == 1:
        pytest.skip("the quickstart needs two GPUs, or none")
    # The new environment borrows this one's libraries, but not its link to the checkout.
    venv.create(tmp_path / "env", symlinks=True)
    python = tmp_path / "env/bin/python"
    (site,) = tmp_path.glob("env/lib/python*/site-packages")
    (site / "libraries.pth").write_text(sysconfig.get_path("purelib"))
    target = f"git+{CHECKOUT.as_uri()}"
    if source == "wheel":
        call(sys.executable, "-m", "build", "--wheel", "--outdir", tmp_path, CHECKOUT, cwd=tmp_path)
        (target,) = tmp_path.glob("*.whl")
    install = ["install", "--no-deps", "--ignore-installed", target]
    call(sys.executable, "-m", "pip", "--python", python, *install, cwd=tmp_path)
    assert str(site) in call(python, "-c", "import nb_ddp; print(nb_ddp.__file__)", cwd=tmp_path)

    notebook = shutil.copy(CHECKOUT / "examples/quickstart.ipynb", tmp_path)
    shown = call(python, CHECKOUT / "scripts/run_notebook.py", notebook, cwd=tmp_path)
    assert "[rank 0] epoch 9" in shown and "[rank 1] epoch 9" in shown and "Warning" not in shown
    assert float(re.search(r"held-out images: ([\d.]+)%", shown)[1]) > 95
