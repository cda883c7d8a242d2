"""A GPU that runs out of memory says what held it, and each remedy that it calls enough is."""

import contextlib
import re
import warnings

import pytest
import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint_sequential

import nb_ddp

MIB = 1 << 20


@pytest.fixture(scope="module", autouse=True)
def small_workspaces():
    """torch allocates cuBLAS's workspaces, which on a large card take 32 MiB for each thread."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("CUBLAS_WORKSPACE_CONFIG", ":1024:2")
        yield


def leave_room(size):
    """Takes the rest of the rank's GPU, as a variable of the user's."""
    torch.cuda.empty_cache()
    return torch.empty(torch.cuda.mem_get_info()[0] - size, dtype=torch.uint8, device="cuda")


def train(width, batch, room, remedy=""):
    ballast = leave_room(room * MIB)  # noqa: F841
    blocks = [nn.Sequential(nn.Linear(width, width), nn.Tanh()) for _ in range(16)]
    model = net = nn.Sequential(*blocks)
    if remedy == "FSDP":
        from torch.distributed.fsdp import fully_shard

        for each in (*blocks, model):
            fully_shard(each)
    elif remedy == "DDP":
        net = DistributedDataParallel(model.cuda())
    else:
        model.cuda()
    opt = torch.optim.Adam(model.parameters(), foreach=False)
    for _ in range(2):
        x = torch.ones(batch, width, device="cuda")
        with torch.autocast("cuda", torch.bfloat16, enabled=remedy == "mixed precision"):
            is_split = remedy == "activation checkpointing"
            out = checkpoint_sequential(net, 4, x, use_reentrant=False) if is_split else net(x)
        out.sum().backward()
        opt.step()
        opt.zero_grad()


def train_two_with_views():
    models = [nn.Linear(2048, 2048, bias=False).cuda() for _ in range(2)]  # 16 MiB each
    nets = [DistributedDataParallel(each, gradient_as_bucket_view=True) for each in models]
    for net in nets:
        net(torch.ones(1, 2048, device="cuda")).sum().backward()
    torch.empty(1 << 40, device="cuda")


def report(*job, gpus=1, work=train):
    with pytest.raises(nb_ddp.RankError) as caught:
        nb_ddp.run(work, *job, gpus=gpus)
    words = str(caught.value)
    assert nb_ddp.run(lambda: torch.cuda.empty_cache() or torch.cuda.memory_reserved())[0] < 1 << 30
    rows = re.findall(r"^ +([\d.]+) ([KMG])iB  (.*)$", words, re.M)
    sizes = {name: float(n) * {"K": 1 / 1024, "M": 1, "G": 1024}[unit] for n, unit, name in rows}
    return words, sizes, "".join(re.findall(r"  Enough: (.*)", words))


def test_activations():
    batch = 1 << 18  # 16 MiB for each layer, and 256 for all
    words, sizes, enough = report(16, batch, 240)
    assert 190 <= sizes["activations and temporaries"] <= 240 and sizes["`ballast`"] > 1000, words
    assert "activation checkpointing" in enough and "Hint" not in words, words
    nb_ddp.run(train, 16, batch // int(re.search(r"1/(\d+) the size", enough)[1]), 240)
    for remedy in ("mixed precision", "activation checkpointing"):
        assert remedy in enough, words
        nb_ddp.run(train, 16, batch, 240, remedy)


def train_words(batch, room, is_tied):
    ballast = leave_room(room * MIB)  # noqa: F841
    model = nn.Sequential(nn.Embedding(1 << 15, 256), nn.Linear(256, 1 << 15, bias=False))
    if is_tied:
        model[1].weight = model[0].weight  # 32 MiB
    opt = torch.optim.Adam(model.cuda().parameters(), foreach=True)
    for _ in range(2):
        model(torch.arange(batch, device="cuda")).sum().backward()
        opt.step()
        opt.zero_grad()


@pytest.mark.slow_on_gpus
@pytest.mark.parametrize(("room", "is_tied"), [(185, True), (310, False)], ids=["tied", "Adam"])
def test_a_smaller_batch_is_not_advised_against_copies_of_weights(room, is_tied):
    words, _, enough = report(8, room, is_tied, work=train_words)
    assert "Not enough by itself: a smaller batch" in words and "checkpoint" not in enough, words
    report(1, room, is_tied, work=train_words)
    nb_ddp.run(train_words, 8, room + 60, is_tied)


def test_gradients_that_are_views_of_buckets_count_once_with_two_models():
    words, sizes, _ = report(work=train_two_with_views)
    assert sizes["gradients"] == pytest.approx(32, abs=1), words
    assert "DDP's copy of the gradients" not in sizes, words
    assert sizes.get("activations and temporaries", 0) < 24, words


@pytest.mark.slow_on_gpus
def test_weights_and_optimizer_state():
    if torch.cuda.device_count() < 4:
        pytest.skip("it needs 4 GPUs")
    words, sizes, enough = report(1024, 2, 250, "DDP", gpus=4)
    for name in ("weights", "gradients", "DDP's copy of the gradients"):
        assert sizes[name] == pytest.approx(64, abs=1), words
    assert sizes["optimizer state"] > 8 and enough.startswith("FSDP on 4 ranks"), words
    assert re.search("Not enough by itself: a smaller batch; mixed .*; activation check", words)
    nb_ddp.run(train, 1024, 2, 250, "FSDP", gpus=4)


@contextlib.contextmanager
def counting_waits():
    with warnings.catch_warnings(record=True) as seen:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        try:
            yield lambda: sum("called a synchronizing" in str(each.message) for each in seen)
        finally:
            torch.cuda.set_sync_debug_mode("default")


def waits_in_scan_and_training():
    from nb_ddp.state import content_digests

    model = nn.Sequential(*[nn.Linear(3, 3) for _ in range(20)]).cuda()
    odd, x = torch.ones(7, dtype=torch.uint8, device="cuda"), torch.ones(2, 3, device="cuda")
    before = content_digests({"model": model, "odd": odd})
    odd[-1] = 2
    with counting_waits() as count:
        after = content_digests({"model": model, "odd": odd})
        in_scan = count()
    net, opt = DistributedDataParallel(model), torch.optim.SGD(model.parameters(), 0.1)

    def steps():
        for _ in torch.utils.data.DataLoader(range(5)):
            net(x).sum().backward()
            opt.step()

    steps()
    with counting_waits() as count:
        steps()
        return in_scan, count(), [before[name] == after[name] for name in before]


@pytest.mark.parametrize("gpus", [1, 2])
def test_fingerprints_wait_once_and_a_later_step_never(gpus, two_gpus):
    assert nb_ddp.run(waits_in_scan_and_training, gpus=gpus) == [(1, 0, [True, False])] * gpus
