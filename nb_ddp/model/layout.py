"""Where a pool's ranks are."""

from collections.abc import Collection
from dataclasses import dataclass, replace

from nb_ddp.base import text
from nb_ddp.compat.accelerators import runtime, vendor_of
from nb_ddp.compat.accelerators.base import Gpu
from nb_ddp.model.host import Host
from nb_ddp.model.options import Request


@dataclass(frozen=True)
class Layout:
    size: int
    gpus: tuple[Gpu, ...] = ()
    """Each rank's GPU. Empty for CPU ranks."""
    backend: str = "gloo"
    is_rehearsal: bool = False
    has_all_gpus: bool = False
    without_p2p: bool = False
    notices: tuple[str, ...] = ()
    hosts: tuple[Host, ...] = ()
    """Empty if the ranks run on the kernel's machine. Ranks are split evenly, in this order."""
    offered_gpus: int = 0
    """How many a pool could have on the kernel's machine."""

    @property
    def local_size(self) -> int:
        return self.size // (len(self.hosts) or 1)

    def ranks_on(self, host: int) -> range:
        return range(host * self.local_size, (host + 1) * self.local_size)

    def part(self, host: int) -> "Layout":
        """Returns the layout of the ranks on one host."""
        gpus = tuple(self.gpus[rank] for rank in self.ranks_on(host)) if self.gpus else ()
        return replace(self, size=self.local_size, gpus=gpus, hosts=())

    def host_of(self, rank: int) -> str:
        return self.hosts[rank // self.local_size].name if self.hosts else ""

    def name_ranks(self, ranks: Collection[int]) -> str:
        """Returns `ranks 2-3`, or `ranks 2-3 (host b)` if they are on only some of the hosts."""
        names = dict.fromkeys(map(self.host_of, sorted(ranks)))
        is_telling = 0 < len(names) < len(self.hosts)
        return text.ranks(ranks) + (f" ({text.hosts(names)})" if is_telling else "")

    def serves(self, request: Request, hosts: tuple[Host, ...] = ()) -> bool:
        """Whether this layout satisfies the request. `hosts` are the hosts that it names."""
        if request == Request():
            return True
        if hosts != self.hosts:
            return False
        if hosts:
            return all(self.part(i).serves(request.for_one_host()) for i in range(len(hosts)))
        if request.cpus:
            return not self.gpus and self.size == request.cpus
        if self.is_rehearsal:
            return request.gpus == self.size and not request.devices
        if self.gpus and request.share_gpu != (self.backend == "gloo"):
            return False
        if request.devices:
            indices = tuple(dict.fromkeys(gpu.index for gpu in self.gpus))
            return indices == request.devices and request.gpus in (None, self.size)
        fits = self.has_all_gpus if request.gpus == "all" else request.gpus in (None, self.size)
        return fits and bool(self.gpus)

    def has_ranks_of(self, other: "Layout") -> bool:
        own, others = ((it.size, it.backend, it.uuids, it.hosts) for it in (self, other))
        return own == others

    def device_label(self, rank: int) -> str:
        """Names a rank's device, with the physical GPU number that tools like nvidia-smi show."""
        if not self.gpus:
            return "cpu"
        gpu = self.gpus[rank]
        physical = f", physical {gpu.card.index}" if gpu.card else ""
        return f"{self.device(rank)} (GPU {gpu.index}{physical}: {gpu.name})"

    def device(self, rank: int) -> str:
        if self.hosts:
            return self.part(rank // self.local_size).device(rank % self.local_size)
        return runtime.device_name(self.uuids.index(self.gpus[rank].uuid)) if self.gpus else "cpu"

    @property
    def uuids(self) -> list[str]:
        return list(dict.fromkeys(gpu.uuid for gpu in self.gpus))

    @property
    def library(self) -> str:
        """The backend's name as its users know it, such as `rccl` for `nccl` on AMD GPUs."""
        is_vendors = self.gpus and self.backend == "nccl"
        return vendor_of(self.gpus[0]).collectives.lower() if is_vendors else self.backend

    @property
    def lack_of_gpus(self) -> str:
        return "the hosts have no GPU" if self.hosts else "this machine has no GPU"

    def __str__(self) -> str:
        ranks = text.count(self.size, "GPU rank" if self.gpus else "CPU rank")
        where = f" on {text.listing((each.name for each in self.hosts), 4)}" if self.hosts else ""
        return f"{ranks} ({self.library}){where}"
