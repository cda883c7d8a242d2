"""How a pool gets its GPUs and its settings. The functions that are not tests run on ranks."""

import os
import subprocess
import sys
import textwrap
import time

import described
import pytest
import torch
import torch.distributed as dist
from simulator import faults

import nb_ddp
from nb_ddp.compat import machine
from nb_ddp.diagnose import preflight
from nb_ddp.doctor import report
from nb_ddp.jupyter import current
from nb_ddp.model.options import Request
from nb_ddp.settings import DDP

HOARD = []  # each rank has its own
GPUS = machine.snapshot().gpus

simulated = pytest.mark.skipif(not faults.is_simulated(), reason="only a simulator has this fault")
pytestmark = pytest.mark.usefixtures("two_gpus")


def total():
    value = torch.ones(1, device="cuda")
    dist.all_reduce(value)
    return value.item()


def uuid():
    return f"GPU-{torch.cuda.get_device_properties().uuid}"


@pytest.fixture
def own_pool():
    current.session().pools.close()
    yield
    current.session().pools.close()


def describe_launch():
    numbers = [int(each) for each in os.environ["CUDA_VISIBLE_DEVICES"].split(",")]
    return numbers, os.environ.get("CUDA_DEVICE_ORDER"), uuid()


@pytest.mark.own_cards
@pytest.mark.slow_on_gpus
def test_libraries_can_read_the_ranks_gpus_as_integers(own_pool):
    chosen = [GPUS[1], GPUS[0]]
    physical = [gpu.card.index for gpu in chosen]
    seen = nb_ddp.run(describe_launch, devices=[1, 0])
    assert seen == [(physical, "PCI_BUS_ID", gpu.uuid) for gpu in chosen]


@simulated
def test_gpus_are_paired_with_cards_by_uuid():
    """CUDA and NVML count the simulator's cards in opposite orders."""
    assert [gpu.card.index for gpu in GPUS] == [*reversed(range(len(GPUS)))]
    assert [gpu.card.uuid for gpu in GPUS] == [gpu.uuid for gpu in GPUS]


@simulated
@pytest.mark.parametrize(("build", "kind"), [({}, "CPU-only"), ({"hip": "6.4.1"}, "ROCm 6.4")])
def test_working_cards_under_another_torch_are_refused(monkeypatch, tmp_path, build, kind):
    described.install_torch(monkeypatch, tmp_path, **build)
    for request in Request(), Request(gpus=2):
        with pytest.raises(nb_ddp.PreflightError, match=f"is a {kind} build.*Install a CUDA build"):
            preflight.plan(request, machine.snapshot(), DDP())


HOSTILE = {
    "TORCH_NCCL_BLOCKING_WAIT": "1",
    "NCCL_BLOCKING_WAIT": "1",
    "TORCH_NCCL_DESYNC_DEBUG": "1",
    "TORCH_NCCL_ASYNC_ERROR_HANDLING": "1",
    "NCCL_ASYNC_ERROR_HANDLING": "1",
    "TORCH_NCCL_TRACE_BUFFER_SIZE": "0",
    "TORCH_FR_BUFFER_SIZE": "0",
}


@pytest.mark.parametrize("is_set_later", [False, True], ids=["inherited", "set-later"])
@pytest.mark.slow_on_gpus
def test_the_kernels_variables_cannot_undo_ours(own_pool, monkeypatch, capsys, is_set_later):
    before = nb_ddp.run(os.getpid, gpus=2) if is_set_later else None
    for name, value in HOSTILE.items():
        monkeypatch.setenv(name, value)
    before = before or nb_ddp.run(os.getpid, gpus=2)
    for _ in range(2):  # the second group is formed under what the kernel has sent since
        with pytest.raises(nb_ddp.HangError, match="rank 0 waits in all_reduce"):
            nb_ddp.run(lambda: dist.get_rank() or total(), timeout=30)
    assert nb_ddp.run(os.getpid) == before
    for theirs in nb_ddp.run(lambda: dict(os.environ)):
        assert not HOSTILE.items() & theirs.items()
    logs = sorted(current.session().pool.folder.glob("rank*.log"))
    assert len(logs) == 2
    assert "deprecated" not in "".join([*capsys.readouterr(), *(it.read_text() for it in logs)])


