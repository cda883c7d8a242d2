"""NCCL and CUDA tensors, through `nb_ddp.run`. The functions that are not tests run on ranks."""

import copy
import os
import subprocess
import sys
import time

import psutil
import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP

import nb_ddp
from nb_ddp.compat import machine
from nb_ddp.doctor import report
from nb_ddp.jupyter import current

KEPT = {}  # each rank has its own, from call to call


def own_gpu():
    return torch.device("cuda", torch.cuda.current_device())


def describe():
    uuid = torch.cuda.get_device_properties(own_gpu()).uuid
    return dist.get_backend(), f"GPU-{uuid}", os.getpid()


def total():
    value = torch.ones(1, device=own_gpu())
    dist.all_reduce(value)
    return value.item()


def problem():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 1))
    return model, torch.optim.Adam(model.parameters(), 0.01), torch.randn(5, 8, 8)


def steps(model, optimizer, batches):
    for batch in batches:
        optimizer.zero_grad()
        model(batch).square().mean().backward()
        optimizer.step()


def train(model, optimizer, batches):
    share = batches[:, dist.get_rank() :: dist.get_world_size()].to(own_gpu())
    steps(DDP(model.to(own_gpu())), optimizer, share)


def assert_trains_like_one_process(model, optimizer, batches, **pool):
    twin, twin_optimizer = copy.deepcopy((model, optimizer))
    for _ in range(2):
        nb_ddp.run(train, model, optimizer, batches, **pool)
        steps(twin, twin_optimizer, batches)
        for each in (model, optimizer), (twin, twin_optimizer):
            each[1].param_groups[0]["lr"] /= 2
            steps(*each, batches[:1])
    torch.testing.assert_close(model.state_dict(), twin.state_dict(), atol=1e-4, rtol=1e-3)


def test_the_snapshot_agrees_with_torch():
    found = machine.snapshot()
    ask = "import torch; print(*torch.cuda.get_arch_list(), torch.cuda.device_count())"
    *architectures, count = subprocess.check_output([sys.executable, "-c", ask], text=True).split()
    assert sorted(found.torch.architectures) == sorted(architectures)
    assert len(found.gpus) == int(count)
    assert found.gpus[0].card.memory > 0
    assert [each for each in report.examine(found) if each.level == "problem"] == []


@pytest.mark.slow_on_gpus
def test_each_rank_is_on_its_own_gpu():
    seen = nb_ddp.run(describe, gpus="all")
    assert [each[:2] for each in seen] == [("nccl", gpu.uuid) for gpu in machine.snapshot().gpus]


def test_a_cpu_model_is_trained_and_cuda_never_starts_here():
    model, optimizer, batches = problem()
    nb_ddp.run(train, model, optimizer, batches, gpus=1)
    assert not torch.cuda.is_initialized()
    assert {p.device.type for p in model.parameters()} == {"cpu"}
    assert {p.grad.device.type for p in model.parameters()} == {"cpu"}


@pytest.mark.slow_on_gpus
def test_optimizer_state_follows_the_model_into_a_new_pool():
    model, optimizer, batches = problem()
    steps(model, optimizer, batches)
    assert_trains_like_one_process(model, optimizer, batches, gpus=1)


def draw():
    return torch.rand(3, device=own_gpu()).tolist()


def test_seeding_in_the_kernel_seeds_the_gpu():
    torch.manual_seed(3)
    first, second = nb_ddp.run(draw, gpus=1), nb_ddp.run(draw, gpus=1)
    torch.manual_seed(3)
    assert nb_ddp.run(draw, gpus=1) == first != second


def hoard():
    torch.empty(4 << 30, dtype=torch.uint8, device=own_gpu())
    return torch.cuda.memory_reserved()


def test_an_idle_pool_gives_memory_back():
    assert nb_ddp.run(hoard, gpus=1)[0] >= 4 << 30
    time.sleep(4)
    assert nb_ddp.run(torch.cuda.memory_reserved, gpus=1)[0] < 1 << 30


def test_out_of_memory_has_a_hint_and_keeps_the_pool():
    before = nb_ddp.run(describe, gpus=1)
    with pytest.raises(nb_ddp.RankError, match="Hint: Each rank holds the whole model"):
        nb_ddp.run(lambda: torch.empty(1 << 42, device=own_gpu()), gpus=1)
    assert nb_ddp.run(describe, gpus=1) == before


@pytest.mark.slow_on_gpus
def test_a_device_side_assert_has_a_hint_and_replaces_the_pool():
    def bad_index():
        nn.Embedding(2, 2).cuda()(torch.tensor([5]).cuda())

    with pytest.raises(nb_ddp.RankError, match=r"(?s)Hint: A GPU kernel got a bad index.*new pool"):
        nb_ddp.run(bad_index, gpus=1)
    assert nb_ddp.run(total, gpus=1) == [1]


