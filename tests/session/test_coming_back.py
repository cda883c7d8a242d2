"""What returns, what stays, and that the kernel is never stale in silence."""

import pytest


def test_out_and_no_out_and_pull(nb):
    nb.run("log = []; gone = 1")
    cell = nb.run("%%ddp --out a,typo\na = b = rank + 1; log.append(1); del gone")
    assert "back: a" in cell.text and "stayed on the ranks: log, b, gone" in cell.text
    assert "typo" in cell.warnings[0]
    assert "newest `log` is only on the ranks" in nb.run("log").text
    nb.run("%%ddp --no-out\nc = 3")
    assert nb.on_ranks("b, c, log") == [(1, 3, [1]), (2, 3, [1])]
    assert nb.value("sorted({'a', 'b', 'c', 'gone'} & set(dir()))") == ["a", "gone"]
    assert "only on the ranks: c" in nb.run("%ddp status").text
    nb.run("%ddp pull b")
    assert nb.value("b, 'c' in dir()") == (1, False)
    nb.run("%ddp pull")
    assert nb.value("c, log, 'gone' in dir()") == (3, [1], False)
    assert "no variable `zzz`" in nb.fails("%ddp pull zzz", "StateError").traceback


@pytest.mark.parametrize("edit", ["weight.data.fill_(3)", "weight.data = torch.full((4, 4), 3.0)"])
@pytest.mark.parametrize(
    "replacing",
    ["model[0].weight = nn.Parameter(torch.ones(4, 4))", "fsdp.fully_shard(model)"],
    ids=["assigned", "sharded"],
)
def test_an_edit_of_a_part_that_the_ranks_have_replaced_reaches_none_of_them(nb, replacing, edit):
    nb.run("model = nn.Sequential(nn.Linear(4, 4)); nn.init.ones_(model[0].weight)")
    nb.run(f"%%ddp --no-out\nfrom torch.distributed import fsdp\n{replacing}")
    nb.run(f"model[0].{edit}")
    assert "Run `%ddp pull model`" in nb.run("%%ddp --no-out\nmodel;").text
    look = "%%ddp --no-out\nassert model[0].weight.detach().eq({}).all()"
    nb.run(look.format(1))
    nb.run("%ddp pull model")
    nb.run("model[0].weight.data.fill_(3)")
    assert "pull model" not in nb.run(look.format(3)).text


def test_gather(nb):
    nb.run("%%ddp\nclass Box: pass\nbox = Box(); box.t = torch.ones(2) * rank\nif rank: lone = 1")
    assert nb.value("[(type(b) is Box, b.t.sum().item()) for b in nb_ddp.gather('box')]") == [
        (1, 0),
        (1, 2),
    ]
    assert "`lone` on rank 0" in nb.fails("nb_ddp.gather('lone')", "StateError").traceback


def test_one_value_that_cannot_return_costs_nothing_else(nb):
    nb.run("net = nn.Linear(1, 1); KERNEL = os.getpid(); lr = 1")
    cell = nb.run(
        """
        %%ddp
        import threading
        class Homebody:
            def __reduce__(self): return refuse, ()
        def refuse(): raise ValueError("not in the kernel")
        class Runner:
            def lr(self): return lr
        net.weight.data.fill_(4); net.lock = threading.Lock()
        stream, homebody, score = (n for n in [1, 2]), [Homebody()], 0.9
        runner = Runner(); runner.stream = stream
        loader = DataLoader([1, 2], num_workers=1, persistent_workers=True); list(loader);
        """
    )
    assert nb.value("net.weight.item(), score") == (4, 0.9)
    for words in ("net.lock (lock)", "stream (generator)", "not in the kernel", "loader._iterator"):
        assert words in cell.text
    nb.run("lr = 2; net.bias.data.fill_(1)")
    assert (
        nb.on_ranks("next(stream), runner.lr(), net.bias.item(), len(homebody)")
        == [(1, 2, 1, 1)] * 2
    )
    assert "stayed" not in nb.run("%%ddp\ndel loader").text


def test_a_value_that_leads_into_the_rank_stays(nb):
    source = "%%ddp\nthreads = __import__('threading').enumerate(); count = len(threads)"
    assert "stayed on the ranks: threads" in nb.run(source, deadline=30).text
    assert nb.value("count") >= 2


def test_results_return_after_an_error(nb):
    nb.fails("%%ddp\ndone = 1\n1 / 0\ndone = 2", "RankError")
    assert nb.value("done") == 1


def test_an_interrupt_while_applying_leaves_all_of_the_results(nb):
    nb.run(
        """
        import signal
        KERNEL = os.getpid()
        class Tripwire:
            def __init__(self): self.n = 1
            def __setstate__(self, state):
                if os.getpid() == KERNEL: os.kill(KERNEL, signal.SIGINT); time.sleep(0.1)
        before, after = [], []
        """
    )
    nb.fails(
        "%%ddp\nbefore.append(1); wire = Tripwire(); after.append(2); last = 3", "KeyboardInterrupt"
    )
    assert nb.value("before, type(wire).__name__, after, last") == ([1], "Tripwire", [2], 3)
    assert nb.on_ranks("after") == [[2], [2]]


@pytest.fixture
def too_big(nb):
    nb.run(
        """
        %config DDP.return_limit = 100_000
        model = nn.Linear(300, 300); models = {"a": model}; row = model.weight.data[0]
        def peek(): return model.weight[0, 0].item()
        """
    )
    cell = nb.run("%%ddp\nmodel.weight.data.fill_(2); small = 1")
    assert "back: small" in cell.text and "stayed on the ranks: model (351" in cell.text
    assert "fetched" not in nb.run("small").text
    return nb


@pytest.mark.parametrize(
    "reading",
    [
        "seen = model.weight[0, 0].item()",
        "seen = peek()",
        "seen = models['a'].weight[0, 0].item()",
        "seen = row[0].item()",
        "%time seen = peek()",
        "seen = eval('pe' + 'ek()')",
    ],
)
def test_a_big_result_is_fetched_when_first_read(too_big, reading):
    assert "fetched from rank 0: model" in too_big.run(reading).text
    assert too_big.value("seen") == 2


@pytest.mark.slow
def test_a_big_result_is_fetched_before_a_resize_and_uneven_values_warn(too_big):
    nb = too_big
    nb.run("%%ddp\nsampler = DistributedSampler(range(8)); same = [1]; norm = nn.BatchNorm1d(1)")
    nb.fails(
        "%%ddp\nnorm(torch.rand(4, 1) + rank); shard = torch.ones(50_000) * rank; 1 / 0",
        "RankError",
    )
    maker = nb.value("len(In) - 3")
    cell = nb.run("%%ddp --cpus 3\nprint(peek(), same, norm.eps, sampler.rank); shard;")
    assert cell.lines(2) == ["2.0 [1] 1e-05 0"]
    first, second = cell.warnings
    assert first.startswith("`sampler` differed") and f"Run Cell In[{maker}] again" in first
    assert second.startswith("`shard` differed") and f"Run Cell In[{maker + 1}] again" in second


def test_a_big_result_is_fetched_before_a_stop(too_big):
    too_big.run("%ddp stop")
    assert too_big.value("peek()") == 2
