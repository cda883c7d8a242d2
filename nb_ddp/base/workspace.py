"""The files in a pool's private folder."""

import signal
from pathlib import Path

STACK_SIGNAL = getattr(signal, "SIGURG", 0)  # Windows must get as far as our refusal
"""Makes a rank write its stacks, without the GIL. Its default action is to do nothing."""


def socket_path(folder: Path) -> Path:
    return folder / "socket"


def agent_log(folder: Path) -> Path:
    return folder / "agent.log"


def host_log(folder: Path, host: str) -> Path:
    """What ssh or srun printed, and all that it started."""
    return folder / f"host-{host}.log"


def secret_file(folder: Path) -> Path:
    """With its content, the pool's ranks know each other."""
    return folder / "secret"


def hold_file(folder: Path) -> Path:
    """While it exists, the agent launches no rank."""
    return folder / "hold"


def output_log(folder: Path, rank: int) -> Path:
    return folder / f"rank{rank}.log"


def stack_file(folder: Path, rank: int) -> Path:
    return folder / f"rank{rank}.stack"


def last_collective_file(folder: Path, rank: int) -> Path:
    """It outlives a rank that the backend aborts."""
    return folder / f"rank{rank}.collective"


def end_of(log: Path) -> str:
    try:
        with open(log, "rb") as file:
            file.seek(max(0, log.stat().st_size - 20_000))
            return file.read().decode(errors="replace")
    except OSError:
        return ""
