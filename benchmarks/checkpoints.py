"""What checkpoints cost a training of 100 million weights with AdamW, on 2 ranks.

.venv/bin/python benchmarks/checkpoints.py
"""

import contextlib
import os
import statistics
import sys
import tempfile
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parent.parent / "tests"))
from notebook_driver import Notebook

TURNS = 7
SET_UP = """%%ddp --cpus 2 --no-out
from nb_ddp.features.checkpoint import saver
model = nn.Sequential(*(nn.Linear(2048, 2048) for _ in range(24))).to(device)
net, pauses = DDP(model), []
opt = torch.optim.AdamW(net.parameters(), 1e-6, fused=True)
def one_copy():
    weights = [*model.parameters()]
    state = [it for each in opt.state.values() for it in each.values()]
    dist.barrier(); began = time.perf_counter()
    copies = [it.detach().to("cpu", copy=True) for it in (*weights, *(it.grad for it in weights), *state)]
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
loader = DataLoader(torch.randn(3200, 8), 32); began = time.perf_counter()
for epoch in range(20):
    for x in loader: own.zero_grad(); small(x.to(device)).sum().backward(); own.step()
took = time.perf_counter() - began
"""


def timed(nb, source, every):
    nb.run(f"%config DDP.checkpoint_every = {every}")
    nb.run(source, deadline=300)
    return nb.value("nb_ddp.peek('took')")


def measure(nb):
    rows = {name: [] for name in ("pause / copy", "seconds lost by a save", "speed between saves")}
    nb.run(SET_UP), nb.run(TRAIN.format(2))
    for _ in range(TURNS):
        plain = timed(nb, TRAIN.format(20), 0)
        nb.run("%%ddp --no-out\npauses.clear()")
        saving = timed(nb, TRAIN.format(20), plain / 2)
        pauses, copy = nb.on_ranks("pauses, one_copy()")[0]
        rows["pause / copy"].append(statistics.mean(pauses) / copy)
        rows["seconds lost by a save"].append((saving - plain) / len(pauses))
    for _ in range(6 * TURNS):
        rows["speed between saves"].append(timed(nb, SMALL, 0) / timed(nb, SMALL, 600))
    lost = rows["seconds lost by a save"]
    return rows | {"speed at 600 s": [1 - each / 600 for each in lost]}


def main():
    with tempfile.TemporaryDirectory() as folder:
        os.environ["NB_DDP_RUNS"] = f"{folder}/runs"
        with contextlib.closing(Notebook(Path(folder))) as nb:
            rows = measure(nb)
    for name, values in rows.items():
        print(f"{name}: {statistics.median(values):.4f}, {min(values):.4f} to {max(values):.4f}")


if __name__ == "__main__":
    main()
