import pytest
from recipes import CPU_ONLY, RECIPES
from steps import set_up, trains

pytestmark = pytest.mark.slow

NAMES = [pytest.param(it, marks=[pytest.mark.any_pool] * (it not in CPU_ONLY)) for it in RECIPES]


@pytest.mark.timeout(480)
@pytest.mark.parametrize("name", NAMES)
def test_weights_equal_plain_torchruns_and_the_cell_runs_again(nb, references, name):
    cell = set_up(nb, name)
    nb.run("original, kind = model, type(model)")
    trains(nb, cell)
    assert nb.value(f"same(weights(model), torch.load('{references / name}.pt'))")
    trains(nb, cell)
    assert nb.value("model is original and type(model) is kind")
    assert nb.value("{type(each).__name__ for each in model.parameters()}") == {"Parameter"}
