"""A deadlock is proven and named. Slow work never is."""

import pytest
import torch


@pytest.fixture(scope="module")
def three_ranks(tmp_path_factory):
    from notebook_driver import Notebook

    notebook = Notebook(tmp_path_factory.mktemp("three"))
    notebook.run("%ddp start --cpus 3")
    yield notebook
    notebook.close()


def assert_hang(nb, source, *phrases):
    """The error has these phrases, and the same processes then add up correctly."""
    pids = nb.on_ranks("os.getpid()")
    message = " ".join(nb.fails(source, "HangError").traceback.split())
    assert [phrase for phrase in phrases if phrase not in message] == [], message
    nb.run("%%ddp\ntotal = torch.full((4,), 10.0, device=device); dist.all_reduce(total)")
    assert nb.on_ranks("os.getpid(), total[0].item()") == [(pid, 10 * len(pids)) for pid in pids]


HANGS_ON_ANY_POOL = {
    "uneven batches": (
        "m, x = DDP(nn.Linear(2, 1).to(device)), torch.ones(1, 2, device=device)\n"
        "for _ in range(4 if rank else 3): m(x).sum().backward()",
        "rank 0 finished the cell after 3 training steps",
        "{others} line 3: for _ in range(4 if rank else 3): m(x).sum().backward()",
        "ddp.join()",
    ),
    "kinds": (
        "if rank == 0: dist.barrier()\nelse: dist.all_reduce(torch.ones(4, device=device))",
        "rank 0 barrier line 2",
        "{others} all_reduce(float32[4]) line 3",
    ),
    "both receive": (
        "dist.recv(torch.zeros(1, device=device), src=rank ^ 1)",
        "waits in recv from rank 1",
        "waits in recv from rank 0",
        "isend",
    ),
}
HANGS = {
    "uneven batches, then a barrier": (
        "m = DDP(nn.Linear(2, 1))\nfor _ in range(3 + rank):\n"
        "    m(torch.ones(1, 2)).sum().backward()\ndist.barrier()",
        "rank 0 barrier line 5",
        "rank 1 all_reduce(float32[3])",
        "rank 0: 3; rank 1: 4",
    ),
    "order": (
        "steps = [dist.barrier, lambda: dist.broadcast(torch.ones(1), 1)]\n"
        "for step in steps[::1 - 2 * rank]: step()",
        "rank 0 barrier",
        "rank 1 broadcast(float32[1], root 1)",
    ),
    "roots": ("dist.broadcast(torch.ones(1), 1 - rank)", "root 1", "root 0"),
    "types, which complete": (
        "dist.all_reduce(torch.ones(2, dtype=[torch.float32, torch.int32][rank]))",
        "all_reduce(float32[2])",
        "all_reduce(int32[2])",
    ),
    "both send": ("dist.send(torch.zeros(1), dst=1 - rank)", "send to rank 1", "send to rank 0"),
    "tags": (
        "(dist.recv if rank else dist.send)(torch.zeros(1), 1 - rank, tag=rank)",
        "send to rank 1",
    ),
    "any source": ("if rank: dist.recv(torch.zeros(1))", "recv from any rank"),
    "waited for later": (
        "if rank:\n    work = dist.all_reduce(torch.ones(1), async_op=True)\n    work.wait()",
        "rank 1 line 4: work.wait()",
    ),
    "a future": (
        "if rank: dist.all_reduce(torch.ones(1), async_op=True).get_future().wait()",
        "which rank 0 will never join",
    ),
    "in DDP's constructor": ("if rank == 0: DDP(nn.Linear(1, 1))", "rank 0 line 2", "all_gather"),
    "in a buffer broadcast": (
        "m = DDP(nn.BatchNorm1d(1))\ndef evaluate(): m(torch.rand(2, 1))\nif rank: evaluate()",
        "line 3, in evaluate",
        "broadcast",
        "ddp.module",
    ),
    "in object collectives": ("if rank: dist.all_gather_object([0, 0], 1)", "all_gather"),
    "new_group": ("if rank: dist.new_group([0, 1])", "Every rank must call `new_group`"),
    "monitored_barrier": ("if rank == 0: dist.monitored_barrier()", "monitored_barrier"),
    "after unequal sends": (
        "for _ in range(3): (dist.recv if rank else dist.send)(torch.zeros(1), 1 - rank)\n"
        "dist.barrier()\nif rank: dist.barrier()",
        "rank 1 line 4",
    ),
}


