"""A resumed loop ends with the variables, files and history of an undisturbed one, to the bit."""

import pytest
import twins

pytestmark = pytest.mark.any_pool

WRAP = "net = DDP(model.to(device)); opt = torch.optim.AdamW(net.parameters(), 0.01)\n"
LOOPS = {
    "a warm-up before a cosine, and early stopping that goes back to the best file": """
        from torch.optim import lr_scheduler as rates
        parts = [rates.LinearLR(opt, 0.1, total_iters=2), rates.CosineAnnealingLR(opt, 9)]
        schedule = rates.SequentialLR(opt, parts, [2])
        class Stopper:
            best, waited = 9, 0
            def __call__(self, score):
                self.waited += 1
                if score < self.best:
                    self.best, self.waited = score, 0
                    torch.save(model.state_dict(), f"best{rank}.pt")
                return self.waited == 7
        stopper = Stopper()
        for epoch in range(30):
            for x, y in DataLoader(data, 24): losses.append(step(net, opt, x + rank, y))
            schedule.step()
            if stopper(abs(epoch - 2)): break
        model.load_state_dict(torch.load(f"best{rank}.pt"))
    """,
    "a sweep chooses the model's depth, and a function's result its width": """
        def build(depth, width):
            inner = [nn.Linear(width, width) for _ in range(depth)]
            return DDP(nn.Sequential(nn.Linear(6, width), *inner, nn.Linear(width, 3)).to(device))
        def trial(depth):
            net, seen = build(depth, 4), []
            opt = torch.optim.SGD(net.parameters(), 0.1)
            for _ in range(3): seen.append(step(net, opt, X[:8], Y[:8]))
            return torch.tensor(seen[2]), seen[0] - net(X[:1].to(device)).sum().item()
        scores = {}
        for depth in 0, 1, 2: scores[depth] = trial(depth)[0] - 9 * depth
        gain = trial(0)[1]
        final = build(min(scores, key=scores.get), 3 + int(abs(gain) * 1e4) % 20)
        opt = torch.optim.Adam(final.parameters(), 0.01)
        for at in range(30): losses.append(step(final, opt, X[:8] + rank, Y[:8]))
    """,
    "a function that fits something runs in other processes": """
        import joblib
        from sklearn.preprocessing import StandardScaler
        def means_of(table):
            found = [StandardScaler().fit(table).mean_[0]]
            for column in table.T: found.append(StandardScaler().fit(column[:, None]).mean_[0])
            return found
        means = joblib.Parallel(2)(joblib.delayed(means_of)(it.numpy()) for it in X.chunk(2))
        for at in range(45): losses.append(step(net, opt, X[:8] + rank, Y[:8]))
    """,
    "epochs, with a scheduler, a best model, a log file and a chart": """
        loader, best, lowest = loader_of(data), None, 9
        schedule = torch.optim.lr_scheduler.StepLR(opt, 1, 0.5)
        log = open(f"log{rank}.txt", "w"); print("loss", file=log)
        for epoch in range(4):
            loader.sampler.set_epoch(epoch); total = 0
            for count, (x, y) in enumerate(loader):
                total += (loss := step(net, opt, x, y)); nb_ddp.log(loss=loss)
                print(epoch, count, loss, file=log, flush=True)
            schedule.step(); losses.append(total)
            if total < lowest or not epoch: lowest, best = total, copy.deepcopy(model.state_dict())
        log.close()
    """,
    "main() calls a function of an earlier cell, with workers and tqdm": (
        """
        from tqdm.auto import tqdm
        def one_epoch(net, opt, loader):
            total = 0
            for x, y in tqdm(loader): total += step(net, opt, x, y)
            return total / len(loader)
        """,
        """
        def main(epochs):
            loader, found = loader_of(data, num_workers=2), []
            for epoch in range(epochs):
                loader.sampler.set_epoch(epoch)
                found.append(one_epoch(net, opt, loader))
            return found
        losses = main(4)
        """,
    ),
    "persistent workers that shuffle": """
        loader = DataLoader(data, 8, shuffle=True, num_workers=2, persistent_workers=True)
        for epoch in range(4):
            for x, y in loader: losses.append(step(net, opt, x + rank, y))
        del loader
    """,
    "a while loop takes batches from an iterator that it renews": """
        loader = DataLoader(data, 8, shuffle=True); batches = iter(loader); done = 0
        while done < 45:
            try: x, y = next(batches)
            except StopIteration: batches = iter(loader); x, y = next(batches)
            losses.append(step(net, opt, x * (rank + 1), y)); done += 1
    """,
    "a generator cycles through the loader, and the range begins at a counter": """
        def forever(loader):
            while True: yield from loader
        batches, done = forever(DataLoader(data, 8, shuffle=True)), 0
        for _ in range(done, 45):
            losses.append(step(net, opt, *next(batches))); done += 1
    """,
    "itertools.cycle, in the loop's head and in a variable": """
        others = itertools.cycle(DataLoader(data, 16, shuffle=True))
        for _, (x, y) in zip(range(45), itertools.cycle(DataLoader(data, 8, shuffle=True))):
            losses.append(step(net, opt, x + next(others)[0][:8], y))
        del others
    """,
    "batches from a permutation and from explicit generators": """
        rng, own = np.random.default_rng(rank), torch.Generator().manual_seed(rank)
        for epoch in range(4):
            for rows in torch.randperm(96).split(8):
                noise = rng.normal() * torch.randn(8, 6, generator=own)
                losses.append(step(net, opt, X[rows] + noise, Y[rows]))
    """,
    "a stream with a shuffle buffer": (
        """
        class Stream(IterableDataset):
            def __iter__(self):
                held = []
                for at in range(400):
                    held.append(data[at % 96])
                    if len(held) > 10: yield held.pop(int(torch.randint(10, ())))
        """,
        "for x, y in DataLoader(Stream(), 8): losses.append(step(net, opt, x, y))",
    ),
    "folds, each with a new model": """
        models = []
        for fold in range(3):
            net = DDP(make().to(device)); opt = torch.optim.SGD(net.parameters(), 0.1, momentum=0.9)
            for x, y in DataLoader(data, 6, shuffle=True): last = step(net, opt, x + fold, y)
            models.append(net.module); losses.append(last)
    """,
    "a first phase has ended, and has saved a file that the second reads": """
        def fit(count):
            for at in range(count): loss = step(net, opt, X[at::12], Y[at::12])
            return loss
        first = fit(12)
        if rank == 0: torch.save(model.state_dict(), "first.pt")
        if rank == 0: open("first.txt", "w").write(str(first))
        dist.barrier(); opt = torch.optim.SGD(net.parameters(), 0.05, momentum=0.9)
        for epoch in range(3): losses.append(fit(12))
        kept = torch.load("first.pt", map_location=device)
    """,
    "an early epoch has unfrozen a layer and made another optimizer": """
        model[2].p = 0; model[0].requires_grad_(False)
        opt = torch.optim.SGD(model[3].parameters(), 0.1)
        for epoch in range(6):
            if epoch == 1:
                model.requires_grad_(); opt = torch.optim.Adam(model.parameters())
                schedule = torch.optim.lr_scheduler.LambdaLR(opt, lambda at: 0.9**at)
            for at in range(8): losses.append(step(model, opt, X[at::8], Y[at::8]))
            if epoch: schedule.step()
    """,
    "accumulation, a scaler and a moving average": """
        scaler = torch.amp.GradScaler(device.type, growth_interval=7)
        average = torch.optim.swa_utils.AveragedModel(model)
        for at in range(120):
            x, y = X[at % 8 + rank :: 12].to(device), Y[at % 8 + rank :: 12].to(device)
            scaler.scale(F.cross_entropy(net(x), y)).backward()
            if at % 3 == 2:
                scaler.step(opt); scaler.update(); opt.zero_grad(); average.update_parameters(model)
    """,
    "a class of the user's holds the loop and its counters": (
        """
        from collections import deque
        class Config: rate, seen = 0.1, 0
        class Runner:
            def __init__(self): self.epoch, self.recent = 0, deque(maxlen=5)
            def fit(self, net, opt, epochs):
                for self.epoch in range(self.epoch, epochs):
                    for x, y in DataLoader(data, 8, shuffle=True):
                        self.recent.append(step(net, opt, x, y)); Config.seen += len(x)
        """,
        "(runner := Runner()).fit(net, opt, 4); seen = Config.seen",
    ),
    "an average with its own counter, a warm-up, and a swap of weights for validation": (
        """
        class Average:
            def __init__(self, net):
                self.net, self.updates = copy.deepcopy(net).requires_grad_(False), 0
            def update(self, net):
                self.updates += 1; share = 0.9 * (1 - 0.9**self.updates)
                for own, new in zip(self.net.parameters(), net.parameters()):
                    own.data = share * own.data + (1 - share) * new.data
        """,
        """
        average = Average(model)
        for epoch in range(4):
            for at, (x, y) in enumerate(DataLoader(data, 8, shuffle=True)):
                if (done := 12 * epoch + at) < 30: opt.param_groups[0]["lr"] = done / 3000
                step(net, opt, x, y); average.update(model)
            raw = copy.deepcopy(model.state_dict()); model.load_state_dict(average.net.state_dict())
            with torch.no_grad(): losses.append(model.eval()(X.to(device)).sum().item())
            model.train().load_state_dict(raw)
        """,
    ),
    "a plateau schedule, with early stopping": """
        schedule = torch.optim.lr_scheduler.ReduceLROnPlateau(opt, patience=1)
        waited, lowest = 0, 9
        for epoch in range(20):
            for at in range(6): step(net, opt, X[at::6], Y[at::6])
            schedule.step(metric := max(3 - epoch, 0))
            waited, lowest = 0 if metric < lowest else waited + 1, min(metric, lowest)
            if waited == 5: break
        else: losses.append("never stopped")
    """,
    "an epoch turns augmentation off, and reweights a sampler": (
        """
        class Switchable(Noisy):
            is_noisy = True
            def __getitem__(self, at):
                return super().__getitem__(at) if self.is_noisy else (X[at], Y[at])
        data = Switchable()
        """,
        """
        sampler = torch.utils.data.WeightedRandomSampler(torch.ones(96), 64)
        loader = DataLoader(data, 8, sampler=sampler, num_workers=2)
        schedule = torch.optim.lr_scheduler.OneCycleLR(opt, 0.01, total_steps=48)
        for epoch in range(6):
            if epoch == 1: data.is_noisy = False
            sampler.weights = sampler.weights * torch.rand(96).add(0.5)
            for x, y in loader: losses.append(step(net, opt, x + rank, y)); schedule.step()
        """,
    ),
    "a compiled model takes micro-batches in an inner loop": """
        def get_batch():
            rows = torch.randint(96, (8,))
            return X[rows].to(device), Y[rows].to(device)
        fast, done, (x, y) = torch.compile(net, backend="aot_eager"), 0, get_batch()
        while True:
            for micro in range(3):
                net.require_backward_grad_sync = micro == 2
                loss = F.cross_entropy(fast(x), y) / 3; x, y = get_batch(); loss.backward()
            opt.step(); opt.zero_grad(); done += 1
            if done == 45: break
    """,
    "accelerate's seedable sampler, with workers": """
        import accelerate
        setting = accelerate.DataLoaderConfiguration(use_seedable_sampler=True)
        del net; accelerator = accelerate.Accelerator(dataloader_config=setting)
        loader = DataLoader(data, 4, shuffle=True, num_workers=2)
        net, opt, loader = accelerator.prepare(model, opt, loader)
        for epoch in range(4):
            for x, y in loader:
                with accelerator.accumulate(net):
                    accelerator.backward(F.cross_entropy(net(x), y)); opt.step(); opt.zero_grad()
    """,
    "accelerate prepares the model and the loader": """
        from accelerate import Accelerator
        del net; accelerator = Accelerator()
        net, opt, loader = accelerator.prepare(model, opt, DataLoader(data, 4, shuffle=True))
        for epoch in range(8):
            for x, y in loader:
                accelerator.backward(loss := F.cross_entropy(net(x), y))
                opt.step(); opt.zero_grad(); losses.append(loss.item())
    """,
}
ONE_DEVICE = """
opt = torch.optim.AdamW(model.to(device).parameters(), 0.01)
for epoch in range(4):
    for x, y in DataLoader(data, 8, shuffle=True, num_workers={}):
        out = model(x.to(device)); opt.zero_grad()
        (loss := F.cross_entropy(out, y.to(device))).backward(); opt.step()
        losses.append(loss.item()); nb_ddp.log(loss=loss)
"""
FSDP = """
from torch.distributed.fsdp import fully_shard
fully_shard(model.to(device)[0]); fully_shard(model)
opt = torch.optim.AdamW(model.parameters(), 0.01); loader = loader_of(data)
for epoch in range(8):
    loader.sampler.set_epoch(epoch)
    for x, y in loader: losses.append(step(model, opt, x, y))
    with torch.no_grad(): losses.append(model(X.to(device)).sum().item())
"""


