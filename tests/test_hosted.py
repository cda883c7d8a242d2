"""With the libraries of Colab and Kaggle, and with the oldest that we declare.

tests/views/test_views.py runs with Colab's too.
"""

import ast
import json
import re
import sys
from importlib import metadata

import hosted
import pytest
from saved_output import saved

# Used only where the user's own code, or a machine's driver, has brought them.
OPTIONAL = {"amdsmi", "matplotlib", "numpy"}
DISPLAYS = """
    # nb_ddp: --ranks 1
    from IPython.display import Markdown, display
    from PIL import Image
    display(Markdown("**bold** $x_1$"))
    display(Image.frombytes("L", (2000, 1000), os.urandom(2_000_000)))
    """


@pytest.mark.timeout(600)
@pytest.mark.parametrize("name", ["colab", "kaggle", "lowest"])
@pytest.mark.slow("kaggle", "lowest")
def test_training_errors_interrupts_and_output(name, hosted_python, new_notebook):
    nb = new_notebook(python=hosted_python(name), front_end=True, env={"CUDA_VISIBLE_DEVICES": ""})
    nb.run("import IPython, importlib.util")
    assert nb.value("IPython.__version__") == "7.34.0" and "/env/" in nb.value("nb_ddp.__file__")
    assert nb.value("importlib.util.find_spec('comm') is None") == (name != "kaggle")

    example = json.loads((hosted.CHECKOUT / "examples/ddp.ipynb").read_text())["cells"]
    sources = ["".join(each["source"]) for each in example if each["cell_type"] == "code"]
    cells = [nb.run(each.replace("--gpus 2", "--cpus 2")) for each in sources]
    assert float(re.search(r"held-out images: ([\d.]+)%", cells[-1].text)[1]) > 95
    assert any("widget-view" in str(each.messages) for each in cells)

    nb.run("\r\ndef divide(by):\r\n    return 1 / by")
    shown = nb.fails("%%ddp\npass\ndivide(1 - rank)", "RankError").traceback
    assert re.search(r"line 3: divide.*\n  Cell In\[\d+\], line 3, in divide: return", shown)
    assert nb.on_ranks("'1 / by' in __import__('inspect').getsource(divide)") == [True, True]
    html, _ = saved(nb.run(DISPLAYS))
    assert re.search(r"<strong>bold</strong> <span.*?>\\\(x_1", html) and "data:image/jpeg" in html

    nb.run("%ddp on --plain")
    cell = nb.start("print('waiting')\nif rank: dist.barrier()\ntime.sleep(600)")
    nb.wait(cell, until="[rank 1] waiting")
    nb.interrupt()
    assert nb.wait(cell).error == "KeyboardInterrupt" and "the pool is ready" in cell.traceback
    assert "Wrote" in nb.run("%ddp export job.py").text


def test_all_that_the_package_imports_is_declared():
    imported = set()
    for file in (hosted.CHECKOUT / "nb_ddp").rglob("*.py"):
        for node in ast.walk(ast.parse(file.read_text())):
            if isinstance(node, ast.Import | ast.ImportFrom):
                names = [node.module] if "module" in node._fields else [a.name for a in node.names]
                imported |= {name.partition(".")[0] for name in names}
    imported -= {*sys.stdlib_module_names, "nb_ddp", *OPTIONAL}
    providers = metadata.packages_distributions()
    needed = {providers[name][0].lower().replace("_", "-") for name in imported}
    # ipywidgets is anywidget's base, and must be new enough for it.
    assert needed | {"ipywidgets"} == {each.partition(">=")[0] for each in hosted.DECLARED}
