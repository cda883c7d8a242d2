"""Where the step time goes: each verdict on a job that has that cause, and none on a sound one."""

import re

import pytest

from nb_ddp.diagnose.costs.pace import StepTimes
from nb_ddp.model.costs import Sample, Timings
from nb_ddp.model.host import Host
from nb_ddp.model.layout import Layout
from nb_ddp.model.lines import Lines

# Sleeping stands for work, so that the cores of a busy machine decide nothing.
JOB = """
class Slow(Dataset):
    def __init__(self, seconds): self.seconds = seconds
    def __len__(self): return 4096
    def __getitem__(self, index): time.sleep(self.seconds); return torch.ones(8) * index
def work(seconds): time.sleep(seconds)
def train(loading=0, each_step=lambda step: None, ballast=1, steps=25, **options):
    model = nn.Linear(8, 1); model.ballast = nn.Parameter(torch.zeros(ballast))
    model.register_forward_hook(lambda module, _, out: out + module.ballast[0])
    net, opt = DDP(model.to(device)), torch.optim.SGD(model.parameters(), 1e-9)
    data = Slow(loading)
    loader = DataLoader(data, 2, sampler=DistributedSampler(data), **options)
    for step, x in zip(range(steps), loader):
        each_step(step)
        net.zero_grad(); (loss := net(x.to(device)).sum()).backward(); opt.step(); loss.item()
"""
CAUSES = "is the bottleneck|is a straggler|take turns"


def run(nb, source):
    nb.run(JOB)
    return nb.run(f"%%ddp --plain\n{source}").text


def shares(text):
    found = re.search(r"([\d.]+) steps/s \(data (\d+)%, computing (\d+)%, other ranks (\d+)%", text)
    return [float(each) for each in found.groups()]


@pytest.mark.any_pool
class TestOnRanks:
    def test_a_balanced_job_has_shares_and_no_verdict(self, nb):
        text = run(nb, "train(0.015, lambda step: work(0.12), steps=18)")
        rate, data, computing, waiting = shares(text)
        assert 2 < rate < 1 / 0.15 and 5 <= data <= 30 and computing >= 40, text
        assert abs(data + computing + waiting - 100) <= 2 and not re.search(CAUSES, text), text
        assert "steps/s" not in run(nb, "train(steps=5)")

    def test_the_loader(self, nb, ranks):
        text = run(nb, "train(0.05)")
        assert re.findall(CAUSES, text) == ["is the bottleneck"] and shares(text)[1] >= 40, text
        assert re.search(
            rf"The loader .* 0 workers a rank, and \d+ cores? for {ranks.count} ", text
        )
        assert "Loading mostly waits" in text and "`num_workers=4`" in text, text

    @pytest.mark.slow
    def test_equally_slow_loaders_that_are_out_of_phase(self, nb):
        late = "num_workers=1, worker_init_fn=lambda _: time.sleep(0.12 * (rank > 0))"
        text = run(nb, f"train(0.06, {late})")
        assert re.findall(CAUSES, text) == ["is the bottleneck"] and "The loader" in text, text

    def test_a_straggler(self, nb):
        text = run(
            nb, "def extra(step):\n    if rank == 1:\n        time.sleep(0.1)\ntrain(0, extra)"
        )
        assert re.findall(CAUSES, text) == ["is a straggler"], text
        assert "Rank 1 is a straggler, mostly at line 4, in extra: time.sleep(0.1)" in text, text

    @pytest.mark.slow_on_gpus
    def test_ranks_that_take_turns(self, nb):
        text = run(nb, "train(0, lambda step: work(0.2 * (step % world_size == rank)))")
        assert re.findall(CAUSES, text) == ["take turns"], text

    def test_workers_that_are_forked_during_a_timed_step_live(self, nb):
        epoch = "[*DataLoader(range(2), num_workers=1)] if step == 3 else work(0.05)"
        assert "terminate" not in run(nb, f"train(0, lambda step: {epoch}, steps=5)")

    @pytest.mark.slow_on_gpus
    def test_a_hang_in_a_timed_step_is_proven(self, nb):
        nb.run(JOB)
        hang = "work(0.05) if step < 5 else dist.barrier() if rank else sys.exit()"
        nb.fails(f"%%ddp\nimport sys\ntrain(0, lambda step: {hang})", "HangError")

    @pytest.mark.slow_on_gpus
    def test_communication(self, nb, ranks):
        text = run(
            nb,
            "_big = torch.zeros(1 << 22, device=device)\n"
            "def exchange(step=0):\n"
            "    for _ in range(4): dist.all_reduce(_big)\n"
            "    _big[0].item()\n"
            "_once = torch.tensor(min(__import__('timeit').repeat(exchange, number=1, repeat=3)))\n"
            "dist.all_reduce(_once, dist.ReduceOp.MIN)\n"
            "train(0, exchange, ballast=1 << 18, steps=13 + int(3 / _once))",
        )
        link = "PCIe|NVLink" if ranks.kind == "gpu" else "gloo's loopback"
        assert re.search(rf"Communication is .* 65.0 MiB a step over ({link})", text), text


def conclude(
    layout, waits, data=0.0, workers=0, cores=8, loading=None, is_in_doubt=False, busy=None
):
    """`waits` has each rank's share of a step of 0.1 s."""
    times = StepTimes(range(layout.size), layout, Lines(""))
    for rank, wait in enumerate(waits):
        on_host = loading or data
        seconds = 0.1, data / 10, on_host / 10, wait / 10
        samples = [Sample(n, 1, *seconds, 8 << 20, is_in_doubt) for n in range(50)]
        times.take(rank, Timings(50, 5.0, 5 * on_host, samples, workers, cores, busy), None)
    return times.conclude()


def test_the_fix_for_a_loader_goes_by_the_cores():
    assert "`num_workers=3`" in conclude(Layout(2), [0, 0], 0.6)[1]
    assert "no core for more" in conclude(Layout(2), [0, 0], 0.6, workers=3, busy=3.5)[1]
    assert "`num_workers=6`" in conclude(Layout(2), [0, 0], 0.6, workers=3, busy=0.1)[1]


def test_gpus_that_wait_only_because_their_hosts_are_out_of_phase():
    assert "Rank 1 is a straggler" in conclude(Layout(2), [0.6, 0])[1]
    assert len(conclude(Layout(2), [0.6, 0], is_in_doubt=True)) == 1
    assert "The loader" in conclude(Layout(2), [0.7, 0.1], 0.2, loading=0.9)[1]


def test_between_hosts_the_link_is_the_network():
    layout = Layout(2, hosts=(Host("a", "ssh"), Host("b", "ssh")))
    assert conclude(layout, [0.7, 0.7]) == [
        "10 steps/s (data 0%, computing 30%, other ranks 70%)",
        "Communication is the bottleneck: 70% of the time (70 ms a step) goes to exchanging "
        "8.0 MiB a step over the network between a, b. "
        "Compute more between all-reduces: a larger batch, "
        "or accumulation under `no_sync()`. Or send less, with DDP's `bf16_compress_hook`.",
    ]
