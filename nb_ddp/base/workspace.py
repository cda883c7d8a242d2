"""The files in a pool's private folder, and where detached runs are stored."""

import contextlib
import functools
import os
import signal
from pathlib import Path

# Windows has no SIGURG, and the import must succeed there to show the "not supported" error.
STACK_SIGNAL = getattr(signal, "SIGURG", 0)
"""This signal makes a rank dump its stacks without the GIL. By default a process ignores it."""
_KAGGLE = Path("/kaggle")


def runs_folder() -> Path:
    state = os.environ.get("XDG_STATE_HOME") or os.path.expanduser("~/.local/state")
    return Path(os.environ.get("NB_DDP_RUNS") or Path(state, "nb_ddp", "runs")).absolute()


def checkpoint_places() -> list[Path]:
    """Checkpoints are written to the first. A Kaggle version keeps only its working folder."""
    if "KAGGLE_KERNEL_RUN_TYPE" not in os.environ or os.environ.get("NB_DDP_RUNS"):
        return [runs_folder() / "checkpoints"]
    name, inputs = "nb_ddp_checkpoints", _KAGGLE / "input"
    earlier = (it for depth in ("*", "*/*/*") for it in inputs.glob(f"{depth}/{name}"))
    return [_KAGGLE / "working" / name, *earlier]


def is_in_a_checkpoint(path: str | Path) -> bool:
    return any(map(Path(path).is_relative_to, checkpoint_places()))


def saving_file(folder: Path, rank: int) -> Path:
    """While a rank has this file, it is writing a last checkpoint, and the reaper waits."""
    return folder / f"rank{rank}.saving"


def is_saving(folder: Path) -> bool:
    return any(folder.glob("*.saving"))


def socket_path(folder: Path) -> Path:
    return folder / "socket"


def neighbour_socket(folder: Path, rank: int) -> Path:
    """Its name is no longer than that of `socket_path`, which is known to fit."""
    return folder / f"n{rank}"


def agent_log(folder: Path) -> Path:
    return folder / "agent.log"


def host_log(folder: Path, host: str) -> Path:
    """The log of what ssh or srun printed, including the output of the processes it started."""
    return folder / f"host-{host}.log"


def secret_file(folder: Path) -> Path:
    """The file with the secret by which the pool's ranks authenticate each other."""
    return folder / "secret"


def hold_file(folder: Path) -> Path:
    """While this file exists, the torchrun agent launches no rank."""
    return folder / "hold"


def reaper_file(folder: Path) -> Path:
    """The file that holds the reaper's pid, once the fork server has started the reaper."""
    return folder / "reaper"


def about_file(folder: Path) -> Path:
    """The file with the description that `nb-ddp ls` shows."""
    return folder / "about.json"


def stop_file(folder: Path) -> Path:
    """This file is empty until `nb-ddp stop` lengthens it to ask the pool to stop."""
    return folder / "stop"


def claim(folder: Path, wait: bool = True) -> int:
    """Takes the pool's lock. While a process holds the descriptor, the pool outlives its kernel."""
    import fcntl  # Windows lacks it, and must get as far as the "not supported" error

    lock = os.open(folder / "claim", os.O_RDWR | os.O_CREAT, 0o600)
    try:
        fcntl.flock(lock, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
    except OSError:
        os.close(lock)
        raise
    return lock


def is_wanted(folder: Path, has_kernel: bool) -> bool:
    """Whether the pool should keep running: nobody stopped it, and it has a kernel or a claim.

    An open pipe from the kernel does not prove that it lives, since a fork of it can hold the pipe.
    """
    with contextlib.suppress(OSError):
        _open_claim(folder)
    with contextlib.suppress(OSError):
        if stop_file(folder).stat().st_size:
            return False
    if has_kernel:
        return True
    import fcntl

    try:
        fcntl.flock(_open_claim(folder), fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        return isinstance(error, BlockingIOError)
    return False


@functools.cache
def _open_claim(folder: Path) -> int:
    """Keeps the lock file open, since a temp-file cleaner may remove it during a long run."""
    return os.open(folder / "claim", os.O_RDWR | os.O_CREAT, 0o600)


def is_claimed(folder: Path) -> bool:
    """Whether the keeper of a detached run holds the pool's lock."""
    try:
        os.close(claim(folder, wait=False))
    except BlockingIOError:
        return True
    return False


def output_log(folder: Path, rank: int) -> Path:
    return folder / f"rank{rank}.log"


def stack_file(folder: Path, rank: int) -> Path:
    return folder / f"rank{rank}.stack"


def last_collective_file(folder: Path, rank: int) -> Path:
    """The file with a rank's latest collective, readable even after the backend aborts the rank."""
    return folder / f"rank{rank}.collective"


def end_of(log: Path) -> str:
    try:
        with open(log, "rb") as file:
            file.seek(max(0, log.stat().st_size - 20_000))
            return file.read().decode(errors="replace")
    except OSError:
        return ""
