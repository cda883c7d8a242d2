"""Models that a trainer makes itself, FSDP through other libraries, and fastai."""

import os
import subprocess
import sys

import pytest
from recipes import DATA, LIGHTNING_MODULE, MLP, RECIPES
from steps import HELPERS, trains

pytestmark = pytest.mark.slow


def test_a_model_that_the_trainer_loads_by_name_can_be_pulled(nb, tmp_path):
    nb.run(RECIPES["sft_lora"].setup)
    nb.run(f"base = '{tmp_path}'; model.unload().save_pretrained(base); del model")
    source = RECIPES["sft_lora"].cell.replace("(model, args", "(base, args, peft_config=lora")
    said = nb.run(f"%%ddp\n{source}").text
    assert "`trainer.model` too" in said and "the trained PeftModelForCausalLM" in said
    assert "trainer.model as `model`" in nb.run("%ddp pull trainer.model").text
    moved = "[p.abs().sum().item() for n, p in {}.named_parameters() if 'lora_B' in n]"
    theirs = nb.on_ranks(moved.format("trainer.model"))
    assert nb.value(moved.format("model")) == pytest.approx(theirs[1]) and min(theirs[1]) > 0


@pytest.mark.gpu_pool
def test_fsdp_through_accelerate(nb):
    nb.run(DATA + MLP)
    cell = """
        %%ddp
        from accelerate import Accelerator, FullyShardedDataParallelPlugin
        accelerator = Accelerator(fsdp_plugin=FullyShardedDataParallelPlugin(fsdp_version=2))
        model, opt = accelerator.prepare(model, torch.optim.Adam(model.parameters(), 0.05))
        for _ in range(2):
            opt.zero_grad(); accelerator.backward(loss_on(model, rank, world_size)); opt.step()
        """
    for _ in range(2):
        trains(nb, cell)
    assert set(nb.on_ranks("type(model[0].weight).__name__")) == {"DTensor"}
    assert set(nb.on_ranks("Accelerator().distributed_type.value")) == {"MULTI_GPU"}


@pytest.mark.any_pool
def test_fsdp_through_lightning(nb):
    nb.run(f"    import lightning as L{DATA}{LIGHTNING_MODULE}")
    nb.run("""
        from torch.distributed.fsdp import fully_shard
        class Sharded(Net):
            def configure_model(self):
                fully_shard(self.layers, mesh=self.device_mesh["data_parallel"])
        model = Sharded()
        """)
    cell = """
        %%ddp
        strategy = L.pytorch.strategies.ModelParallelStrategy(world_size, 1)
        trainer = L.Trainer(accelerator=device.type, strategy=strategy, max_epochs=1, **quiet)
        trainer.fit(model, DataLoader(data, batch_size=4))
        """
    for _ in range(2):
        trains(nb, cell)
    assert set(nb.on_ranks("type(model.layers[0].weight).__name__")) == {"DTensor"}


@pytest.mark.timeout(600)
def test_fastai(new_notebook, tmp_path):
    """Apart from the other libraries, since it brings torchvision. It calls `.cuda()` itself."""
    needs = "fastai fastcore fastdownload fastprogress fasttransform plum-dispatch beartype"
    install = [sys.executable, "-m", "uv", "pip", "install", "--system-certs", "--target", tmp_path]
    subprocess.run([*install, "--no-deps", *needs.split()], check=True, timeout=300)
    subprocess.run([*install, "python-fasthtml"], check=True, timeout=300)
    nb = new_notebook(env={"PYTHONPATH": os.pathsep.join([*sys.path[1:], str(tmp_path)])})
    nb.run(HELPERS + "from fastai.basics import *\nfrom fastai.distributed import *")
    nb.run("import fastai.callback.schedule")
    nb.run(DATA + MLP + "    dls = DataLoaders.from_dsets(list(data), list(data), bs=4)")
    cell = """
        %%ddp --gpus 2
        learn = Learner(dls, model, loss_func=MSELossFlat())
        with learn.distrib_ctx(sync_bn=False): learn.fit_one_cycle(2, 0.05)
        """
    for _ in range(2):
        trains(nb, cell)
