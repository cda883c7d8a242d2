"""Training that ends normally and is wrong: each mistake gets one warning, which names it."""

import textwrap

import pytest
from audited import SET_UP

pytestmark = [pytest.mark.any_pool, pytest.mark.slow_on_gpus]

WRAPPED = "net = mlp().to(device); m = DDP(net); opt = sgd(m)\n"
SEEDED = WRAPPED + "torch.manual_seed(0)\n"
STREAM = """
class Stream(IterableDataset):
    def __init__(self, start, stride): self.start, self.stride = start, stride
    def __iter__(self):
        order = torch.arange(self.start, 64, self.stride)
        return (data[i] for i in order[torch.randperm(len(order))])
"""

# The source, the check, and what its warning says.
MISTAKES = {
    "outside the wrapper": (
        """
        m = DDP(mlp().to(device)); scale = nn.Parameter(torch.ones((), device=device))
        opt = sgd(m, scale)
        for x, y in batches(): step(opt, F.mse_loss(m(x) * scale, y))
        """,
        "drift",
        "`scale` has drifted apart|outside the wrapper",
    ),
    "a head with its own optimizer": (
        """
        m, head = DDP(mlp(4, 2).to(device)), nn.Linear(2, 1).to(device)
        first, second = sgd(m), sgd(head)
        for x, y in batches():
            second.zero_grad(); step(first, F.mse_loss(head(m(x)), y)); second.step()
        """,
        "drift",
        "`head` has drifted apart|first in `weight`|outside the wrapper",
    ),
    "never wrapped": ("net = mlp().to(device); train(net)", "drift", "`net`|in no DDP wrapper"),
    "unfrozen after wrapping": (
        """
        net = mlp().to(device); net[0].requires_grad_(False); m = DDP(net); opt = sgd(m)
        train(m, opt); net[0].requires_grad_(True); train(m, opt)
        """,
        "drift",
        "first in `0.weight`|unfrozen after the model was wrapped",
    ),
    "unfrozen after the last sample": (
        """
        net = mlp().to(device); net[0].requires_grad_(False); m = DDP(net); opt = sgd(m)
        for i, (x, y) in enumerate(batches(epochs=3)):
            net[0].requires_grad_(i > 18)
            step(opt, F.mse_loss(m(x), y))
        """,
        "drift",
        "at the end, first in `0.weight`|unfrozen",
    ),
    "no_sync never left": (WRAPPED + "with m.no_sync(): train(m)", "drift", "`no_sync()`"),
    "the inner model": (WRAPPED + "train(m.module)", "drift", "did not go through the DDP wrapper"),
    "a scheduler with each rank's loss": (
        WRAPPED + "plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(opt, patience=0)\n"
        "for i, (x, y) in enumerate(batches()):\n"
        "    step(opt, F.mse_loss(m(x), y)); plateau.step(i if rank else -i)",
        "drift",
        "The learning rates differ: 0.05 on rank 0, 0.0005 on rank 1",
    ),
    "a rate that parts late": (
        WRAPPED + "for i, (x, y) in enumerate(batches(epochs=3)):\n"
        "    if i == 20 and rank == 0: opt.param_groups[0]['lr'] = 0.01\n"
        "    step(opt, F.mse_loss(m(x), y))",
        "drift",
        "at the end|The learning rates differ",
    ),
    "another weight decay": (
        WRAPPED + "train(m, sgd(m, weight_decay=0.1 * rank))",
        "drift",
        "The values of `weight_decay` differ: 0 on rank 0, 0.1 on rank 1",
    ),
    "a skipped step": (
        WRAPPED + "for i, (x, y) in enumerate(batches()):\n"
        "    opt.zero_grad(); F.mse_loss(m(x), y).backward()\n"
        "    if not (rank == 1 and i == 2): opt.step()",
        "drift",
        "A rank skipped a step: rank 0 took 4 steps in 4 passes, rank 1 took 4 steps in 5 passes",
    ),
    "loaded on one rank": (
        WRAPPED + "if rank == 0: net.load_state_dict(mlp().state_dict())\ntrain(m)",
        "drift",
        "differed before the first step",
    ),
    "clipped by its own loss": (
        WRAPPED + "for x, y in batches():\n"
        "    opt.zero_grad(); (loss := F.mse_loss(m(x), y)).backward()\n"
        "    nn.utils.clip_grad_norm_(m.parameters(), loss.item() / 100); opt.step()",
        "drift",
        "gradient was not the same on all ranks",
    ),
    "diverged": (WRAPPED + "train(m, sgd(m, lr=1e30))", "nan", "`net` has NaN or Inf weights"),
    "a replaced layer": (
        """
        net = mlp(4, 9).to(device); opt = sgd(net); net[2] = nn.Linear(8, 1).to(device)
        train(DDP(net), opt)
        """,
        "optimizer",
        "`2.weight` of `net` and 1 other parameter get gradients and are never stepped"
        "|holds 2 parameters that no model uses",
    ),
    "a copied model": (
        "first = mlp().to(device); opt = sgd(first); net = copy.deepcopy(first)\n"
        "train(DDP(net), opt)",
        "optimizer",
        "`0.weight` of `net`|never stepped",
    ),
    "an optimizer from before sharding": (
        """
        from torch.distributed.fsdp import fully_shard
        net = mlp().to(device); opt = sgd(net)
        fully_shard(net, mesh=dist.init_device_mesh(device.type, (world_size,))); train(net, opt)
        """,
        "optimizer",
        "`0.weight` of `net`|holds 4 parameters that no model uses",
    ),
    "zero_grad after backward": (
        WRAPPED + "for x, y in batches():\n"
        "    F.mse_loss(m(x), y).backward(); opt.zero_grad(); opt.step()",
        "optimizer",
        "steps with no gradient",
    ),
    "a gather that cuts the graph": (
        WRAPPED + "for x, y in batches():\n"
        "    z = m(x); parts = [torch.empty_like(z) for _ in range(world_size)]\n"
        "    dist.all_gather(parts, z); step(opt, torch.cat(parts).pow(2).sum() + 0 * z.sum())",
        "graph",
        "`all_gather` (line|dist.all_gather(parts, z)|cuts the graph",
    ),
    "not sharded": (
        WRAPPED + "torch.manual_seed(rank); train(m, loader=DataLoader(data, 4, shuffle=True))",
        "data",
        "Every rank goes through all 64 samples|times in an epoch",
    ),
    "sharded twice": (
        WRAPPED + "train(m, loader=sharded(Subset(data, range(rank, 64, world_size))))",
        "data",
        "not the same on all ranks, yet each takes only a part",
    ),
    "sharded again by a framework": (
        """
        from accelerate import Accelerator
        acc, net, few = Accelerator(), mlp(), Subset(data, range(2 * world_size**2))
        m, opt, loader = acc.prepare(net, sgd(net), sharded(few, 1))
        for x, y in loader: step(opt, F.mse_loss(m(x), y))
        """,
        "data",
        "Together the ranks see|sharded twice",
    ),
    "a sampler for other data": (
        WRAPPED + "train(m, loader=DataLoader(data, 4, sampler=DistributedSampler(range(16))))",
        "data",
        "the ranks see 16 of the 64 samples",
    ),
    "samplers with different seeds": (
        WRAPPED
        + "train(m, loader=DataLoader(data, 4, sampler=DistributedSampler(data, seed=rank)))",
        "data",
        "overlap, and other samples are left out|of 64 are never seen",
    ),
    "splits that differ": (
        WRAPPED + "torch.manual_seed(rank); part, rest = random_split(data, [48, 16])\n"
        "train(m, loader=sharded(part))",
        "data",
        "rank 1 trains on|that rank 0 holds out",
    ),
    "a stream that every rank repeats": (
        STREAM + WRAPPED + "torch.manual_seed(rank); train(m, loader=DataLoader(Stream(0, 1), 4))",
        "data",
        "Every rank gets the same samples|islice",
    ),
    "a stream that every worker repeats": (
        STREAM
        + WRAPPED
        + "train(m, loader=DataLoader(Stream(rank, world_size), 2, num_workers=2))",
        "data",
        "Each of the 2 workers|get_worker_info",
    ),
    "no set_epoch": (
        WRAPPED + "loader = sharded(num_workers=1, persistent_workers=True)\n"
        "for epoch in range(3):\n"
        "    for x, y in loader: step(opt, F.mse_loss(m(x.to(device)), y.to(device)))",
        "sampler_epoch",
        "the same order again",
    ),
    "the same noise": (
        SEEDED + "for x, y in batches(): step(opt, F.mse_loss(m(x + torch.randn_like(x)), y))",
        "noise",
        "`randn_like` (line|`torch.manual_seed(rank)`",
    ),
    "the same time steps": (
        SEEDED + "for x, y in batches():\n"
        "    t = torch.randint(0, 9, (len(x), 1), device=device); step(opt, m(x * t).mean())",
        "noise",
        "`randint` (line",
    ),
    "the same noise from NumPy": (
        WRAPPED + "import numpy as np; np.random.seed(0)\nfor x, y in batches():\n"
        "    step(opt, F.mse_loss(m(x + x.new_tensor(np.random.randn(9, 4))[: len(x)]), y))",
        "noise",
        "`numpy.random` gives every rank|`np.random.seed(rank)`",
    ),
    "the same mask": (
        SEEDED + "for x, y in batches(): step(opt, m(x * torch.bernoulli(x.sigmoid())).mean())",
        "noise",
        "`bernoulli` (line",
    ),
    "the same augmentation": (
        """
        class Jittered(TensorDataset):
            def __getitem__(self, i): return X[i] + torch.rand(4), Y[i]
        torch.manual_seed(0)
        train(DDP(mlp().to(device)), loader=sharded(Jittered(X, Y), num_workers=1))
        """,
        "noise",
        "get the same augmentation",
    ),
    "one seed for each pair of ranks": (
        WRAPPED + "torch.manual_seed(rank // 2)\n"
        "for x, y in batches(): step(opt, F.mse_loss(m(x + torch.randn_like(x)), y))",
        "noise",
        "the same random numbers",
    ),
    "the same batches from the second epoch on": (
        WRAPPED
        + "for i in range(16): step(opt, m(X[i + 20 * rank * (i < 2) :][:4].to(device)).sum())",
        "same_batches",
        "trained on the same batch in 3 of the 5 steps",
    ),
    "a weighted sampler with one seed": (
        WRAPPED + "weighted = torch.utils.data.WeightedRandomSampler(X[:, 0].abs(), 32)\n"
        "train(m, loader=DataLoader(data, 4, sampler=weighted))",
        "same_batches",
        "Keep the sampler|manual_seed(rank)",
    ),
    "streams that overlap a little": (
        """
        class Part(IterableDataset):
            def __iter__(self):
                share = 64 // world_size
                return (data[i % 64] for i in range(rank * share, (rank + 1) * share + 4))
        train(DDP(mlp().to(device)), loader=DataLoader(Part(), 4))
        """,
        "data",
        "overlap|came on another rank too",
    ),
    "one sample that differs between the ranks": (
        "own = X.repeat(8, 1) + torch.arange(512)[:, None] / 999; own[3] += rank\n"
        "train(DDP(mlp().to(device)), loader=sharded(TensorDataset(own, Y.repeat(8, 1)), 32))",
        "data",
        "not the same on all ranks",
    ),
    "set_epoch in some epochs": (
        WRAPPED + "loader = sharded()\nfor epoch in range(4):\n"
        "    loader.sampler.set_epoch(min(epoch, 1))\n"
        "    for x, y in loader: step(opt, F.mse_loss(m(x.to(device)), y.to(device)))",
        "sampler_epoch",
        "the same order again",
    ),
    "a prepared scheduler": (
        """
        from accelerate import Accelerator
        acc, net = Accelerator(), mlp()
        m, opt, loader = acc.prepare(net, sgd(net), DataLoader(data, 1)); total = len(loader)
        linear = lambda i: max(0, 1 - i / total)
        schedule = acc.prepare(torch.optim.lr_scheduler.LambdaLR(opt, linear))
        for x, y in loader: step(opt, F.mse_loss(m(x), y)); schedule.step()
        """,
        "schedule",
        "was zero from step|once for each rank",
    ),
    "a cosine that climbs again": (
        WRAPPED + "cosine = torch.optim.lr_scheduler.CosineAnnealingLR(opt, 16, 1e-3)\n"
        "for x, y in batches(epochs=2): step(opt, m(x).mean()); cosine.step(); cosine.step()",
        "schedule",
        "reached its lowest at step 9 of 16",
    ),
    "a schedule that ends a little early": (
        WRAPPED + "linear = torch.optim.lr_scheduler.LinearLR(opt, 1, 0, 12)\n"
        "for x, y in batches(epochs=2): step(opt, m(x).mean()); linear.step()",
        "schedule",
        "was zero from step 13 of 16|shorter than the training",
    ),
    "no_sync around the backward pass alone": (
        WRAPPED + "for i, (x, y) in enumerate(batches()):\n"
        "    loss = F.mse_loss(m(x), y)\n"
        "    with m.no_sync() if i == 4 else contextlib.nullcontext(): loss.backward()\n"
        "    if i % 2: opt.step(); opt.zero_grad()",
        "no_sync",
        "loss.backward()|its forward pass was outside",
    ),
    "a stale checkpoint": (
        """
        if rank == 0: torch.save(1, "best.pt")
        dist.barrier()
        if rank == 0: time.sleep(0.3); torch.save(2, "best.pt")
        torch.load("best.pt")
        """,
        "file_race",
        ' read best.pt (line|torch.load("best.pt")) before rank 0 wrote it (line'
        "|got the older file|dist.barrier()",
    ),
    "stale safetensors": (
        """
        from safetensors.torch import load_file, save_file
        if rank == 0: save_file({"x": X}, "x.safetensors")
        dist.barrier()
        if rank == 0: time.sleep(0.3); save_file({"x": Y}, "x.safetensors")
        load_file("x.safetensors")
        """,
        "file_race",
        " read x.safetensors (line|got the older file",
    ),
    "a file in the making": (
        """
        if rank == 0:
            with open("words.txt", "w") as f: f.write("a"); f.flush(); time.sleep(0.5); f.write("b")
        else:
            while not (os.path.exists("words.txt") and os.path.getsize("words.txt")): pass
            open("words.txt").read()
        """,
        "file_race",
        " read words.txt|while rank 0 was writing it",
    ),
}


