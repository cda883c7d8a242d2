"""Preflight and the doctor, on described machines."""

import json
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest

from nb_ddp import PreflightError
from nb_ddp.compat.accelerators.base import Card, Gpu, TorchBuild
from nb_ddp.compat.machine import Machine
from nb_ddp.diagnose import preflight
from nb_ddp.doctor import report
from nb_ddp.model.options import Request
from nb_ddp.pool.local import launch
from nb_ddp.pool.remote import planning
from nb_ddp.settings import DDP

GIB = 1 << 30
KERNEL = 77
BUILD = TorchBuild("2.13.0", "12.8", ("sm_75", "sm_80", "sm_90"))


def server(visible=(0, 1, 2, 3), capability=(8, 6), held=None, mask=None, **changes):
    """Four cards. `visible` has the physical numbers, in the order in which CUDA counts them."""
    held = [(held or {}).get(index, {}) for index in range(4)]
    cards = [Card(i, f"GPU-{i}", "A40", 48 * GIB, sum(h.values()), h) for i, h in enumerate(held)]
    gpus = [
        Gpu(n, f"GPU-{i}", "A40", capability, cards[i], ordinal=i) for n, i in enumerate(visible)
    ]
    environment = {} if mask is None else {"CUDA_VISIBLE_DEVICES": mask}
    found = {"cards": tuple(cards), "gpus": tuple(gpus), "driver_cuda": (12, 4)}
    base = Machine(BUILD, 16, 64 * GIB, None, 8 * GIB, **found)
    return replace(base, **{"environment": environment, "kernel_pid": KERNEL, **changes})


LAPTOP = Machine(TorchBuild("2.13.0+cpu", None), 4, 8 * GIB)


def plan(machine, **request):
    return preflight.plan(Request(**request), machine, DDP())


def test_gpus_are_numbered_inside_the_mask_and_launched_by_number():
    layout = plan(server(visible=(1, 2), mask="1,2"), gpus=2)
    assert launch.environment(launch.Job(layout))["CUDA_VISIBLE_DEVICES"] == "1,2"
    assert layout.device_label(1) == "cuda:1 (GPU 1, physical 2: A40)"
    assert plan(server(visible=(3, 2, 1, 0)), devices=(3, 1)).uuids == ["GPU-0", "GPU-2"]


def plan_hosts(monkeypatch, machines, **request):
    request = Request(hosts=tuple(machines), **request)
    found = {name: replace(each, kernel_pid=None) for name, each in machines.items()}
    monkeypatch.setattr(planning, "describe", lambda *_, **__: found)
    return planning.plan(request, planning.hosts_of(request, DDP()), DDP(), None)


def test_each_host_numbers_and_chooses_its_own_gpus(monkeypatch):
    machines = {"a": server(), "b": server(held={0: {500: 30 * GIB}})}
    layout = plan_hosts(monkeypatch, machines, gpus=2)
    assert str(layout) == "4 GPU ranks (nccl) on a, b"
    assert [layout.device(rank) for rank in range(4)] == ["cuda:0", "cuda:1"] * 2
    assert launch.environment(launch.Job(layout.part(1)))["CUDA_VISIBLE_DEVICES"] == "1,2"
    assert layout.serves(Request(gpus=2, hosts=("a", "b")), layout.hosts)
    assert not layout.serves(Request(gpus=4, hosts=("a", "b")), layout.hosts)
    assert not layout.serves(Request(gpus=4))


def test_hosts_with_too_few_or_unequal_gpus(monkeypatch):
    machines = {"a": server(), "b": server(visible=(0, 1))}
    with pytest.raises(PreflightError, match=r"on host b: too few GPUs .* there sees 2 GPUs"):
        plan_hosts(monkeypatch, machines, gpus=3)
    with pytest.raises(PreflightError, match=r"a would run 4 GPU ranks .* b would run 2 GPU"):
        plan_hosts(monkeypatch, machines)
    with pytest.raises(PreflightError, match="b would run 2 CPU ranks"):
        plan_hosts(monkeypatch, {"a": server(), "b": LAPTOP}, gpus=2)


def test_defaults():
    assert str(plan(server())) == "4 GPU ranks (nccl)"
    assert str(plan(LAPTOP)) == str(plan(LAPTOP, gpus="all")) == "2 CPU ranks (gloo)"
    assert plan(LAPTOP, gpus=4) == preflight.Layout(4, is_rehearsal=True)
    assert "hides every GPU" in plan(server(visible=(), mask="")).notices[0]
    assert launch.environment(launch.Job(plan(server(), cpus=2)))["CUDA_VISIBLE_DEVICES"] == ""