def assert_under_a_collective():
    one, zero = torch.ones((), device="cuda"), torch.zeros((), device="cuda")
    torch._assert_async(one)  # a first launch would wait for the GPU
    if dist.get_rank() == 1:
        torch.cuda._sleep(300_000_000)  # so that the all-reduce is queued before the assert fails
        torch._assert_async(zero)
    dist.all_reduce(one)
    time.sleep(1)  # torch's watchdog looks ten times a second
    torch.cuda.synchronize()  # the user's line


def test_a_device_side_assert_under_a_collective_keeps_the_users_line():
    with pytest.raises(nb_ddp.RankError) as caught:
        nb_ddp.run(assert_under_a_collective, gpus=2, timeout=60)
    assert caught.value.rank == 1 and "device-side assert" in str(caught.value.cause)
    assert "# the user's line" in str(caught.value) and "SIGABRT" not in str(caught.value)
    assert nb_ddp.run(total) == [2, 2]


def lose_the_network():
    total()
    if dist.get_rank() == 1:
        faults.network_error()
    dist.all_reduce(torch.ones(1, device="cuda"))
    time.sleep(0.5)
    total()


@simulated
def test_the_ranks_recover_from_an_asynchronous_error_before_torch_would_wake(monkeypatch):
    before = nb_ddp.run(os.getpid, gpus=2)
    # A watchdog that sleeps its 60 s would outlast this, and the pool would be replaced.
    monkeypatch.setattr(current.session().settings, "startup_timeout", 40)
    with pytest.raises(nb_ddp.DDPError, match=r"(?s)a network error.*the pool is ready"):
        nb_ddp.run(lose_the_network, timeout=30)
    assert nb_ddp.run(lambda: (os.getpid(), total())) == [(pid, 2) for pid in before]


@pytest.mark.own_cards
@pytest.mark.slow_on_gpus
def test_starting_cuda_in_the_kernel_leaves_the_ranks_seeds_alone():
    script = """
        import torch, nb_ddp
        draw = lambda: torch.rand(2, device="cuda").tolist()
        state = lambda: torch.cuda.get_rng_state().tolist()
        own_seeds = lambda: torch.manual_seed(10 + torch.distributed.get_rank()) and draw()

        first, second = nb_ddp.run(draw, gpus=2)
        assert first == second, "unseeded ranks share a seed"
        torch.cuda.manual_seed(5)
        assert nb_ddp.run(torch.cuda.initial_seed) == [5, 5]

        nb_ddp.run(own_seeds)
        before = nb_ddp.run(state)
        assert before[0] != before[1] and not torch.cuda.is_initialized()
        torch.cuda.set_device(1)
        torch.ones(1, device="cuda")
        assert nb_ddp.run(state) == before, "starting is no write"
        assert state() == before[0], "the kernel goes on where rank 0 is"

        torch.manual_seed(10)
        first, second = nb_ddp.run(draw)
        assert first == second, "seeding is a write"
    """
    command = [sys.executable, "-c", textwrap.dedent(script)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=150)
    assert done.returncode == 0, done.stderr


