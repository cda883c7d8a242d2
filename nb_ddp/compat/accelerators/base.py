"""The interface that each GPU vendor implements, and the records that it returns."""

import json
import os
import subprocess
import sys
from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from nb_ddp.compat.accelerators.pci import Device


@dataclass(frozen=True)
class Card:
    """A physical GPU, as the vendor's tool numbers it."""

    index: int
    uuid: str
    """On AMD, this is the card's PCI address."""
    name: str
    memory: int = 0
    used: int = 0
    holders: dict[int, int] = field(default_factory=dict)
    """The bytes of GPU memory that each process holds, by process id."""
    has_mig: bool = False
    most_processes: int | None = None
    """How many processes may use the card: 1 in exclusive-process mode, 0 in prohibited mode."""


@dataclass(frozen=True)
class Gpu:
    """A GPU as the kernel's torch would number it."""

    index: int
    uuid: str
    name: str
    capability: tuple[int, int]
    card: Card | None = None
    vendor: str = "NVIDIA"
    gfx: str = ""
    """AMD's name for the architecture."""
    ordinal: int | None = None
    """The GPU's number in the ranks' visibility variable. None if it has none, as under MIG."""
    is_spare: bool = False
    """True for integrated graphics, which is used only if `--devices` names it."""

    @property
    def architecture(self) -> str:
        return self.gfx or f"sm_{self.capability[0]}{self.capability[1]}"


@dataclass(frozen=True)
class TorchBuild:
    version: str
    cuda: str | None
    architectures: tuple[str, ...] = ()
    """The compiled targets, such as `sm_90`, `compute_120` and `gfx942`. Empty if unknown."""
    hip: str | None = None
    xpu: str | None = None

    @classmethod
    def of(cls, version: Mapping[str, Any]) -> "TorchBuild":
        """Describes a build from the variables of the module `torch.version`."""
        cuda, hip, xpu = map(version.get, ("cuda", "hip", "xpu"))
        return cls(version["__version__"], cuda, hip=hip, xpu=xpu)


@dataclass(frozen=True, kw_only=True)
class Inventory:
    """A machine's accelerators."""

    vendor: str = "NVIDIA"
    cards: tuple[Card, ...] = ()
    gpus: tuple[Gpu, ...] = ()
    lost: tuple[int, ...] = ()
    """The physical numbers of the cards that have fallen off the bus. They are not in `cards`."""
    driver_cuda: tuple[int, int] | None = None
    driver_error: str | None = None
    unsupported: tuple[str, ...] = ()
    """The names of the accelerators whose vendor nb_ddp does not support."""

    @property
    def offered(self) -> tuple[Gpu, ...]:
        return tuple(gpu for gpu in self.gpus if not gpu.is_spare)

    @property
    def has_hardware(self) -> bool:
        return any((self.cards, self.offered, self.lost, self.driver_error, self.unsupported))


class Vendor(ABC):
    name: str
    toolkit: str
    """What a build of torch for these GPUs is called."""
    runtime: str
    """The library that numbers the GPUs."""
    collectives: str
    """The library behind torch's `nccl` backend."""
    tool: str
    """The command that lists the cards."""
    masks: tuple[str, ...]
    """The variables that choose a process's GPUs. The first is the one to set."""
    variables: tuple[str, ...]
    """The variables in `masks`, and any others that decide how GPUs are numbered."""
    errors: Mapping[str, str]
    """For each kind of error that has a hint, a pattern of its text."""

    @abstractmethod
    def toolkit_of(self, build: TorchBuild) -> str | None:
        """The toolkit's version, if this torch is built for it."""

    @abstractmethod
    def built_architectures(self, torch_folder: str) -> tuple[str, ...]:
        """The architectures for which the torch in that folder has GPU kernels."""

    @abstractmethod
    def inventory(self, devices: Sequence[Device], build: TorchBuild | None) -> Inventory:
        """Lists this vendor's GPUs, without initializing any in this process.

        `devices` are this vendor's devices on the PCI bus.
        """

    @abstractmethod
    def driver_problem(self, found: Inventory, build: TorchBuild) -> str | None:
        """Why the driver, although it works, cannot run this build of torch. None if it can."""

    @abstractmethod
    def architecture_advice(self, gpu: Gpu, build: TorchBuild) -> str | None:
        """What to install, if the build has no kernels for this GPU."""

    @abstractmethod
    def masks_in_force(self, environment: Mapping[str, str]) -> list[str]:
        """The variables that the runtime reads here, in the order in which it applies them."""

    @abstractmethod
    def environment(self, gpus: Sequence[Gpu]) -> dict[str, str]:
        """The variables that make a process on this machine see only these GPUs, in this order."""

    @abstractmethod
    def is_same(self, gpu: Gpu, uuid: str) -> bool:
        """Whether a rank to which torch reports this UUID can be on that GPU."""

    @abstractmethod
    def usage(self, card: Card) -> dict[str, int]:
        """The whole card's `gpu` (percent), `gpuUsed` and `gpuTotal` (bytes), where known."""

    @abstractmethod
    def is_held_by(self, card: Card, pids: Collection[int]) -> bool:
        """Whether the driver holds memory for any of these processes, as it may after they exit."""

    @abstractmethod
    def is_lost(self, card: Card) -> bool:
        """Whether the card has fallen off the PCI bus."""

    def holders(self, card: Card) -> dict[int, int]:
        """The bytes that each process now holds on the card, by process id, as far as known."""
        return {}

    def link(self, gpus: Sequence[Gpu]) -> str | None:
        """The kind of link between these GPUs, such as NVLink, if it is known."""
        return None

    def is_slice(self, name: str) -> bool:
        """Whether that UUID or mask names a partition with its own memory, as a MIG instance is."""
        return False

    def connection_problem(self, gpus: Sequence[Gpu]) -> str | None:
        """Why the vendor's collectives cannot run between these GPUs. None if they can."""
        return None

    def remarks(self, found: Inventory) -> list[str]:
        """Sentences on whatever hides GPUs on this machine, other than the variables in `masks`."""
        return []

    def loss(self, physical: int) -> str:
        return f"physical GPU {physical} has fallen off the bus"

    def loss_advice(self) -> str:
        return (
            "That is a fault of the machine (power, heat or the slot), and not of your code: see "
            f"`{self.tool}` and `dmesg`. The card usually returns only with a reboot."
        )


def ask(arguments: Sequence[str], changes: Mapping[str, str | None]) -> dict[str, Any]:
    """Runs another Python with these arguments, and parses the last line that it prints as JSON.

    `changes` are applied to its environment, and a value of None unsets a variable.
    """
    environment = {k: v for k, v in {**os.environ, **changes}.items() if v is not None}
    try:
        done = subprocess.run(
            [sys.executable, *arguments], env=environment, capture_output=True, timeout=60
        )
        return dict(json.loads(done.stdout.splitlines()[-1]))
    except subprocess.TimeoutExpired:
        return {"error": "the driver did not answer in 60 s"}
    except (ValueError, IndexError):
        return {"error": f"asking the driver failed with status {done.returncode}"}


_answers: dict[str, dict[str, Any]] = {}


def ask_once(
    arguments: Sequence[str], changes: Mapping[str, str | None], depends_on: object
) -> dict[str, Any]:
    """Like `ask`, but caches successful answers, because starting a driver takes seconds."""
    key = repr((arguments, changes, depends_on))
    answer = _answers.get(key) or ask(arguments, changes)
    if not answer.get("error"):
        _answers[key] = answer
    return answer
