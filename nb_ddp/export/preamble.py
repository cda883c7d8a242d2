"""What a script needs in place of the pool. A part is there only if the cells use it.

After the first cell, the parts read only `NAMES`, which `own_names.py` keeps apart from the
notebook's, and the modules `os` and `torch`.
"""

import ast
import importlib.util
import json
import re

from nb_ddp.compat import accelerators
from nb_ddp.model.options import Request

_SAME_HASHES = """\
# A set of strings must have the same order on every rank, and Python fixes that as it starts.
if "PYTHONHASHSEED" not in os.environ:
    os.execve(sys.executable, sys.orig_argv, {**os.environ, "PYTHONHASHSEED": "0"})
"""
_START = """\
sys.path.insert(0, "")  # as in a notebook, modules are found in the working directory
rank = RANK = int(os.environ["RANK"])
local_rank = LOCAL_RANK = int(os.environ["LOCAL_RANK"])
world_size = WORLD_SIZE = int(os.environ["WORLD_SIZE"])
"""
_ON_CPUS = f"""\
os.environ.update({json.dumps(accelerators.NO_GPUS)})  # CPU ranks see no GPU
device = DEVICE = torch.device("cpu")
torch.distributed.init_process_group("gloo")
"""
_ON_GPUS = """\
if torch.cuda.is_available():
    device = DEVICE = torch.device("cuda", {gpu})
    torch.cuda.set_device(device)
else:
    print(f"Rank {{rank}} has no GPU, and runs on the CPU.", file=sys.stderr)
    device = DEVICE = torch.device("cpu")
torch.distributed.init_process_group({backend})
"""
_THREADS = """\
if {when}:
    torch.set_num_threads({count})  # as on the notebook's ranks: the last bits depend on it
"""
_SEED = """\
def from_rank_0(value):
    box = [value]
    torch.distributed.broadcast_object_list(box)
    return box[0]


# Every rank runs the ordinary cells, and must draw the same numbers there.
SHARED_SEED = from_rank_0(random.getrandbits(32))
random.seed(SHARED_SEED)
numpy.random.seed(SHARED_SEED)
torch.manual_seed(SHARED_SEED)
"""
_STREAMS = '''\
RANDOM_STREAMS = [
    (random.getstate, random.setstate),
    (numpy.random.get_state, numpy.random.set_state),
    (torch.get_rng_state, torch.set_rng_state),
    *[(torch.cuda.get_rng_state, torch.cuda.set_rng_state)] * (DEVICE.type == "cuda"),
]
SET_ASIDE = []
NOISE = {"may_differ": False, "blocks": 0}


def begin_ordinary_cells():
    """Draw from rank 0's random streams, as the kernel did."""
    NOISE["may_differ"] = False
    torch.distributed.barrier()
    for read, write in RANDOM_STREAMS:
        own = read()
        write(from_rank_0(own))
        SET_ASIDE.append((read, write, own, read()))


def end_ordinary_cells():
    """Give the rank back each stream that they did not draw from."""
    from pickle import dumps

    NOISE["may_differ"] = WORLD_SIZE > 1
    while SET_ASIDE:
        read, write, own, shared = SET_ASIDE.pop()
        if read().equal(shared) if torch.is_tensor(own) else dumps(read()) == dumps(shared):
            write(own)
'''
_OWN_NOISE = '''\
@contextlib.contextmanager
def own_noise():
    """In a %%ddp cell, the draws in here are this rank's own. All others are the same on all."""
    if not NOISE["may_differ"] or torch.compiler.is_compiling():
        yield
        return
    has_gpu = DEVICE.type == "cuda" and torch.cuda.is_initialized()  # a loader's worker has none
    streams = RANDOM_STREAMS[: -1 if DEVICE.type == "cuda" and not has_gpu else None]
    shared = [(write, read()) for read, write in streams]
    NOISE.update(may_differ=False, blocks=NOISE["blocks"] + 1)
    seed = hash((torch.initial_seed(), NOISE["blocks"], RANK)) % 2**32
    for each in SEEDERS + [torch.cuda.manual_seed] * has_gpu:
        each(seed := (seed + 1) % 2**32)
    try:
        yield
    finally:
        NOISE["may_differ"] = True
        for write, state in shared:
            write(state)


SEEDERS = [
    random.seed,
    numpy.random.seed,
    torch.default_generator.manual_seed,
]
# For dropout and augmentation in a library's own loop.
FETCHER = torch.utils.data._utils.fetch._MapDatasetFetcher
FETCHER.fetch = own_noise()(FETCHER.fetch)
WRAPPER = torch.nn.parallel.DistributedDataParallel
WRAPPER.forward = own_noise()(WRAPPER.forward)
'''
_KEEP_GROUP = """\
# The group is up from the first cell to the last, whatever a cell asks for.
def destroy_subgroup(group=None, destroy=torch.distributed.destroy_process_group):
    if group not in (None, torch.distributed.group.WORLD):
        destroy(group)


torch.distributed.init_process_group = lambda *args, **kwargs: None
torch.distributed.destroy_process_group = destroy_subgroup
"""
_OWN_DEVICE = '''\
def own_device(asked):
    """A device that names a GPU means this rank's."""
    if not str(asked).startswith("cuda"):
        return asked
    return str(DEVICE) if isinstance(asked, str) else DEVICE
'''
_TURNS = """\
@contextlib.contextmanager
def one_rank_at_a_time():
    for turn in range(WORLD_SIZE):
        if turn == RANK:
            yield
        torch.distributed.barrier()
"""
_WRITE_FILE = '''\
def write_file(path, text, append=False):
    """%%writefile. Only rank 0 appends, since the nodes may share the file."""
    with one_rank_at_a_time():
        if RANK == 0 or not append:
            with open(path, "a" if append else "w", encoding="utf-8") as file:
                file.write(text)
'''
_ALL_RANKS = """\
def from_all_ranks(value):
    values = [None] * WORLD_SIZE
    torch.distributed.all_gather_object(values, value)
    return values
"""
_STAND_IN = '''\
class nb_ddp:
    """Stands in for the package."""
'''
_FUNCTIONS = {
    "log": """
    def log(step=None, **values):
        pass
""",
    "history": """
    def history():
        return []
""",
    "gather": """
    def gather(name):
        return from_all_ranks(globals()[name])
""",
    "run": """
    def run(function, /, *args, ranks=None, background=False, **pool):
        ranks = sorted(ranks or range(WORLD_SIZE))
        end_ordinary_cells()
        results = from_all_ranks(function(*args) if RANK in ranks else None)
        begin_ordinary_cells()
        values = [results[each] for each in ranks]
        if not background:
            return values
        from concurrent.futures import Future

        future = Future()
        future.set_result(values)
        return future
""",
    "notebook_launcher": """
    def notebook_launcher(function, args=(), num_processes=None, mixed_precision="no", *_, **pool):
        os.environ["ACCELERATE_MIXED_PRECISION"] = mixed_precision.lower()
        end_ordinary_cells()
        function(*args)
        begin_ordinary_cells()
""",
}
# The parts in script order. Each is included if a later part or a cell has a word of its key.
_PARTS = {
    "shared_seeds": "shared_seeds = random.Random(SHARED_SEED + 1)\n",
    "accelerate|transformers": (
        'if DEVICE.type == "cpu":  # or accelerate takes each rank for a lone process\n'
        '    os.environ["ACCELERATE_USE_CPU"] = "true"\n'
    ),
    "RANKS_PER_NODE|NODES": (
        'RANKS_PER_NODE = int(os.environ["LOCAL_WORLD_SIZE"])\n'
        "NODES = WORLD_SIZE // RANKS_PER_NODE\n"
    ),
    "num_workers|dataloader_num_workers|DataLoader": (
        "# A DataLoader's worker that is not forked would run this whole script again.\n"
        'torch.multiprocessing.set_start_method("fork", force=True)\n'
    ),
    "matplotlib|seaborn": 'os.environ["MPLBACKEND"] = "agg"  # show() must not wait for a window\n',
    "display": "display = print\n",
    "event_loop": "event_loop = asyncio.new_event_loop()\nasyncio.set_event_loop(event_loop)\n",
    "init_process_group|destroy_process_group|end_training": _KEEP_GROUP,
    "own_device": _OWN_DEVICE,
    "one_rank_at_a_time": _TURNS,
    "write_file": _WRITE_FILE,
    "begin_ordinary_cells|end_ordinary_cells|RANDOM_STREAMS": _STREAMS,
    "own_noise": _OWN_NOISE,
    "from_all_ranks": _ALL_RANKS,
}
ENDING = """\
torch.distributed.barrier()
torch.distributed.distributed_c10d.destroy_process_group()
# gloo's threads abort the process if they still need Python when it exits.
__import__("time").sleep(0.2)
"""
NAMES = set(
    """RANK LOCAL_RANK WORLD_SIZE DEVICE RANKS_PER_NODE NODES SHARED_SEED RANDOM_STREAMS SET_ASIDE
    from_rank_0 from_all_ranks begin_ordinary_cells end_ordinary_cells destroy_subgroup own_device
    one_rank_at_a_time write_file shared_seeds event_loop own_noise NOISE SEEDERS FETCHER
    WRAPPER""".split()  # noqa: SIM905
)


