"""The folder, the environment and the command that start a pool."""

import contextlib
import os
import socket
import sys
import tempfile
from dataclasses import dataclass, field
from pathlib import Path

from nb_ddp.base import system, workspace
from nb_ddp.base.sources import OWN_FOLDER
from nb_ddp.compat import accelerators
from nb_ddp.compat.accelerators import nccl
from nb_ddp.compat.environment import LATE_THREADS, hash_seed, is_launch_variable
from nb_ddp.model.layout import Layout
from nb_ddp.pool.local import forking
from nb_ddp.pool.local.forking import ReaperProcess
from nb_ddp.pool.local.order import Order

_LONGEST_TEMP = 50  # a socket's whole path must fit in about 100 bytes


@dataclass(frozen=True)
class Job:
    """One host's part of a pool."""

    layout: Layout
    index: int = 0
    hosts: int = 1
    address: str = "127.0.0.1"
    port: int = 0
    """The port of the ranks' store. The store is on the first host, which chooses the port."""
    interface: str = ""
    directory: str = ""
    """The ranks' working directory. Empty on the kernel's machine, where they use the kernel's."""
    variables: dict[str, str] = field(default_factory=dict)
    hash_seed: str = field(default_factory=hash_seed)
    name: str = field(default_factory=lambda: f"nb_ddp-{os.urandom(4).hex()}")
    secret: bytes = field(default_factory=lambda: os.urandom(32), repr=False)


def private_folder() -> Path:
    """Makes a folder that only this user can enter, so that nobody else can reach the socket."""
    is_short = len(os.fsencode(parent := os.path.abspath(tempfile.gettempdir()))) <= _LONGEST_TEMP
    return Path(tempfile.mkdtemp(prefix="nb_ddp-", dir=parent if is_short else "/tmp"))


def python_path() -> str:
    # The notebook's folder is added later, so that a `random.py` in it cannot break the start.
    path = [
        p for p in sys.path if os.path.isabs(p) and os.path.realpath(p) != os.path.realpath(".")
    ]
    # This package may be in the notebook's folder, and must still come before any other copy.
    home, package = os.path.split(OWN_FOLDER.rstrip(os.sep))
    copies = (n for n, entry in enumerate(path) if os.path.isdir(os.path.join(entry, package)))
    path.insert(next(copies, len(path)), home)
    return os.pathsep.join(path)


def inherited_environment() -> dict[str, str]:
    return {key: value for key, value in os.environ.items() if not is_launch_variable(key)}


def environment(job: Job) -> dict[str, str]:
    layout, interface = job.layout, job.interface or system.loopback_interface()
    threads = max(1, system.usable_cores() // layout.size)
    defaults = {"OMP_NUM_THREADS": str(threads), **nccl.DEFAULTS}
    gpus = list({gpu.uuid: gpu for gpu in layout.gpus}.values())
    ours = {
        "PYTHONPATH": python_path(),
        "PYTHONHASHSEED": job.hash_seed,
        "GLOO_SOCKET_IFNAME": interface,
        "MPLBACKEND": "module://nb_ddp.rank.notebook.figures",
        **(accelerators.vendor_of(gpus[0]).environment(gpus) if gpus else accelerators.NO_GPUS),
        **nccl.environment(layout.backend, interface, layout.without_p2p),
    }
    users = inherited_environment() | job.variables
    if not any(name.endswith("_NUM_THREADS") for name in users):
        ours[LATE_THREADS] = str(threads)
    return defaults | users | ours


def start_reaper(
    folder: Path, job: Job, reports: int, log: int | None
) -> tuple[ReaperProcess, int]:
    """Starts the reaper, and returns it with the port of the ranks' store."""
    layout = job.layout
    workspace.secret_file(folder).write_bytes(job.secret)
    with contextlib.ExitStack() as files:
        store, port = None, job.port
        if job.index == 0:  # torchrun's own store would listen on every interface
            server = files.enter_context(socket.create_server((job.address, 0), backlog=1024))
            store, port = server.fileno(), server.getsockname()[1]
        devices = ",".join(layout.device(rank) for rank in range(layout.size))
        flags = [f"--nnodes={job.hosts}", f"--node-rank={job.index}", f"--rdzv-id={job.name}"]
        rank = [layout.backend, devices, job.directory]
        order = Order(folder, environment(job), job.address, port, layout.size, flags, rank)
        log = log or files.enter_context(open(workspace.agent_log(folder), "ab")).fileno()
        return forking.start(order, reports, log, store), port
