"""Environments with the libraries that hosted notebooks pin, and nb_ddp's wheel installed."""

import json
import os
import subprocess
import sys
import sysconfig
import tomllib
import venv
from pathlib import Path

CHECKOUT = Path(__file__).parent.parent
_KERNEL = ["ipykernel==6.17.1", "jupyter_client==7.4.9"]
_IMAGE = [*_KERNEL, "ipython==7.34.0", "traitlets==5.7.1", "anywidget==0.9.21"]
DECLARED = tomllib.loads((CHECKOUT / "pyproject.toml").read_text())["project"]["dependencies"]
PINS = {
    "colab": [*_IMAGE, "ipywidgets==7.7.1"],
    "kaggle": [*_IMAGE, "ipywidgets==8.1.5"],
    # scripts/test_versions.sh has the oldest torch.
    "lowest": [*_KERNEL, *(it.replace(">=", "==") for it in DECLARED if "torch" not in it)],
    "ipykernel6": ["ipykernel==6.*"],
}


def call(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, timeout=500, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def wheel(folder):
    env = os.environ | {"PYTHON": sys.executable}
    return Path(call(CHECKOUT / "scripts/build_wheel.sh", folder, env=env).strip())


def environment(folder, pins=()):
    """Its Python. It borrows what else is installed here, but not `comm` or the checkout."""
    venv.create(folder / "env", symlinks=True)
    python, borrowed = folder / "env/bin/python", folder / "borrowed/site-packages"
    (site,) = folder.glob("env/lib/python*/site-packages")
    if pins:
        call(sys.executable, "-m", "uv", "pip", "install", "--system-certs", "-p", python, *pins)
    borrowed.mkdir(parents=True)
    for each in Path(sysconfig.get_path("purelib")).iterdir():
        if each.name.partition("-")[0] not in ("comm", "nb_ddp"):
            (borrowed / each.name).symlink_to(each)
    (site / "borrowed.pth").write_text(str(borrowed))
    return python


def install_offline(python, file):
    """Returns the names of what pip installed. With an empty PATH, there is no Node."""
    pip = [sys.executable, "-m", "pip", "--isolated", "--python", python, "install", "--no-index"]
    report = call(*pip, "--quiet", "--report", "-", file, env={"PATH": ""})
    return [each["metadata"]["name"] for each in json.loads(report)["install"]]
