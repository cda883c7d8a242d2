"""The global random streams of Python, numpy, torch and this rank's GPU, taken as one."""

import random
import sys
from typing import Any

import torch

from nb_ddp.base.raw import bytes_at
from nb_ddp.compat.accelerators import runtime

State = tuple[Any, Any, bytes, bytes | None]


def read() -> State:
    numpy = sys.modules.get("numpy.random")
    of_numpy = numpy and [it.tolist() if hasattr(it, "tolist") else it for it in numpy.get_state()]
    of_gpu = runtime.random_state(torch) if runtime.is_started(torch) else None
    of_torch = torch.get_rng_state()
    return random.getstate(), of_numpy, bytes(bytes_at(of_torch.data_ptr(), len(of_torch))), of_gpu


def write(state: State) -> None:
    of_python, of_numpy, of_torch, of_gpu = state
    random.setstate(of_python)
    if of_numpy and (numpy := sys.modules.get("numpy.random")):
        numpy.set_state(tuple(of_numpy))
    torch.set_rng_state(torch.frombuffer(bytearray(of_torch), dtype=torch.uint8))
    if of_gpu and runtime.is_started(torch):
        runtime.set_random_state(torch, of_gpu)


def seed(*ingredients: int) -> None:
    number = hash(ingredients) % 2**32
    random.seed(number)
    torch.default_generator.manual_seed(number)
    if numpy := sys.modules.get("numpy.random"):
        numpy.seed(number)
    runtime.seed(torch, number)
