import pytest

from nb_ddp.diagnose.costs.memory import remedies
from nb_ddp.model.costs import GpuMemory

GIB = 1 << 30


@pytest.mark.parametrize(
    ("offered", "advice"),
    [(4, "3 GPUs (`--gpus 3`)"), (3, "3 GPUs (`--gpus 3`)"), (2, "a machine with 3 such GPUs")],
)
def test_more_gpus_are_a_flag_only_where_the_machine_has_them(offered, advice):
    trained = {"all_weights": 5 * GIB, "all_gradients": 5 * GIB, "all_optimizer": 10 * GIB}
    memory = GpuMemory(16 * GIB, 0, 15 * GIB, 15 * GIB, 1, weights=15 * GIB, **trained)
    memory.is_sharded = memory.has_one_device = True
    assert remedies(memory, 2, offered)[1] == f"  Enough: {advice}."
