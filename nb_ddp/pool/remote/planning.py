"""Preflight for several hosts: asks each what it has, and plans the same ranks on all of them."""

import contextlib
import os
import re
import subprocess
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from dataclasses import replace
from functools import cache

from nb_ddp.base import interrupts, text
from nb_ddp.base.threads import in_background
from nb_ddp.compat import machine
from nb_ddp.compat.machine import Machine
from nb_ddp.diagnose import preflight
from nb_ddp.errors import PreflightError
from nb_ddp.model.host import Host
from nb_ddp.model.layout import Layout
from nb_ddp.model.options import Request
from nb_ddp.pool.local import launch
from nb_ddp.pool.remote.allocation import Allocation
from nb_ddp.pool.remote.connection import Connection, Unusable
from nb_ddp.settings import DDP

_MENTION_WAIT_AFTER = 3.0


def hosts_of(request: Request, settings: DDP, is_for_a_new_pool: bool = False) -> tuple[Host, ...]:
    if not (request.hosts or request.nodes):
        return ()
    job, nodes = ("", "") if request.hosts else _slurm_job(request, settings, is_for_a_new_pool)
    names = request.hosts or _slurm_nodes(job, nodes, request.nodes or 0)
    gpus = {} if request.hosts else _slurm_gpus(job)
    return tuple(
        Host(
            name,
            "ssh" if request.hosts else "srun",
            settings.for_host("remote_python", name),
            settings.for_host("remote_directory", name),
            gpus.get(name, 0),
            job,
        )
        for name in names
    )


def _slurm_job(request: Request, settings: DDP, is_for_a_new_pool: bool) -> tuple[str, str]:
    """Its number, and its list of nodes."""
    job, nodes = os.environ.get("SLURM_JOB_ID"), os.environ.get("SLURM_JOB_NODELIST")
    if job and nodes:
        return job, nodes
    if settings.slurm_options is None:
        raise PreflightError(
            "--nodes needs a Slurm allocation, and this kernel is in none. To request one, set "
            'its options, as in `%config DDP.slurm_options = "--time=2:00:00"`. Or start Jupyter '
            f"inside `salloc --nodes={request.nodes}`, or name machines for ssh with `--hosts a,b`."
        )
    granted = Allocation.provide(request, settings.slurm_options, is_for_a_new_pool)
    return granted.job, granted.nodes


def _slurm_nodes(job: str, nodes: str, count: int) -> list[str]:
    names = _expand(nodes)
    if count > len(names):
        raise PreflightError(
            f"--nodes {count} is more than Slurm job {job} has: "
            f"{text.count(len(names), 'node')} ({nodes})."
        )
    return names[:count]


def _expand(nodes: str) -> list[str]:
    return _scontrol(f"list the nodes {nodes}", "--", "show", "hostnames", nodes).split()


def _slurm_gpus(job: str) -> dict[str, int]:
    """Returns the job's GPU count on each node. No Slurm variable gives it for every job."""
    details = _scontrol(f"describe job {job}", "--details", "--", "show", "job", job)
    counts: dict[str, int] = {}
    for nodes, resources in re.findall(r"^\s+Nodes=(\S+) .*\bGRES=(\S+)", details, re.M):
        spans = ",".join(re.findall(r"\bgpu\b[^(,]*\(IDX:([\d,-]+)\)", resources))
        ends = re.findall(r"(\d+)(?:-(\d+))?", spans)
        count = sum(int(last or first) - int(first) + 1 for first, last in ends)
        counts |= dict.fromkeys(_expand(nodes), count)
    return counts


@cache
def _scontrol(purpose: str, *words: str) -> str:
    try:
        done = subprocess.run(["scontrol", *words], capture_output=True, text=True, timeout=30)
    except (OSError, subprocess.TimeoutExpired) as error:
        raise PreflightError(f"scontrol cannot {purpose}: {error}.") from None
    if done.returncode or not done.stdout.split():
        raise PreflightError(f"scontrol cannot {purpose}: {done.stderr.strip()}")
    return done.stdout


