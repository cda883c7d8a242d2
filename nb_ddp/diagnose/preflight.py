"""Turns a request into a pool's layout, or refuses and says why."""

import re

from nb_ddp import text
from nb_ddp.diagnose.layout import Layout
from nb_ddp.diagnose.machine import Gpu, Machine, TorchBuild
from nb_ddp.errors import PreflightError
from nb_ddp.options import Request
from nb_ddp.settings import DDP

MEMORY_PER_PROCESS = 220 << 20
_BUSY_FROM = 1 << 30
_SMALL_SHM = 1 << 30
_USE_CPUS = "`--cpus N` runs on CPU ranks."


def plan(request: Request, machine: Machine, settings: DDP, running: int = 0) -> Layout:
    """`running`: the ranks of a pool that this one would replace."""
    require_torch(machine)
    layout = _place(request, machine, settings)
    limit_ranks(layout.size, settings, f"This machine has {text.count(machine.cores, 'core')}.")
    if problem := memory_problem(layout.size, machine, running):
        raise PreflightError(problem)
    return layout


def limit_ranks(size: int, settings: DDP, remark: str) -> None:
    if size > settings.max_ranks:
        raise PreflightError(
            f"{size} ranks are more than the limit of {settings.max_ranks} "
            f"(`%config DDP.max_ranks`). {remark}"
        )


def require_torch(machine: Machine) -> TorchBuild:
    if machine.torch is None:
        raise PreflightError("torch is not installed in the kernel's Python. `%pip install torch`.")
    return machine.torch


def _place(request: Request, machine: Machine, settings: DDP) -> Layout:
    if request.cpus:
        return Layout(request.cpus)
    has_hardware = machine.cards or machine.gpus or machine.driver_error
    if request == Request() and not machine.gpus and not machine.driver_error:
        hidden = (f"Running on CPU ranks. {visibility(machine)}",) if has_hardware else ()
        return Layout(settings.cpu_ranks, notices=hidden)
    if not has_hardware:
        if request.devices:
            raise PreflightError(f"--devices names GPUs, and this machine has none. {_USE_CPUS}")
        if not settings.rehearse:
            raise PreflightError(f"this machine has no GPU, and DDP.rehearse is off. {_USE_CPUS}")
        size = request.gpus if isinstance(request.gpus, int) else settings.cpu_ranks
        return Layout(size, is_rehearsal=True)
    if problem := build_problem(machine):
        raise PreflightError(f"{problem} {_USE_CPUS}")
    gpus = _choose(request, machine)
    for gpu in gpus:
        if machine.torch and (problem := architecture_problem(gpu, machine.torch)):
            raise PreflightError(problem)
    distinct = list({gpu.uuid: gpu for gpu in gpus}.values())
    if len(distinct) > 1 and not request.share_gpu and any(map(_is_mig, gpus)):
        raise PreflightError(
            "NCCL cannot connect MIG instances. Use whole GPUs, or add `--share-gpu` for gloo."
        )
    notices = [note for gpu in distinct if (note := busy_notice(gpu, machine))]
    if len(distinct) > 1 and (note := shared_memory_notice(machine)):
        notices.append(note)
    return Layout(
        len(gpus),
        tuple(gpus),
        "gloo" if request.share_gpu else "nccl",
        has_all_gpus=len(gpus) == len(machine.gpus),
        notices=tuple(notices),
    )


def _choose(request: Request, machine: Machine) -> list[Gpu]:
    visible = machine.gpus
    if request.devices:
        if beyond := [index for index in request.devices if index >= len(visible)]:
            raise PreflightError(f"there is no GPU {beyond[0]}. {visibility(machine)}")
        candidates = [visible[index] for index in request.devices]
    else:
        usable = [
            g for g in visible if not (machine.torch and architecture_problem(g, machine.torch))
        ]
        candidates = sorted(visible, key=lambda gpu: (gpu not in usable, _load(gpu, machine)))
    count = request.gpus if isinstance(request.gpus, int) else len(candidates)
    if not candidates or (count > len(candidates) and not request.share_gpu):
        advice = "`--share-gpu` lets ranks share a GPU." if candidates else _USE_CPUS
        asked = f"--gpus {request.gpus or 'all'}"
        raise PreflightError(f"too few GPUs for {asked}. {visibility(machine)} {advice}")
    chosen = candidates[:count]
    if not request.devices:
        chosen.sort(key=lambda gpu: gpu.index)
    return [chosen[rank % len(chosen)] for rank in range(count)]


def _is_mig(gpu: Gpu) -> bool:
    return gpu.uuid.startswith("MIG-")


def _load(gpu: Gpu, machine: Machine) -> int:
    """What others hold there, in steps so coarse that idle GPUs keep their order."""
    return (
        (gpu.card.used - gpu.card.holders.get(machine.kernel_pid or 0, 0)) // _BUSY_FROM
        if gpu.card
        else 0
    )


