"""Training steps a second, in a cell and under plain torchrun.

A machine's speed drifts by more than the difference. So both stay warm and take turns, a few
seconds each, and both are launched anew several times.
"""

import contextlib
import os
import socket
import statistics
import subprocess
import sys

import peers
import psutil
from stopwatch import PATIENCE, kernel, survivors

LAUNCHES, TURNS = 16, 6
SETUP = """
from tqdm import tqdm
def trainer(model, *shape):
    net = DDP(model)
    opt = torch.optim.SGD(net.parameters(), 1e-3)
    def train(count, bar=iter):
        dist.barrier()
        began = time.perf_counter()
        for _ in bar(range(count)):
            opt.zero_grad(); net(torch.randn(shape)).square().mean().backward(); opt.step()
        return count / (time.perf_counter() - began)
    train(20)
    return train
torch.manual_seed(dist.get_rank())
mlp = trainer(nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 10)), 32, 64)
transformer = trainer(nn.TransformerEncoder(nn.TransformerEncoderLayer(64, 4, 128), 2), 8, 32, 64)
"""
WORK = {"a small MLP with tqdm": "mlp(1000, tqdm)", "a small transformer": "transformer(150)"}
SERVE = """
answers = open("answers", "w", buffering=1) if dist.get_rank() == 0 else open(os.devnull, "w")
for line in open(f"orders{dist.get_rank()}"):
    print(eval(line), file=answers)
"""


@contextlib.contextmanager
def plain_torchrun(folder):
    """Gives a function that has the job evaluate an expression. Its output goes to a file."""
    start = f"{peers.IMPORTS}{peers.DDP_IMPORT}dist.init_process_group('gloo')"
    (folder / "job.py").write_text(start + SETUP + SERVE)
    for name in ("answers", "orders0", "orders1"):
        os.mkfifo(folder / name)
    with socket.create_server(("127.0.0.1", 0)) as probe:
        flags = ["--master-addr=127.0.0.1", f"--master-port={probe.getsockname()[1]}"]
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", *flags]
    with contextlib.ExitStack() as stack:
        log = stack.enter_context(open(folder / "job.log", "w"))
        env = os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
        job = subprocess.Popen([*command, "job.py"], cwd=folder, env=env, stdout=log, stderr=log)
        stack.callback(job.wait)
        agent = psutil.Process(job.pid)
        stack.callback(lambda: survivors([*agent.children(recursive=True), agent], within=0))
        answers = stack.enter_context(open(folder / "answers"))
        orders = [stack.enter_context(open(folder / f"orders{r}", "w", 1)) for r in range(2)]

        def evaluate(expression):
            for each in orders:
                print(expression, file=each)
            return float(answers.readline())

        yield evaluate


def compare():
    """For each work: our rate, torchrun's, and the standard error of their ratio."""
    rates = {name: [] for name in WORK}
    for _ in range(LAUNCHES):
        with kernel() as nb, plain_torchrun(nb.folder) as theirs:
            nb.run(f"%%ddp --cpus 2{SETUP}", PATIENCE)
            for _ in range(TURNS):
                for name, work in WORK.items():
                    ours = float(nb.run(f"%%ddp\n{work}", PATIENCE).result)
                    rates[name].append((ours, theirs(work)))
    return {name: _summary(pairs) for name, pairs in rates.items()}


def _summary(pairs):
    ours, theirs = map(statistics.geometric_mean, zip(*pairs, strict=True))
    return ours, theirs, statistics.stdev(a / b for a, b in pairs) / len(pairs) ** 0.5