def write(
    body: str, request: Request, threads: int | None, for_slurm: bool, has_own_noise: bool
) -> str:
    """`body` has the cells, as the script runs them."""
    has_numpy = importlib.util.find_spec("numpy") is not None
    tree = ast.parse(body)
    code = ast.unparse(tree) + " own_noise" * has_own_noise
    parts = []
    if re.search(r"\bnb_ddp\b", code):
        used = [part for name, part in _FUNCTIONS.items() if re.search(rf"\.{name}\b", code)]
        parts.append(_STAND_IN + "".join(used))
    for words, part in reversed(_PARTS.items()):
        if re.search(rf"\b({words})\b", code + "".join(parts)):
            parts.insert(0, part)
    if request.cpus:
        group = _ON_CPUS
    elif request.share_gpu:
        gpu = "local_rank % torch.cuda.device_count()"
        group = _ON_GPUS.format(gpu=gpu, backend='"gloo"')
    else:
        backend = '"nccl" if device.type == "cuda" else "gloo"'
        group = _ON_GPUS.format(gpu="local_rank", backend=backend)
    text = _START + group
    if threads:
        when = 'device.type == "cpu"' + ' and "SLURM_JOB_ID" not in os.environ' * for_slurm
        text += _THREADS.format(when=when, count=threads)
    for part in [_SEED, *parts]:
        is_definition = re.search(r"^(def|class) ", part, re.M)
        text += "\n" * (2 if is_definition else 1) + part
    if not has_numpy:
        text = re.sub(r".*numpy.*\n", "", text)
    standard = [m for m in ("asyncio", "contextlib", "os", "random", "sys") if f"{m}." in text]
    has_sets = re.search(r"\b(set|frozenset|hash)\(|\.keys\(\) [-&|^]", code) or any(
        isinstance(node, ast.Set | ast.SetComp) for node in ast.walk(tree)
    )
    top = ["".join(f"import {module}\n" for module in standard), *[_SAME_HASHES] * bool(has_sets)]
    return "\n".join([*top, "import numpy\n" * has_numpy + "import torch\n", text])
