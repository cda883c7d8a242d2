"""Turns a request into a pool's layout, or refuses and says why."""

import re

from nb_ddp.base import text
from nb_ddp.compat import accelerators
from nb_ddp.compat.accelerators import vendor_of
from nb_ddp.compat.accelerators.base import Gpu, TorchBuild
from nb_ddp.compat.machine import Machine
from nb_ddp.errors import PreflightError
from nb_ddp.model.layout import Layout
from nb_ddp.model.options import Request
from nb_ddp.settings import DDP

MEMORY_PER_PROCESS = 220 << 20
_BUSY_FROM = 1 << 30
_SMALL_SHM = 1 << 30
_USE_CPUS = "`--cpus N` runs on CPU ranks."
ON_A_MAC = "torch has no collectives for a Mac's GPU (MPS), so the ranks run on CPUs."


def plan(request: Request, machine: Machine, settings: DDP, running: int = 0) -> Layout:
    """`running` is the number of ranks in the pool that this one would replace."""
    require_torch(machine)
    layout = _place(request, machine, settings, running)
    limit_ranks(layout.size, settings, f"This machine has {text.count(machine.cores, 'core')}.")
    if problem := memory_problem(layout.size, machine, running):
        raise PreflightError(problem)
    return layout


def missing_proofs(build: TorchBuild | None) -> str | None:
    """Says which hangs cannot be proven before torch 2.8, which gave gloo a flight recorder."""
    if build is None or [*map(int, re.findall(r"\d+", build.version)[:2])] >= [2, 8]:
        return None
    return (
        f"torch {build.version} keeps no record of gloo's collectives, so on CPU ranks and with "
        "`--share-gpu` two hangs are not proven: one of DDP's own collectives against a different "
        "call on another rank, and one of DDP's beside a second process group. Interrupt such a "
        "cell, or use `--timeout`. torch 2.8 proves both."
    )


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


def _place(request: Request, machine: Machine, settings: DDP, running: int) -> Layout:
    if request.cpus:
        return Layout(request.cpus)
    remarks = (ON_A_MAC,) * machine.is_mac
    if request == Request() and not expects_gpus(machine):
        hidden = (f"Running on CPU ranks. {visibility(machine)}",) * machine.has_hardware
        return Layout(settings.cpu_ranks, notices=remarks + hidden)
    if not machine.has_hardware:
        if request.devices:
            raise PreflightError(f"--devices names GPUs, and this machine has none. {_USE_CPUS}")
        if not settings.rehearse:
            raise PreflightError(f"this machine has no GPU, and DDP.rehearse is off. {_USE_CPUS}")
        size = request.gpus if isinstance(request.gpus, int) else settings.cpu_ranks
        return Layout(size, is_rehearsal=True, notices=remarks)
    if problem := build_problem(machine):
        raise PreflightError(f"{problem} {_USE_CPUS}")
    gpus = _choose(request, machine)
    for gpu in gpus:
        if machine.torch and (problem := architecture_problem(gpu, machine.torch)):
            raise PreflightError(f"{problem} {_USE_CPUS}")
        # The pool being replaced still holds its GPUs. The plan is made again once it has ended.
        if problem := admission_problem(gpu, machine, gpus.count(gpu), only_kernel=running > 0):
            raise PreflightError(problem)
    distinct = list({gpu.uuid: gpu for gpu in gpus}.values())
    if not request.share_gpu and (problem := vendor_of(machine).connection_problem(distinct)):
        raise PreflightError(f"{problem} Use whole GPUs, or add `--share-gpu` for gloo.")
    notices = [note for gpu in distinct if (note := busy_notice(gpu, machine))]
    notices += [loss_notice(machine)] if machine.lost else []
    if len(distinct) > 1 and (note := shared_memory_notice(machine)):
        notices.append(note)
    return Layout(
        len(gpus),
        tuple(gpus),
        "gloo" if request.share_gpu else "nccl",
        has_all_gpus=len(gpus) == len(machine.offered),
        notices=tuple(notices),
        offered_gpus=len(machine.offered),
    )


def expects_gpus(machine: Machine) -> bool:
    """Whether a cell with no flag means GPUs: there is an accelerator, and nobody has hidden it."""
    if machine.offered or not machine.has_hardware:
        return bool(machine.offered)
    vendor = vendor_of(machine)
    masks = [machine.environment[name] for name in vendor.masks_in_force(machine.environment)]
    if machine.unsupported or not masks:
        return True
    is_blank = any(not (re.match(r"\s*(\d|GPU-)", mask) or vendor.is_slice(mask)) for mask in masks)
    return not is_blank and bool(machine.lost or build_problem(machine))


def _choose(request: Request, machine: Machine) -> list[Gpu]:
    visible = machine.gpus
    if request.devices:
        if beyond := [index for index in request.devices if index >= len(visible)]:
            raise PreflightError(f"there is no GPU {beyond[0]}. {visibility(machine)}")
        candidates = [visible[index] for index in request.devices]
    else:
        usable = [
            g
            for g in machine.offered
            if not (machine.torch and architecture_problem(g, machine.torch))
        ]
        candidates = sorted(
            machine.offered,
            key=lambda g: (g not in usable, _admission_order(g, machine), _load(g, machine)),
        )
    count = request.gpus if isinstance(request.gpus, int) else len(candidates)
    if not candidates or (count > len(candidates) and not request.share_gpu):
        advice = "`--share-gpu` lets ranks share a GPU." if candidates else _USE_CPUS
        asked = f"--gpus {request.gpus or 'all'}"
        raise PreflightError(f"too few GPUs for {asked}. {visibility(machine)} {advice}")
    chosen = candidates[:count]
    if not request.devices:
        chosen.sort(key=lambda gpu: gpu.index)
    return [chosen[rank % len(chosen)] for rank in range(count)]


