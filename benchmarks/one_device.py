"""`--auto` against the same job written with DDP, and `nb_ddp.map` against a plain loop.

.venv/bin/python benchmarks/one_device.py
"""

import statistics
import time

from stopwatch import PATIENCE, kernel

TURNS = 9
SETUP = """
from torch.utils.data import TensorDataset
def job(model, shape, steps, is_by_hand):
    data = TensorDataset(torch.randn(steps * shape[0], *shape[1:]))
    sampler = DistributedSampler(data) if is_by_hand else None
    loader = DataLoader(data, shape[0] // (1 + is_by_hand), not is_by_hand, sampler)
    net, opt = DDP(model) if is_by_hand else model, torch.optim.SGD(model.parameters(), 1e-3)
    began = time.perf_counter()
    for epoch in range(2):
        if sampler: sampler.set_epoch(epoch)
        for (x,) in loader:
            opt.zero_grad(); net(x).square().mean().backward(); opt.step()
    return time.perf_counter() - began
def mlp(): return nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 10)), (64, 64), 250
def transformer():
    layer = nn.TransformerEncoderLayer(64, 4, 128, batch_first=True)
    return nn.TransformerEncoder(layer, 2), (16, 32, 64), 250
def trivial(n): return n + 1
def heavy(n): return sum(range(20_000_000))
"""


def seconds(nb, source):
    began = time.perf_counter()
    nb.run(source, PATIENCE)
    return time.perf_counter() - began


def report(name, values):
    print(f"{name}: {statistics.median(values):.3f}, {min(values):.3f} to {max(values):.3f}")


def main():
    with kernel() as nb:
        nb.run(SETUP)
        nb.run("%%ddp --cpus 2\njob(*mlp(), True);")
        for model in ("mlp", "transformer"):
            ratios = []
            for _ in range(TURNS):
                by_hand = nb.run(f"%%ddp\njob(*{model}(), True)", PATIENCE).result
                auto = nb.run(f"%%ddp --auto\njob(*{model}(), False)", PATIENCE).result
                ratios.append(float(by_hand) / float(auto))
            report(f"--auto's speed over DDP's, {model}", ratios)

        def both(function, count):
            loop = seconds(nb, f"[{function}(n) for n in range({count})];")
            return loop, seconds(nb, f"nb_ddp.map({function}, range({count}));")

        pairs = [both("trivial", 100_000) for _ in range(5)]
        report("100,000 trivial items, seconds more", [ours - loop for loop, ours in pairs])
        pairs = [both("heavy", 12) for _ in range(5)]
        report("12 heavy items, share of ideal", [loop / 2 / ours for loop, ours in pairs])


if __name__ == "__main__":
    main()
