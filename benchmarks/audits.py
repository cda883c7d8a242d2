"""What the events of a training step cost, with every default on, and the audits' samples.

It is far less than a machine's drift. So the hooks go in and out every few steps of one cell, on
one rank, where nothing waits. The samples, which are mostly early ones, are timed in short cells on
two ranks, with the checks on and off.
"""

import ast
import statistics

from stopwatch import PATIENCE, kernel, row

from nb_ddp.settings import CHECKS

TURNS, STEPS, SHORT_CELLS = 400, 16, 40
SETUP = """
import inspect, itertools, random, statistics, sys, timeit
from nb_ddp.compat import patches
torch.manual_seed(rank); torch.set_num_threads(1)

def trainer(model, batch_size, *shape):
    net, opt = DDP(model), torch.optim.SGD(model.parameters(), 1e-3)
    data = torch.randn(4096, *shape, generator=torch.Generator().manual_seed(0))
    def batches():
        loader = DataLoader(data, batch_size, sampler=DistributedSampler(data))
        for epoch in itertools.count():
            loader.sampler.set_epoch(epoch)
            yield from loader
    def train(count, stream):
        began = time.perf_counter()
        for x in itertools.islice(stream, count):
            opt.zero_grad(); net(x).square().mean().backward(); opt.step()
        return (time.perf_counter() - began) / count
    return train, batches

HOOKED = "DDP_FORWARD LOADER_NEXT LOADER_INDEX LOADER_FETCH BACKWARD STEP"

def in_turns(train, batches, turns, count, hooked=HOOKED):
    calls = [getattr(patches, name) for name in hooked.split() if name != "STEP"]
    on = [(it, name, getattr(it, name)) for patch in calls for it, name in patch.targets()]
    off = [(it, name, inspect.unwrap(function)) for it, name, function in on]
    optimizers = sys.modules["torch.optim.optimizer"]
    for name in [f"_global_optimizer_{it}_hooks" for it in ("pre", "post") if "STEP" in hooked]:
        on.append((optimizers, name, getattr(optimizers, name)))
        off.append((optimizers, name, {}))
    def turn(hooks):
        for each in hooks: setattr(*each)
        return train(count, stream)
    train(64, stream := batches())
    coin = random.Random(0).random  # a fixed order would keep step with the epochs
    added = statistics.median(
        -turn(off) + turn(on) if coin() < 0.5 else turn(on) - turn(off) for _ in range(turns)
    )
    turn(on)
    return added

def audit_events(train, batches):
    # Python's audit hook cannot be taken out, so its events are counted and one is timed.
    train(64, stream := batches())
    one, events = timeit.timeit(lambda: id(0), number=10**5) / 10**5, []
    sys.addaudithook(lambda *_: events is None or events.append(0))
    train(60, stream)
    count, events = len(events), None
    return one * count / 60
"""
MODELS = {
    "a small MLP": "nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 10)), 32, 64",
    "a small transformer": (
        "nn.TransformerEncoder(nn.TransformerEncoderLayer(64, 4, 128), 2), 8, 32, 64"
    ),
}


def report():
    for name, model in MODELS.items():
        with kernel() as nb:
            _start(nb, 1, model)
            added = _value(nb, f"in_turns(*work, {TURNS}, {STEPS}) + audit_events(*work)")
        with kernel() as nb:
            _start(nb, 2, model)
            pairs = [(_short_cell(nb, [*CHECKS]), _short_cell(nb, [])) for _ in range(SHORT_CELLS)]
        step = statistics.median(off for off, _ in pairs)
        row(f"Events, in each step of {name}", added, {"a step": step}, "a step", "20 µs")
        early = 64 * statistics.median(on - off for off, on in pairs)
        row(f"Audits, in the first 64 steps of {name}", early, {})


def _start(nb, ranks, model):
    nb.run(f"%%ddp --cpus {ranks} --no-out{SETUP}work = trainer({model})", PATIENCE)


def _value(nb, expression):
    return ast.literal_eval(nb.run(f"%%ddp --no-out\n{expression}", PATIENCE).result)


def _short_cell(nb, skipped):
    nb.run(f"%config DDP.skip_checks = {skipped}")
    return _value(nb, "work[0](64, work[1]())")
