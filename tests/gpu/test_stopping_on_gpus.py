"""Stops that meet a slow step, a locked driver, or a host with no memory to spare."""

import contextlib
import gc

import pytest
import torch
import torch.distributed as dist
from simulator import faults
from torch.nn.parallel import DistributedDataParallel
from whole_steps import (
    FOR_EVER,
    KEPT,
    assert_whole,
    assert_whole_and_trains_on,
    both,
    die,
    fail,
    fault,
    identity,
    interrupted,
    kept_state,
    problem,
    state_of,
    train,
    train_sharded,
)

import nb_ddp
from nb_ddp.base import system
from nb_ddp.jupyter import current

SECOND = 10**9 * (1 if faults.is_simulated() else 2)  # cycles, of which no card has many more
RARE_OPERATORS = "erfinv lgamma digamma asinh acosh atanh erfc expm1 exp2 sinc i0 frac logit tan"


@pytest.fixture(autouse=True)
def pool(two_gpus):
    return nb_ddp.run(identity, gpus=2)


@pytest.fixture
def flag(tmp_path):
    return tmp_path / "under way"


@pytest.fixture
def impatient(monkeypatch):
    monkeypatch.setattr(current.session().settings, "kill_after", 2.0)


def pids(identities):
    return [pid for pid, _ in identities]


def unused_operator():
    """Its kernel has never run in this process."""
    return getattr(torch, KEPT.setdefault("operators", RARE_OPERATORS.split()).pop())


def first_launch():
    unused_operator()(torch.empty(1, device="cuda"))


def slow_from(first_step, readers=()):
    """Steps take 2.5 s on the GPU. `readers` wait for it, as for a loss to print."""

    def at(place, step, rank):
        if place == "forward" and step >= first_step:
            torch.cuda._sleep(int(2.5 * SECOND))
        if place == "backward" and rank in readers:
            torch.ones(1, device="cuda").item()

    return at


@pytest.mark.parametrize(
    ("first_slow", "step", "readers"),
    [(0, 0, []), (0, 3, []), (0, 2, [0]), (4, 4, [0, 1])],
    ids=["the first", "the host is ahead", "one rank reads", "one among fast ones"],
)
def test_a_slow_step_is_waited_for(pool, impatient, flag, capsys, first_slow, step, readers):
    parts, at = (
        problem(),
        both(slow_from(first_slow, readers), fault("forward", step, [0], flag.touch)),
    )
    nb_ddp.run(train, *parts, 1)
    with interrupted(flag, delay=0.1):
        nb_ddp.run(train, *parts, FOR_EVER, at, plain=True)
    assert "is finishing a step; interrupt again to kill it" in "".join(capsys.readouterr())
    assert nb_ddp.run(identity) == pool
    assert assert_whole_and_trains_on(parts) >= 1 + step


def train_until_the_link_stalls(parts, flag, first):
    with contextlib.ExitStack() as mending:

        def stall():
            torch.cuda.synchronize()
            mending.callback(faults.stall_link())
            flag.touch()
            if first == "the user's":
                dist.all_reduce(torch.ones(1, device="cuda"))

        if first == "buffers":
            parts[0].register_buffer("table", torch.ones(3))
        train(*parts, FOR_EVER, fault("forward", 3, [0, 1], stall))


@pytest.mark.skipif(not faults.is_simulated(), reason="it needs a simulated fault")
@pytest.mark.parametrize("first", ["gradients", "buffers", "the user's"])
def test_a_collective_over_a_stalled_link_is_not_waited_for(pool, flag, monkeypatch, first):
    monkeypatch.setattr(current.session().settings, "kill_after", 6.0)  # a step would get 180 s
    parts = problem()
    nb_ddp.run(train, *parts, 1)
    with interrupted(flag, delay=0.5):
        nb_ddp.run(train_until_the_link_stalls, parts, flag, first, plain=True)
    assert pids(nb_ddp.run(identity)) == pids(pool)
    assert assert_whole_and_trains_on(parts) == 1 + 3


def test_an_endless_kernel_outside_training_is_killed(impatient):
    with pytest.raises(nb_ddp.HangError, match="had to be killed"):
        nb_ddp.run(torch.cuda._sleep, 1000 * SECOND, timeout=0.5)


@pytest.fixture
def no_host_memory():
    nb_ddp.run(lambda: vars(system).update(real=system.free_memory, free_memory=lambda: 1000))
    yield
    nb_ddp.run(lambda: vars(system).update(free_memory=getattr(system, "real", system.free_memory)))


def test_weights_that_do_not_fit_the_host_outlive_a_peer(no_host_memory):
    parts = problem()
    with pytest.raises(nb_ddp.RankError, match="rank 1 was killed"):
        nb_ddp.run(train, *parts, FOR_EVER, fault("forward", 5, [1], die))
    assert assert_whole(state_of(*parts)) == 5


