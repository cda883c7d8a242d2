"""An error or a wait names the first thing that went wrong."""

import pytest

pytestmark = pytest.mark.slow_on_gpus

WRAP = "%%ddp\nm = DDP(nn.Linear(1, 1).to(device)); x = torch.ones(1, 1, device=device)\n"


@pytest.mark.parametrize("after", ["", "dist.barrier()"])
@pytest.mark.any_pool
def test_a_break_on_one_rank_is_the_cause(nb, after):
    loop = "for step in range(5):\n    m(x).sum().backward()\n    if rank == 0 and step == 2: break"
    error = nb.fails(f"{WRAP}{loop}\n{after}", "HangError").traceback
    assert "Rank 0 left a loop that rank" in error and "(line 3: for step in range(5):)" in error
    assert "`break` (line 5: if rank == 0 and step == 2: break)" in error
    assert "numbers of batches" not in error


@pytest.mark.any_pool
def test_a_break_is_the_cause_though_the_hosts_have_run_ahead(nb):
    loop = "for step in range(5):\n    dist.all_reduce(x)\n    if rank == 0 and step == 2: break"
    error = nb.fails(f"{WRAP}{loop}\ntorch.cat([x, x]).cpu()", "HangError").traceback
    assert error.count("`break` (line 5: if rank == 0 and step == 2: break)") == 1


@pytest.mark.any_pool
def test_a_return_from_the_loop_over_epochs(nb):
    source = """
def fit():
    for epoch in range(3):
        for _ in DataLoader(range(4)): m(x).sum().backward()
        if rank == 1:
            return
fit()"""
    assert "`return` (line 8, in fit" in nb.fails(WRAP + source, "HangError").traceback


@pytest.mark.any_pool
def test_uneven_data_is_not_blamed_on_a_break(nb):
    loop = "for i in DataLoader(range(2 + rank)):\n    m(x).sum().backward()\n    if i > 9: break"
    error = nb.fails(WRAP + loop, "HangError").traceback
    assert "different numbers of batches" in error and "`break`" not in error


@pytest.mark.any_pool
def test_join_is_not_advised_inside_join(nb):
    loop = (
        "with m.join():\n"
        "    for _ in range(1 + rank): m(x).sum().backward(); dist.all_reduce(x.repeat(9, 1))"
    )
    error = nb.fails(WRAP + loop, "HangError").traceback
    assert "Inside `join()`" in error and "with ddp.join()" not in error


@pytest.mark.parametrize(
    "call",
    [
        "dist.all_gather([torch.empty_like(mine) for _ in range(world_size)], mine)",
        "dist.gather(mine, None if rank else [mine.clone() for _ in range(world_size)])",
        "dist.all_reduce(mine)",
    ],
)
@pytest.mark.any_pool
def test_unequal_sizes_are_named_and_the_weights_survive(nb, call):
    nb.run("net = nn.Linear(1, 1); nn.init.zeros_(net.bias)")
    error = nb.fails(
        f"""
        %%ddp
        m = DDP(net.to(device)); opt = torch.optim.SGD(m.parameters(), 1)
        m(torch.full((1, 1), rank + 1.0, device=device)).sum().backward(); opt.step()
        mine = torch.zeros(3 + rank, device=device); mine.sum().item()
        {call}
        """,
        "HangError",
    ).traceback
    assert "(float32[3]" in error and "(float32[4]" in error and "the pool is ready" in error
    assert nb.value("net.bias.item()") == -1


def test_a_disagreement_is_named_though_the_error_came_later(nb):
    """gloo lets it pass. On the simulator it is a hang, which other tests name."""
    error = nb.fails(
        """
        %%ddp
        count = torch.ones(1, device=device, dtype=torch.int32 if rank else torch.float32)
        if rank: time.sleep(0.3)
        works = [dist.all_reduce(it, async_op=True) for it in (count, count.float() + 1)]
        for work in works: work.wait()
        for _ in range(100): dist.all_reduce(torch.ones(1, device=device))
        assert count.item() == world_size
        """,
        "RankError",
    ).traceback
    assert "Before that, the ranks disagree on collective" in error and "int32[1]" in error


@pytest.mark.any_pool
def test_a_stuck_worker_is_what_a_rank_waits_for(nb):
    cell = nb.start(
        """
        %%ddp
        class Slow(Dataset):
            def __len__(self): return 4
            def __getitem__(self, i): time.sleep(600 * (rank == 1 and i == 1)); return i
        for i in DataLoader(Slow(), num_workers=2): dist.barrier()
        """
    )
    nb.wait(cell, until="waits for DataLoader worker 1 (pid ")
    nb.interrupt()
    assert "(waits for DataLoader worker 1 (pid " in nb.wait(cell).traceback


@pytest.mark.any_pool
def test_a_straggler_is_named_in_plain_output(nb):
    cell = nb.start(
        f"{WRAP}while True:\n    time.sleep(0.1 * (rank == 1))\n"
        "    m(x).sum().backward(); m.module.bias.grad.item()"
    )
    nb.wait(cell, until="Rank 1 keeps the others waiting, mostly at line 4: time.sleep")
    nb.interrupt()
    assert nb.wait(cell).error == "KeyboardInterrupt"


@pytest.mark.any_pool
def test_the_wrapper_hides_an_attribute(nb):
    assert "use `.module.in_features`" in nb.fails(WRAP + "m.in_features", "RankError").traceback
    assert "Hint" not in nb.fails(WRAP + "m.in_faetures", "RankError").traceback