def visibility(machine: Machine) -> str:
    """How many GPUs the kernel sees, and what hides the others."""
    count, environment = len(machine.gpus), machine.environment
    numbers = f" (numbered 0 to {count - 1})" if count > 1 else ""
    total = f" of the machine's {len(machine.cards)}" if len(machine.cards) > count else ""
    viewer = "A process there" if machine.kernel_pid is None else "The kernel"
    sentences = [f"{viewer} sees {text.count(count, 'GPU')}{numbers}{total}."]
    mask = environment.get("CUDA_VISIBLE_DEVICES")
    if mask is not None and not mask.strip():
        sentences.append("CUDA_VISIBLE_DEVICES is set but empty, which hides every GPU.")
    elif mask is not None:
        entries = [entry.strip() for entry in mask.split(",")]
        sentences.append(f"CUDA_VISIBLE_DEVICES is {mask}, and GPUs are numbered inside it.")
        if len(set(entries)) < len(entries):
            sentences.append("It names a GPU twice.")
        elif len(entries) > count and not mask.startswith("MIG-"):
            sentences.append(f"CUDA stops reading it at {entries[count]!r}, which names no GPU.")
    if any(card.has_mig for card in machine.cards):
        sentences.append("MIG is on, and CUDA shows a process only some of the instances.")
    if job := environment.get("SLURM_JOB_ID"):
        sentences.append(f"This is Slurm job {job}: ask Slurm for more, as with `--gres=gpu:N`.")
    return " ".join(sentences)


def build_problem(machine: Machine) -> str | None:
    """Why this torch cannot use any of the machine's GPUs."""
    build = machine.torch
    if machine.driver_error:
        return f"the NVIDIA driver does not work: {machine.driver_error}. Check `nvidia-smi`."
    if build is None or not (machine.gpus or machine.cards):
        return None
    if build.cuda is None:
        name = (machine.gpus or machine.cards)[0].name
        return f"torch {build.version} is a CPU-only build, beside a {name}. Install a CUDA build."
    # Within one major version, a runtime works on an older driver.
    if machine.driver_cuda and int(build.cuda.split(".")[0]) > machine.driver_cuda[0]:
        major, minor = machine.driver_cuda
        return (
            f"torch {build.version} needs CUDA {build.cuda}, and the driver supports "
            f"{major}.{minor}. Update the driver, or install a torch built for CUDA {major}."
        )
    return None


# The first CUDA release that knew each architecture.
_FIRST_CUDA = {(8, 0): "11.0", (8, 6): "11.1", (8, 9): "11.8", (9, 0): "11.8", (10, 0): "12.8"}
_FIRST_CUDA |= {(10, 3): "12.9", (11, 0): "13.0", (12, 0): "12.8", (12, 1): "12.9"}


def architecture_problem(gpu: Gpu, build: TorchBuild) -> str | None:
    targets = [_target(name) for name in build.architectures]
    if not targets or any(_runs_on(gpu.capability, *target) for target in targets):
        return None
    if gpu.capability < min(version for _, version, _ in targets):
        advice = "Install an older torch, or its build for an older CUDA."
    else:
        cuda = _FIRST_CUDA.get(gpu.capability)
        advice = f"Install a torch built for {f'CUDA {cuda} or newer' if cuda else 'a newer CUDA'}."
    return (
        f"GPU {gpu.index} ({gpu.name}) is sm_{gpu.capability[0]}{gpu.capability[1]}, and torch "
        f"{build.version} (CUDA {build.cuda}) has kernels only for "
        f"{', '.join(build.architectures)}. {advice}"
    )


def _target(name: str) -> tuple[str, tuple[int, int], str]:
    form, number, suffix = re.findall(r"(\w+)_(\d+)([af]?)", name)[0]
    return form, divmod(int(number), 10), suffix


def _runs_on(capability: tuple[int, int], form: str, version: tuple[int, int], suffix: str) -> bool:
    """Machine code serves later minor versions, PTX every later GPU, and an `a` build only one."""
    if suffix == "a":
        return capability == version
    return capability >= version and (
        capability[0] == version[0] or (form, suffix) == ("compute", "")
    )


def busy_notice(gpu: Gpu, machine: Machine) -> str | None:
    card = gpu.card
    if card is None or card.used < _BUSY_FROM or _is_mig(gpu):
        return None
    holders = [
        f"{'this kernel' if pid == machine.kernel_pid else f'pid {pid}'} holds {text.size(size)}"
        for pid, size in card.holders.items()
    ]
    who = text.listing(holders, 3) or "by processes that this container cannot see"
    return f"GPU {gpu.index} has {text.size(card.used)} of {text.size(card.memory)} in use: {who}."


def shared_memory_notice(machine: Machine) -> str | None:
    if machine.shared_memory is None or machine.shared_memory >= _SMALL_SHM:
        return None
    return (
        f"/dev/shm has only {text.size(machine.shared_memory)}. NCCL and DataLoader workers use it "
        "and may fail. Start the container with `--shm-size=8g`."
    )


def memory_problem(ranks: int, machine: Machine, running: int = 0) -> str | None:
    need = (ranks + 1) * MEMORY_PER_PROCESS
    if ranks <= running or need <= machine.free_memory + running * MEMORY_PER_PROCESS:
        return None
    limit = machine.memory_limit
    within = f" within the cgroup's limit of {text.size(limit)}" if limit else ""
    return (
        f"{text.count(ranks, 'rank')} need about {text.size(need)} of memory to start, and "
        f"{text.size(machine.free_memory)} is free{within}. Ask for fewer ranks."
    )
