"""A feature is its folder and one line of registration."""

import re
import shutil
from pathlib import Path

import pytest

import nb_ddp
from nb_ddp.model import features

PACKAGE = Path(nb_ddp.__file__).parent


def test_only_the_registry_and_the_type_hints_name_a_features_folder():
    outside = [
        it for it in PACKAGE.rglob("*.py") if "features" not in it.relative_to(PACKAGE).parts
    ]
    named = re.compile(rf"features[./]({'|'.join(features.REGISTERED)})\b")
    assert {it.name for it in outside if named.search(it.read_text())} <= {"__init__.py"}
    folders = {it.parent.name for it in PACKAGE.glob("features/*/__init__.py")}
    assert folders == set(features.REGISTERED)


@pytest.mark.slow
def test_without_any_feature_a_cell_still_trains(new_notebook, tmp_path):
    copy = shutil.copytree(PACKAGE, tmp_path / "nb_ddp")
    registry = copy / "model" / "features.py"
    for name in features.REGISTERED:
        shutil.rmtree(copy / "features" / name)
        registry.write_text(registry.read_text().replace(f'    "{name}",\n', ""))
    nb = new_notebook(env={"PYTHONPATH": str(tmp_path)})
    assert nb.value("nb_ddp.__path__[0], hasattr(nb_ddp, 'map')") == (str(copy), False)
    assert "is not a flag" in nb.fails("%%ddp --profile\npass", "UsageError").text
    nb.run("model = nn.Linear(1, 1); nn.init.zeros_(model.bias)")
    step = "DDP(model)(torch.ones(1)).backward(); torch.optim.SGD(model.parameters(), 1).step()"
    nb.run(f"%%ddp --cpus 2 --background\n{step}")
    assert nb.value("model.bias.item()") == -1