@pytest.mark.parametrize("name", HANGS)
@pytest.mark.needs_gloo_of_torch_2_8(
    "uneven batches, then a barrier", "in DDP's constructor", "in a buffer broadcast"
)
@pytest.mark.slow("uneven batches, then a barrier")
def test_a_hang_is_named(nb, name):
    source, *phrases = HANGS[name]
    assert_hang(nb, f"%%ddp --cpus 2\n{source}", *phrases)


@pytest.mark.any_pool
@pytest.mark.parametrize("name", HANGS_ON_ANY_POOL)
def test_a_hang_is_named_on_any_pool(nb, ranks, name):
    source, *phrases = HANGS_ON_ANY_POOL[name]
    others = "rank 1" if ranks.count == 2 else f"ranks 1-{ranks.count - 1}"
    assert_hang(nb, f"%%ddp\n{source}", *(phrase.format(others=others) for phrase in phrases))


def test_a_group_in_a_default_argument_is_replaced(nb):
    nb.run("%%ddp\ndef meet(group=dist.group.WORLD): dist.barrier(group)")
    assert_hang(nb, "%%ddp\nif rank: meet()", "barrier")
    assert nb.on_ranks("meet(), meet.__defaults__[0] is dist.group.WORLD") == [(None, True)] * 2


def test_a_collective_under_ranks(nb):
    assert_hang(nb, "%%ddp --ranks 0\ndist.barrier()", "rank 1 is not in --ranks")


def test_sizes_that_make_gloo_abort_are_named(nb):
    cell = nb.fails("%%ddp\ndist.all_reduce(torch.ones(4 + 4 * rank))", "HangError")
    assert "all_reduce(float32[4])  line 2" in cell.traceback
    assert "all_reduce(float32[8])  line 2" in cell.traceback
    nb.run("%%ddp\ndist.barrier()")


@pytest.mark.needs_gloo_of_torch_2_8
@pytest.mark.slow
def test_a_data_set_that_does_not_split_over_three(three_ranks):
    source = """
        %%ddp
        m = DDP(nn.Linear(1, 1))
        for x in torch.ones(8, 1, 1)[rank::world_size]: m(x).sum().backward()
        """
    assert_hang(three_ranks, source, "ranks 0-1 wait in all_reduce", "ranks 0-1: 3; rank 2: 2")


@pytest.mark.slow
def test_a_rank_that_joins_the_deadlock_late_is_in_the_report(three_ranks):
    nb, patience = three_ranks, "nb_ddp.pool.supervisor._LATECOMERS_MAY_TAKE"
    nb.run("import nb_ddp.pool.supervisor")
    source = "%%ddp\nif rank == 1: time.sleep(1)\nif rank < 2: dist.barrier()"
    nb.run(f"_usual = {patience}; {patience} = 600")  # so that the machine's speed plays no part
    try:
        assert_hang(nb, source, "ranks 0-1 wait in barrier", "rank 2 will never join")
    finally:
        nb.run(f"{patience} = _usual")


