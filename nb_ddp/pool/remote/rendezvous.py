"""Chooses the ranks' network: the fastest one on which the hosts can reach each other."""

from concurrent.futures import ThreadPoolExecutor

from nb_ddp.base import text
from nb_ddp.pool.remote import messages
from nb_ddp.pool.remote.connection import Connection, Unusable
from nb_ddp.pool.remote.network import Address


def agree(connections: list[Connection], owned: list[list[Address]], wanted: str) -> list[Address]:
    """Returns each host's address on the chosen network, and has the hosts watch their links.

    `owned` has every host's addresses, and `wanted` is an interface's name or empty.
    """
    names = [each.host.name for each in connections]
    allowed = [[each for each in found if wanted in ("", each.interface)] for found in owned]
    usable = [[each for each in found if each.is_up] for found in allowed]
    for name, found, left in zip(names, owned, usable, strict=True):
        if not left:
            kind = f"interface {wanted} (`%config DDP.interface`)" if wanted else "IPv4 address"
            raise Unusable(f"host {name} has no {kind} that is up. It has: {_spell(found)}")
    with ThreadPoolExecutor(len(connections)) as threads:
        endpoints = list(threads.map(lambda each: each.ask(messages.Listen()), connections))
        connect = messages.Connect([endpoints[0]._replace(ip=each.ip) for each in usable[0]])
        origins = list(threads.map(lambda each: each.ask(connect), connections[1:]))
        chosen = _choose(names, allowed, usable, origins)
        endpoints = [
            endpoint._replace(ip=each.ip) for endpoint, each in zip(endpoints, chosen, strict=True)
        ]

        def watch_earlier_hosts(index: int) -> None:
            reached = connections[index].ask(messages.Connect(endpoints[:index], names[:index]))
            if None in reached:
                other = reached.index(None)
                raise Unusable(
                    f"host {names[index]} cannot reach {names[other]} at {endpoints[other].ip}. "
                    "torch needs every port open between the hosts"
                )

        list(threads.map(watch_earlier_hosts, range(1, len(connections))))
    return chosen


def _choose(
    names: list[str],
    allowed: list[list[Address]],
    usable: list[list[Address]],
    origins: list[list[str | None]],
) -> list[Address]:
    """`origins` has, for each later host, the address from which it reached each of the first's."""
    by_ip = [{each.ip: each for each in found} for found in usable[1:]]
    options = [
        [address, *(own.get(ips[index] or "") for own, ips in zip(by_ip, origins, strict=True))]
        for index, address in enumerate(usable[0])
    ]
    for option in options:
        if None not in option:
            return [each for each in option if each]
    best = min(options, key=lambda option: option.count(None))
    apart = [name for name, address in zip(names, best, strict=True) if address is None]
    rows = [f"  {name}: {_spell(found)}" for name, found in zip(names, allowed, strict=True)]
    raise Unusable(
        f"the hosts share no network: {text.listing(apart)} cannot reach {names[0]}. "
        "torch needs every port open between them.\n" + "\n".join(rows)
    )


def _spell(addresses: list[Address]) -> str:
    return ", ".join(map(str, addresses)) or "only loopback"
