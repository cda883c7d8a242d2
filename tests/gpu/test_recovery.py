"""The rule of whole steps on GPUs, where the host runs ahead of the device."""

import os
import signal
import time

import pytest
import torch
import torch.distributed as dist
from simulator import faults
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.nn.parallel import DistributedDataParallel as DDP
from whole_steps import (
    FOR_EVER,
    KEPT,
    WholeSteps,
    assert_whole,
    assert_whole_and_trains_on,
    both,
    fail,
    fault,
    identity,
    interrupted,
    kept_state,
    loss_of,
    problem,
    state_of,
    train,
    without_a_gpu,
)

import nb_ddp

SLOW = 300_000_000  # cycles: a few tenths of a second
simulated = pytest.mark.skipif(not faults.is_simulated(), reason="only a simulator has this fault")


@pytest.fixture
def options(two_gpus):
    return {"gpus": 2}


def slow_gpu(place, step, rank):
    if place == "forward" and step < 6:
        torch.cuda._sleep(SLOW // 2 * (1 + rank))


def reading_the_loss(place, step, rank):
    if place == "schedule":
        torch.ones(1, device="cuda").item()


def train_and_save(path, *arguments):
    try:
        train(*arguments)
    except KeyboardInterrupt:
        torch.save(kept_state(), path)
        raise


def replay_steps(model, optimizer, counts, flag, cycles):
    def step():
        torch.cuda._sleep(cycles)
        loss_of(wrapped, 0, dist.get_rank(), 2).backward()
        optimizer.step()

    side, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    with torch.cuda.stream(side):
        wrapped = DDP(model.cuda())
        for _ in range(12):
            step()
            optimizer.zero_grad()
    torch.cuda.synchronize()
    with torch.cuda.graph(graph):
        step()
    flag.touch()
    for _ in range(counts[dist.get_rank()]):
        graph.replay()


def assert_on_the_gpu():
    torch.cuda.synchronize()  # its part of the last step is out
    torch._assert_async(torch.zeros((), device="cuda"))
    torch.cuda.synchronize()


def run_out_of_memory(full_ranks, holds_buckets=False):
    """In step 3. The cards stay full, as if of the user's other variables."""
    model = nn.Linear(width := 2048, width).cuda()
    KEPT["big"] = wrapped, optimizer = DDP(model), torch.optim.Adam(model.parameters())
    if holds_buckets:  # as NCCL does, until it has seen their last collective end
        wrapped.register_comm_hook(KEPT.setdefault("hoard", []), hold_and_reduce)
    for step in range(3):
        loss = wrapped(torch.ones(1, width, device="cuda") * dist.get_rank()).sum()
        if step == 2 and dist.get_rank() in full_ranks:
            hoard_memory(KEPT.setdefault("hoard", []))
            torch.empty(1 << 30, device="cuda")  # backward may find room in what NCCL lets go of
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()


def hold_and_reduce(held, bucket):
    held.append(bucket.buffer())
    return allreduce_hook(None, bucket)


def hoard_memory(blocks):
    size = torch.cuda.mem_get_info()[1]  # what is free may all be in torch's cache
    while size >= 1 << 20:
        try:
            blocks.append(torch.empty(size, dtype=torch.uint8, device="cuda"))
        except torch.OutOfMemoryError:
            size //= 2


def steps_of_the_big_model():
    KEPT.pop("hoard", []).clear()
    wrapped, optimizer = KEPT.pop("big")
    state = optimizer.state[wrapped.module.weight]
    wrapped(torch.ones(1, 2048, device="cuda") * dist.get_rank()).sum().backward()
    assert wrapped.module.weight.grad.mean() == 0.5
    return state["step"].item(), wrapped.module.weight.sum().item(), state["exp_avg"].sum().item()


@pytest.mark.usefixtures("exclusive_cards")
class TestOnNccl(WholeSteps):
    @pytest.mark.parametrize("pace", [slow_gpu, reading_the_loss])
    @pytest.mark.parametrize("rank", [0, 1])
    def test_an_error_while_the_peer_is_ahead_or_blocked(self, pace, rank):
        parts = problem()
        with pytest.raises(nb_ddp.RankError, match=f"rank {rank} raised KeyError"):
            nb_ddp.run(train, *parts, FOR_EVER, both(pace, fault("backward", 3, [rank], fail)))
        assert assert_whole_and_trains_on(parts) == 3

    def test_an_interrupt_while_the_host_is_ahead(self, pool, flag):
        parts = problem()
        with interrupted(flag):
            at = both(slow_gpu, fault("forward", 2, [0], flag.touch))
            nb_ddp.run(train, *parts, FOR_EVER, at)
        assert nb_ddp.run(identity) == pool
        assert assert_whole_and_trains_on(parts) >= 2

    @pytest.mark.parametrize("kind", ["fused", "foreach"])
    def test_an_optimizer_that_counts_on_the_gpu_or_on_the_host(self, kind):
        parts = problem(**{kind: True})
        with pytest.raises(nb_ddp.HangError):
            nb_ddp.run(lambda *it: train(*it, 8 - 5 * dist.get_rank()), *parts)
        assert assert_whole(state_of(*parts), *nb_ddp.run(kept_state)) == 3

    @pytest.mark.parametrize("pause", [0, 600], ids=["blocked", "in Python"])
    def test_a_checkpoint_from_the_users_handler_is_whole(self, tmp_path, pause):
        parts, path = problem(), tmp_path / "checkpoint"
        at = both(
            fault("forward", 3, [1], fail), fault("forward", 4, [0], lambda: time.sleep(pause))
        )
        with pytest.raises(nb_ddp.RankError, match="rank 1 raised KeyError"):
            nb_ddp.run(train_and_save, path, *parts, FOR_EVER, at)
        assert assert_whole(torch.load(path)) == 3

    @pytest.mark.parametrize(
        ("ending", "cycles"), [("interrupt", 0), ("interrupt", SLOW // 300), ("hang", 0)]
    )
    @pytest.mark.slow_on_gpus("interrupt-1000000")
    def test_steps_in_a_cuda_graph(self, flag, ending, cycles):
        """No hook sees them, so the optimizer's own count says how many there were.

        With `cycles`, the GPU is still working through its queue when the abort comes.
        """
        model, optimizer, _ = problem(fused=True, capturable=True)
        twin, twin_optimizer, _ = problem()
        for each in optimizer, twin_optimizer:  # near the minimum, Adam magnifies rounding
            each.param_groups[0]["lr"] = 1e-5
        with interrupted(flag, 0.05) if ending == "interrupt" else pytest.raises(nb_ddp.HangError):
            counts = [FOR_EVER] * 2 if ending == "interrupt" else [9, 4]
            nb_ddp.run(replay_steps, model, optimizer, counts, flag, cycles)
        for _ in range(steps := int(optimizer.state[model[0].bias]["step"])):
            twin_optimizer.zero_grad()
            loss_of(twin, 0).backward()
            with without_a_gpu():
                twin_optimizer.step()
        assert steps == 16 or ending == "interrupt"
        torch.testing.assert_close(model.state_dict(), twin.state_dict(), atol=1e-9, rtol=1e-7)

    @pytest.mark.parametrize(
        "case", [([0, 1],), ([1],), ([0, 1], True)], ids=["both", "one", "held buckets"]
    )
    def test_recovery_needs_no_memory(self, case):
        with pytest.raises(nb_ddp.RankError, match=r"(?s)OutOfMemoryError.*the pool is ready"):
            nb_ddp.run(run_out_of_memory, *case)
        first, second = nb_ddp.run(steps_of_the_big_model)
        assert first == second and first[0] == 2
        assert first[2] == pytest.approx(2048**2 * 0.5 * (1 - 0.9**2))  # of averaged gradients

    @simulated
    def test_an_asynchronous_error_in_training(self):
        parts = problem()
        cut = fault("forward", 3, [1], lambda: (torch.cuda.synchronize(), faults.network_error()))
        with pytest.raises(nb_ddp.DDPError, match="a network error"):
            nb_ddp.run(train, *parts, FOR_EVER, cut, timeout=30)
        assert assert_whole_and_trains_on(parts) == 3

    @simulated
    @pytest.mark.parametrize("peer_dies", [False, True])
    def test_an_asynchronous_error_that_no_call_raises(self, peer_dies):
        """The kernel waits for ever, though torch's watchdog counts it as ended."""

        def at(place, step, rank):
            if (place, step) == ("forward", 3):
                torch.cuda.synchronize()
                mend = faults.stall_link()
                dist.all_reduce(torch.ones(1, device="cuda"))
                time.sleep(0.2)
                if peer_dies and rank:
                    os.kill(os.getpid(), signal.SIGKILL)
                faults.network_error(), mend()
                torch.cuda.synchronize()

        parts = problem()
        with pytest.raises(nb_ddp.RankError, match="killed" if peer_dies else "a network error"):
            nb_ddp.run(train, *parts, FOR_EVER, at, timeout=30)
        assert assert_whole(state_of(*parts)) == 3

    def test_the_replica_is_rescued_when_rank_0s_gpu_fails(self):
        parts = problem()
        with pytest.raises(nb_ddp.RankError, match=r"(?s)device-side assert.*from rank 1"):
            nb_ddp.run(train, *parts, FOR_EVER, fault("forward", 3, [0], assert_on_the_gpu))
        assert assert_whole(state_of(*parts)) == 3
