import json
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parents[3] / "examples"


def run_all(nb, name):
    """Each code cell's outcome. Only those tagged as raising may fail."""
    nb.clear(with_prelude=False)
    outcomes = []
    for cell in json.loads((EXAMPLES / f"{name}.ipynb").read_text())["cells"]:
        if cell["cell_type"] == "code":
            outcome = nb.attempt("".join(cell["source"]), deadline=300)
            is_meant = "raises-exception" in cell["metadata"].get("tags", ())
            assert bool(outcome.error) == is_meant, outcome.text + outcome.traceback
            outcomes.append(outcome)
    return outcomes


@pytest.mark.timeout(480)
@pytest.mark.parametrize(
    ("name", "has_learned"),
    [
        ("lightning", "accuracy > 0.85"),
        ("accelerate", "accuracy > 0.85"),
        ("background", "abs(sine_of_1 - 0.841) < 0.03"),
        ("kfold", "accuracy > 0.93"),
        ("embeddings", "nearest == 'A dog sleeps by the sea.'"),
        ("fsdp2", "accuracy > 0.95"),
        ("lora", "'coming right up' in answer"),
    ],
)
@pytest.mark.slow
def test_it_learns_without_a_complaint(nb, name, has_learned):
    for outcome in run_all(nb, name):
        assert outcome.warnings == []
        assert "stayed on the ranks" not in outcome.text
    assert nb.value(has_learned), outcome.result


@pytest.mark.timeout(480)
@pytest.mark.parametrize(
    ("name", "words"),
    [
        pytest.param("qlora", "coming right up", marks=pytest.mark.feature("auto")),
        pytest.param("full_fine_tune", "coming right up", marks=pytest.mark.feature("auto")),
        ("chat", "Paris"),
    ],
)
@pytest.mark.slow
def test_what_stays_on_the_ranks_answers(nb, name, words):
    for outcome in run_all(nb, name):
        assert outcome.warnings == [] and "fetched from" not in outcome.text
    assert words in nb.value("answer")


def test_the_tour_of_failures(nb):
    _, crash, hang, fixed, drift = run_all(nb, "failures")
    assert "rank 1 raised KeyError" in crash.traceback
    assert hang.error == "HangError" and "ddp.join()" in hang.traceback
    assert fixed.lines(1) == ["done"] and fixed.warnings == []
    assert "`net`" in drift.warnings[0]