def in_a_function(source):
    body = textwrap.indent(textwrap.dedent(source), "    ")
    return f"%%ddp\ndef main():\n{body}\nmain()"


@pytest.mark.parametrize("name", MISTAKES)
def test_a_mistake_is_named_though_nothing_is_in_a_variable(nb, name):
    source, check, words = MISTAKES[name]
    nb.run(SET_UP)
    (warning,) = nb.run(in_a_function(source)).warnings
    assert all(each in warning for each in [*words.split("|"), f"(check: {check})"]), warning


@pytest.mark.parametrize("name", {check: name for name, (_, check, _) in MISTAKES.items()}.values())
@pytest.mark.slow_on_gpus
def test_a_check_speaks_once_about_variables_and_can_be_turned_off(nb, name):
    source, check, _ = MISTAKES[name]
    cell = f"%%ddp\n!rm -f words.txt\ndist.barrier()\n{textwrap.dedent(source)}"
    nb.run(SET_UP)
    assert [each.rpartition("check: ")[2] for each in nb.run(cell).warnings] == [f"{check})"]
    nb.run(f"%config DDP.skip_checks = [{check!r}]")
    assert nb.run(cell).warnings == []


def test_a_result_of_a_function_that_forgot_ddp_has_drifted(nb):
    nb.run(SET_UP)
    source = """
        %%ddp
        def fit():
            net = mlp().to(device); step(sgd(net), net(X[rank].to(device)).sum()); return net
        model = fit()
        """
    cell = nb.run(source)
    assert (
        "`model` has drifted apart" in cell.warnings[0]
        and "between ranks, and the kernel" not in cell.text
    )