@pytest.mark.slow
def test_subgroups_hang_and_work_again(three_ranks):
    nb = three_ranks
    nb.run(
        """
        %%ddp
        low, high = dist.new_group([0, 1]), dist.new_group([1, 2])
        ends = {"group": dist.new_group([0, 2])}
        both = (low, high)
        if rank: pair = DDP(nn.Linear(1, 1), process_group=high)
        """
    )
    cycle = "%%ddp\ndist.barrier([low, high, ends['group']][rank])"
    assert_hang(nb, cycle, "of ranks 0-1", "of ranks 1-2", "of ranks 0, 2", "wait for each other")
    # A rank outside the deadlock may work on for ever, and does not hold up the proof.
    busy = "%%ddp\nif rank == 0: time.sleep(600)\nif rank == 1: dist.barrier(high)"
    assert_hang(nb, busy, "which rank 2 will never join", "rank 0 line 2")
    nb.run(
        """
        %%ddp
        x = torch.ones(1)
        if rank != 2: dist.barrier(both[0])
        if rank != 1: dist.all_reduce(x, group=ends["group"])
        if rank: pair(torch.full((1, 1), float(rank))).sum().backward()
        """
    )
    assert nb.on_ranks("x.item(), rank and pair.module.weight.grad.item()") == [
        (2, 0),
        (1, 1.5),
        (2, 1.5),
    ]


@pytest.mark.any_pool
@pytest.mark.slow_on_gpus
def test_slow_work_is_left_alone_and_the_view_says_who_waits(nb):
    cell = nb.run("%%ddp\nif rank == 0: time.sleep(20)\ndist.barrier()")
    assert "waits for rank 0 in barrier" in cell.text and "line 3: dist.barrier()" in cell.text
    assert "line 2: if rank == 0: time.sleep(20)" in cell.text


def test_torchs_own_timeouts_are_out_of_reach(nb):
    nb.run("%%ddp\ngroups = [dist.group.WORLD, dist.new_group([0, 1])]")
    days = "[g._get_backend(device).options._timeout.days for g in groups]"
    assert nb.on_ranks(days) == [[20, 20]] * 2


HEALTHY = {
    "asynchronous work in another order": """
        group = dist.new_group([0, 1]); x = torch.ones(1)
        if rank: work = dist.all_reduce(x, async_op=True); time.sleep(1.5); dist.barrier(group)
        else: dist.barrier(group); work = dist.all_reduce(x, async_op=True)
        work.wait()
        """,
    "a thread joins after its cell ends": """
        import threading
        def later(): time.sleep(1.5); dist.barrier()
        threading.Thread(target=later).start() if rank else dist.barrier()
        """,
    "a slow backward pass": """
        m = DDP(nn.Sequential(nn.Linear(1, 1), nn.Linear(1, 1)))
        m.module[0].weight.register_hook(lambda grad: time.sleep(1.5 * rank))
        m(torch.rand(1, 1) + rank).sum().backward()
        """,
    "a late sender": """
        if rank: time.sleep(1.5); dist.send(torch.ones(1), 0)
        else: dist.recv(torch.ones(1))
        """,
    "join": """
        m = DDP(nn.Linear(1, 1))
        with m.join():
            for _ in range(1 + 2 * rank):
                m(torch.ones(1, 1) * rank).sum().backward(); time.sleep(0.6)
        """,
}


@pytest.mark.parametrize("name", HEALTHY)
def test_no_false_alarm(nb, name):
    assert nb.run("        %%ddp" + HEALTHY[name]).warnings == []


@pytest.mark.parametrize(
    "call", ["dist.all_reduce(x, async_op=True)", "dist.isend(x, 1)", "dist.irecv(x, 1)"]
)
def test_a_leftover_never_pairs_with_the_next_cell(nb, call):
    (warning,) = nb.run(f"%%ddp\nx = torch.full((1,), 100.0)\nif rank == 0: work = {call}").warnings
    assert "Rank 0 left" in warning
    nb.run(
        """
        %%ddp
        y, z = torch.ones(1), torch.tensor([rank + 5.0])
        dist.all_reduce(y)
        for sender in (0, 1): (dist.send if rank == sender else dist.recv)(z, 1 - rank)
        """
    )
    assert nb.on_ranks("y.item(), z.item()") == [(2, 5), (2, 5)]


@pytest.mark.slow
def test_an_old_torch_says_once_which_proofs_it_lacks(new_notebook):
    nb = new_notebook(prelude="%load_ext nb_ddp")
    said = "".join(nb.run("%%ddp --cpus 1 --fresh\npass").text for _ in range(2))
    assert said.count("two hangs are not proven") == (torch.__version__ < "2.8")
