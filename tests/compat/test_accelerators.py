"""AMD's GPUs, and accelerators that cannot be used, from the machine's files to the pool's plan."""

import json
import os
import shutil
import subprocess
import sys
import uuid
from pathlib import Path

import pytest
from described import GIB, Described, write

from nb_ddp import PreflightError
from nb_ddp.compat import accelerators, machine
from nb_ddp.compat.accelerators import amd, base, pci, vendor_of
from nb_ddp.diagnose import preflight
from nb_ddp.doctor import report
from nb_ddp.export import launch as export
from nb_ddp.model.layout import Layout
from nb_ddp.model.options import Request
from nb_ddp.pool.local import launch
from nb_ddp.pool.local.usage import Meter
from nb_ddp.settings import DDP

HIP, ROCR, CUDA = "HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES"

pytestmark = pytest.mark.skipif(
    machine.snapshot().has_hardware, reason="the real driver would answer too"
)


@pytest.fixture
def box(monkeypatch, tmp_path):
    monkeypatch.setattr(pci, "ROOT", tmp_path)
    monkeypatch.setattr(base, "_answers", {})
    for name in (HIP, ROCR, CUDA, "container", "KUBERNETES_SERVICE_HOST", "SLURM_JOB_ID"):
        monkeypatch.delenv(name, raising=False)
    return Described(monkeypatch, tmp_path)


@pytest.fixture(scope="module")
def hip(tmp_path_factory):
    if not (compiler := shutil.which("cc") or shutil.which("g++")):
        pytest.skip("the stand-in for HIP needs a C compiler")
    library, source = tmp_path_factory.mktemp("hip") / "hip.so", Path(__file__).parents[1]
    command = [compiler, "-xc", "-shared", "-fPIC", "-o", library, source / "described_hip.c"]
    subprocess.run(command, check=True, timeout=60)
    return library


@pytest.fixture
def cards(box, hip):
    """The folders of four Instincts under a ROCm torch. The bus has them in the opposite order."""
    box.rocm_torch(hip)
    return [box.amd_gpu() for _ in range(4)]


def plan(**request):
    return preflight.plan(Request(**request), machine.snapshot(), DDP())


def seen_by_ranks(layout, library):
    """The serial numbers' first digits, as HIP lists them under the ranks' environment."""
    command = [sys.executable, "-IS", amd._SCRIPT, "hip", library]
    said = subprocess.check_output(command, env=launch.environment(launch.Job(layout)), timeout=60)
    return "".join(gpu["serial"][0] for gpu in json.loads(said)["gpus"])


def problems():
    return [each.text for each in report.examine(machine.snapshot()) if each.level == "problem"]


def test_a_rocm_machine_trains_on_its_gpus(cards, hip):
    for layout in plan(gpus=4), plan():
        assert (str(layout), layout.backend, layout.notices) == ("4 GPU ranks (rccl)", "nccl", ())
    assert layout.device_label(1) == "cuda:1 (GPU 1, physical 2: AMD gfx942)"
    assert seen_by_ranks(layout, hip) == "1234"
    assert seen_by_ranks(plan(cpus=2), hip) == ""
    assert "2.9.0, ROCm 6.4" in report.report(machine.snapshot()) and problems() == []
    assert export.torchrun(Request(devices=(1, 2)), Path("a.py"), Path()).startswith(f"{HIP}=1,2 ")


@pytest.mark.parametrize(
    ("masks", "devices", "serials"),
    [
        ({}, (3, 0), "41"),
        ({HIP: "2,1"}, None, "32"),
        ({CUDA: "3,1,0"}, (1, 2), "21"),
        ({HIP: "2", CUDA: "0,1"}, None, "3"),
        ({ROCR: "3,1"}, (1,), "2"),
        ({ROCR: "1,2,3", HIP: "2,0"}, (0,), "4"),
        ({ROCR: "2,3", CUDA: "0,1"}, None, "34"),  # as Slurm sets them
        ({HIP: f"GPU-{'3' * 16}"}, None, "3"),
    ],
)
def test_ranks_get_the_gpus_that_the_kernel_means(cards, hip, monkeypatch, masks, devices, serials):
    for name, mask in masks.items():
        monkeypatch.setenv(name, mask)
    layout = plan(devices=devices)
    assert seen_by_ranks(layout, hip) == serials
    theirs = launch.environment(launch.Job(layout))
    assert theirs[HIP] == theirs[CUDA] and theirs[HIP].replace(",", "").isdecimal()


