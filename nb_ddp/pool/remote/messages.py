"""The messages between the kernel and a relay, beside the reports in `pool/launcher.py`."""

from typing import Any, NamedTuple

from nb_ddp.compat.machine import Machine
from nb_ddp.model.host import Host
from nb_ddp.pool.launcher import Usage
from nb_ddp.pool.local.launch import Job
from nb_ddp.pool.remote.network import Address, Endpoint

# Between the kernel and the bridge


class Open(NamedTuple):
    """Answered once the relay has greeted."""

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
    """None if the one that was asked for is not there."""


class Listen(NamedTuple):
    """Answered with an `Endpoint` that has no address."""


class Connect(NamedTuple):
    """Answered with the own address from which each endpoint was reached, or None."""

    endpoints: list[Endpoint]
    watch_as: list[str] | None = None
    """Names for their hosts: go on watching the connections, and report one that is cut."""


class Launch(NamedTuple):
    """Answered with the port of the ranks' store."""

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


# From the relay, unasked


class Vitals(NamedTuple):
    free_memory: int
    usage: dict[int, Usage]
    crossed: int
    """The bytes so far of a transfer that is under way."""


class Severed(NamedTuple):
    peer: str


URGENT = (Kill, Vitals, Severed)
"""These overtake a transfer that is under way."""
