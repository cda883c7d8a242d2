"""The messages between the kernel and a relay, beside the reports in `pool/launcher.py`."""

from typing import Any, NamedTuple

from nb_ddp.compat.machine import Machine
from nb_ddp.model.host import Host
from nb_ddp.pool.launcher import Usage
from nb_ddp.pool.local.launch import Job
from nb_ddp.pool.remote.network import Address, Endpoint

# Between the kernel and the bridge


class Open(NamedTuple):
    """Opens the connection. The reply comes once the relay has sent its greeting."""

    host: Host
    environment: dict[str, str]
    connect_timeout: float
    link_timeout: float


class Closed(NamedTuple):
    reason: str
    """Completes a sentence that starts with the host's name."""


# Questions, each with its answer


class Describe(NamedTuple):
    link_timeout: float
    with_gpus: bool
    directory: str
    notebook_folder: str


class Description(NamedTuple):
    machine: Machine
    addresses: list[Address]
    directory: str | None
    """The relay's working directory, or None if the requested one does not exist."""


class Listen(NamedTuple):
    """Asks the host to listen. The reply is an `Endpoint` with no IP address."""


class Connect(NamedTuple):
    """The reply has, for each endpoint, the local address that reached it, or None."""

    endpoints: list[Endpoint]
    watch_as: list[str] | None = None
    """The endpoints' host names. If given, the relay watches the connections and reports a cut."""


class Launch(NamedTuple):
    """Starts the host's ranks. The reply is the port of the ranks' store."""

    job: Job


class Reply(NamedTuple):
    value: Any


# Orders


class Tell(NamedTuple):
    ranks: list[int]
    message: Any


class Interrupt(NamedTuple):
    rank: int


class Kill(NamedTuple):
    rank: int


class NoteRun(NamedTuple):
    pass


# Messages that the relay sends without being asked


class Vitals(NamedTuple):
    free_memory: int
    usage: dict[int, Usage]
    crossed: int
    """How many bytes of the current transfer have crossed the network so far."""


class Severed(NamedTuple):
    peer: str


URGENT = (Kill, Vitals, Severed)
"""These messages overtake a transfer that is under way."""
