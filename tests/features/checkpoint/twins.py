"""Runs a cell undisturbed, and then its twin, which is killed after a checkpoint and resumed."""

import collections
import contextlib
import hashlib
import itertools
import os
import re
import textwrap
import time
from pathlib import Path

PRELUDE = f"""
%load_ext nb_ddp
import sys; sys.path.insert(0, {str(Path(__file__).parent)!r})
import nb_ddp, twins, copy, itertools, os, random, time, numpy as np, torch
import torch.distributed as dist, torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.data import DataLoader, Dataset, DistributedSampler, IterableDataset, TensorDataset
%config DDP.checkpoint_every = 0.01
"""
BEFORE = """
X, Y = torch.randn(96, 6), torch.randint(3, (96,))
class Noisy(Dataset):
    def __len__(self): return len(X)
    def __getitem__(self, at):
        return X[at] + 0.1 * torch.randn(6) + 0.1 * random.random() * np.random.rand(), Y[at]
def make():
    return nn.Sequential(nn.Linear(6, 16), nn.BatchNorm1d(16), nn.Dropout(0.2), nn.Linear(16, 3))
def loader_of(data, **options):
    return DataLoader(data, 4, sampler=DistributedSampler(data), **options)
def step(net, opt, x, y):
    opt.zero_grad(); where = next(net.parameters()).device
    (loss := F.cross_entropy(net(x.to(where)), y.to(where))).backward(); opt.step()
    return loss.item()
model, data, losses = make(), Noisy(), []
"""
_hooks = []
_folders = itertools.count()


def hasten():
    """In a rank: checkpoints follow each other closely."""
    from nb_ddp.features.checkpoint import saver

    saver._NOTICE, saver._LOOK_EVERY = 0.05, 0.01


def dawdle():
    """In a rank: each step takes long enough for a soak's kill to land in the training."""
    from torch.optim.optimizer import register_optimizer_step_post_hook

    hasten()
    os.close(_open("started", os.O_CREAT | os.O_RDONLY))
    if not _hooks:
        _hooks.append(register_optimizer_step_post_hook(lambda *_: time.sleep(0.015)))


def leave_free(size):
    from nb_ddp.features.checkpoint import store

    hasten()
    store._LEFT_FREE = size


def note_large_blobs(log):
    """Each by the moment at which it was written."""
    with open(log, "a") as file, contextlib.suppress(FileNotFoundError):
        for each in Path(os.environ["NB_DDP_RUNS"]).glob("checkpoints/*/blobs/[!d]*"):
            if (status := each.stat()).st_size > 1 << 20:
                print(status.st_mtime_ns, file=file)


def checkpoints():
    from nb_ddp.features.checkpoint.store import Folder

    return Folder.all()


def die_after(step, signal=9):
    """In a rank: the last rank dies once there is a checkpoint of that step or a later one."""
    import torch
    from torch.optim.optimizer import register_optimizer_step_post_hook

    hasten()
    taken, began = itertools.count(1), time.time()
    is_last = int(os.environ["RANK"]) == int(os.environ["WORLD_SIZE"]) - 1
    place = Path(os.environ["NB_DDP_RUNS"], "checkpoints")

    def look(*_):
        time.sleep(0.1 if next(taken) >= step - 2 else 0.01)
        for file in (*place.glob("*/latest"), *place.glob("*/interim")) if is_last else ():
            descriptor = _open(file, os.O_RDONLY)
            saved = int(re.search(rb'"step": (\d+)', os.read(descriptor, 1 << 20))[1])
            if signal and saved >= step and os.fstat(descriptor).st_mtime > began:
                os.kill(os.getpid(), signal)
            os.close(descriptor)

    register_optimizer_step_post_hook(look)
    clip = torch.nn.utils.clip_grad_norm_  # for a loop that has no optimizer
    torch.nn.utils.clip_grad_norm_ = lambda *args, **kwargs: (look(), clip(*args, **kwargs))[1]


_open = os.open


