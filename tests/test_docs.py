"""The guide's cells run, and the docs' links lead somewhere."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PAGES = [*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")]


def run_page(new_notebook, ranks, name):
    """Returns the notebook, and the names of its cells' errors."""
    nb, page = new_notebook(prelude=""), (ROOT / f"docs/guide/{name}.md").read_text()
    first, *rest = re.findall(r"```python\n(.*?)```", page, re.S)
    nb.run(f"{first}\n%ddp start --{ranks.kind}s 2", deadline=200)
    cells = [nb.attempt(source, deadline=200) for source in rest]
    assert [warning for cell in cells for warning in cell.warnings] == []
    return nb, [cell.error for cell in cells if cell.error]


@pytest.mark.any_pool
@pytest.mark.slow_on_gpus
@pytest.mark.timeout(400)
class TestGuide:
    @pytest.mark.feature("auto", "map")
    def test_train_faster_learns_its_task(self, new_notebook, ranks):
        nb, errors = run_page(new_notebook, ranks, "train-faster")
        assert errors == [] and nb.value("accuracy") > 0.9
        assert nb.value("sum(map(len, scores)), len(nb_ddp.gather('loss'))") == (2048, 2)

    @pytest.mark.slow
    def test_fine_tune_saves_a_trained_adapter(self, new_notebook, ranks):
        nb, errors = run_page(new_notebook, ranks, "fine-tune")
        nb.run("from safetensors.torch import load_file")
        saved = "load_file('adapter/adapter_model.safetensors').items()"
        assert errors == [] and nb.value(f"all(it.any() for key, it in {saved} if 'lora_B' in key)")
        assert nb.value("trainer.state.log_history[-1]['step']") == 4

    def test_run_long_waits_for_the_trained_model(self, new_notebook, ranks):
        nb, errors = run_page(new_notebook, ranks, "run-long")
        assert errors == [] and nb.value("abs(bias - 1) < 0.01, so_far is model") == (True, False)

    def test_find_a_fault_raises_what_it_says(self, new_notebook, ranks):
        assert run_page(new_notebook, ranks, "find-a-fault")[1] == ["HangError", "RankError"]


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.M)
    return {re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings}


def test_every_link_leads_to_a_file_and_a_heading():
    broken = []
    for page in PAGES:
        for link in re.findall(r"\]\(([^):\s]+)\)", page.read_text()):
            path, _, heading = link.partition("#")
            target = page.parent / path if path else page
            if not target.exists() or (heading and heading not in anchors(target)):
                broken.append((page.name, link))
    assert broken == []
