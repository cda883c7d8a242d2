"""A host's part in finding the network that all hosts share, and in noticing when it is cut.

These connections carry nothing but one random token, which distinguishes the right host from
another machine that has the same address.
"""

import contextlib
import ipaddress
import math
import secrets
import socket
from typing import NamedTuple

import psutil

from nb_ddp.base.threads import in_background

_CONNECT_TIMEOUT = 3.0


class Address(NamedTuple):
    interface: str
    ip: str
    speed: int
    """In Mbit/s, or 0 if the system does not report a speed."""
    is_up: bool

    def __str__(self) -> str:
        return f"{self.interface} {self.ip}{'' if self.is_up else ' (down)'}"


class Endpoint(NamedTuple):
    ip: str
    port: int
    token: bytes


def addresses() -> list[Address]:
    """Returns this host's IPv4 addresses other than loopback, the fastest first."""
    states = psutil.net_if_stats()
    found = [
        Address(name, entry.address, states[name].speed, states[name].isup)
        for name, entries in psutil.net_if_addrs().items()
        for entry in entries
        if entry.family == socket.AF_INET and name in states
    ]
    usable = [each for each in found if not ipaddress.ip_address(each.ip).is_loopback]
    return sorted(usable, key=lambda each: -each.speed)


class Listener:
    """Sends its token to other hosts until it is closed, and keeps their connections open."""

    def __init__(self) -> None:
        self._listener = socket.create_server(("", 0), backlog=1024)
        self._guests: list[socket.socket] = []
        self.endpoint = Endpoint("", self._listener.getsockname()[1], secrets.token_bytes(16))
        in_background(self._answer)

    def _answer(self) -> None:
        with contextlib.suppress(OSError):
            while True:
                self._guests.append(self._listener.accept()[0])
                with contextlib.suppress(OSError):
                    self._guests[-1].sendall(self.endpoint.token)

    def close(self) -> None:
        with contextlib.suppress(OSError):
            self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()


def connect(endpoint: Endpoint) -> socket.socket | None:
    try:
        connection = socket.create_connection((endpoint.ip, endpoint.port), _CONNECT_TIMEOUT)
    except OSError:
        return None
    with contextlib.suppress(OSError):
        if connection.recv(len(endpoint.token), socket.MSG_WAITALL) == endpoint.token:
            return connection
    connection.close()
    return None


def is_cut(connection: socket.socket, patience: float) -> bool:
    """Returns True once the peer is unreachable for `patience` seconds, or False if it hangs up.

    The operating systems exchange TCP keepalives themselves, however busy their processes are.
    """
    interval = math.ceil(patience / 100)  # Linux sends at most 127 probes
    idle = getattr(socket, "TCP_KEEPIDLE", None) or getattr(socket, "TCP_KEEPALIVE")  # noqa: B009
    connection.setsockopt(socket.IPPROTO_TCP, idle, interval)
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPINTVL, interval)
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPCNT, math.ceil(patience / interval))
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    connection.settimeout(None)
    try:
        connection.recv(1)
    except OSError as error:
        return not isinstance(error, ConnectionResetError)
    return False
