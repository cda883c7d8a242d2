"""Runs every recipe under plain torchrun, without nb_ddp, and saves its weights as NAME.pt.

Usage: reference.py COUNT cpu|gpu [SCRIPT]. It runs the script instead, if there is one.
`$SHARDING_RECIPES` names some of sharding_recipes.py to run in their place.
"""

import contextlib
import os
import socket
import sys

import torch
import torch.distributed as dist
from recipes import CPU_ONLY, RECIPES
from sharding_recipes import RECIPES as SHARDING_RECIPES
from torch.distributed import run
from torch.distributed.tensor import DTensor


def launch(count, kind, script=__file__):
    # torchrun's store would listen on every interface. It joins this one instead.
    listener = socket.create_server(("127.0.0.1", 0))
    port = listener.getsockname()[1]
    options = {"multi_tenant": True, "wait_for_workers": False}
    _store = dist.TCPStore(
        "127.0.0.1", port, is_master=True, master_listen_fd=listener.detach(), **options
    )
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    os.environ.update(GLOO_SOCKET_IFNAME=loopback, NCCL_SOCKET_IFNAME=loopback, NCCL_RAS_ENABLE="0")
    if kind == "cpu":
        os.environ.update(ACCELERATE_USE_CPU="1", CUDA_VISIBLE_DEVICES="")
    address = ["--master-addr=127.0.0.1", f"--master-port={port}"]
    run.main([f"--nproc-per-node={count}", *address, script])


def gathered(scope):
    """By each library's own means."""
    weights = list(scope["model"].parameters())
    if hasattr(weights[0], "ds_id"):
        return sys.modules["deepspeed"].zero.GatheredParameters(weights)
    if hasattr(weights[0], "_fsdp_flattened"):
        wrapper = scope["trainer"].strategy.model
        return wrapper.summon_full_params(wrapper)
    return contextlib.nullcontext()


def train():
    device = torch.device("cpu")
    if torch.cuda.is_available():
        torch.cuda.set_device(device := torch.device("cuda", int(os.environ["LOCAL_RANK"])))
    dist.init_process_group("gloo" if device.type == "cpu" else "nccl")
    chosen = {it: SHARDING_RECIPES[it] for it in os.environ.get("SHARDING_RECIPES", "").split()}
    for name, recipe in (chosen or RECIPES).items():
        if name in CPU_ONLY and device.type != "cpu":
            continue
        scope = {"__name__": "__main__", "torch": torch, "nn": torch.nn, "dist": dist}
        scope |= {"DDP": torch.nn.parallel.DistributedDataParallel, "rank": dist.get_rank()}
        scope |= {"world_size": dist.get_world_size(), "device": device}
        scope["DataLoader"] = torch.utils.data.DataLoader
        exec(f"{recipe.setup}\n{recipe.cell}", scope)
        with gathered(scope):
            weights = [
                (each.full_tensor() if isinstance(each, DTensor) else each).detach().cpu().clone()
                for each in scope["model"].parameters()
            ]
        if dist.get_rank() == 0:
            torch.save(weights, f"{name}.pt")
    dist.barrier()
    assert "nb_ddp" not in sys.modules
    os._exit(0)


if __name__ == "__main__":
    train() if "TORCHELASTIC_RUN_ID" in os.environ else launch(*sys.argv[1:])
