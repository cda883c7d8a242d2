"""A host, and how it is reached."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Host:
    name: str
    via: Literal["ssh", "srun"]
    python: str = ""
    """If empty, the kernel's interpreter is used if the host has that path, or else `python3`."""
    directory: str = ""
    """If empty, the notebook's folder is used if the host has it, or else the home folder."""
    gpus: int = 0
    """The number of GPUs that the Slurm job has on this host."""
    job: str = ""
