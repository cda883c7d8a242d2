"""What checkpoints cost a training of 100 million weights with AdamW, on 2 ranks.

.venv/bin/python benchmarks/checkpoints.py
"""

import collections
import contextlib
import os
import statistics
import sys
import tempfile
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parent.parent / "tests"))
from notebook_driver import Notebook

TURNS = 4
SET_UP = """%%ddp --cpus 2 --no-out
from nb_ddp.features.checkpoint import saver
model = nn.Sequential(*(nn.Linear(2048, 2048) for _ in range(24))).to(device)
net, pauses = DDP(model), []
opt = torch.optim.AdamW(net.parameters(), 1e-6, fused=True)
def one_copy():
    state = [it for w in model.parameters() for it in (w, w.grad, *opt.state[w].values())]
    dist.barrier(); began = time.perf_counter()
    copies = [it.detach().to("cpu", copy=True) for it in state]
    return time.perf_counter() - began
def timed(self, take, offer=saver.Saver.offer):
    began = time.perf_counter(); offer(self, take)
    if (took := time.perf_counter() - began) > 0.02: pauses.append(took)
saver.Saver.offer = timed
"""
TRAIN = """%%ddp --no-out
for step in range({}):
    if step == 1: began = time.perf_counter()
    opt.zero_grad(); net(torch.randn(4, 2048, device=device)).sum().backward(); opt.step()
took = time.perf_counter() - began
"""
SMALL = """%%ddp --no-out --ranks 0
small = nn.Linear(8, 1).to(device); own = torch.optim.SGD(small.parameters(), 0.01)
loader = DataLoader(torch.randn(32000, 8), 32); began = time.perf_counter()
for epoch in range(3):
    for x in loader: own.zero_grad(); small(x.to(device)).sum().backward(); own.step()
took = time.perf_counter() - began
"""


def timed(nb, source, every):
    nb.run(f"%config DDP.checkpoint_every = {every}")
    nb.run(source, deadline=300)
    return nb.value("nb_ddp.peek('took')")


def measure(nb):
    rows = collections.defaultdict(list)
    nb.run(SET_UP), nb.run(TRAIN.format(2))
    for _ in range(TURNS):
        plain = timed(nb, TRAIN.format(30), 0)
        nb.run("%%ddp --no-out\npauses.clear()")
        saving = timed(nb, TRAIN.format(30), plain / 8)
        pauses, copy = nb.on_ranks("pauses, min(one_copy() for _ in range(3))")[0]
        rows["seconds of a pause"] += pauses
        rows["pause / copy"] += [each / copy for each in pauses]
        rows["seconds lost by a save"].append((saving - plain) / len(pauses))
    for turn in range(8 * TURNS):
        took = {every: timed(nb, SMALL, every) for every in ((0, 600), (600, 0))[turn % 2]}
        rows["µs added to a step"].append((took[600] - took[0]) / 3000 * 1e6)
    lost = rows["seconds lost by a save"]
    return rows | {"speed at 600 s": [1 - each / 600 for each in lost]}


def main():
    with tempfile.TemporaryDirectory() as folder:
        os.environ["NB_DDP_RUNS"] = f"{folder}/runs"
        with contextlib.closing(Notebook(Path(folder))) as nb:
            rows = measure(nb)
    for name, values in rows.items():
        low, middle, high = statistics.quantiles(values)
        print(f"{name}: {middle:.4f}, with quartiles of {low:.4f} and {high:.4f}")


if __name__ == "__main__":
    main()
