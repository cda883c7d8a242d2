"""The rule of whole steps on CPU ranks. tests/gpu has the same on NCCL."""

import pytest
from whole_steps import WholeSteps

from nb_ddp import engine


@pytest.fixture(scope="module")
def options():
    yield {"cpus": 2}
    engine.current().shut_down()


class TestOnCpus(WholeSteps):
    pass
