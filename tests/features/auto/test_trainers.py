"""Notebooks that use a framework, cell by cell. The oracle is the same notebook with no magic.

Each file in trainers/ has three cells: one that makes the trainer, one that trains, and one that
puts what a user would look at into `found`.
"""

import re
from pathlib import Path

import oracle
import pytest

pytestmark = pytest.mark.any_pool

FOLDER = Path(__file__).with_name("trainers")
ON_A_LANGUAGE_MODEL = ("sft", "sft_one_by_one", "qlora", "dpo", "grpo", "sentences")
NOTEBOOKS = ("classifier", "lightning_task", "accelerated", *ON_A_LANGUAGE_MODEL)


def run(nb, ranks, name, magic="", is_made_there=False):
    """Runs the notebook, and returns its cell that trains."""
    make, train, look = (FOLDER / f"{name}.py").read_text().split("# %%\n")
    first = (FOLDER / "language.py").read_text() * (name in ON_A_LANGUAGE_MODEL)
    nb.clear(), oracle.begin_in(nb, ranks, first, "float32")
    nb.run(make * (not is_made_there) or "pass")
    cell = nb.run(magic + make * is_made_there + train)
    assert "the ranks" not in nb.run(look).text
    return cell


def assert_same(nb, ranks, name, is_made_there=False):
    run(nb, ranks, name)
    nb.run("oracle.note_found(found)")
    cell = run(nb, ranks, name, f"%%ddp --auto {ranks.flag}\n", is_made_there)
    differences = nb.value("oracle.compare_found(found, 2e-4)")
    assert not differences, "\n".join(differences)
    assert cell.warnings == [] and "split among" in cell.text, cell.text
    assert not re.search(r"differs? between ranks|\[rank |ran whole", cell.text), cell.text
    return cell


@pytest.mark.parametrize("name", NOTEBOOKS)
def test_a_trainer_of_an_earlier_cell_gives_the_run_of_one_device(auto_notebook, ranks, name):
    assert_same(auto_notebook, ranks, name)
    assert "only on the ranks" not in auto_notebook.run("%ddp status").text


@pytest.mark.parametrize("name", ["classifier", "lightning_task", "sft", "qlora"])
def test_so_does_one_of_the_same_cell_which_is_then_a_handle(auto_notebook, ranks, name):
    assert_same(auto_notebook, ranks, name, is_made_there=True)
    assert "Trainer `trainer`, on " in auto_notebook.run("trainer").result
