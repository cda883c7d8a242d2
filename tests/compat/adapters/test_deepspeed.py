"""DeepSpeed's ZeRO stages. `scripts/test_versions.sh libraries` installs it."""

from importlib.util import find_spec

import pytest
from sharding_recipes import RECIPES
from test_frameworks_that_shard import check, pytestmark  # noqa: F401

if not find_spec("deepspeed"):
    pytest.skip("scripts/test_versions.sh libraries runs them", allow_module_level=True)


@pytest.mark.parametrize("name", [each for each in RECIPES if each.startswith("deepspeed")])
def test_it_runs_as_a_script_does_and_again_and_after_an_interrupt(nb, ranks, tmp_path, name):
    check(nb, ranks, tmp_path, name)


def test_a_later_cell_without_the_plugin_gets_ddp(nb):
    prepare = "model = torch.nn.Linear(2, 2); opt = torch.optim.Adam(model.parameters())\n"
    prepare += "kind = type(accelerator.prepare(model, opt)[0]).__name__; del accelerator, opt"
    zero = {"zero_optimization": {"stage": 2}, "train_micro_batch_size_per_gpu": 1}
    zero["gradient_accumulation_steps"] = 1
    nb.run("import accelerate, os, torch")
    for plugin, expected in {
        f"accelerate.DeepSpeedPlugin({zero})": "DeepSpeedEngine",
        "None": "DistributedDataParallel",
    }.items():
        make = f"accelerator = accelerate.Accelerator(deepspeed_plugin={plugin})"
        nb.run(f"%%ddp --gpus 2\n{make}\n{prepare}")
        assert nb.value("kind, os.getenv('ACCELERATE_USE_DEEPSPEED')") == (expected, None)
