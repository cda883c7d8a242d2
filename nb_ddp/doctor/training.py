"""The self-test's notebook. It is run as a cell, so that the ranks treat it as user code."""

import os
import signal
import time
from collections.abc import Callable
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Adam
from torch.optim.lr_scheduler import ExponentialLR
from torch.utils.data import DataLoader

import nb_ddp
from nb_ddp.compat.accelerators import runtime

FOR_EVER = 10**9
FAULTY_STEP = 3
"""Counted from 0, so this many steps complete before the fault."""
SLOW_STEP_TAKES = 4.0


def problem() -> tuple[nn.Module, Adam, ExponentialLR]:
    """Uses float64, so that one wrong step still shows after any number of right ones."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 1)).double()
    optimizer = Adam(model.parameters(), 0.003)
    return model, optimizer, ExponentialLR(optimizer, 0.999)


def batches(ranks: int) -> torch.Tensor:
    generator = torch.Generator().manual_seed(0)
    return torch.randn(50, 4 * ranks, 9, generator=generator, dtype=torch.float64)


def take_step(
    model: nn.Module, optimizer: Adam, scheduler: ExponentialLR, data: torch.Tensor
) -> None:
    learn(model, optimizer, scheduler, data[scheduler.last_epoch % len(data)])


def learn(model: nn.Module, optimizer: Adam, scheduler: ExponentialLR, batch: torch.Tensor) -> None:
    (model(batch[:, :8]) - batch[:, 8:]).square().mean().backward()
    optimizer.step()
    scheduler.step()
    optimizer.zero_grad()


def train(
    model: nn.Module,
    optimizer: Adam,
    scheduler: ExponentialLR,
    device: torch.device,
    steps: int,
    fault: Callable[[torch.device], None] | None = None,
) -> None:
    rank, size = dist.get_rank(), dist.get_world_size()
    wrapped = DistributedDataParallel(model.to(device))
    data = batches(size)[:, rank::size].to(device)
    for step in range(steps):
        if fault and step == FAULTY_STEP:
            fault(device)
        runtime.keep_busy(torch, device)  # as under a big model, the host runs ahead of its GPU
        take_step(wrapped, optimizer, scheduler, data)


def train_on_one_device(
    model: nn.Module, optimizer: Adam, scheduler: ExponentialLR, device: torch.device, steps: int
) -> None:
    with torch.device("meta"):  # as libraries do while they load a model
        if not torch.empty(1).is_meta:
            raise RuntimeError("a device context has no effect")
    model.to(device.type)
    data = batches(dist.get_world_size())[:steps]
    samples: Any = data.flatten(0, 1)
    for batch in DataLoader(samples, len(data[0])):
        learn(model, optimizer, scheduler, batch.to(device.type))


def state_of(model: nn.Module, optimizer: Adam, scheduler: ExponentialLR) -> dict[str, list[float]]:
    def numbers(tensors: Any) -> list[float]:
        return [number for each in tensors for number in each.flatten().tolist()]

    moments = [optimizer.state.get(parameter, {}) for parameter in model.parameters()]
    return {
        "weights": numbers(model.parameters()),
        "optimizer": numbers(each[key] for each in moments for key in sorted(each)),
        "scheduler": [scheduler.last_epoch, optimizer.param_groups[0]["lr"]],
    }


def twin_after(steps: int, ranks: int) -> dict[str, list[float]]:
    """Returns the reference state: that of one CPU process that trains on each whole batch."""
    parts, data = problem(), batches(ranks)
    # Newer optimizers initialize the GPU to check for graph capture, which a GPU in
    # exclusive-process mode would refuse.
    with mock.patch.object(torch.accelerator, "current_accelerator", return_value=None):
        for _ in range(steps):
            take_step(*parts, data)
    return state_of(*parts)


def ask_for_interrupt(device: torch.device) -> None:
    nb_ddp.log(under_way=1)


def slow_step(device: torch.device) -> None:
    runtime.keep_busy(torch, device, SLOW_STEP_TAKES)
    ask_for_interrupt(device)


def launch_behind_a_hang(device: torch.device) -> None:
    """Launches a new GPU kernel in a hang. Loading it locks the driver until the GPU is idle."""
    if dist.get_rank() == 0:
        number = torch.ones(1, device=device)
        dist.all_reduce(number)
        number.digamma()


def transfer_and_fail(device: torch.device) -> None:
    """Sends first, since a sending pair has its own communicator, which a stop must abort too."""
    number = torch.ones(1, device=device)
    if dist.get_rank() == 0:
        dist.send(number, 1)
    elif dist.get_rank() == 1:
        dist.recv(number, 0)
    dist.barrier()
    fail(device)


def fail(device: torch.device) -> None:
    if dist.get_rank() == dist.get_world_size() - 1:
        raise KeyError("on purpose")


def stall(device: torch.device) -> None:
    if dist.get_rank() == 0:
        time.sleep(3600)


def crash(device: torch.device) -> None:
    if dist.get_rank() == 0:
        runtime.synchronize(torch, device)  # let its part of the last step finish first
        os.kill(os.getpid(), signal.SIGKILL)


def time_all_reduce(device: torch.device, size: int, rounds: int = 10) -> tuple[int, float]:
    """Returns how many sums were wrong, and the seconds for one all-reduce of `size` bytes."""
    rank, ranks = dist.get_rank(), dist.get_world_size()
    pattern = (torch.arange(size // 4, dtype=torch.int32, device=device) % 251).float()
    numbers = pattern + rank
    dist.all_reduce(numbers)
    wrong = int((numbers != pattern * ranks + sum(range(ranks))).count_nonzero())
    dist.all_reduce(numbers)  # so that the ranks start together
    runtime.synchronize(torch, device)
    began = time.perf_counter()
    for _ in range(rounds):
        dist.all_reduce(numbers)
    runtime.synchronize(torch, device)
    return wrong, (time.perf_counter() - began) / rounds
