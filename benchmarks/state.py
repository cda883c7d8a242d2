"""What a cell pays for its variables, against pickle in the same kernel."""

import statistics

from stopwatch import PATIENCE, in_turns, kernel, median, once, row

READ = "%%ddp\nlen(state);"
SETUP = """
import dataclasses, enum, pickle
@dataclasses.dataclass
class Example:
    id: int
    text: str
@dataclasses.dataclass(slots=True)
class Slim:
    id: int
    text: str
Split = enum.Enum("Split", "TRAIN TEST")
def records(count): return [{'id': n, 'text': str(n)} for n in range(count)]
def tokens(n): return list(range(n % 1000, n % 1000 + 128))
"""
BARE_LOOK = """
import operator, xxhash
from nb_ddp.base.raw import bytes_at
weights = list(state.parameters())
def look():
    for name in "dtype shape requires_grad grad _version _backward_hooks __dict__".split():
        list(map(operator.attrgetter(name), weights))
    for name in "storage_offset stride is_conj is_neg untyped_storage".split():
        list(map(getattr(torch.Tensor, name), weights))
    [xxhash.xxh3_128_digest(bytes_at(it.data_ptr(), it.nbytes)) for it in weights]
    [list(map(bool, vars(it).values())) for it in state]
"""
TIMED_COMPARISON = """
from nb_ddp.session import comparison
def _timed(*arguments, compare=comparison.compare):
    began, agreement = time.perf_counter(), compare(*arguments)
    globals()["_spent"] = time.perf_counter() - began
    return agreement
comparison.compare = _timed
"""
KINDS = {
    "1,000,000 small dicts": "records(1_000_000)",
    "1,000,000 strings": "[f'line number {n}' for n in range(1_000_000)]",
    "50,000 tokenized texts": "[{'ids': tokens(n), 'mask': [1] * 128} for n in range(50_000)]",
    "200,000 dataclass records": "[Example(n, str(n)) for n in range(200_000)]",
    "200,000 records with slots": "[Slim(n, str(n)) for n in range(200_000)]",
    "100,000 dicts with an enum member": "[{'id': n, 'in': Split.TEST} for n in range(100_000)]",
    "A model of 10,000 tensors": "nn.ModuleList(nn.Linear(8, 8) for _ in range(5000))",
}


def turn(nb, making):
    nb.run(f"state = {making}", PATIENCE)
    dumps = once(nb, "pickled = pickle.dumps(state)")
    loads = once(nb, "copy = pickle.loads(pickled)")
    nb.run("del copy, pickled")
    first, later = once(nb, READ), median(nb, READ, 3)
    nb.run("del state")
    nb.run("%%ddp\npass")
    return first, later, dumps + loads, dumps


def floors(nb):
    """The least that one side must do to miss no write. A cell needs it of two."""
    nb.run(f"state = {KINDS['A model of 10,000 tensors']}{BARE_LOOK}")
    ours, bare = in_turns((nb, READ), (nb, "look()"), turns=15, cells=3)
    row("That model, unchanged", ours, {"a bare look": bare}, "a bare look")
    nb.run("del weights; state = [torch.ones(1 << 26) for _ in range(16)]", PATIENCE)
    reading = "[it.view(torch.int64).sum() for it in state];"
    ours, bare = in_turns((nb, READ), (nb, reading), turns=15, cells=3)
    row("4 GiB of tensors, unchanged", ours, {"one `sum`": bare}, "one `sum`")
    nb.run("del state")


def report():
    with kernel() as nb:
        nb.run(SETUP)
        nb.run("%%ddp --cpus 2\npass")
        for name, making in KINDS.items():
            turns = [turn(nb, making) for _ in range(5)]
            first, later, both, dumps = map(statistics.median, zip(*turns, strict=True))
            row(f"{name}, first read", first, {"dumps and loads": both}, "dumps and loads", "3")
            row(f"{name}, unchanged", later, {"dumps": dumps}, "dumps", "0.5")
        floors(nb)
        nb.run(TIMED_COMPARISON)
        making = {"making": median(nb, "state = records(100_000)", 9, "del state")}
        for flag in ("--no-out", ""):
            whole = median(nb, f"%%ddp {flag}\nmade = records(100_000)", 5, "%%ddp\ndel made")
            name = f"`%%ddp {flag}` that makes 100,000 dicts"
            row(name, whole, making, "making")
            row(f"{name}, in comparing", nb.value("_spent"), making, "making", flag and "1")
