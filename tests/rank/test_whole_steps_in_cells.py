"""What a notebook sees of stops at a step, of torn steps and of rescues."""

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
    assert "it may hold half a step" in cell.text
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
