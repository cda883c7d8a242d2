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


def test_the_kernels_accelerator_does_not_train_a_copy_on_each_rank(nb):
    nb.run("""
        from accelerate import Accelerator
        accelerator = Accelerator(cpu=True)
        loader = accelerator.prepare(DataLoader(range(4)))
    """)
    source = "%%ddp\naccelerator.backward(torch.ones(1, requires_grad=True))"
    assert "made for one device" in nb.fails(source, "RankError").traceback