def test_idle_gpus_come_first_and_holders_are_named():
    machine = server(held={0: {500: 30 * GIB}, 1: {KERNEL: 2 * GIB}, 2: {501: 9 * GIB}})
    assert plan(machine, gpus=2).uuids == ["GPU-1", "GPU-3"]
    assert plan(machine, gpus=3).notices == (
        "GPU 1 has 2.0 GiB of 48.0 GiB in use: this kernel holds 2.0 GiB.",
        "GPU 2 has 9.0 GiB of 48.0 GiB in use: pid 501 holds 9.0 GiB.",
    )


def test_sharing_a_gpu():
    layout = plan(server(visible=(2,)), gpus=3, share_gpu=True)
    assert (layout.backend, [layout.device(r) for r in range(3)]) == ("gloo", ["cuda:0"] * 3)
    assert layout.serves(Request(gpus=3, share_gpu=True)) and not layout.serves(Request(gpus=3))


def mig():
    card = Card(0, "GPU-0", "A100", has_mig=True)
    gpus = tuple(Gpu(n, f"MIG-{n}", "A100 MIG 1g", (8, 0), card) for n in range(2))
    return server(cards=(card,), gpus=gpus)


OLD_BUILD = TorchBuild("1.9.0", "10.2", ("sm_37", "sm_50", "sm_60", "sm_70"))
REFUSALS = [
    (server(), {"gpus": 8}, "too few GPUs for --gpus 8.*sees 4 GPUs.*--share-gpu"),
    (server(visible=(1, 2), mask="1,2"), {"devices": (1, 2)}, "no GPU 2.*numbered inside it"),
    (server(visible=(), mask=""), {"gpus": 1}, "set but empty"),
    (server(visible=(0,), mask="0,7,1"), {"gpus": 2}, "stops reading it at '7'"),
    (server(visible=(0,), environment={"SLURM_JOB_ID": "12"}), {"gpus": 2}, "Slurm job 12"),
    (mig(), {"gpus": 2}, "cannot connect MIG"),
    (mig(), {"gpus": 3}, "MIG is on"),
    (server(torch=OLD_BUILD), {"gpus": 2}, r"\(A40\) is sm_86.*sm_37, .*sm_70.*CUDA 11.1 or newer"),
    (server(capability=(6, 1)), {"gpus": 1}, "sm_61.*older torch"),
    (server(torch=LAPTOP.torch), {}, "CPU-only build, beside a A40"),
    (server(torch=replace(BUILD, cuda="13.0")), {"gpus": 1}, "needs CUDA 13.0.*supports 12.4"),
    (server(visible=(), driver_error="version mismatch"), {}, "driver does not work: version"),
    (
        server(free_memory=GIB, memory_limit=2 * GIB),
        {"gpus": 4},
        "1.0 GiB is free within the cgroup",
    ),
    (LAPTOP, {"devices": (0,)}, "has none"),
    (LAPTOP, {"gpus": 5000}, "5000 ranks"),
    (replace(LAPTOP, torch=None), {}, "not installed"),
]


@pytest.mark.parametrize(("machine", "asked", "words"), REFUSALS)
def test_refusals_say_why(machine, asked, words):
    with pytest.raises(PreflightError, match=words):
        plan(machine, **asked)


@pytest.mark.parametrize(
    ("capability", "architectures", "runs"),
    [
        ((8, 9), ("sm_86",), True),
        ((8, 0), ("sm_86",), False),
        ((9, 0), ("sm_86",), False),
        ((12, 0), ("sm_90", "compute_90"), True),
        ((10, 0), ("compute_90a",), False),
        ((10, 3), ("sm_100f",), True),
        ((9, 0), (), True),
    ],
)
def test_which_kernels_run_on_which_gpu(capability, architectures, runs):
    gpu, build = Gpu(0, "GPU-0", "X", capability), replace(BUILD, architectures=architectures)
    assert (preflight.architecture_problem(gpu, build) is None) == runs


def test_the_doctor_lists_every_trouble():
    assert {each.level for each in report.examine(server())} == {"ok"}
    sick = server(visible=(0,), torch=OLD_BUILD, shared_memory=64 << 20, held={0: {9: 5 * GIB}})
    found = [each[:2] for each in report.examine(sick) if each.level != "ok"]
    assert found[0] == ("warning", "hangs")  # that torch is older than 2.8
    assert found[1:] == [("problem", "GPU 0"), ("warning", "GPU 0"), ("warning", "/dev/shm")]
    assert json.loads(report.report(sick, as_json=True))["machine"]["gpus"][0]["uuid"] == "GPU-0"


def test_the_doctor_in_a_terminal_and_in_a_notebook(nb):
    import torch

    command = [Path(sys.executable).with_name("nb-ddp"), "doctor", "--json"]
    report = json.loads(subprocess.run(command, capture_output=True, timeout=90).stdout)
    assert report["machine"]["torch"]["version"] == torch.__version__
    assert torch.__version__ in nb.run("%ddp doctor").text
    assert not nb.value("torch.cuda.is_initialized()")