def test_too_many_gpus_are_refused():
    with pytest.raises(nb_ddp.PreflightError, match="too few GPUs"):
        nb_ddp.run(total, gpus=len(machine.snapshot().gpus) + 1)


@pytest.mark.slow_on_gpus
def test_shared_gpu_trains_over_gloo():
    assert_trains_like_one_process(*problem(), gpus=2, share_gpu=True)
    assert {each[0] for each in nb_ddp.run(describe)} == {"gloo"}


def test_a_cuda_model_stays_on_cuda_and_views_stay_views():
    model, _, batches = problem()
    model, batches = model.cuda(), batches.cuda()
    assert_trains_like_one_process(model, torch.optim.Adam(model.parameters()), batches, gpus=1)
    base = torch.arange(3_000_001, dtype=torch.uint8, device="cuda")
    expected = base.clone()
    for index in (0, 1_234_567, 3_000_000):
        assert nb_ddp.run(lambda v: (v.add_(1), v.is_cuda)[1], base[index:][:1]) == [True]
        expected[index] += 1
        assert torch.equal(base, expected)


@pytest.mark.slow_on_gpus
def test_cuda_tensors_visit_cpu_ranks():
    values = torch.zeros(4, device="cuda")
    assert nb_ddp.run(lambda v: v.add_(2).device.type, values, cpus=1) == ["cpu"]
    assert values.is_cuda and values.tolist() == [2] * 4


def wrap():
    model, optimizer, _ = problem()
    KEPT["parts"] = DDP(model.to(own_gpu())), optimizer


def train_kept(count):
    """Returns the weights, and the number of steps so far."""
    wrapped, optimizer = KEPT["parts"]
    share = problem()[2][0, dist.get_rank() :: dist.get_world_size()].to(own_gpu())
    steps(wrapped, optimizer, [share] * count)
    return wrapped.module.state_dict(), int(optimizer.state[wrapped.module[0].bias]["step"])


def one_fails():
    if dist.get_rank() == 1:
        raise KeyError("label")
    total()


def one_skips():
    if dist.get_rank() == 0:
        total()


def kinds_differ():
    dist.barrier() if dist.get_rank() else dist.broadcast(torch.ones(1 << 22).cuda(), 1)
    torch.cuda.synchronize()


@pytest.mark.usefixtures("two_gpus")
@pytest.mark.slow_on_gpus
class TestTwoNcclRanks:
    def test_training_equals_one_process(self):
        assert_trains_like_one_process(*problem(), gpus=2)

    def test_nothing_listens_beyond_loopback(self):
        assert nb_ddp.run(total, gpus=2) == [2, 2]
        tree = psutil.Process().children(recursive=True)
        sockets = [c for each in tree for c in each.net_connections() if c.status == "LISTEN"]
        assert sockets and {c.laddr.ip for c in sockets} <= {"127.0.0.1", "::1"}

    def test_slow_work_is_no_hang(self):
        assert nb_ddp.run(lambda: (time.sleep(4 * dist.get_rank()), total())[1], gpus=2) == [2, 2]

    @pytest.mark.parametrize(
        ("fault", "error", "words", "done"),
        [
            (one_fails, nb_ddp.RankError, "rank 1 raised KeyError", 0),
            (one_skips, nb_ddp.HangError, "rank 0 waits in all_reduce", 0),
            (kinds_differ, nb_ddp.HangError, "disagree", 0),
            (lambda: train_kept(3 + dist.get_rank()), nb_ddp.HangError, "numbers of batches", 3),
        ],
        ids=["error", "absent", "kinds", "uneven"],
    )
    def test_the_same_ranks_and_wrapper_train_on_after(self, fault, error, words, done):
        before = nb_ddp.run(describe, gpus=2)
        nb_ddp.run(wrap)
        with pytest.raises(error, match=words):
            nb_ddp.run(fault, timeout=30)
        assert nb_ddp.run(describe) == before
        twin, twin_optimizer, batches = problem()
        steps(twin, twin_optimizer, [batches[0]] * (done + 3))
        for weights, count in nb_ddp.run(train_kept, 3):
            assert count == done + 3
            torch.testing.assert_close(weights, twin.state_dict(), atol=1e-5, rtol=1e-4)

    def test_a_dead_rank_is_blamed(self):
        with pytest.raises(nb_ddp.RankError, match="rank 1 was killed by SIGKILL"):
            nb_ddp.run(lambda: os.kill(os.getpid(), 9) if dist.get_rank() else total(), gpus=2)

    def test_a_stalled_trial_is_retried_without_p2p(self, monkeypatch, capsys):
        settings = current.session().settings
        monkeypatch.setattr(settings, "trial_timeout", 0)
        found = nb_ddp.run(lambda: (os.environ["NCCL_P2P_DISABLE"], total()), gpus=2, fresh=True)
        assert found == [("1", 2)] * 2
        assert "without peer-to-peer" in capsys.readouterr().out
