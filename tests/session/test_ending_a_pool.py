"""All that only the ranks have outlasts their pool, or is named before it ends."""

import pytest

pytestmark = pytest.mark.any_pool

MAIN = """
%%ddp
def main():
    net = nn.Linear(1, 1).to(device); nn.init.zeros_(net.bias)
    DDP(net)(torch.ones(1, device=device)).backward(); torch.optim.SGD(net.parameters(), 1).step()
main()
"""


@pytest.mark.parametrize("ending", ["%ddp stop", "%ddp restart", "%ddp start --cpus 1"])
@pytest.mark.slow_on_gpus("%ddp st")
def test_every_part_is_kept_and_goes_back_to_its_rank(nb, ranks, ending):
    nb.run("data = torch.arange(8); model = nn.Linear(1, 1)")
    nb.run("""
        %%ddp
        preds = {n: 2 * n for n in range(8)[rank::world_size]}
        loader = DataLoader(data, sampler=DistributedSampler(data, shuffle=False))
        holder = {"rank": rank, "model": model}
        if rank == 0: first = 1
    """)
    nb.run("%%ddp --ranks 1\nlone = 'one'")
    nb.run("%%ddp --no-out\n_hidden = 5 + rank; same = 3")
    nb.run(MAIN.replace("%%ddp", "%%ddp --out main"))
    assert "trained_model" in nb.run(ending).text
    assert nb.value("trained_model.bias.item(), _hidden") == (-1, 5)
    assert nb.value("nb_ddp.merge('preds')") == {n: 2 * n for n in range(8)}
    assert nb.value("nb_ddp.gather('_hidden')") == [5 + rank for rank in range(ranks.count)]
    assert set(nb.value("nb_ddp.gather('same')")) == {3}
    assert "on rank" in nb.fails("nb_ddp.gather('first')", "StateError").traceback
    nb.run("%ddp pull same lone")
    assert nb.value("lone") == "one"

    nb.run(f"%ddp start {ranks.flag}")
    nb.run("data += 10; holder['new'] = 0")
    found = nb.on_ranks("int(next(iter(loader))), holder['rank'], holder['model'] is model")
    assert found == [(10 + rank, rank, True) for rank in range(ranks.count)]
    assert nb.run("%%ddp --ranks 1 --plain\nprint(lone, min(preds))").lines(1) == ["one 1"]
    nb.run("holder['lr'] = 1")
    assert nb.on_ranks("holder['lr'] + holder['rank'] + holder['new']") == list(
        range(1, ranks.count + 1)
    )


@pytest.mark.slow_on_gpus
def test_a_later_change_in_the_kernel_wins(nb, ranks):
    nb.run("%%ddp\ncount, seen = rank, [rank]")
    nb.run("%ddp restart")
    nb.run("count = 0; seen.clear()")
    assert nb.on_ranks("count, seen") == [(0, [])] * ranks.count


@pytest.mark.parametrize("who", ["True", "rank == 1"])
@pytest.mark.slow_on_gpus
def test_what_cannot_travel_is_named_before_anything_ends(nb, who):
    nb.run(f"%%ddp\nstream = (n for n in [7]) if {who} else None\ngroup = dist.new_group()")
    pids = nb.on_ranks("os.getpid()")
    for ending in (
        "%ddp stop",
        "%ddp restart",
        "%%ddp --cpus 1\npass",
        "nb_ddp.run(int, fresh=True)",
    ):
        words = nb.fails(ending, "StateError").traceback
        assert "stream" in words and "--discard" in words and "group" not in words
    assert nb.on_ranks("os.getpid()") == pids and nb.on_ranks("stream and next(stream)")[1] == 7
    assert "Lost with the ranks: the newest stream" in nb.run("%ddp stop --discard").text


def test_a_killed_rank_costs_only_its_own_part(nb, ranks):
    nb.run("%%ddp --no-out\nprecious = 42\nshare = [rank]")
    nb.fails("%%ddp\nif rank == 1: os.kill(os.getpid(), 9)", "RankError")
    assert nb.value("precious") == 42
    assert "rank 1 was lost" in nb.fails("nb_ddp.gather('share')", "StateError").traceback


def test_a_module_that_the_kernel_cannot_import_does_not_hold_up_a_stop(nb):
    (nb.folder / "for_ranks.py").write_text("import os\nrank = os.environ['RANK']\n")
    assert "stayed on the ranks: for_ranks" in nb.run("%%ddp\nimport for_ranks").text
    assert "Lost" not in nb.run("%ddp stop").text
