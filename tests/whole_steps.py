"""However training is stopped, what is left is one process's state after some whole step.

These tests run on CPU ranks and on GPUs, through `nb_ddp.run`. They need no Jupyter.
"""

import contextlib
import os
import signal
import threading
import time
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP

import nb_ddp

KEPT = {}  # each rank has its own, from call to call
FOR_EVER = 10**9


def problem(**options):
    """In float64, so that one wrong step shows after any number of right ones."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 1)).double()
    optimizer = torch.optim.Adam(model.parameters(), 0.003, **options)
    return model, optimizer, torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.999)


def loss_of(model, step, rank=0, size=1):
    """The batch is made on the model's device, so nothing makes the host wait for a GPU."""
    places = torch.arange(72, dtype=torch.float64, device=next(model.parameters()).device)
    mine = (places.square() * (0.37 + step)).sin().view(8, 9)[rank::size]
    return (model(mine[:, :8]) - mine[:, 8:]).square().mean()


def own_device():
    return "cuda" if torch.cuda.is_available() else "cpu"


def train(model, optimizer, scheduler, steps, at=lambda *_: None, style="ddp"):
    """`at(place, step, rank)` brings the faults in. Gradients are cleared after the update."""
    rank, size = dist.get_rank(), dist.get_world_size()
    KEPT["parts"] = model, optimizer, scheduler
    wrapped = model if style == "sharded" else DDP(model.to(own_device()))

    def compute():
        at("forward", step, rank)
        loss = loss_of(wrapped, scheduler.last_epoch, rank, size)
        at("backward", step, rank)
        loss.backward()
        at("update", step, rank)

    for step in range(steps):
        if style == "closure":
            optimizer.step(compute)
        else:
            compute()
            optimizer.step()
        at("schedule", step, rank)
        scheduler.step()
        optimizer.zero_grad()


def state_of(model, optimizer, scheduler):
    def whole(tensor):
        return getattr(tensor, "full_tensor", tensor.detach)().cpu()

    moments = [optimizer.state.get(parameter, {}) for parameter in model.parameters()]
    return {
        "weights": [whole(parameter) for parameter in model.parameters()],
        "moments": [{key: whole(value) for key, value in each.items()} for each in moments],
        "lr": optimizer.param_groups[0]["lr"],
        "steps": scheduler.last_epoch,
    }


def kept_state():
    return state_of(*KEPT["parts"])


def without_a_gpu():
    """Newer optimizers start the GPU to look for a capture, and an exclusive card would refuse."""
    return mock.patch.object(torch.accelerator, "current_accelerator", lambda *_, **__: None)


@without_a_gpu()
def catch_up(model, optimizer, scheduler, steps):
    while scheduler.last_epoch < steps:
        loss_of(model, scheduler.last_epoch).backward()
        optimizer.step()
        scheduler.step()
        optimizer.zero_grad()


def state_after(steps):
    catch_up(*(parts := problem()), steps)
    return state_of(*parts)


def assert_whole(*states):
    """Returns the number of steps."""
    twin = state_after(states[0]["steps"])
    for state in states:
        torch.testing.assert_close(state, twin, atol=1e-9, rtol=1e-7)
    return twin["steps"]


def assert_whole_and_trains_on(parts):
    steps = assert_whole(state_of(*parts), *nb_ddp.run(kept_state))
    nb_ddp.run(train, *parts, 2)
    assert assert_whole(state_of(*parts), *nb_ddp.run(kept_state)) == steps + 2
    return steps


def fault(place, step, ranks, action):
    return lambda *here: action() if here[:2] == (place, step) and here[2] in ranks else None


def both(*faults):
    return lambda *here: [each(*here) for each in faults]


def fail():
    raise KeyError("label")


def die():
    """Once its part of the last step is out."""
    torch.ones(1, device=own_device()).item()
    os.kill(os.getpid(), signal.SIGKILL)


@contextlib.contextmanager
def interrupted(flag, delay=0.0):
    """Interrupts this process `delay` seconds after a rank has made the file."""
    is_over = threading.Event()

    def strike():
        while not flag.exists():
            if is_over.wait(0.01):
                return
        if not is_over.wait(delay):
            os.kill(os.getpid(), signal.SIGINT)

    thread = threading.Thread(target=strike)
    thread.start()
    try:
        with pytest.raises(KeyboardInterrupt) as caught:
            yield caught
    finally:
        is_over.set()
        thread.join()
        flag.unlink(missing_ok=True)


def identity():
    return os.getpid(), id(dist.group.WORLD)


class TearingAdam(torch.optim.Adam):
    """Its update of step 4 stalls half-way on `ranks`."""

    def step(self):
        is_due = any(state["step"] == 3 for state in self.state.values())
        if is_due and dist.get_rank() in self.ranks:
            self.param_groups[0]["params"][0].data.add_(1)
            self.flag.touch()
            time.sleep(600)
        super().step()


def tearing(ranks, flag):
    model, _, _ = problem()
    optimizer = TearingAdam(model.parameters(), 0.003)
    optimizer.ranks, optimizer.flag = ranks, flag
    return model, optimizer, torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.999)


def train_sharded(model, steps, at):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    mesh = init_device_mesh(torch.device(own_device()).type, (dist.get_world_size(),))
    fully_shard(model[0], mesh=mesh)
    fully_shard(model, mesh=mesh)
    optimizer = torch.optim.Adam(model.parameters(), 0.003)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.999)
    train(model, optimizer, scheduler, steps, at, "sharded")