def plan(request: Request, hosts: tuple[Host, ...], settings: DDP, old: Layout | None) -> Layout:
    """`old` is the layout of the pool that the new one would replace."""
    own = machine.snapshot(with_gpus=False)
    parts, problems = {}, []
    for name, found in describe(hosts, settings, own, with_gpus=not request.cpus).items():
        running = old.local_size if old and name in (each.name for each in old.hosts) else 0
        if isinstance(found, str):
            problems.append(f"{found}.")
            continue
        try:
            parts[name] = preflight.plan(request.for_one_host(), found, settings, running)
        except PreflightError as error:
            problems.append(f"on host {name}: {error}")
    if problems:
        raise PreflightError("\n".join(problems))
    return _join(hosts, parts, settings)


def _join(hosts: tuple[Host, ...], parts: dict[str, Layout], settings: DDP) -> Layout:
    first = parts[hosts[0].name]
    makers = {name: part.gpus[0].vendor for name, part in parts.items() if part.backend == "nccl"}
    if len(set(makers.values())) > 1:
        each = ", ".join(f"{name} has {maker}'s" for name, maker in makers.items())
        raise PreflightError(
            f"GPUs of different vendors cannot connect, and {each}. Choose hosts of one kind, or "
            "add `--share-gpu` for gloo."
        )
    if len({str(part) for part in parts.values()}) > 1:
        each = ", ".join(f"{name} would run {part}" for name, part in parts.items())
        raise PreflightError(
            f"every host must run the same ranks, but {each}. Say `--gpus N` or `--cpus N`."
        )
    size = first.size * len(hosts)
    preflight.limit_ranks(size, settings, f"Each of {len(hosts)} hosts would run {first.size}.")
    return replace(
        first,
        size=size,
        gpus=tuple(gpu for part in parts.values() for gpu in part.gpus),
        has_all_gpus=all(part.has_all_gpus for part in parts.values()),
        notices=tuple(f"On {name}: {it}" for name, part in parts.items() for it in part.notices),
        hosts=hosts,
        offered_gpus=0,
    )


def _torch_problem(name: str, found: Machine, own: str) -> str | None:
    """Only the release must match, so that a laptop's CPU build can drive a server's GPU build."""
    if found.torch is None:
        return f"host {name} lacks torch. Install torch {own.partition('+')[0]} there"
    if found.torch.version.partition("+")[0] != own.partition("+")[0]:
        return (
            f"host {name} has torch {found.torch.version}, and the kernel has {own}. "
            "Install the same release on both"
        )
    return None


def describe(
    hosts: tuple[Host, ...], settings: DDP, own: Machine, with_gpus: bool
) -> dict[str, Machine | str]:
    """Returns a description of each host's machine, or the reason why the host cannot be used."""
    version = preflight.require_torch(own).version

    def ask(connection: Connection) -> Machine | str:
        try:
            found = connection.describe(with_gpus, os.getcwd()).machine
        except Unusable as error:
            return str(error)
        return _torch_problem(connection.host.name, found, version) or found

    try:
        with ThreadPoolExecutor(len(hosts)) as threads, _connected(hosts, settings) as connections:
            answers = {each.host.name: threads.submit(ask, each) for each in connections}
            if wait(answers.values(), _MENTION_WAIT_AFTER).not_done:
                late = [name for name, answer in answers.items() if not answer.done()]
                print(f"[ddp] Waiting for {text.listing(late)} to answer.", flush=True)
            return {name: answer.result() for name, answer in answers.items()}
    except KeyboardInterrupt:
        raise interrupts.before_the_cell() from None


@contextlib.contextmanager
def _connected(hosts: tuple[Host, ...], settings: DDP) -> Iterator[list[Connection]]:
    connections: list[Connection] = []
    try:
        with interrupts.postponed():
            folder = launch.private_folder()
            connections += [Connection(host, folder, settings, lambda _: None) for host in hosts]
        yield connections
    finally:
        for connection in connections:
            connection.hang_up()
            in_background(connection.wait_until_closed)
