"""What a notebook sees of stops at a step, of torn steps and of rescues."""

import pytest

SETUP = """
model = nn.Linear(4, 1)
before = model.weight.detach().clone()
def steps(optimizer): return [int(state["step"]) for state in optimizer.state.values()]
"""
TEARING = """
class Tearing(torch.optim.Adam):
    def step(self):
        if 3 in steps(self):
            model.weight.data.fill_(7); print("under way"); time.sleep(600)
        super().step()
opt = Tearing(model.parameters())
"""
TRAIN = """
%%ddp
ddp = DDP(model)
for i in range(6):
    opt.zero_grad(); ddp(torch.ones(2, 4) * rank).sum().backward(); opt.step()
"""


def interrupt(nb, source):
    cell = nb.start(source)
    for rank in range(2):
        nb.wait(cell, until=f"[rank {rank}] under way")
    nb.interrupt()
    assert nb.wait(cell).error == "KeyboardInterrupt"
    return cell


def test_two_optimizers_stop_after_the_same_round(nb):
    nb.run(SETUP + "critic = nn.Linear(1, 1)")
    nb.run("opts = [torch.optim.Adam(each.parameters()) for each in (critic, model)]")
    cell = interrupt(
        nb,
        """
        %%ddp
        maker, judge = DDP(model), DDP(critic)
        for i in range(10**9):
            noise = torch.randn(2, 4) + rank
            opts[0].zero_grad(); judge(maker(noise).detach()).sum().backward(); opts[0].step()
            opts[1].zero_grad(); (-critic(maker(noise))).sum().backward(); opts[1].step()
            if i == 3: print("under way")
        """,
    )
    rounds = nb.value("i + 1")
    assert f"after {2 * rounds} optimizer steps on every rank" in cell.traceback
    assert nb.value("[*map(steps, opts)]") == [[rounds] * 2] * 2


def test_a_handler_can_use_collectives_after_a_stop_between_steps(nb):
    cell = nb.start(
        """
        %%ddp
        ddp = DDP(nn.Linear(4, 1)); opt = torch.optim.SGD(ddp.parameters())
        try:
            for i in range(10**9):
                ddp(torch.randn(2, 4) + rank).sum().backward(); opt.step()
                if i == 3: print("under way")
        except KeyboardInterrupt:
            total = torch.tensor(i); dist.all_reduce(total)
        """
    )
    nb.wait(cell, until="under way")
    nb.interrupt()
    nb.wait(cell)
    assert nb.value("total.item() == 2 * i")


def test_torn_weights_stay_on_the_ranks_until_they_are_asked_for(nb):
    nb.run(SETUP + TEARING)
    assert "no rank has a clean copy" in interrupt(nb, TRAIN).traceback
    nb.run("%%ddp\nunrelated = 1")
    cell = nb.run("assert torch.equal(model.weight, before) and steps(opt) == []")
    assert "an optimizer step may be only half applied to it" in cell.text
    nb.run("%ddp pull")
    assert nb.value("model.weight.tolist(), steps(opt)") == ([[7] * 4], [3, 3])


def test_what_the_cell_made_is_rescued_when_rank_0_dies(nb):
    cell = nb.fails(
        """
        %%ddp
        net = DDP(nn.Linear(4, 1)); opt = torch.optim.AdamW(net.parameters())
        for i in range(6):
            if i == 3 and rank == 0: os._exit(1)
            opt.zero_grad(); net(torch.ones(2, 4) * rank).sum().backward(); opt.step()
        """,
        "RankError",
    )
    assert "Rescued into the kernel: net, opt from rank 1" in cell.traceback
    assert nb.value("int(opt.state[net.weight]['step'])") == 3


FOLLOWED = """
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn
def make(where):
    torch.manual_seed(0)
    net = nn.Linear(3, 1).double().to(where)
    average = AveragedModel(net, multi_avg_fn=get_ema_multi_avg_fn(0.5))
    scaler = torch.amp.GradScaler(torch.device(where).type, 4.0, growth_interval=2)
    return net, torch.optim.SGD(net.parameters(), 0.1), scaler, average
def train(model, opt, scaler, average, shadow, steps, at=lambda place, step: None):
    for step in range(steps):
        opt.zero_grad()
        scaler.scale(model(torch.ones_like(shadow[0])).square().sum()).backward()
        at("before", step)
        scaler.unscale_(opt)
        at("unscaled", step)
        scaler.step(opt)
        at("after", step)
        scaler.update()
        average.update_parameters(model)
        for kept, weight in zip(shadow, model.parameters()):
            kept.lerp_(weight.detach(), 0.5)
def numbers(net, scaler, average, shadow):
    held = [*net.parameters(), *average.parameters(), *shadow]
    return [round(n, 9) for it in held for n in it.flatten().tolist()], scaler.get_scale()
def twin(steps):
    net, opt, scaler, average = make("cpu")
    shadow = [it.detach().clone() for it in net.parameters()]
    train(net, opt, scaler, average, shadow, steps)
    return numbers(net, scaler, average, shadow)
"""


@pytest.mark.any_pool
@pytest.mark.parametrize(
    ("place", "fault", "steps"),
    [
        ("after", "1 / (rank - 1), dist.barrier()", 4),
        ("after", "1 / rank", 4),
        ("unscaled", "1 / (rank - 1), dist.barrier()", 3),
        ("before", "1 / rank", 4),
    ],
)
def test_a_scaler_and_averages_belong_to_the_same_step(nb, place, fault, steps):
    nb.run(FOLLOWED)
    nb.fails(
        f"""
        %%ddp
        net, opt, scaler, average = make(device)
        ddp, shadow = DDP(net), [it.detach().clone() for it in net.parameters()]
        at = lambda *now: now == ({place!r}, 3) and ({fault})
        train(ddp, opt, scaler, average, shadow, 9, at)
        """,
        "RankError",
    )
    for more in 0, 2:
        nb.run(f"%%ddp\ntrain(ddp, opt, scaler, average, shadow, {more})")
        expected = nb.value(f"twin({steps + more})")
        assert all(it == expected for it in nb.on_ranks("numbers(net, scaler, average, shadow)"))


@pytest.mark.any_pool
def test_an_error_inside_a_checkpoint_leaves_no_hook_for_the_next_cell(nb):
    nb.run("from torch.utils.checkpoint import checkpoint; x = torch.ones(2, requires_grad=True)")
    nb.fails("%%ddp\ncheckpoint(lambda it: it.exp()[5], x, use_reentrant=False)", "RankError")
    nb.run("%%ddp\n(found,) = torch.autograd.grad((x * x * x).sum(), x)")
    assert nb.value("found.tolist()") == [3, 3]


@pytest.mark.any_pool
def test_a_function_that_has_trained_frees_its_variables_as_it_returns(nb):
    nb.run("""
        import gc, weakref
        def train():
            net = nn.Linear(2, 1).to(device)
            opt = torch.optim.SGD(net.parameters(), 0.1)
            net(held := torch.ones(2, device=device)).sum().backward(); opt.step()
            return weakref.ref(held)
        def is_freed():
            gc.disable(); held = train(); time.sleep(0.3); gc.enable()
            return held() is None
    """)
    nb.on_ranks("is_freed()")  # torch's own imports leave cycles
    assert set(nb.on_ranks("is_freed()")) == {True}
