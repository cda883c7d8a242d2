"""`--auto` against one core and against hand-written DDP and FSDP, and `nb_ddp.map` against a loop.

.venv/bin/python benchmarks/one_device.py [one_core] [ddp] [fsdp] [mapping]
"""

import functools
import statistics
import sys
import time

from stopwatch import PATIENCE, kernel

SETUP = """
import numpy as np, torch.nn.functional as F
from torch.distributed.nn.functional import all_reduce
from torch.utils.data import TensorDataset
torch.set_num_threads(1)

class SyncBatchNorm(nn.BatchNorm2d):
    "torch's own runs only on GPUs."
    def forward(self, x):
        moments = torch.stack([x.mean((0, 2, 3)), x.square().mean((0, 2, 3))])
        mean, square = all_reduce(moments) / dist.get_world_size()
        variance = square - mean.square()
        self.running_mean.lerp_(mean.detach(), 0.1); self.running_var.lerp_(variance.detach(), 0.1)
        scale = self.weight * (variance + self.eps).rsqrt()
        return torch.addcmul((self.bias - mean * scale)[:, None, None], x, scale[:, None, None])

class Language(nn.Module):
    def __init__(self, words):
        super().__init__()
        layer = nn.TransformerEncoderLayer(128, 4, 512, batch_first=True)
        self.embed, self.body = nn.Embedding(words, 128), nn.TransformerEncoder(layer, 2)
        self.head = nn.Linear(128, words)
    def forward(self, ids):
        mask = nn.Transformer.generate_square_subsequent_mask(ids.shape[1])
        return self.head(self.body(self.embed(ids), mask, is_causal=True))

class Recordings(Dataset):
    def __len__(self): return 1280
    def __getitem__(self, index):
        spectrum = np.abs(np.fft.rfft(np.random.randn(64, 2048)))
        return torch.from_numpy(spectrum[:, :1024].reshape(64, -1).mean(1)).float(), index % 10

def small(): return nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 10))
def mlp(_): return small(), TensorDataset(torch.randn(32000, 64), torch.randint(10, (32000,))), 64
def loading(_): return small(), Recordings(), 64
def cnn(norm):
    block = lambda a, b: [nn.Conv2d(a, b, 3, padding=1), norm(b), nn.ReLU(), nn.MaxPool2d(2)]
    layers = [*block(3, 32), *block(32, 64), *block(64, 128), nn.Flatten(), nn.Linear(2048, 10)]
    data = TensorDataset(torch.randn(2560, 3, 32, 32), torch.randint(10, (2560,)))
    return nn.Sequential(*layers), data, 128
def language(_):
    ids = torch.randint(32000, (320, 65))
    return Language(32000), TensorDataset(ids[:, :-1], ids[:, 1:]), 16

def job(make, is_by_hand=False, validates=False, norm=nn.BatchNorm2d):
    model, data, size = make(norm)
    held_out = torch.utils.data.Subset(data, range(len(data) // 4))
    began = time.perf_counter()
    sampler = DistributedSampler(data) if is_by_hand else None
    loader = DataLoader(data, size // (1 + is_by_hand), not is_by_hand, sampler)
    net, opt = DDP(model) if is_by_hand else model, torch.optim.SGD(model.parameters(), 1e-3)
    for epoch in range(2):
        if sampler: sampler.set_epoch(epoch)
        model.train()
        running = right = 0
        for x, y in loader:
            out = net(x)
            loss = F.cross_entropy(out.view(-1, out.shape[-1]), y.view(-1))
            opt.zero_grad(); loss.backward(); opt.step()
            running += loss.item() * len(x)
        model.eval()
        with torch.no_grad():
            for x, y in DataLoader(held_out, size) if validates else ():
                out = model(x)
                running += F.cross_entropy(out.view(-1, out.shape[-1]), y.view(-1)).item()
                right += (out.argmax(-1) == y).sum().item()
    return time.perf_counter() - began
def sharded_job(is_by_hand=False):
    from torch.distributed.fsdp import fully_shard
    layer = nn.TransformerEncoderLayer(384, 6, 1536, 0, batch_first=True)
    body = nn.TransformerEncoder(layer, 6)
    model = nn.Sequential(nn.Embedding(2000, 384), body, nn.Linear(384, 2000))
    for each in (*model[1].layers, model) if is_by_hand else (): fully_shard(each)
    opt = torch.optim.AdamW(model.parameters())
    for step, ids in enumerate(torch.randint(2000, (8, 8, 65))):
        if step == 2: began = time.perf_counter()
        ids = ids[rank::2] if is_by_hand else ids
        loss = F.cross_entropy(model(ids[:, :-1]).flatten(0, 1), ids[:, 1:].flatten())
        opt.zero_grad(); loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1); opt.step()
    return time.perf_counter() - began
def private_peak(work):
    import threading
    read = lambda: int(open("/proc/self/status").read().partition("RssAnon:")[2].split()[0]) << 10
    seen, done = [read()], threading.Event()
    def watch():
        while not done.wait(0.002): seen.append(read())
    (watcher := threading.Thread(target=watch)).start(); made = work(); done.set(); watcher.join()
    return (max(seen) - seen[0]) / sum(it.nbytes for it in made.parameters())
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


def compare(nb, name, theirs, ours, turns):
    """Each cell returns its own seconds, so that moving variables does not count."""
    theirs, ours = (lambda it=it: float(nb.run(it, PATIENCE).result) for it in (theirs, ours))
    theirs(), ours()
    report(name, in_turns(turns, theirs, ours))


def one_core(nb):
    for model in "cnn", "language", "loading":
        cell = f"job({model}, validates=True)"
        compare(nb, f"--auto's speed over one core's, {model}", cell, f"%%ddp --auto\n{cell}", 3)


def ddp(nb):
    jobs = [
        ("cnn", "SyncBatchNorm"),
        *((it, "nn.BatchNorm2d") for it in ("cnn", "language", "mlp")),
    ]
    for model, norm in jobs:
        name = f"--auto's speed over DDP's, {model}" + f" with {norm}" * (model == "cnn")
        by_hand = f"%%ddp\njob({model}, is_by_hand=True, norm={norm})"
        compare(nb, name, by_hand, f"%%ddp --auto\njob({model})", 3)


def fsdp(nb):
    by_hand, ours = "%%ddp\nsharded_job(is_by_hand=True)", "%%ddp --auto --shard\nsharded_job()"
    compare(nb, "--shard's speed over hand-written FSDP2's", by_hand, ours, 3)
    load = "LlamaForCausalLM.from_pretrained('HuggingFaceTB/SmolLM2-135M', dtype=torch.float32)"
    for flag in "--shard", "":
        nb.run("%%ddp --fresh --discard\nfrom transformers import LlamaForCausalLM")
        nb.run("%%ddp --auto --shard\nimport torch.distributed.fsdp")
        nb.run(f"%%ddp --auto {flag} --no-out\ncopies = private_peak(lambda: {load})", PATIENCE)
        copies = sum(nb.on_ranks("copies"))
        print(f"copies of a model on the host as it loads, --auto {flag}: {copies:.2f}")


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
        for name in sys.argv[1:] or ("one_core", "ddp", "fsdp", "mapping"):
            globals()[name](nb)


if __name__ == "__main__":
    main()