def fill_the_card():
    free, _ = torch.cuda.mem_get_info()
    HOARD.append(torch.empty(free * 2 // 3, dtype=torch.uint8, device="cuda"))
    return uuid()


@pytest.fixture
def slow_driver(own_pool, monkeypatch):
    for name, value in faults.slow_release(7).items():
        monkeypatch.setenv(name, value)


@pytest.mark.own_cards
@pytest.mark.slow_on_gpus
def test_a_pool_of_another_size_does_not_take_the_old_one_for_a_stranger(slow_driver, capsys):
    held = nb_ddp.run(fill_the_card, gpus=2)
    cards = [gpu.card for gpu in machine.snapshot().gpus if gpu.uuid in held]
    holders = [{*card.holders} - {os.getpid()} for card in cards]  # CUDA may have started here
    assert list(map(len, holders)) == [1, 1]
    old = nb_ddp.run(os.getpid)
    if faults.is_simulated():  # a container's process ids are not a real driver's
        assert holders == [{pid} for pid in old]
    assert nb_ddp.run(uuid, gpus=1) == held[:1]
    assert nb_ddp.run(os.getpid)[0] not in old
    assert "in use" not in "".join(capsys.readouterr())


def share_of_free_memory():
    free, whole = torch.cuda.mem_get_info()
    return free / whole


@pytest.mark.own_cards
@pytest.mark.slow_on_gpus
def test_a_replacement_pool_starts_on_memory_that_is_free(slow_driver):
    before = nb_ddp.run(share_of_free_memory, gpus=2)
    nb_ddp.run(fill_the_card)
    with pytest.raises(nb_ddp.RankError, match="A new pool is starting"):
        nb_ddp.run(lambda: dist.get_rank() and os._exit(3))
    assert nb_ddp.run(share_of_free_memory) == pytest.approx(before, abs=0.05)


@pytest.fixture
def mended(own_pool):
    yield
    faults.mend()


def lose_a_card(then):
    total()
    if dist.get_rank() == 1:
        faults.fall_off_the_bus()
    then()


def keep_reducing():
    while True:  # the driver takes a moment to notice
        total()


@simulated
@pytest.mark.parametrize("then", [keep_reducing, lambda: time.sleep(600)], ids=["raises", "silent"])
@pytest.mark.slow_on_gpus("raises")
def test_a_card_that_is_lost_during_a_cell_is_the_cause(mended, capsys, then):
    physical = GPUS[1].card.index
    with pytest.raises(nb_ddp.RankError) as caught:
        nb_ddp.run(lose_a_card, then, gpus=2, timeout=60)
    said = str(caught.value)
    assert said.startswith(f"physical GPU {physical} has fallen off the bus under rank 1."), said
    assert "Hint: That is a fault of the machine" in said
    if len(GPUS) > 2:
        assert nb_ddp.run(lambda: (uuid(), total())) == [(GPUS[0].uuid, 2), (GPUS[2].uuid, 2)]
        assert f"Physical GPU {physical} has fallen off the bus." in capsys.readouterr().out


@simulated
@pytest.mark.slow_on_gpus
def test_a_card_that_is_lost_before_the_start_hides_no_other(mended, capsys):
    words = f"Physical GPU {GPUS[0].card.index} has fallen off the bus"
    faults.fall_off_the_bus(GPUS[0].card.index)
    with pytest.raises(nb_ddp.PreflightError, match=f"too few GPUs.*{words}.*dmesg"):
        nb_ddp.run(uuid, gpus=len(GPUS))
    assert nb_ddp.run(uuid) == [gpu.uuid for gpu in GPUS[1:]]
    assert words in capsys.readouterr().out
    findings = report.examine(machine.snapshot())
    assert [words in each.text for each in findings if each.level == "problem"] == [True]
    assert sum("physical" in each.text for each in findings if each.level == "ok") == len(GPUS) - 1


@simulated
@pytest.mark.slow_on_gpus
def test_a_first_all_reduce_that_stalls_is_retried_without_p2p(own_pool, monkeypatch, capsys):
    for name, value in faults.BROKEN_P2P.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr(current.session().settings, "trial_timeout", 3)
    assert nb_ddp.run(total, gpus=2) == [2, 2]
    assert "started again without peer-to-peer" in capsys.readouterr().out
    assert nb_ddp.run(total, fresh=True) == [2, 2]
    assert "stalled" not in capsys.readouterr().out
