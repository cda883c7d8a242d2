"""Correct programs of many kinds. No audit may say a word about any of them."""

import textwrap

import pytest
from audited import SET_UP

pytestmark = pytest.mark.slow_on_gpus

PROGRAMS = {
    "plain, with validation": """
        part, rest = random_split(data, [48, 16]); m = DDP(mlp().to(device)); opt = sgd(m)
        loader, checker = sharded(part), sharded(rest)
        for epoch in range(3):
            loader.sampler.set_epoch(epoch)
            for x, y in loader: step(opt, F.mse_loss(m(x.to(device)), y.to(device)))
            for x, y in checker:
                with torch.no_grad(): m(x.to(device))
            for x, y in DataLoader(rest, 16): m.module(x.to(device))
        """,
    "dropout and batch norm": """
        net = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Dropout(), nn.Linear(8, 1))
        train(DDP(net.to(device)), epochs=2)
        """,
    "a size that does not divide": """
        m = DDP(mlp().to(device)); odd = Subset(data, range(61))
        train(m, loader=sharded(odd, 7)); train(m, loader=sharded(odd, 7, drop_last=True))
        sampler = DistributedSampler(odd, drop_last=True)
        train(m, loader=DataLoader(odd, 8, sampler=sampler, drop_last=True))
        """,
    "weights whose memory is freed": """
        m, offloaded = DDP(mlp().to(device)), nn.Parameter(torch.ones(1000, device=device))
        offloaded.untyped_storage().resize_(0)
        train(m, sgd(m, offloaded))
        del offloaded
        """,
    "GAN": """
        g, d = DDP(mlp(2, 4).to(device)), DDP(mlp().to(device))
        opt_g, opt_d = sgd(g), sgd(d); torch.manual_seed(rank)
        for x, _ in batches(epochs=3):
            fake = g(torch.randn(len(x), 2, device=device))
            step(opt_d, F.softplus(d(torch.cat([fake.detach(), -x]))).mean())
            step(opt_g, F.softplus(-d(fake)).mean())
        """,
    "a critic that steps five times as often": """
        g, d = DDP(mlp(4, 4).to(device)), DDP(mlp().to(device)); opt_g, opt_d = sgd(g), sgd(d)
        for i, (x, _) in enumerate(batches(epochs=4)):
            step(opt_d, d(g(x)).mean())
            if i > 20 and i % 5 == 0: step(opt_g, -d(g(x)).mean())
        """,
    "EMA": """
        net = mlp().to(device); m = DDP(net); opt = sgd(m)
        ema = torch.optim.swa_utils.AveragedModel(net)
        for x, y in batches(epochs=2): step(opt, F.mse_loss(m(x), y)); ema.update_parameters(net)
        """,
    "a teacher that is not frozen": """
        teacher, m = mlp().to(device), DDP(mlp().to(device)); opt = sgd(m)
        for x, _ in batches(epochs=3): step(opt, (m(x) - teacher(x)).square().mean())
        """,
    "accumulation": """
        m = DDP(mlp().to(device)); opt = sgd(m)
        for i, (x, y) in enumerate(batches(epochs=3), 1):
            with m.no_sync() if i % 4 else contextlib.nullcontext(): F.mse_loss(m(x), y).backward()
            if i % 4 == 0: opt.step(); opt.zero_grad()
        """,
    "AMP with skipped steps": """
        m = DDP(mlp().to(device)); opt = sgd(m)
        scaler = torch.amp.GradScaler(device.type, init_scale=2.0**127)
        for x, y in batches(epochs=3):
            opt.zero_grad(); scaler.scale(F.mse_loss(m(x), y * 9)).backward()
            scaler.step(opt); scaler.update()
        assert scaler.get_scale() < 2.0**126
        """,
    "clipping and a schedule by the mean loss": """
        m = DDP(mlp().to(device)); opt = torch.optim.AdamW(m.parameters())
        plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(opt, patience=0)
        for x, y in batches(epochs=2):
            opt.zero_grad(); (loss := F.mse_loss(m(x), y)).backward()
            nn.utils.clip_grad_norm_(m.parameters(), 0.1); opt.step()
            dist.all_reduce(mean := loss.detach()); plateau.step(mean.item())
        """,
    "frozen layers": """
        net = mlp().to(device); train(DDP(net)); net[0].requires_grad_(False)
        train(DDP(net), sgd(net[2]), epochs=3)
        """,
    "unfrozen, and wrapped again": """
        net = mlp().to(device); net[0].requires_grad_(False); m = DDP(net); opt = sgd(net[2])
        train(m, opt); net.requires_grad_(True); del m
        opt.add_param_group({"params": net[0].parameters()}); train(DDP(net), opt)
        """,
    "LoRA": """
        class Adapted(nn.Module):
            def __init__(self):
                super().__init__()
                self.base = nn.Linear(4, 1).requires_grad_(False)
                self.a, self.b = nn.Parameter(torch.randn(4, 2)), nn.Parameter(torch.zeros(2, 1))
            def forward(self, x): return self.base(x) + x @ self.a @ self.b
        net = Adapted().to(device); train(DDP(net), sgd(net.a, net.b), epochs=3)
        """,
    "unused parameters": """
        class Heads(nn.ModuleList):
            def forward(self, x): return self[rank % 2](x)
        net = Heads([mlp(), mlp(), mlp()]).to(device)
        train(DDP(net, find_unused_parameters=True), epochs=3)
        """,
    "K-fold": """
        for fold in range(4):
            m = DDP(mlp().to(device))
            train(m, loader=sharded(Subset(data, [i for i in range(64) if i % 4 != fold])))
            with torch.no_grad(): list(batches(DataLoader(Subset(data, range(fold, 64, 4)), 4)))
        """,
    "a fold for each rank": """
        net = mlp().to(device); mine = Subset(data, [i for i in range(64) if i % 4 != rank])
        train(net, loader=DataLoader(mine, 4, shuffle=True), epochs=2)
        """,
    "folds dealt out to the ranks": """
        scores = {}
        for fold in range(rank, 4, world_size):
            net, keep = mlp().to(device), torch.arange(64) % 4 != fold; opt = sgd(net)
            for _ in range(5): step(opt, F.mse_loss(net(X[keep].to(device)), Y[keep].to(device)))
            scores[fold] = net(X[~keep].to(device)).mean().item()
        """,
    "a learning rate for each rank": """
        net = mlp().to(device); train(net, sgd(net, lr=0.01 * (rank + 1)), DataLoader(data, 4))
        """,
    "an ensemble": """
        torch.manual_seed(rank); net = mlp().to(device)
        train(net, loader=DataLoader(data, 4, shuffle=True))
        """,
    "join": """
        m = DDP(mlp().to(device)); opt = sgd(m, momentum=0.5)
        mine = Subset(data, range(rank, 64 if rank else 32, world_size))
        for epoch in range(2):
            with m.join(): train(m, opt, DataLoader(mine, 4))
        """,
    "ZeRO": """
        from torch.distributed.optim import ZeroRedundancyOptimizer
        m = DDP(mlp().to(device))
        train(m, ZeroRedundancyOptimizer(m.parameters(), torch.optim.Adam, lr=0.01), epochs=3)
        """,
    "FSDP2": """
        from torch.distributed.fsdp import fully_shard
        net, mesh = mlp(4, 2).to(device), dist.init_device_mesh(device.type, (world_size,))
        fully_shard(net[0], mesh=mesh); fully_shard(net, mesh=mesh); opt = sgd(net)
        for x, y in batches(epochs=3): step(opt, (net(x) - y).square().mean())
        """,
    "tensor parallel": """
        from torch.distributed.tensor import parallel as tp
        net = nn.Sequential(*mlp(4, 4), nn.Linear(4, 1)).to(device)
        plan = {"0": tp.ColwiseParallel(), "2": tp.RowwiseParallel()}
        tp.parallelize_module(net, dist.init_device_mesh(device.type, (world_size,)), plan)
        opt = sgd(net, foreach=False)
        for x, y in batches(DataLoader(data, 8)):
            step(opt, F.mse_loss(net(x + torch.randn_like(x)), y))
        """,
    "a pipeline by hand": """
        stage = nn.Linear(4, 4).to(device); opt = sgd(stage)
        for x, y in batches(DataLoader(data, 8)):
            opt.zero_grad(); other = torch.empty_like(x)
            if rank: dist.recv(x, rank - 1)
            out = stage(x.requires_grad_())
            if rank == world_size - 1: out.square().mean().backward()
            else: dist.send(out.detach(), rank + 1); dist.recv(other, rank + 1); out.backward(other)
            if rank: dist.send(x.grad, rank - 1)
            opt.step()
        """,
    "torch's pipeline": """
        from torch.distributed.pipelining import PipelineStage, ScheduleGPipe
        part = nn.Linear(4, 4).to(device); opt = sgd(part)
        stage = PipelineStage(part, rank, world_size, device)
        schedule = ScheduleGPipe(stage, 4, loss_fn=F.mse_loss)
        for x, _ in batches(DataLoader(data, 16)):
            opt.zero_grad()
            schedule.step(*[x][rank:], target=x if stage.is_last else None); opt.step()
        """,
    "experts that DDP ignores": """
        net = mlp().to(device)
        DDP._set_params_and_buffers_to_ignore_for_model(net, ["0.weight", "0.bias"])
        train(DDP(net), epochs=2)
        """,
    "experts behind all_to_all": """
        from torch.distributed.nn.functional import all_to_all_single
        gate, expert = DDP(mlp(4, 4).to(device)), nn.Linear(4, 1).to(device)
        opt = sgd(gate, expert)
        for x, y in batches(sharded(batch_size=4), epochs=2):
            z = gate(x)
            step(opt, expert(all_to_all_single(torch.empty_like(z), z)).square().mean())
        """,
    "local SGD": """
        net = mlp().to(device); opt = sgd(net)
        for i, (x, y) in enumerate(batches(epochs=3), 1):
            step(opt, F.mse_loss(net(x), y))
            for p in net.parameters() if i % 5 == 0 else (): dist.all_reduce(p.data); p.data /= 2
        """,
    "torch's local SGD": """
        from torch.distributed.algorithms.ddp_comm_hooks import post_localSGD_hook as local
        from torch.distributed.algorithms.model_averaging.averagers import PeriodicModelAverager
        from torch.distributed.optim import PostLocalSGDOptimizer
        m = DDP(mlp().to(device)); alone, _ = dist.new_subgroups(1)
        m.register_comm_hook(local.PostLocalSGDState(None, alone, 2), local.post_localSGD_hook)
        train(m, PostLocalSGDOptimizer(sgd(m), PeriodicModelAverager(5, 3)), epochs=2)
        """,
    "gradients averaged by hand": """
        net = mlp().to(device); opt = sgd(net)
        for x, y in batches(epochs=2):
            opt.zero_grad(); F.mse_loss(net(x), y).backward()
            for p in net.parameters(): dist.all_reduce(p.grad)
            opt.step()
        """,
    "a layer updated by hand": """
        net = mlp().to(device); m = DDP(net); opt = sgd(net[0])
        for x, y in batches(epochs=3):
            net.zero_grad(); F.mse_loss(m(x), y).backward(); opt.step()
            for p in net[2].parameters(): p.data -= 0.01 * p.grad
        """,
    "weighted sampling": """
        from torch.utils.data import WeightedRandomSampler
        torch.manual_seed(rank); sampler = WeightedRandomSampler(Y.abs().flatten(), 32)
        train(DDP(mlp().to(device)), loader=DataLoader(data, 4, sampler=sampler), epochs=2)
        """,
    "each rank's own file of data": """
        mine = TensorDataset(X[rank::world_size].clone(), Y[rank::world_size].clone())
        train(DDP(mlp().to(device)), loader=DataLoader(mine, 4, shuffle=True), epochs=2)
        """,
    "a stream split by rank and worker": """
        class Stream(IterableDataset):
            def __iter__(self):
                worker = torch.utils.data.get_worker_info()
                return (data[i] for i in range(2 * rank + worker.id, 64, 2 * world_size))
        train(DDP(mlp().to(device)), loader=DataLoader(Stream(), 4, num_workers=2), epochs=2)
        """,
    "a stream of few values": """
        class Bits(IterableDataset):
            def __iter__(self):
                return ((x := torch.randint(2, (4,)).float(), x[:1]) for _ in range(64))
        torch.manual_seed(rank); train(DDP(mlp().to(device)), loader=DataLoader(Bits(), 4))
        """,
    "diffusion, with each rank's seed": """
        m = DDP(mlp(4, 4).to(device)); opt = sgd(m); torch.manual_seed(rank)
        for x, _ in batches():
            noise, t = torch.randn_like(x), torch.rand(len(x), 1, device=device)
            step(opt, F.mse_loss(m(x + t * noise), noise))
        """,
    "noise from a generator, and a shared coin": """
        m = DDP(mlp().to(device)); opt = sgd(m); own = torch.Generator().manual_seed(rank)
        for x, y in batches():
            x = x + torch.randn(x.shape, generator=own).to(device) * (torch.rand(1).item() < 0.5)
            step(opt, F.mse_loss(m(x), y))
        """,
    "mixup with a shared ratio": """
        import numpy as np
        m = DDP(mlp().to(device)); opt = sgd(m)
        for x, y in batches():
            mix = np.random.beta(0.4, 0.4)
            step(opt, F.mse_loss(m(x.lerp(x.flip(0), mix)), y.lerp(y.flip(0), mix)))
        """,
    "a library's cache": """
        import datasets
        if rank == 0: json.dump([{"a": 1}] * 4, open("rows.json", "w"))
        dist.barrier()
        rows = datasets.load_dataset("json", data_files="rows.json", cache_dir="cache")["train"]
        rows.map(lambda row: {"b": 1});
        """,
    "augmentation that a sample seeds": """
        class Fixed(TensorDataset):
            def __getitem__(self, i): random.seed(i); return X[i] + random.random(), Y[i]
        train(DDP(mlp().to(device)), loader=sharded(Fixed(X, Y)))
        """,
    "a contrastive loss": """
        m = DDP(mlp(4, 3).to(device)); opt = sgd(m)
        for x, _ in batches(epochs=2):
            z = m(x); parts = [torch.empty_like(z) for _ in range(world_size)]
            dist.all_gather(parts, z); parts[rank] = z; every = torch.cat(parts)
            step(opt, F.cross_entropy(every @ every.T, torch.arange(len(every), device=device)))
        """,
    "adversarial examples": """
        m = DDP(mlp().to(device)); opt = sgd(m)
        for x, y in batches():
            delta = torch.zeros_like(x, requires_grad=True); inner = sgd(delta)
            for _ in range(3): step(inner, -F.mse_loss(m.module(x + delta), y))
            step(opt, F.mse_loss(m(x + delta.detach()), y))
        """,
    "L-BFGS": """
        m = DDP(mlp().to(device)); opt = torch.optim.LBFGS(m.parameters(), 0.1, max_iter=3)
        for x, y in batches(sharded(batch_size=16)):
            def closure():
                opt.zero_grad(); (loss := F.mse_loss(m(x), y)).backward()
                dist.all_reduce(total := loss.detach()); return total
            opt.step(closure)
        """,
    "sparse embeddings": """
        m = DDP(nn.Embedding(64, 1, sparse=True)); opt = torch.optim.SparseAdam(m.parameters())
        for i in DataLoader(range(64), 4, sampler=DistributedSampler(range(64))):
            step(opt, m(i).square().mean())
        """,
    "checkpoints": """
        m = DDP(mlp().to(device))
        for epoch in range(3):
            if epoch: m.load_state_dict(torch.load("last.pt", map_location=device))
            train(m)
            if rank == 0: torch.save(m.state_dict(), "last.pt")
            dist.barrier()
        """,
    "files that are handed over": """
        import fcntl
        with open("lock", "a") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            count = int(open("count").read()) if os.path.exists("count") else 0
            with open("count", "w") as file: file.write(str(count + 1))
        if rank == 0:
            with open("draft", "w") as file: file.write("x")
            os.replace("draft", "final")
        while not os.path.exists("final"): time.sleep(0.01)
        assert open("final").read() == "x"
        """,
}


# NCCL has no sparse all-reduce.
NAMES = [pytest.param(it, marks=[pytest.mark.any_pool] * ("sparse" not in it)) for it in PROGRAMS]


@pytest.mark.parametrize("name", NAMES)
def test_no_warning(nb, name):
    nb.run(SET_UP)
    cell = nb.run(f"%%ddp\n{textwrap.dedent(PROGRAMS[name])}")
    assert cell.warnings == [] and "audit" not in cell.text
