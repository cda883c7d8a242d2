"""The rule of whole steps on GPUs, where the host runs ahead of the device."""

import pytest
import torch
import torch.distributed as dist
import whole_steps
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP
from whole_steps import (
    FOR_EVER,
    KEPT,
    WholeSteps,
    assert_whole,
    assert_whole_and_trains_on,
    fail,
    fault,
    interrupted,
    problem,
    state_of,
    train,
)

import nb_ddp


@pytest.fixture
def options(two_gpus):
    return {"gpus": 2}


class TestOnNccl(WholeSteps):
    pass