def source_of(name):
    before, source = LOOPS[name] if type(LOOPS[name]) is tuple else ("", LOOPS[name])
    return WRAP + twins.textwrap.dedent(source).strip(), before


@pytest.mark.parametrize("name", LOOPS)
@pytest.mark.slow(*(it for it in LOOPS if not it.startswith("main")))
@pytest.mark.slow_on_gpus
def test_it_goes_on_exactly(kernel, ranks, name):
    twins.assert_resumes_exactly(kernel, f"--{ranks.kind}s 2", *source_of(name))
    assert kernel.value("len(twins.checkpoints())") == 0


@pytest.mark.parametrize("count", [1, 3])
@pytest.mark.slow
def test_also_on_one_rank_and_on_three(kernel, ranks, count):
    wide = "model = nn.Sequential(nn.Linear(6, 700), nn.Linear(700, 700), nn.Linear(700, 3))"
    source, _ = source_of("a while loop takes batches from an iterator that it renews")
    twins.assert_resumes_exactly(kernel, f"--{ranks.kind}s {count}", source, wide)


@pytest.mark.slow
@pytest.mark.needs_gloo_of_torch_2_8
def test_also_under_fsdp2(kernel, ranks):
    twins.assert_resumes_exactly(kernel, f"--{ranks.kind}s 2", FSDP)


