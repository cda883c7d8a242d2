"""Installed outside the checkout, the package runs the quickstart."""

import os
import re
import shutil
import subprocess
import sys

import hosted
import pytest
from hosted import CHECKOUT, call

pytestmark = pytest.mark.slow


@pytest.mark.timeout(600)
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_the_quickstart(tmp_path, source, request):
    from nb_ddp.compat import machine

    if len(machine.snapshot().gpus) == 1:
        pytest.skip("the quickstart needs two GPUs, or none")
    python = hosted.environment(tmp_path, ["comm"])
    if source == "wheel":
        assert hosted.install_offline(python, request.getfixturevalue("wheel")) == ["nb_ddp"]
    else:
        call(sys.executable, "-m", "pip", "--python", python, "install", f"git+{CHECKOUT.as_uri()}")
    assert (tmp_path / "env/share/jupyter/labextensions/nb_ddp/package.json").exists()
    elsewhere = {"cwd": tmp_path, "env": os.environ | {"PYTHONPATH": ""}}
    assert "/env/" in call(python, "-c", "import nb_ddp; print(nb_ddp.__file__)", **elsewhere)

    notebook = shutil.copy(CHECKOUT / "examples/quickstart.ipynb", tmp_path)
    shown = call(python, CHECKOUT / "scripts/run_notebook.py", notebook, **elsewhere)
    assert shown.count("epoch 9") == 1 and "split among 2 ranks" in shown and "Warning" not in shown
    assert float(re.search(r"held-out images: ([\d.]+)%", shown)[1]) > 95


@pytest.mark.timeout(600)
def test_without_npm_the_magics_install_and_the_doctor_says_what_is_missing(tmp_path):
    source = tmp_path / "source"
    left_out = shutil.ignore_patterns(".*", "dist", "node_modules", "tests", "__pycache__")
    shutil.copytree(CHECKOUT, source, ignore=left_out)
    no_npm = {"npm_config_offline": "true", "npm_config_cache": str(tmp_path / "empty")}
    env = os.environ | no_npm | {"PYTHONPATH": "", "PYTHON": sys.executable}
    python = hosted.environment(tmp_path, ["comm"])
    call(sys.executable, "-m", "pip", "--python", python, "install", source, env=env)
    doctor = [tmp_path / "env/bin/nb-ddp", "doctor"]
    report = subprocess.run(doctor, env=env, capture_output=True, text=True, timeout=200).stdout
    assert re.search(r"warning +sidebar +It was not built.*from npm failed.*ENOTCACHED", report)
    job = "import nb_ddp; print(nb_ddp.run(abs, -3, cpus=1))"
    assert call(python, "-c", job, cwd=tmp_path, env=env).endswith("[3]\n")

    build = [source / "scripts/build_wheel.sh", tmp_path / "out"]
    refusal = subprocess.run(build, env=env, capture_output=True, text=True, timeout=400)
    assert refusal.returncode and "The sidebar could not be built" in refusal.stderr
    assert not list((tmp_path / "out").iterdir())
