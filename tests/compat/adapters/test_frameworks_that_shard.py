"""Trainer's and Lightning's own FSDP. The oracle is the same script under plain torchrun."""

import functools
import os
import sys
from pathlib import Path

import pytest
from notebook_driver import run_to_end
from sharding_recipes import RECIPES
from simulator import faults
from steps import interrupt

pytestmark = [pytest.mark.gpu_pool, pytest.mark.slow, pytest.mark.timeout(480)]

ANNOUNCE = """%%ddp
from torch.optim.optimizer import register_optimizer_step_post_hook as after_steps
stalled = after_steps(lambda *_: (print("under way", flush=True), time.sleep(0.3)))"""
FORM = """{
    f"{name} {type(it).__name__} {key}"
    for name, it in (*model.named_modules(), *model.named_parameters())
    for key in ("", *vars(it), *vars(it).get("_forward_pre_hooks", ()))
}"""
LONGER = {
    "**options": "**options | dict(max_steps=999)",
    "epochs=2": "epochs=999",
    "in loader:": "in [*loader] * 999:",
}


def check(nb, ranks, folder, name):
    environment = (
        os.environ
        | {"OMP_NUM_THREADS": "1", "WANDB_MODE": "offline"}
        | faults.new_machine()
        | {"SHARDING_RECIPES": name}
    )
    command = [
        sys.executable,
        Path(__file__).with_name("reference.py"),
        str(ranks.count),
        ranks.kind,
    ]
    run_to_end(command, folder, environment, 300)
    cell = f"%%ddp\n{RECIPES[name].cell}"

    def train(flags=""):
        ran = nb.run(cell.replace("%%ddp", f"%%ddp {flags}"))
        assert ran.warnings == [] and "stayed on the ranks: model" not in ran.text, ran.text

    nb.run(RECIPES[name].setup)
    form = nb.value(FORM)
    train()
    assert nb.value(f"same(weights(model), torch.load('{folder / name}.pt'))")
    assert not nb.value(FORM) ^ form, nb.value(FORM) ^ form

    # The next runs start from what the ranks hold, and must equal those from the kernel's model.
    train()
    nb.run("second = weights(model)"), nb.run(ANNOUNCE)
    interrupt(nb, functools.reduce(lambda it, pair: it.replace(*pair), LONGER.items(), cell))
    nb.run("%%ddp\nstalled.remove(); del stalled")
    nb.run("import copy; stopped = copy.deepcopy(model.state_dict())")
    assert not nb.value("same(second, weights(model))")
    train()
    nb.run("last = weights(model); model.load_state_dict(stopped)")
    train("--fresh --discard")
    assert nb.value("same(last, weights(model))")
    nb.run(f"first = torch.load('{folder / name}.pt')")
    nb.run("for own, each in zip(model.parameters(), first): own.data = each")
    train("--fresh --discard")
    assert nb.value("same(second, weights(model))")
    nb.run("%ddp stop --discard")


@pytest.mark.parametrize("name", ["trainer_fsdp", "lightning_fsdp"])
def test_it_runs_as_a_script_does_and_again_and_after_an_interrupt(nb, ranks, tmp_path, name):
    check(nb, ranks, tmp_path, name)
