"""A model that an ordinary cell has put on the GPU makes room for the ranks, and comes back."""

import pytest
from notebook_driver import Notebook

pytestmark = [pytest.mark.gpu_pool, pytest.mark.own_cards]

MODEL = """
import gc; globals().pop("model", None); gc.collect(); torch.cuda.empty_cache()
CARD = torch.cuda.mem_get_info()[1]
class Adapted(nn.Linear):
    def forward(self, x): return super().forward(x) * self.base[: 1 << 20 : 999].mean()
torch.manual_seed(0)
model, x = Adapted(4, 1).cuda(), torch.randn(8, 4).cuda()
model.base = nn.Parameter(torch.full([int({} * CARD) // 4], 2.0, device="cuda"), False)
twin, alias, opt = nn.Linear(4, 1).cuda(), model.base[:3], torch.optim.Adam(model.parameters())
twin.load_state_dict(model.state_dict(), strict=False)
def step(net, opt, factor=1):
    opt.zero_grad(); (net(x) * factor).square().mean().backward(); opt.step()
lazy = nn.LazyLinear(2).cuda()
twin_opt = torch.optim.Adam(twin.parameters())
"""
TRAIN = """%%ddp --auto --gpus 2
len([torch.empty(CARD // 20, dtype=torch.uint8, device="cuda") for _ in range(int({} * 20))])
step(model, opt); model.base[0] += 0; {}"""


@pytest.fixture(scope="module")
def small_cards(tmp_path_factory):
    environment = {"SIMULATED_GPU_MEMORY": str(200 << 20)}
    notebook = Notebook(tmp_path_factory.mktemp("room"), env=environment)
    yield notebook
    notebook.close()


def assert_back_after_a_step(nb):
    nb.run("step(twin, twin_opt, 2); torch.testing.assert_close(model.weight, twin.weight)")
    assert nb.value("model.base.is_cuda, float(model.base.min()), alias.tolist()") == (
        True,
        2,
        [2] * 3,
    )
    assert nb.value("alias.data_ptr() == model.base.data_ptr()")


@pytest.mark.slow("fit twice")
@pytest.mark.parametrize(
    ("weights", "activations"), [(0.25, 0.6), (0.6, 0.2)], ids=["fit twice", "fit once"]
)
def test_it_trains_in_the_room_of_the_kernels_copy(small_cards, weights, activations):
    nb = small_cards
    nb.run("%ddp stop --discard"), nb.run(MODEL.format(weights))
    nb.run(TRAIN.format(activations, "pass"))
    assert_back_after_a_step(nb)
    cell = nb.fails(TRAIN.format(activations, "1 / 0"), "RankError")
    assert "ZeroDivisionError" in cell.traceback and "sent: " not in cell.text
    assert_back_after_a_step(nb)
    cell = nb.start(TRAIN.format(activations, "open('under way', 'w'); time.sleep(600)"))
    nb.wait_for_file(cell, "under way"), nb.interrupt(), nb.wait(cell)
    (nb.folder / "under way").unlink()
    assert_back_after_a_step(nb)
    assert nb.value("[float(it.base.min()) for it in nb_ddp.gather('model')]") == [2, 2]
    cell = nb.attempt("%%ddp --background\npass")
    assert ("do not fit on the GPU together" in cell.traceback) == (weights > 0.5)
    nb.run("%ddp wait")
    nb.fails(TRAIN.format(0, "os.kill(os.getpid(), 9)"), "RankError")
    assert nb.value("model.base.is_cuda, float(model(x).sum() - 2 * twin(x).sum()) < 1e-4") == (
        True,
        True,
    )
