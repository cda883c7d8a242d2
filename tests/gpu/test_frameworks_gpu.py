"""The frameworks on CUDA tensors, over NCCL and over gloo. Each is compared with one process."""

import copy
import tempfile

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader

import nb_ddp
from nb_ddp.compat import machine

pytestmark = pytest.mark.slow_on_gpus


@pytest.fixture(scope="module", params=["shared", "nccl"])
def layout(request):
    """The tests of one layout run in a row, so that their pool imports each library once."""
    return request.param


@pytest.fixture
def pool(request, layout):
    """The options for two ranks."""
    if layout == "shared":
        return {"gpus": 2, "devices": [0], "share_gpu": True}
    request.getfixturevalue("two_gpus")
    return {"gpus": 2}


def problem():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(3, 5), nn.Tanh(), nn.Linear(5, 1)), torch.randn(8, 3)


def step(model, x):
    model(x).square().mean().backward()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    optimizer.step()
    optimizer.zero_grad()


def assert_steps_like_one_process(train, pool, tolerance=1e-4):
    model, x = problem()
    twin = copy.deepcopy(model)
    for _ in range(2):
        assert nb_ddp.run(train, model, x, **pool) == ["cuda", "cuda"]
        step(twin, x)
        torch.testing.assert_close(model.state_dict(), twin.state_dict(), atol=tolerance, rtol=0)
        for each in (model, twin):
            each[0].weight.data.mul_(0.5)


def with_lightning(layers, x):
    import lightning as L

    class Module(L.LightningModule):
        def __init__(self):
            super().__init__()
            self.layers = layers

        def training_step(self, batch):
            self.seen = batch.device.type
            return self.layers(batch).square().mean()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)

    module = Module()
    trainer = L.Trainer(max_steps=1, barebones=True)
    trainer.fit(module, DataLoader(x, batch_size=4))
    return module.seen


def with_accelerate(model, x):
    from accelerate import Accelerator

    accelerator = Accelerator(mixed_precision="bf16")
    model, loader = accelerator.prepare(model, DataLoader(x, batch_size=4))
    for batch in loader:
        step(model, batch)
    accelerator.wait_for_everyone()
    accelerator.end_training()
    return batch.device.type


def with_fsdp(model, x, fails=False):
    from torch.distributed.fsdp import fully_shard

    fully_shard(model[0])
    fully_shard(model)
    share = x[dist.get_rank() :: 2]
    if fails:
        loss = model(share).sum()
        assert dist.get_rank() == 0
        loss.backward()
    else:
        step(model, share)
    return model[0].weight.device.type


def with_trainer(model, rows):
    from transformers import Trainer, TrainingArguments

    with tempfile.TemporaryDirectory() as folder:
        args = TrainingArguments(folder, max_steps=2, save_strategy="no", report_to=[], bf16=True)
        Trainer(model, args, train_dataset=rows).train()
    total = sum(each.sum().item() for each in model.parameters())
    return args.world_size, model.device.type, total


def test_lightning(pool):
    pytest.importorskip("lightning")
    assert_steps_like_one_process(with_lightning, pool)


def meet_through_accelerate():
    from accelerate import PartialState

    state = PartialState()
    state.wait_for_everyone()
    return state.device.index, torch.cuda.current_device()


def test_accelerates_barrier_is_on_the_ranks_own_gpu(pool, layout):
    pytest.importorskip("accelerate")
    second = 0 if layout == "shared" else 1 % len(machine.snapshot().gpus)
    assert nb_ddp.run(meet_through_accelerate, **pool) == [(0, 0), (second, second)]


def test_accelerate_with_bf16(pool):
    pytest.importorskip("accelerate")
    assert_steps_like_one_process(with_accelerate, pool, tolerance=5e-3)


def test_lora_brings_back_only_its_own_weights(pool, monkeypatch):
    peft, transformers = pytest.importorskip("peft"), pytest.importorskip("transformers")
    from nb_ddp.state import KernelState

    sizes, take = [], KernelState.take

    def measure(state, results, *rest):
        sizes.append(results.delta.size)
        return take(state, results, *rest)

    monkeypatch.setattr(KernelState, "take", measure)
    config = transformers.GPT2Config(vocab_size=8, n_positions=8, n_embd=256, n_layer=2, n_head=2)
    lora = peft.LoraConfig(r=2, target_modules=["c_attn"], fan_in_fan_out=True)
    model = peft.get_peft_model(transformers.GPT2LMHeadModel(config), lora)
    rows = [{"input_ids": [i % 8, 1, 2], "labels": [i % 8, 1, 2]} for i in range(32)]
    before = copy.deepcopy(model.state_dict())
    first, second = nb_ddp.run(with_trainer, model, rows, **pool)
    assert first == second and first[:2] == (2, "cuda")
    changed = [name for name, now in model.state_dict().items() if not now.equal(before[name])]
    assert changed and all("lora_" in name for name in changed)
    assert sizes[-1] < sum(each.nbytes for each in before.values()) / 10


def test_fsdp2(two_gpus):
    assert_steps_like_one_process(with_fsdp, {"gpus": 2})


def test_fsdp2_after_a_failure(two_gpus):
    model, x = problem()
    # With its kernels loaded, rank 0 runs through the backward pass that is then aborted.
    nb_ddp.run(with_fsdp, model, x, gpus=2)
    twin = copy.deepcopy(model)
    with pytest.raises(nb_ddp.RankError, match="rank 1 raised AssertionError"):
        nb_ddp.run(with_fsdp, model, x, True, gpus=2)
    nb_ddp.run(with_fsdp, model, x, gpus=2)
    step(twin, x)
    torch.testing.assert_close(model.state_dict(), twin.state_dict(), atol=1e-4, rtol=0)