def lone_all_reduce():
    if dist.get_rank() == 0:
        dist.all_reduce(torch.ones(1, device="cuda"))
        first_launch()


def lone_all_reduce_with_garbage():
    """A collection is due at the next allocation, and freeing its event would call the driver."""
    if dist.get_rank() == 0:
        operator, value = unused_operator(), torch.ones(1, device="cuda")
        event, thresholds = torch.cuda.current_stream().record_event(), gc.get_threshold()
        dist.all_reduce(value)
        gc.disable()
        cycle = [event]
        cycle.append(cycle)
        del cycle, event
        try:
            gc.set_threshold(1)
            gc.enable()
            operator(value)
        finally:
            gc.set_threshold(*thresholds)


def crossed_groups():
    groups, value = [None, dist.new_group()], torch.ones(1, device="cuda")
    for group in groups if dist.get_rank() else groups[::-1]:
        dist.all_reduce(value, group=group)
    first_launch()


def against_ddp(is_crossed):
    """Rank 0 reduces before its backward pass, and rank 1 after its own, or not at all."""
    group, value = dist.new_group(), torch.ones(4, device="cuda")
    model = DistributedDataParallel(torch.nn.Linear(4, 1).cuda())
    for _ in range(3):
        model(value).sum().backward()
    loss = model(value).sum()
    if dist.get_rank() == 0:
        dist.all_reduce(value, group=group)
    loss.backward()
    if dist.get_rank() and is_crossed:
        dist.all_reduce(value, group=group)
    first_launch()


@pytest.mark.parametrize(
    ("function", "words"),
    [
        (lone_all_reduce, "rank 1 will never join"),
        (lone_all_reduce_with_garbage, "rank 1 will never join"),
        (crossed_groups, "wait for each other"),
        (lambda: against_ddp(is_crossed=True), "wait for each other"),
        (lambda: against_ddp(is_crossed=False), "wait for each other"),
    ],
    ids=["alone", "garbage", "crossed", "crossed with DDP", "alone before DDP"],
)
def test_a_hang_behind_a_first_launch_is_named_and_spares_earlier_steps(pool, function, words):
    parts = problem()
    with pytest.raises(nb_ddp.HangError, match=f"(?s)waits in all_reduce.*{words}") as caught:
        nb_ddp.run(lambda *it: (train(*it, 4), function()), *parts, timeout=20)
    assert "dist.all_reduce(" in str(caught.value) and "clean copy" not in str(caught.value)
    assert pids(nb_ddp.run(identity)) == pids(pool)
    assert assert_whole_and_trains_on(parts) == 4


@pytest.mark.parametrize("longer", [0, 1])
def test_uneven_batches_and_then_a_first_launch(pool, longer):
    def job(*parts):
        train(*parts, 4 + (dist.get_rank() == longer))
        first_launch()

    parts = problem()
    with pytest.raises(nb_ddp.HangError, match="numbers of batches"):
        nb_ddp.run(job, *parts, timeout=60)
    assert pids(nb_ddp.run(identity)) == pids(pool)
    assert assert_whole_and_trains_on(parts) == 4


def test_shards_stay_whole_though_the_driver_would_be_locked():
    model = problem()[0]
    at = both(fault("backward", 4, [1], fail), fault("schedule", 4, [0], first_launch))
    with pytest.raises(nb_ddp.RankError, match="rank 1 raised KeyError"):
        nb_ddp.run(train_sharded, model, FOR_EVER, at)
    states = nb_ddp.run(kept_state)
    assert assert_whole(*states) == 4
    torch.testing.assert_close(list(model.parameters()), states[0]["weights"])


@pytest.mark.skipif(not faults.is_simulated(), reason="a real driver may let the copy through")
def test_with_no_replica_and_no_copy_the_trained_weights_can_be_pulled():
    parts = problem()
    at = both(fault("forward", 4, [1], die), fault("schedule", 4, [0], first_launch))
    with pytest.raises(nb_ddp.RankError, match=r"(?s)no rank has a clean copy.*still gives"):
        nb_ddp.run(train, *parts, FOR_EVER, at)
    assert assert_whole(state_of(*parts)) == 0
    session = current.session()
    session.pull(session.pools.kept.pullable)
    assert {int(each["step"]) for each in parts[1].state.values()} == {5}


def test_ranks_that_share_a_gpu(flag):
    parts, shared = problem(), {"gpus": 2, "share_gpu": True}
    with pytest.raises(nb_ddp.RankError, match="rank 0 raised KeyError"):
        nb_ddp.run(train, *parts, FOR_EVER, fault("schedule", 3, [0], fail), **shared)
    assert assert_whole_and_trains_on(parts) == 4
    with interrupted(flag):
        nb_ddp.run(train, *parts, FOR_EVER, fault("forward", 2, [0], flag.touch))
    assert assert_whole_and_trains_on(parts) > 8