class WholeSteps:
    """A subclass gives `options` for two ranks."""

    @pytest.fixture(autouse=True)
    def pool(self, options):
        return nb_ddp.run(identity, **options)

    @pytest.fixture
    def flag(self, tmp_path):
        return tmp_path / "under way"

    @pytest.mark.parametrize("style", ["ddp", "closure"])
    def test_healthy_training_stops_between_steps_with_no_abort(self, pool, flag, style):
        parts, counts = problem(), [0]
        for delay in (0.0, 0.013, 0.029, 0.047):
            with interrupted(flag, delay) as caught:
                nb_ddp.run(train, *parts, FOR_EVER, fault("forward", 2, [0], flag.touch), style)
            counts.append(assert_whole(state_of(*parts), *nb_ddp.run(kept_state)))
            assert f"after {counts[-1] - counts[-2]} optimizer steps on every" in str(caught.value)
        assert nb_ddp.run(identity) == pool
        assert_whole_and_trains_on(parts)

    def test_a_timeout(self):
        parts = problem()
        nb_ddp.run(train, *parts, 1)
        with pytest.raises(nb_ddp.HangError, match="past its timeout"):
            nb_ddp.run(train, *parts, FOR_EVER, timeout=0.5)
        assert assert_whole_and_trains_on(parts) > 1

    @pytest.mark.parametrize("rank", [0, 1])
    @pytest.mark.parametrize(
        ("place", "steps"), [("forward", 3), ("backward", 3), ("update", 4), ("schedule", 4)]
    )
    def test_an_error_on_one_rank(self, place, steps, rank):
        """Once the failing rank's gradients are out, its peer completes the step."""
        parts = problem()
        with pytest.raises(nb_ddp.RankError, match=f"rank {rank} raised KeyError"):
            nb_ddp.run(train, *parts, FOR_EVER, fault(place, 3, [rank], fail))
        assert assert_whole_and_trains_on(parts) == steps

    def test_an_error_in_the_first_step(self):
        parts = problem()
        with pytest.raises(nb_ddp.RankError):
            nb_ddp.run(train, *parts, FOR_EVER, fault("forward", 0, [1], fail))
        assert assert_whole_and_trains_on(parts) == 0

    @pytest.mark.parametrize("longer", [0, 1])
    def test_uneven_batches(self, longer):
        parts = problem()
        with pytest.raises(nb_ddp.HangError, match="numbers of batches"):
            nb_ddp.run(lambda *it: train(*it, 3 + 5 * (dist.get_rank() == longer)), *parts)
        assert assert_whole_and_trains_on(parts) == 3

    @pytest.mark.parametrize(
        ("place", "ranks", "steps"),
        [("forward", [1], 3), ("backward", [0, 1], 3), ("update", [0], 4), ("schedule", [0], 4)],
    )
    def test_a_step_that_never_ends_is_not_waited_for(self, pool, flag, place, ranks, steps):
        parts = problem()
        stall = fault(place, 3, ranks, lambda: (flag.touch(), time.sleep(600)))
        with interrupted(flag, delay=0.3):
            nb_ddp.run(train, *parts, FOR_EVER, stall)
        assert [pid for pid, _ in nb_ddp.run(identity)] == [pid for pid, _ in pool]
        assert assert_whole_and_trains_on(parts) == steps

    def test_gradients_of_a_step_that_no_rank_took_are_dropped(self, flag):
        parts = problem()
        stall = fault("update", 0, [0, 1], lambda: (flag.touch(), time.sleep(600)))
        with interrupted(flag, delay=0.3):
            nb_ddp.run(train, *parts, FOR_EVER, stall)
        assert assert_whole_and_trains_on(parts) == 0

    def test_a_torn_update_is_repaired_from_the_clean_replica(self, flag):
        parts = tearing([0], flag)
        with interrupted(flag) as caught:
            nb_ddp.run(train, *parts, FOR_EVER)
        assert "now match rank 1's" in str(caught.value)
        assert assert_whole_and_trains_on(parts) == 4

    @pytest.mark.parametrize("ending", ["interrupt", "error"])
    @pytest.mark.needs_gloo_of_torch_2_8
    def test_sharded_training(self, flag, ending):
        model = problem()[0]
        stop = interrupted(flag) if ending == "interrupt" else pytest.raises(nb_ddp.RankError)
        with stop:
            action = flag.touch if ending == "interrupt" else fail
            nb_ddp.run(train_sharded, model, FOR_EVER, fault("backward", 3, [1], action))
        states = nb_ddp.run(kept_state)
        assert assert_whole(*states) >= 3
        torch.testing.assert_close(list(model.parameters()), states[0]["weights"])

    @pytest.mark.slow_on_gpus
    def test_with_no_clean_replica_the_kernel_keeps_its_own(self, flag):
        parts = tearing([0, 1], flag)
        nb_ddp.run(train, *parts, 2)
        with interrupted(flag) as caught:
            nb_ddp.run(train, *parts, FOR_EVER)
        assert "no rank has a clean copy" in str(caught.value)
        assert assert_whole(state_of(*parts)) == 2
        parts[1].ranks = []
        nb_ddp.run(train, *parts, 3)
        assert assert_whole(state_of(*parts)) == 5

    @pytest.mark.parametrize("rank", [0, 1])
    @pytest.mark.slow("1")
    def test_a_death(self, rank):
        parts = problem()
        with pytest.raises(nb_ddp.RankError, match=f"rank {rank} was killed") as caught:
            nb_ddp.run(train, *parts, FOR_EVER, fault("forward", 3, [rank], die))
        assert ("args[0], args[1], args[2] from rank 1" in str(caught.value)) == (rank == 0)
        assert assert_whole(state_of(*parts)) == 3
