"""The rule of whole steps on CPU ranks. tests/gpu has the same on NCCL."""

import pytest
from whole_steps import WholeSteps

from nb_ddp.jupyter import current


@pytest.fixture(scope="module")
def options():
    yield {"cpus": 2}
    current.session().pools.close()


class TestOnCpus(WholeSteps):
    pass
