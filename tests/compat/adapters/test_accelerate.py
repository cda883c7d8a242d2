import pytest
from steps import interrupt, set_up, trains

pytestmark = [pytest.mark.any_pool, pytest.mark.slow_on_gpus]
SEE_DTYPE = "seen = []; model[0].register_forward_hook(lambda m, i, out: seen.append(out.dtype));"


@pytest.mark.slow
def test_f3_end_training_then_a_new_accelerator_with_another_precision(nb, ranks):
    cell = set_up(nb, "accelerate") + "accelerator.end_training()"
    nb.run(SEE_DTYPE)
    for precision, dtype in [("no", "float32"), ("bf16", "bfloat16"), ("no", "float32")]:
        nb.run(f"precision = {precision!r}; seen.clear()")
        assert "stayed on the ranks" not in trains(nb, cell).text
        assert nb.value("list(map(str, seen))") == [f"torch.{dtype}"] * (8 // ranks.count)
        assert nb.value("model(x) is not None and seen[-1] is torch.float32")


def test_prepared_objects_come_back_plain(nb):
    cell = set_up(nb, "accelerate")
    nb.run("del opt, schedule, loader, model; precision = 'bf16'")
    setup = """model = nn.Linear(3, 1); opt = torch.optim.Adam(model.parameters())
schedule = torch.optim.lr_scheduler.StepLR(opt, 2); loader = DataLoader(data, batch_size=4)"""
    nb.run(cell.replace("%%ddp\n", f"%%ddp\n{setup}"))
    kinds = nb.value("[type(each).__name__ for each in (model, opt, schedule, loader)]")
    assert kinds == ["Linear", "Adam", "StepLR", "DataLoader"]
    assert nb.value("len(loader), model.weight in opt.state, schedule.optimizer is opt") == (
        (8, True, True)
    )
    assert nb.value("vars(model).keys() == vars(nn.Linear(1, 1)).keys()")


def test_a_kept_accelerator_works_after_an_error_and_an_interrupt(nb):
    trains(nb, set_up(nb, "accelerate"))
    trains(nb, "%%ddp\nepoch()")
    half_way = """%%ddp
for a, b in loader:
    with accelerator.accumulate(model):
        accelerator.backward(mse(model(a), b))
        if rank == 1: {}
        opt.step(); opt.zero_grad()
"""
    nb.fails(half_way.format("1 / 0"), "RankError")
    trains(nb, "%%ddp\nepoch()")
    interrupt(nb, half_way.format("print('under way'); time.sleep(600)"))
    nb.run("opt.param_groups[0]['lr'] = 0.125")
    assert set(nb.on_ranks("opt.param_groups[0]['lr']")) == {0.125}
    trains(nb, "%%ddp\nepoch()")


def test_a_partial_state_knows_its_rank(nb, ranks):
    nb.run("%%ddp\nfrom accelerate import PartialState; PartialState._reset_state()")
    assert nb.on_ranks("PartialState().process_index") == list(range(ranks.count))


MAKE = """
from accelerate import Accelerator
from accelerate.state import AcceleratorState, GradientState
AcceleratorState._reset_state(True); GradientState._reset_state(); torch.manual_seed(0)
accelerator = Accelerator(gradient_accumulation_steps=2, cpu={})
model, rows = nn.Linear(3, 1), torch.randn(32, 3)
opt = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
schedule = torch.optim.lr_scheduler.StepLR(opt, 1, 0.9)
model, opt, loader, schedule = accelerator.prepare(model, opt, DataLoader(rows, 2), schedule)
later = accelerator.prepare(DataLoader(rows, 4))
"""
EPOCH = """
for x in loader:
    with accelerator.accumulate(model):
        accelerator.backward(model(x).square().mean())
        opt.step(); schedule.step(); opt.zero_grad()
"""


def test_the_kernels_accelerator_gives_the_run_of_one_that_the_ranks_make(new_notebook, ranks):
    nb, make, found = new_notebook(), MAKE.format(ranks.kind == "cpu"), []
    for before, inside in (make, ""), ("pass", make):
        nb.clear(), nb.run(before)
        cells = [nb.run(f"%%ddp {ranks.flag}\n{it}{EPOCH}") for it in (inside, "")]
        assert [each.warnings for each in cells] == [[], []]
        assert nb.on_ranks("len(later)") == [8 // ranks.count] * ranks.count
        assert inside or f"a step takes {4 * ranks.count} samples" in cells[0].text
        found.append(nb.value("[*model.weight[0].tolist(), *schedule.get_last_lr(), len(loader)]"))
    assert found[0] == pytest.approx(found[1])


def test_the_kernels_accelerator_does_not_train_a_copy_on_each_rank(new_notebook, ranks):
    nb = new_notebook()
    nb.run(MAKE.format(ranks.kind == "cpu") + "models = (model,); del model")
    source = f"%%ddp {ranks.flag}\naccelerator.backward(models[0].bias.sum())"
    assert "made for one device" in nb.fails(source, "RankError").traceback


def test_the_kernels_accelerator_finds_its_model_in_an_object(new_notebook, ranks):
    nb, found = new_notebook(), []
    solver = """
class Solver:
    def __init__(self): self.nets, self.loader = {"main": model}, loader
solver = Solver(); del model, loader"""
    inside = EPOCH.replace("model", "solver.nets['main']").replace("loader", "solver.loader")
    for more, epoch, model in ("", EPOCH, "model"), (solver, inside, "solver.nets['main']"):
        nb.clear(), nb.run(MAKE.format(ranks.kind == "cpu") + more)
        assert nb.run(f"%%ddp {ranks.flag}{epoch}").warnings == []
        found.append(nb.value(f"type({model}).__name__, {model}.weight.tolist()"))
    assert found[0] == found[1] and found[0][0] == "Linear"
