"""A host, and how it is reached."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Host:
    name: str
    via: Literal["ssh", "srun"]
    python: str = ""
    """Empty: the kernel's own path if the host has it, else `python3`."""
    directory: str = ""
    """Empty: the notebook's folder if the host has it, else the home folder."""
    gpus: int = 0
    """How many the Slurm job has there."""
