"""Cells that are wrong without an error get one warning. Correct ones get none."""

import pytest

from nb_ddp.diagnose import checks
from nb_ddp.model.protocol import Observations, Weights

MISTAKES = {
    "drift": (
        "opt = torch.optim.SGD(net.parameters(), 0.1)\n"
        "net(torch.full((1, 1), rank + 1.0)).sum().backward(); opt.step()",
        "`net` has drifted apart: its weights on rank 1 differ from those on rank 0",
    ),
    "nan": ("net.bias.data.fill_(float('inf'));", "`net` has NaN or Inf weights on ranks 0-1"),
    "same_batches": (
        "m = DDP(net)\nfor x in DataLoader(torch.rand(6, 1), shuffle=True): m(x).sum().backward()",
        "Every rank trained on the same batches",
    ),
    "sampler_epoch": (
        "loader = DataLoader(range(4), sampler=DistributedSampler(range(4)))\n"
        "for epoch in range(3): list(loader)",
        "the same order 3 times. Call `sampler.set_epoch(epoch)`",
    ),
    "shared_file": (
        "torch.save(net, 'net.pt')\nwith open('log.txt', 'w') as file: file.write('x')",
        "log.txt, {folder}/net.pt (ranks 0-1)",
    ),
    "devices": ("nn.DataParallel(nn.ReLU());", "`nn.DataParallel` inside ranks 0-1"),
}


@pytest.mark.parametrize("name", MISTAKES)
def test_a_mistake_warns_once_and_can_be_turned_off(nb, name):
    source, words = MISTAKES[name]
    nb.run("net = alias = nn.Linear(1, 1)")
    (warning,) = nb.run(f"%%ddp\n{source}").warnings
    assert words.format(folder=nb.folder) in warning and f"(check: {name})" in warning
    assert nb.run("%%ddp\nnet;").warnings == []
    nb.run(f"net = nn.Linear(1, 1)\n%config DDP.skip_checks = [{name!r}]")
    assert nb.run(f"%%ddp\n{source}").warnings == []


def test_drift_is_found_whatever_the_wrapping(nb):
    cell = nb.run(
        """
        %%ddp
        parts = {"net": DDP(nn.Linear(1, 1))}
        parts["net"].module.bias.data[0] = float("nan") if rank else 0
        """
    )
    assert len(cell.warnings) == 2
    assert "`parts['net']` has NaN or Inf weights on rank 1" in cell.warnings[0]
    assert "`parts['net']` has drifted" in cell.warnings[1]


def test_correct_code_is_quiet(nb):
    nb.run("net = nn.Sequential(nn.Linear(1, 2), nn.BatchNorm1d(2)); data = torch.rand(16, 1)")
    source = """
        %%ddp
        import tempfile
        m, sampler = DDP(net), DistributedSampler(data)
        loader, opt = DataLoader(data, 4, sampler=sampler), torch.optim.Adam(m.parameters())
        in_order = DistributedSampler(data, shuffle=False)
        next(iter(loader))
        for epoch in range(3):
            sampler.set_epoch(epoch)
            for x in loader: opt.zero_grad(); m(x).square().sum().backward(); opt.step()
            with torch.no_grad(): m(data); list(in_order)
            if rank == 0: torch.save(net.state_dict(), "best.pt")
            for name, mode in (f"log{rank}.txt", "w"), ("all.txt", "a"), (os.devnull, "w"):
                open(name, mode).close()
        stage = nn.Linear(1, 1 + rank)
        """
    assert nb.run(source).warnings == nb.run(source).warnings == []


def test_an_unknown_check_is_refused(nb):
    assert "no check 'drfit'" in nb.run("%config DDP.skip_checks = ['drfit']").text


def test_a_hard_coded_first_gpu_is_reported(nb):
    from nb_ddp.compat import machine

    if machine.snapshot().cards:
        pytest.skip("this needs a rehearsal, and the machine has a GPU")
    nb.run("def place(x): return x.to('cuda:0') if torch.cuda.is_available() else x")
    (warning,) = nb.run("%%ddp --gpus 2\nplace(1);").warnings
    assert 'hard-coded "cuda:0"' in warning
    assert nb.run("%%ddp --cpus 2\nplace(1);").warnings == []


def test_memory_on_another_ranks_gpu():
    notes = {0: Observations(), 1: Observations(foreign_gpus={0: 2 << 20})}
    ((_, words),) = checks.about_conduct(notes, ranks_per_host=2)
    assert "Rank 1 holds 2.0 MiB on cuda:0" in words


@pytest.mark.parametrize(
    ("first", "second", "is_clash"),
    [
        ((7, "a's disk"), (7, "b's disk"), False),
        ((7, "a's disk"), (7, "a's disk"), True),
        ((7, "a's disk"), (7, None), True),
        ((7, None), (7, None), True),
        ((7, None), (8, None), False),
    ],
)
def test_two_hosts_clash_only_over_a_file_that_they_share(first, second, is_clash):
    notes = {0: Observations(written={"out": first}), 1: Observations(written={"out": second})}
    assert bool(list(checks.about_conduct(notes, ranks_per_host=1))) == is_clash


def test_a_model_spread_over_gpus():
    weights = dict.fromkeys((0, 1), Weights(b"layout", b"same", True, gpus=2))
    ((_, words),) = checks.about_weights("llm", weights, compare=True)
    assert "`llm` is spread over several GPUs inside ranks 0-1" in words