def _admission_order(gpu: Gpu, machine: Machine) -> tuple[bool, ...]:
    return tuple(bool(admission_problem(gpu, machine, 1, only)) for only in (True, False))


def admission_problem(
    gpu: Gpu, machine: Machine, ranks: int = 1, only_kernel: bool = False
) -> str | None:
    """Says why the GPU's compute mode would refuse ranks. `only_kernel` ignores other processes."""
    card, tool = gpu.card, vendor_of(gpu).tool
    if card is None or card.most_processes is None:
        return None
    if card.most_processes == 0:
        return f"GPU {gpu.index} is in prohibited mode, and admits no process. See `{tool}`."
    mode = f"GPU {gpu.index} admits one process (exclusive-process mode)"
    others = "or choose other GPUs with `--devices`"
    if ranks > 1:
        return f"{mode}, so {ranks} ranks cannot share it. {_USE_CPUS}"
    if machine.kernel_pid in card.holders:
        return (
            f"{mode}, and this kernel has it, since an ordinary cell has used it. Restart the "
            f"kernel and leave `.cuda()` and `.to(device)` to %%ddp cells, {others}."
        )
    if card.holders and not only_kernel:
        holders = text.listing([f"pid {pid}" for pid in card.holders], 3)
        return f"{mode}, and {holders} has it. Wait for that process, {others}."
    return None


def _load(gpu: Gpu, machine: Machine) -> int:
    """The memory that other processes hold on the GPU, rounded so that idle GPUs rank equal."""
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
    sentences += [loss_notice(machine)] if machine.lost else []
    sentences += [
        f"GPU {gpu.index} is integrated graphics, which only `--devices` chooses."
        for gpu in machine.gpus
        if gpu.is_spare
    ]
    masks = vendor_of(machine).masks_in_force(environment)
    for name in masks:
        sentences += _about_mask(name, machine, is_last=name == masks[-1])
    sentences += vendor_of(machine).remarks(machine)
    if job := environment.get("SLURM_JOB_ID"):
        sentences.append(f"This is Slurm job {job}: ask Slurm for more, as with `--gres=gpu:N`.")
    return " ".join(sentences)


def _about_mask(name: str, machine: Machine, is_last: bool) -> list[str]:
    mask, count, vendor = machine.environment[name], len(machine.gpus), vendor_of(machine)
    if not mask.strip():
        return [f"{name} is set but empty, which hides every GPU."]
    entries = [entry.strip() for entry in mask.split(",")]
    sentences = [f"{name} is {mask}, and GPUs are numbered inside it."]
    if len(set(entries)) < len(entries):
        sentences.append("It names a GPU twice.")
    elif is_last and len(entries) > count and not (vendor.is_slice(mask) or machine.lost):
        sentences.append(
            f"{vendor.runtime} stops reading it at {entries[count]!r}, which names no GPU."
        )
    return sentences


def loss_notice(machine: Machine) -> str:
    vendor = vendor_of(machine)
    losses = ", and ".join(map(vendor.loss, machine.lost))
    return f"{losses[0].upper()}{losses[1:]}. {vendor.loss_advice()}"


def kind_of(build: TorchBuild) -> str:
    """Names the kind of torch build, such as `ROCm 6.4`."""
    if vendor := accelerators.of_build(build):
        return f"{vendor.toolkit} {vendor.toolkit_of(build)}"
    return "XPU" if build.xpu else "CPU-only"


def build_problem(machine: Machine) -> str | None:
    """Why this torch cannot use any of the machine's accelerators."""
    build, vendor = machine.torch, vendor_of(machine)
    if machine.unsupported:
        names = text.listing(dict.fromkeys(machine.unsupported))
        return (
            f"this machine has an accelerator that nb_ddp cannot use: {names}. "
            f"It runs on {' and '.join(accelerators.VENDORS)} GPUs."
        )
    problems = []
    if machine.driver_error:
        problems.append(
            f"the {vendor.name} driver does not work: {machine.driver_error}. "
            f"Check `{vendor.tool}`."
        )
    if build and machine.has_hardware and not vendor.toolkit_of(build):
        names = next((each.name for each in machine.offered or machine.cards), f"{vendor.name} GPU")
        article = "an" if names.startswith(vendor.name) else "a"
        problems.append(
            f"torch {build.version} is a {kind_of(build)} build, beside {article} {names}. "
            f"Install a {vendor.toolkit} build."
        )
    elif build and machine.has_hardware and not problems:
        return vendor.driver_problem(machine, build)
    return " Also, ".join(problems) or None


def architecture_problem(gpu: Gpu, build: TorchBuild) -> str | None:
    if accelerators.of_build(build) is not vendor_of(gpu) or not build.architectures:
        return None
    advice = vendor_of(gpu).architecture_advice(gpu, build)
    return advice and (
        f"GPU {gpu.index} ({gpu.name}) is {gpu.architecture}, and torch {build.version} "
        f"({kind_of(build)}) has kernels only for {', '.join(build.architectures)}. {advice}"
    )


def busy_notice(gpu: Gpu, machine: Machine) -> str | None:
    card = gpu.card
    if card is None or card.used < _BUSY_FROM or vendor_of(gpu).is_slice(gpu.uuid):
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
        f"/dev/shm has only {text.size(machine.shared_memory)}. {vendor_of(machine).collectives} "
        "and DataLoader workers use it and may fail. Start the container with `--shm-size=8g`."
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
