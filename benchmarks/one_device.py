"""`--auto` against the same job written with DDP, and `nb_ddp.map` against a plain loop.

.venv/bin/python benchmarks/one_device.py [auto] [mapping]
"""

import functools
import statistics
import sys
import time

from stopwatch import PATIENCE, kernel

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


def report(name, ratios):
    error = statistics.stdev(ratios) / len(ratios) ** 0.5
    print(
        f"{name}: {statistics.geometric_mean(ratios):.3f}, standard error {error:.3f}", flush=True
    )


def in_turns(turns, theirs, ours):
    """Their seconds over ours. Each goes first as often as last, since the machine drifts."""
    ratios = []
    for _ in range(turns):
        first, own, last = theirs(), ours() + ours(), theirs()
        ratios.append((first + last) / own)
    return ratios


def auto(nb):
    for model, turns in ("mlp", 16), ("transformer", 5):

        def train(flag, model=model):
            return float(nb.run(f"%%ddp {flag}\njob(*{model}(), {not flag})", PATIENCE).result)

        train(""), train("--auto")
        ratios = in_turns(turns, lambda: train(""), lambda: train("--auto"))
        report(f"--auto's speed over DDP's, {model}", ratios)


def mapping(nb):
    more = [
        seconds(nb, "nb_ddp.map(trivial, range(100_000));")
        - seconds(nb, "[trivial(n) for n in range(100_000)];")
        for _ in range(5)
    ]
    print(f"100,000 trivial items, seconds more: {statistics.median(more):.2f}")
    for name, ideal in {
        "half a plain loop": "[heavy(n) for n in range(6)];",
        "two processes with half each": "%%ddp\n[heavy(n) for n in range(6)];",
    }.items():
        ours = functools.partial(seconds, nb, "nb_ddp.map(heavy, range(12));")
        report(
            f"12 heavy items, against {name}",
            in_turns(5, functools.partial(seconds, nb, ideal), ours),
        )


def main():
    with kernel() as nb:
        nb.run(SETUP)
        nb.run("%%ddp --cpus 2\npass")
        for name in sys.argv[1:] or ("auto", "mapping"):
            globals()[name](nb)


if __name__ == "__main__":
    main()