@pytest.mark.parametrize("use_orig_params", [False, True])
@pytest.mark.slow
@pytest.mark.gpu_pool
def test_also_under_the_first_fsdp(kernel, use_orig_params):
    source = f"""
        from torch.distributed.fsdp import FullyShardedDataParallel as FSDP, wrap
        policy = wrap.ModuleWrapPolicy([nn.Linear])
        options = dict(device_id=device, use_orig_params={use_orig_params})
        net = FSDP(model, auto_wrap_policy=policy, **options)
        opt = torch.optim.AdamW(net.parameters(), 0.01)
        for epoch in range(4):
            loader = loader_of(data); loader.sampler.set_epoch(epoch)
            for x, y in loader: losses.append(step(net, opt, x, y))
        del opt, net
    """
    twins.assert_resumes_exactly(kernel, "--gpus 2", source, "")


@pytest.mark.parametrize(("flags", "workers"), [("", 0), ("", 2), ("--shard", 0)])
@pytest.mark.slow
@pytest.mark.feature("auto")
def test_also_under_auto(kernel, ranks, flags, workers):
    flags = f"--auto {flags} --{ranks.kind}s 2"
    twins.assert_resumes_exactly(kernel, flags, ONE_DEVICE.format(workers))


@pytest.mark.parametrize(
    ("flags", "first", "then"), [("", 2, 3), ("--shard", 3, 2), ("--shard", 2, 1)]
)
@pytest.mark.slow
@pytest.mark.feature("auto")
def test_under_auto_it_goes_on_with_another_number_of_ranks(kernel, ranks, flags, first, then):
    nb, flags = kernel, f"--auto {flags} --{ranks.kind}s {first}"
    before = "model[2].p, data = 0, TensorDataset(X.double(), Y); model.double()"
    twins.undisturbed(nb, flags, source := ONE_DEVICE.format(0), before)
    nb.run("_expected = copy.deepcopy(model.state_dict()), list(losses)")
    twins.begin(nb, before, twins.killed(nb, flags, source, before), seed=1)
    cell = nb.run(f"%ddp resume --{ranks.kind}s {then}")
    assert ("sharded" in cell.text) == ("--shard" in flags and then > 1), cell.text
    found = "(model.state_dict(), losses)"
    nb.run(f"torch.testing.assert_close({found}, _expected, check_device=False, atol=1e-6, rtol=0)")
