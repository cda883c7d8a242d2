"""Before a pool ends, copies into the kernel everything that only its ranks have."""

import contextlib
from collections import defaultdict
from collections.abc import Collection
from typing import Any

from nb_ddp.base import text
from nb_ddp.diagnose import footer
from nb_ddp.errors import StateError
from nb_ddp.model import names, protocol
from nb_ddp.model.set_up import ASSIGNED
from nb_ddp.pool import copying
from nb_ddp.session.kept import Versions
from nb_ddp.session.pools import Pools
from nb_ddp.session.transfer import Transfer
from nb_ddp.state import CannotTravel, unpack_part, unpack_standalone


class WouldLose(StateError):
    def __init__(self, obstacles: dict[str, str]) -> None:
        rows = "".join(
            f"\n  {why if name in why else f'{name}: {why}'}" for name, why in obstacles.items()
        )
        super().__init__(
            f"ending the pool would lose what cannot be copied to the kernel.{rows}\nThe pool is "
            "still up. Save what you need in a %%ddp cell, and `del` it there. To give it "
            "up, add `--discard`, as in `%ddp stop --discard`."
        )
        self.obstacles = obstacles


WouldLose.__name__ = StateError.__name__


class PoolBackup:
    """Making the backup ends nothing, so the pool can still be used afterwards."""

    def __init__(self, pools: Pools, transfer: Transfer) -> None:
        self._pools, self._transfer = pools, transfer
        self.fetched: list[str] = []
        self.obstacles: dict[str, str] = {}
        """What could not be kept, and why."""
        self.versions: dict[str, Versions] = {}
        self._size = pools.require().layout.size

    def save(self) -> None:
        transfer, state = self._transfer, self._pools.state
        copying.require_answers(transfer.exchange)
        with contextlib.ExitStack() as up_to_date:
            # A change that these ranks cannot take may be the very reason for a new pool.
            with contextlib.suppress(StateError):
                up_to_date.enter_context(transfer.sent(transfer.plan()))
            held = {name: it for name, it in state.held.items() if name != names.VALUE}
            if wanted := [name for name, it in held.items() if it.why in ("asked", "size")]:
                results = transfer.bring(wanted)
                self.fetched += results.returned if results else []
            self._save_trained()
            self.obstacles |= self._pools.at_risk(with_unfetched=True)
            self._save_parts()

    def conclude(self) -> list[str]:
        """Call this once the pool is certain to end. Returns what the user should know."""
        self._pools.kept.size = self._size
        self._pools.kept.add(self.versions)
        self._pools.lost = sorted(self.obstacles)
        fetched = footer.worth_naming(self.fetched, self._pools.namespace)
        return [f"Fetched from rank 0: {text.listing(fetched, 20)}."] if fetched else []

    def _save_trained(self) -> None:
        exchange, namespace = self._transfer.exchange, self._pools.namespace
        if not (self._pools.has_unclaimed and 0 in exchange.pool.living):
            return
        try:
            request = protocol.Copy(frozenset(), frozenset(namespace), with_trained=True)
            with contextlib.closing(copying.copy_from_rank_0(exchange, request)) as reply:
                models, refused = unpack_standalone(reply.message, namespace, reply.descriptors)
        except StateError as error:
            models, refused = {}, {names.TRAINED: str(error).rstrip(".")}
        else:
            refused |= reply.message.left
        self.obstacles |= refused
        self._pools.has_unclaimed = bool(refused)
        for name, model in models.items():
            while name in namespace:
                name += "_"
            namespace[name] = model
            self.fetched.append(name)

    def _save_parts(self) -> None:
        pools, exchange = self._pools, self._transfer.exchange
        held, ranks = pools.state.held, range(self._size)
        unsound = [name for name, it in held.items() if it.why == "damaged" and name != names.VALUE]
        versions: dict[str, Versions] = defaultdict(lambda: Versions(self._size))
        digests = copying.digests(exchange) if self._size > 1 or unsound else {}
        ignored = {names.CALL, names.VALUE, *pools.own_names(), *held}
        same, differing = copying.sort_out(digests, ignored) if 0 in digests else ([], {})
        common = {name: pools.namespace[name] for name in same if name in pools.namespace}
        for rank, own in differing.items():
            own = [name for name in own if not name.startswith(ASSIGNED)]
            for name, value in self._fetch(rank, own, common).items():
                versions[name].own[rank] = value
        for name, value in self._fetch(0, unsound if 0 in digests else [], common).items():
            versions[name] = Versions(self._size, {0: value}, is_unsound=True)
        for name in {name for each in digests.values() for name in each} - ignored:
            if absent := {rank for rank, each in digests.items() if name not in each}:
                versions[name].absent = absent
        if gone := {*ranks} - digests.keys() if 0 in digests else {*ranks} - {0}:
            for name in {*versions, *pools.differences.of_pool()}:
                versions[name].lost = gone
        for name in self.obstacles.keys() & versions.keys():
            versions[name].lost |= {*ranks} - {0, *versions[name].own, *versions[name].absent}
        self.versions = dict(versions)

    def _fetch(self, rank: int, wanted: Collection[str], common: dict[str, Any]) -> dict[str, Any]:
        if not wanted:
            return {}
        exchange, namespace = self._transfer.exchange, self._pools.namespace
        request = protocol.CopyPart([*wanted], [*common], self._pools.state.shared_names)
        try:
            with contextlib.closing(copying.copy_part(exchange, rank, request)) as reply:
                values, refused = unpack_part(reply.message, common, namespace, reply.descriptors)
        except (CannotTravel, StateError) as error:
            if common and isinstance(error, CannotTravel):
                return self._fetch(rank, wanted, {})
            values, refused = {}, dict.fromkeys(wanted, str(error).rstrip("."))
        if rank:  # rank 0's values here hold half a step, so losing them need not block a stop
            self.obstacles |= {name: f"on rank {rank}, {why}" for name, why in refused.items()}
        return values