def spelled(value, depth=0):
    """Equal only for values that are equal to the bit."""
    import torch

    if hasattr(value, "any_name_at_all"):  # as with fastcore's `Self`
        return None
    if hasattr(value, "state_dict") and not isinstance(value, type):
        return spelled(value.state_dict())
    if isinstance(value, torch.Tensor):
        dense = value.detach().cpu().contiguous().reshape(-1).view(torch.uint8)
        return f"{tuple(value.shape)} {hashlib.md5(dense.numpy().tobytes()).hexdigest()[:8]}"
    if isinstance(value, dict):
        return {str(key): spelled(each) for key, each in value.items()}
    if isinstance(value, list | tuple | collections.deque):
        return [spelled(each) for each in value]
    if hasattr(value, "tolist") and not isinstance(value, type):
        return repr(value.tolist())
    if type(value).__module__ == "__main__" and not isinstance(value, type) and depth < 2:
        return {name: spelled(each, depth + 1) for name, each in vars(value).items()}
    return repr(value) if isinstance(value, int | float | str) else None


def summary(namespace):
    import nb_ddp

    own = {k: v for k, v in namespace.items() if k[0] != "_" and k not in ("In", "Out")}
    found = {name: it for name, each in own.items() if (it := spelled(each)) is not None}
    texts = {f"file {it}": it.read_text() for it in Path().glob("*.txt")}
    return found | texts | {"files": sorted(texts), "history": repr(nb_ddp.history())}


def begin(nb, before, folder=None, seed=0):
    """A notebook's earlier cells. Only the model's first weights depend on the seed."""
    folder = folder or nb.folder / f"twin{next(_folders)}"
    folder.mkdir(exist_ok=True)
    nb.run("random.seed(); np.random.seed(); torch.seed();")  # so that the next seeds are news
    nb.clear()
    nb.run(f"os.chdir({str(folder)!r}); random.seed(0); np.random.seed(0); torch.manual_seed(0)")
    nb.run(BEFORE + textwrap.dedent(before))
    if seed:
        nb.run(f"torch.manual_seed({seed}); random.seed({seed}); np.random.seed({seed})")
        nb.run("[nn.init.normal_(it) for it in model.parameters() if it.requires_grad];")
    return folder


def prepare_to_kill(nb, flags, before, step):
    """With no step, nothing dies. The ranks' noise depends on how many cells they have run."""
    nb.run(f"%ddp restart --discard {re.search(r'--[cg]pus [0-9]+', flags)[0]}")
    nb.run(f"%%ddp\ntwins.die_after({step})" if step else "%%ddp\ntwins.hasten()")
    folder = begin(nb, before)
    nb.run("" if step else "%config DDP.checkpoint_every = 0")
    return folder


def killed(nb, flags, source, before="", step=20):
    """Returns the folder, once the run has died."""
    folder = prepare_to_kill(nb, flags, before, step)
    failed = nb.fails(f"%%ddp {flags}\n{textwrap.dedent(source).strip()}", "RankError")
    assert "SIGKILL" in failed.traceback and "`%ddp resume c" in failed.traceback, failed.traceback
    return folder


def undisturbed(nb, flags, source, before=""):
    prepare_to_kill(nb, flags, before, None)
    nb.run(f"%%ddp {flags}\n{textwrap.dedent(source).strip()}")
    return nb.value("twins.summary(globals())")


def differences(found, expected, path):
    if type(found) is type(expected) is list and len(found) == len(expected):
        found, expected = dict(enumerate(found)), dict(enumerate(expected))
    if type(found) is type(expected) is dict and found.keys() == expected.keys():
        for key, each in expected.items():
            yield from differences(found[key], each, f"{path}[{key!r}]")
    elif found != expected:
        yield f"{path}: {str(found)[-90:]} != {str(expected)[-90:]}"


def assert_same(nb, expected):
    found = nb.value("twins.summary(globals())")
    lines = [it for name in expected for it in differences(found.get(name), expected[name], name)]
    assert not lines, "\n".join(lines[:: 1 + len(lines) // 12])


def assert_resumes_exactly(nb, flags, source, before="", step=20):
    expected = undisturbed(nb, flags, source, before)
    begin(nb, before, killed(nb, flags, source, before, step), seed=1)
    cell = nb.run("%ddp resume")
    assert int(re.search(r"Going on from step (\d+)", cell.text)[1]) >= step, cell.text
    assert cell.warnings == [], cell.text
    assert_same(nb, expected)
    return cell