def test_a_certain_warning_does_not_wait_for_the_end(nb):
    nb.run(SET_UP)
    source = textwrap.dedent(MISTAKES["outside the wrapper"][0])
    source = source.replace("batches()", "batches(epochs=8)")  # a GPU's samples arrive steps later
    cell = nb.start(f"%%ddp\n{source}import time; time.sleep(600)")
    nb.wait(cell, until="`scale` has drifted apart")
    nb.interrupt()
    assert nb.wait(cell).error == "KeyboardInterrupt" and len(cell.warnings) == 1


def test_a_long_epoch_is_judged_by_its_beginning(nb):
    nb.run(SET_UP)
    cell = nb.start(
        "%%ddp\ntorch.manual_seed(rank); many = TensorDataset(X.repeat(9999, 1), Y.repeat(9999, 1))"
        "\ntrain(DDP(mlp().to(device)), loader=DataLoader(many, shuffle=True))"
    )
    nb.wait(cell, until="Every rank goes through all 639936 samples")
    nb.interrupt()
    assert nb.wait(cell).error == "KeyboardInterrupt"


def test_a_race_is_named_beside_its_error(nb):
    cell = nb.fails(
        """
        %%ddp
        import json
        time.sleep((0, 0.3, 9, 9)[rank])
        if not os.path.exists("cache.json"):
            with open("cache.json", "w") as f: f.write("[1,"); f.flush(); time.sleep(9)
        json.load(open("cache.json"))
        """,
        "RankError",
    )
    (warning,) = cell.warnings
    assert "Rank 1 read cache.json (line 6" in warning
    assert "while rank 0 was writing it (line 5" in warning


def test_a_cut_graph_is_named_beside_its_error(nb):
    cell = nb.fails(
        """
        %%ddp
        z = nn.Linear(1, 2).to(device)(torch.ones(1, 1, device=device))
        parts = [torch.empty_like(z) for _ in range(world_size)]
        dist.all_gather(parts, z)
        torch.cat(parts).sum().backward()
        """,
        "RankError",
    )
    assert "`all_gather` (line 4" in cell.warnings[0]


@pytest.mark.gpu_pool
def test_the_audits_neither_wait_for_the_gpu_nor_communicate(nb):
    nb.run(SET_UP)
    source = """
        %%ddp
        m = DDP(mlp().to(device)); opt = sgd(m); x = X[rank::world_size].to(device)
        for _ in range(14): step(opt, m(x).sum())  # DDP itself waits, to time its first ten
        count = dist.group.WORLD._get_backend(device)._get_sequence_number_for_group
        for number in 15, 16, 17:  # the sixteenth is sampled
            torch.cuda.synchronize(); torch.cuda._sleep(10**9); before = count()
            slept = torch.cuda.Event(); slept.record()
            step(opt, m(x).sum())
            print(slept.query(), count() - before)
        """
    assert nb.run(source).lines(0) == ["False 1"] * 3
