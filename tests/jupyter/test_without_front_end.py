"""papermill, terminal IPython and plain scripts show the same text. nbclient: test_install.py."""

import subprocess
import sys

import nbformat
import pytest
from nbformat.v4 import new_code_cell, new_notebook

CELL = "%%ddp --cpus 1\nprint('hello', word)\nanswer = 42"
# Another test's ranks may take a TCP port between its choice and the kernel's start.
PAPERMILL = """
import papermill, traitlets.config
config = traitlets.config.Config(KernelManager={"transport": "ipc"})
papermill.execute_notebook(
    "in.ipynb", "out.ipynb", kernel_name="python3", language="python", config=config
)
"""


def python(folder, *arguments, typed=None):
    command = [sys.executable, *arguments]
    done = subprocess.run(
        command, cwd=folder, input=typed, capture_output=True, text=True, timeout=150
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_papermill(tmp_path):
    cells = ["%load_ext nb_ddp\nword = 'there'", CELL, "print(answer)"]
    notebook = new_notebook(cells=[new_code_cell(source) for source in cells])
    nbformat.write(notebook, tmp_path / "in.ipynb")
    python(tmp_path, "-c", PAPERMILL)
    saved = nbformat.read(tmp_path / "out.ipynb", as_version=4).cells
    texts = ["".join(output.get("text", "") for output in cell.outputs) for cell in saved]
    assert "[rank 0] hello there" in texts[1] and texts[2] == "42\n"


@pytest.mark.slow
def test_terminal_ipython(tmp_path):
    typed = f"%load_ext nb_ddp\nword = 'there'\n{CELL}\n\n\nprint(answer + 1)\n"
    flags = ["--simple-prompt", "--no-banner", f"--ipython-dir={tmp_path}"]
    shown = python(tmp_path, "-m", "IPython", *flags, typed=typed)
    assert "[rank 0] hello there" in shown and "43" in shown


def test_a_script_needs_no_jupyter(tmp_path):
    script = """
import sys, nb_ddp
for name in ("IPython", "ipywidgets", "anywidget"): sys.modules[name] = None
FACTOR = 3
def work(n):
    print("working")
    return n * FACTOR
print(nb_ddp.run(work, 2, cpus=1))
"""
    (tmp_path / "job.py").write_text(script)
    assert python(tmp_path, "job.py").endswith("[rank 0] working\n[6]\n")
