"""What differs between Linux and other systems, each with its portable fallback."""

import contextlib
import ctypes
import os
import socket
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Collection, Iterator
from functools import cache
from pathlib import Path

import psutil

# NB_DDP_PORTABLE makes Linux take the paths that macOS takes, so that tests reach them.
LINUX = sys.platform == "linux" and not os.environ.get("NB_DDP_PORTABLE")

_MFD_CLOEXEC = 1
_PR_SET_TIMERSLACK, _PR_GET_TIMERSLACK, _PR_SET_CHILD_SUBREAPER = 29, 30, 36
_CGROUPS = Path("/sys/fs/cgroup")
_LOCAL_DISKS = ("ext", "xfs", "btrfs", "zfs", "f2fs", "overlay", "tmpfs")


def anonymous_file() -> int:
    """A descriptor of a nameless file. On Linux it is memory, and /dev/shm does not limit it."""
    # conda's Python is built for an old C library, and has no `os.memfd_create`.
    create = getattr(ctypes.CDLL(None), "memfd_create", None) if LINUX else None
    if create and (descriptor := int(create(b"nb_ddp", _MFD_CLOEXEC))) >= 0:
        return descriptor
    with tempfile.TemporaryFile() as file:
        return os.dup(file.fileno())


def process(pid: int) -> psutil.Process | None:
    """Returns a handle that is never confused with a later process that reuses the pid."""
    with contextlib.suppress(psutil.Error):
        return psutil.Process(pid)
    return None


def is_alive(it: psutil.Process | None) -> bool:
    """Whether the process still runs. A zombie counts as dead, unless it has other threads.

    In a container an orphan may stay a zombie. A main thread that exits first shows as one too.
    """
    with contextlib.suppress(psutil.Error):
        if it and it.is_running():
            return it.status() != psutil.STATUS_ZOMBIE or it.num_threads() > 1
    return False


def birth(pid: int) -> float:
    """With the pid, this names a process to others, who pass both to `still_runs`."""
    return float(psutil.Process(pid).create_time())


def still_runs(pid: int, born: float) -> bool:
    with contextlib.suppress(psutil.Error):
        return is_alive(process(pid)) and abs(birth(pid) - born) < 2
    return False


def adopt_orphans() -> bool:
    """Makes this process the parent of its orphaned descendants. Returns False if it cannot."""
    return bool(LINUX and ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0) == 0)


@contextlib.contextmanager
def late_timers(seconds: float) -> Iterator[None]:
    """Threads started in the block may overrun timeouts by `seconds`. Events still wake them."""
    if not LINUX:
        yield
        return
    prctl = ctypes.CDLL(None).prctl
    usual = prctl(_PR_GET_TIMERSLACK, 0, 0, 0, 0)
    try:
        prctl(_PR_SET_TIMERSLACK, ctypes.c_ulong(int(seconds * 1e9)), 0, 0, 0)
        yield
    finally:
        prctl(_PR_SET_TIMERSLACK, ctypes.c_ulong(max(usual, 0)), 0, 0, 0)


def loopback_interface() -> str:
    return next((name for _, name in socket.if_nameindex() if name in ("lo", "lo0")), "lo")


def file_identities(paths: Collection[str]) -> dict[str, tuple[int, str | None]]:
    """Returns each file's inode, and a name for its disk that is unique across machines.

    The name is None for a network file system, since each machine numbers that differently.
    """
    if not paths:
        return {}
    # psutil is not used here: before 6.0 it touches every mount, and hangs on a dead one.
    rows = (line.split(" ") for line in _read("/proc/self/mounts").split("\n") if line)
    mounts = {Path(place.replace("\\040", " ")): kind for _, place, kind, *_ in rows}
    boot, found = _read("/proc/sys/kernel/random/boot_id"), {}
    for path in paths:
        with contextlib.suppress(OSError):
            status, real = os.stat(path), Path(path).resolve()
            kind = next((mounts[it] for it in (real, *real.parents) if it in mounts), "")
            disk = f"{boot}:{status.st_dev}" if kind.startswith(_LOCAL_DISKS) else None
            found[path] = status.st_ino, disk
    return found


def size_of_folder(folder: Path) -> int:
    total = 0
    for path in folder.rglob("*"):
        with contextlib.suppress(OSError):
            total += path.stat().st_size
    return total


def main_thread_clock() -> Callable[[], float]:
    """Returns a function that reads the main thread's CPU time. Call it from one other thread."""
    if LINUX:
        clock = time.pthread_getcpuclockid(threading.main_thread().ident or 0)
        return lambda: time.clock_gettime(clock)
    return lambda: time.process_time() - time.thread_time()


def usable_cores() -> int:
    cores = len(os.sched_getaffinity(0)) if LINUX else os.cpu_count() or 1
    quotas = [text.split() for text in _cgroup_files("", "cpu.max")]
    quotas += [
        [quota, period]
        for quota, period in zip(
            _cgroup_files("cpu", "cpu.cfs_quota_us"),
            _cgroup_files("cpu", "cpu.cfs_period_us"),
            strict=False,
        )
    ]
    shares = [int(quota) // int(period) for quota, period in quotas if quota.isdigit()]
    return max(1, min([cores, *shares]))


def memory_limit() -> int | None:
    """The tightest limit of this process's cgroups, in bytes."""
    limits = _cgroup_files("", "memory.max") + _cgroup_files("memory", "memory.limit_in_bytes")
    return min((int(text) for text in limits if text.isdigit() and int(text) < 2**62), default=None)


def free_memory() -> int:
    """Returns the bytes of memory that are free within both the machine and the cgroup."""
    free = psutil.virtual_memory().available
    if (limit := memory_limit()) is not None:
        # File pages are left out: the system drops them before it kills anything.
        used = _cgroup_counter("memory.stat", "memory.stat", "anon", "shmem", "rss")
        free = min(free, limit - used)
    return max(0, free)


def oom_kills() -> int:
    """How many processes of this cgroup the out-of-memory killer has ended."""
    return _cgroup_counter("memory.events", "memory.oom_control", "oom_kill")


def _cgroup_counter(v2_file: str, v1_file: str, *keys: str) -> int:
    paths = _cgroup_paths("memory", v1_file) + _cgroup_paths("", v2_file)
    rows = map(str.split, next(filter(None, map(_read, paths)), "").splitlines())
    return sum(int(row[1]) for row in rows if row[0] in keys)


def _cgroup_files(controller: str, name: str) -> list[str]:
    """Reads the file `name` of our cgroup and its ancestors, innermost first.

    An empty `controller` means cgroup v2.
    """
    return [text for path in _cgroup_paths(controller, name) if (text := _read(path))]


@cache
def _cgroup_paths(controller: str, name: str) -> list[str]:
    paths = []
    for line in _read("/proc/self/cgroup").splitlines() if LINUX else ():
        _, controllers, group = line.split(":", 2)
        if controller in controllers.split(","):
            own = Path(group.lstrip("/"))
            paths += [str(_CGROUPS / controllers / level / name) for level in (own, *own.parents)]
    return list(filter(os.path.exists, paths))


def _read(path: str) -> str:
    try:
        with open(path, "rb", buffering=0) as file:
            return os.fsdecode(file.read()).strip()
    except OSError:
        return ""