@pytest.mark.parametrize(
    ("masks", "words"),
    [
        ({HIP: "0,9,1"}, f"sees 1 GPU of the machine's 4. {HIP} is 0,9,1.*HIP stops .* at '9'"),
        ({ROCR: "2"}, f"{ROCR} is 2, and GPUs are numbered inside it"),
        ({ROCR: ""}, f"{ROCR} is set but empty"),
    ],
)
def test_a_refusal_names_the_mask(cards, monkeypatch, masks, words):
    for name, mask in masks.items():
        monkeypatch.setenv(name, mask)
    with pytest.raises(PreflightError, match=f"too few GPUs.*{words}"):
        plan(gpus=2)


def test_hidden_gpus_mean_cpu_ranks_and_a_notice(cards, monkeypatch):
    monkeypatch.setenv(HIP, "")
    layout = plan()
    assert str(layout) == "2 CPU ranks (gloo)" and f"{HIP} is set but empty" in layout.notices[0]


def test_a_rank_on_another_gpu_is_noticed(cards):
    first, second, *_ = plan().gpus
    as_torch_says = str(uuid.UUID(bytes=b"1" * 16))
    assert [vendor_of(it).is_same(it, as_torch_says) for it in (first, second)] == [True, False]


def test_radeons_with_no_serial_number_are_told_apart(box, hip):
    box.rocm_torch(hip)
    for _ in range(2):
        box.amd_gpu("1002:744c", "gfx1100", serial="XX")
    layout = plan()
    assert [layout.device(0), layout.device(1)] == ["cuda:0", "cuda:1"]
    assert launch.environment(launch.Job(layout))[HIP] == "0,1"


def test_idle_gpus_come_first_and_amdsmi_names_the_holders(box, hip):
    box.rocm_torch(hip)
    busy, idle = box.amd_gpu(used=30 * GIB), box.amd_gpu()
    assert [gpu.index for gpu in plan(gpus=1).gpus] == [1]
    box.amdsmi({busy.name: {500: 30 * GIB}, idle.name: {}})
    layout = plan()
    assert layout.notices == ("GPU 0 has 30.0 GiB of 192.0 GiB in use: pid 500 holds 30.0 GiB.",)
    assert [gpu.card.index for gpu in layout.gpus] == [0, 1]
    sample = Meter(os.getpid(), layout.gpus[0]).sample()
    assert (sample["gpu"], sample["gpuUsed"], sample["gpuTotal"]) == (7, 30 * GIB, 192 * GIB)


def test_a_card_off_the_bus_is_named(cards, hip):
    gpu = plan().gpus[1]
    assert not vendor_of(gpu).is_lost(gpu.card)
    (cards[1] / "config").write_bytes(b"\xff" * 64)
    assert vendor_of(gpu).is_lost(gpu.card)
    with pytest.raises(PreflightError, match=r"too few.*GPU 2 has fallen off the bus.*amd-smi"):
        plan(gpus=4)
    assert seen_by_ranks(plan(), hip) == "134"


def test_a_gpu_that_torch_has_no_kernels_for(box, hip):
    box.rocm_torch(hip, kernels="gfx942 gfx11-generic")
    box.amd_gpu("1002:73ff", "gfx1032")
    box.amd_gpu("1002:7480", "gfx1102")
    assert [gpu.gfx for gpu in plan(gpus=1).gpus] == ["gfx1102"]
    with pytest.raises(PreflightError, match=r"is gfx1032.*only for gfx942.*HSA_OVERRIDE_GFX"):
        plan()


def test_integrated_graphics_do_not_join_a_card(box, hip):
    box.rocm_torch(hip, kernels="gfx1100 gfx1151")
    box.amd_gpu("1002:1586", "gfx1151", integrated=True)
    assert str(plan()) == "1 GPU rank (rccl)"
    box.amd_gpu("1002:744c", "gfx1100")
    assert [gpu.gfx for gpu in plan().gpus] == ["gfx1100"]
    assert [gpu.gfx for gpu in plan(devices=(0,)).gpus] == ["gfx1151"]


def assert_refused(words):
    for request in {}, {"gpus": 4}, {"gpus": "all"}, {"devices": (0,)}, {"share_gpu": True}:
        with pytest.raises(PreflightError, match=f"{words}.*`--cpus N`"):
            plan(**request)
    assert plan(cpus=3) == Layout(3)
    assert len(problems()) == 1


INSTINCT = ("1002:74a1", "1200", "amdgpu", "kfd")
A100 = ("10de:20b0", "0302")
CUDA_TORCH, ROCM_TORCH, XPU_TORCH = {"cuda": "12.8"}, {"hip": "6.4.1"}, {"xpu": "20250101"}
UNUSABLE = [
    (INSTINCT, {}, "CPU-only build, beside an AMD GPU. Install a ROCm build"),
    (INSTINCT, CUDA_TORCH, "CUDA 12.8 build, beside an AMD GPU. Install a ROCm build"),
    (INSTINCT, ROCM_TORCH, r"AMD driver does not work: HIP's library .* cannot be loaded"),
    (INSTINCT[:2], ROCM_TORCH, "AMD card at 0000:41:00.0 has no driver"),
    (A100, CUDA_TORCH, "NVIDIA card at 0000:41:00.0 has no driver"),
    ((*A100, "nouveau"), {}, "has the nouveau driver.*Also, .* CPU-only build"),
    ((*A100, "nvidia", "nvidia0"), ROCM_TORCH, "libcuda.so.1.*ROCm 6.4 build.*Install a CUDA"),
    (("8086:0bd5", "0380", "i915", "dri/renderD128"), XPU_TORCH, r"cannot use: Intel GPU \(XPU"),
    (("8086:e20b", "0300", "xe", "dri/renderD128"), {}, r"cannot use: Intel GPU \(XPU"),
    (("1da3:1020", "1200", "habanalabs", "accel/accel0"), {}, "cannot use: Intel Gaudi"),
    (("1ae0:005e", "ff00", "accel", "accel0"), CUDA_TORCH, "cannot use: Google TPU"),
    (("1ae0:0063", "ff00", "vfio-pci", "vfio/0"), {}, "cannot use: Google TPU"),
    (("1d0f:7164", "0880", "neuron-driver", "neuron0"), {}, "cannot use: AWS Trainium"),
    (("19e5:d802", "1200", "devdrv_device_driver", "davinci0"), {}, "cannot use: Huawei Ascend"),
]


@pytest.mark.parametrize(("device", "build", "words"), UNUSABLE)
def test_an_accelerator_that_cannot_be_used_is_refused(box, device, build, words):
    box.torch(**build)
    box.device(*device)
    assert_refused(words)


def test_cards_that_this_user_may_not_open(cards, box, monkeypatch):
    write(box.root / "gpus")
    monkeypatch.setattr(os, "access", lambda *_: False)  # root may open anything
    assert_refused("may not open /dev/kfd")


def assert_a_cpu_machine():
    assert plan() == Layout(2)
    assert plan(gpus=4) == Layout(4, is_rehearsal=True)
    assert problems() == []


@pytest.mark.parametrize("build", [{}, CUDA_TORCH], ids=["cpu", "cuda"])
def test_display_adapters_and_other_devices_are_no_accelerators(box, build):
    box.torch(**build)
    devices = {
        "0000:00:02.0": ("8086:a7a0", "0300", "i915", "dri/renderD128"),  # Iris Xe
        "0000:00:02.1": ("8086:2a43", "0380"),  # an old chipset's second function
        "0000:00:0b.0": ("8086:7d1d", "1200", "intel_vpu", "accel/accel0"),  # a laptop's NPU
        "0000:01:00.0": ("1002:15bf", "0300", "amdgpu", "kfd"),  # Radeon 780M
        "0000:02:00.0": ("1002:699f", "0300", "amdgpu", "kfd"),  # Radeon 550
        "0000:03:00.0": ("1002:515e", "0300", "radeon"),  # an old server's ES1000
        "0000:04:00.0": ("10de:128b", "0300", "nouveau"),  # GeForce GT 710
        "0000:04:00.1": ("10de:1aef", "0403", "snd_hda_intel"),
        "0000:05:00.0": ("1a03:2000", "0300", "ast"),  # ASPEED
        "0000:06:00.0": ("19e5:1711", "0300", "hibmc-drm"),
        "0000:07:00.0": ("1d0f:1111", "0300"),  # EC2's display
        "0000:08:00.0": ("1ae0:0042", "0200", "gve"),  # Google's network card
        "0000:09:00.0": (*A100, "vfio-pci", "vfio/1"),  # kept for a virtual machine
    }
    for address, device in devices.items():
        box.device(*device, address=address)
    assert_a_cpu_machine()


def test_integrated_graphics_that_torch_has_no_kernels_for(box, hip):
    box.rocm_torch(hip)
    box.amd_gpu("1002:164e", "gfx1036", integrated=True)
    assert_a_cpu_machine()


def test_a_container_that_was_given_none_of_its_hosts_cards(box):
    box.torch(**CUDA_TORCH)
    write(box.root / ".dockerenv")
    for number, device in enumerate([A100, (*A100, "nvidia"), INSTINCT[:3]]):
        box.device(*device, address=f"0000:0{number}:00.0")
    assert_a_cpu_machine()


@pytest.mark.parametrize("vendor", accelerators.VENDORS.values(), ids=accelerators.VENDORS)
def test_a_blank_mask_asks_for_cpus_beside_cards_of_no_use(box, monkeypatch, vendor):
    box.torch()
    box.device(*(INSTINCT if vendor.name == "AMD" else A100))
    monkeypatch.setenv(vendor.masks[0], "")
    assert plan().notices[0].startswith("Running on CPU ranks.")
    with pytest.raises(PreflightError, match="CPU-only build"):
        plan(gpus=2)
