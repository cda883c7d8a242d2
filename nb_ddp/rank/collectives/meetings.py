"""Ranks meet at the store before NCCL connects them.

NCCL connects inside the first call that needs a connection. That call blocks the host until the
peers make theirs, and neither a signal nor an abort is sure to end it. Either one ends a wait at
the store, and such a wait is counted, so that a hang in it can be proven.
"""

import time
from typing import Any

import torch.distributed as dist

from nb_ddp.compat import patches
from nb_ddp.compat.internals import groups
from nb_ddp.model.traffic import Counter, Operation, Wait
from nb_ddp.rank.collectives.operations import users_name
from nb_ddp.rank.collectives.tracker import Tracker

_LONGEST_PAUSE = 0.01


class Meetings:
    def __init__(self, rank: int, tracker: Tracker) -> None:
        self._rank = rank
        self._tracker = tracker
        self.reset()
        patches.PAIRWISE.wrap(self._before_collective)
        patches.TRANSFERS.wrap(self._before_transfer)
        patches.BATCH.wrap(self._before_batch)

    def reset(self) -> None:
        self._held: set[Counter] = set()
        self.is_aborted = False

    def hold(self, operation: Operation, members: tuple[int, ...], *purpose: Any) -> None:
        """Waits until all members have called this for the same purpose.

        Later calls do not wait.
        """
        self._hold_all([Wait(operation, members, ("connect", operation.group, *purpose), 1)])

    def _hold_all(self, waits: list[Wait]) -> None:
        new = {wait.counter: wait for wait in waits if wait.counter not in self._held}
        if not new:
            return
        self._tracker.count(dict.fromkeys(new, 1))
        try:
            for counter in new:
                self._tracker.store.set(f"{counter}/{self._rank}", "")
            for wait in new.values():
                self._tracker.during(wait, self._wait, wait)
        except BaseException:
            # A peer that comes later must not go on into NCCL alone.
            self._tracker.count(dict.fromkeys(new, -1))
            for counter in () if self.is_aborted else new:
                self._tracker.store.delete_key(f"{counter}/{self._rank}")
            raise
        self._held.update(new)

    def _wait(self, wait: Wait) -> None:
        keys, pause = [f"{wait.counter}/{peer}" for peer in wait.peers], _LONGEST_PAUSE / 64
        while not self.is_aborted:
            if self._tracker.store.check(keys):
                return
            time.sleep(pause := min(2 * pause, _LONGEST_PAUSE))
        raise dist.DistBackendError("the NCCL communicator was aborted before it had connected")

    def _before_collective(self, call: Any, group: Any, *args: Any, **kwargs: Any) -> Any:
        """NCCL builds these collectives from sends and receives, which connect at first use."""
        if name := self._about_to_launch(group, args):
            kind, root = users_name(call), getattr(args[-1], "rootRank", None)
            operation = Operation(name, self._tracker.launched(name) + 1, kind)
            self.hold(operation, groups.members(group), kind, root)
        return call(group, *args, **kwargs)

    def _before_transfer(self, call: Any, group: Any, *args: Any, **kwargs: Any) -> Any:
        name, members = self._about_to_launch(group, args), groups.members(group)
        if name and len(args) == 3 and 0 <= args[1] < len(members):
            self._hold_all(self._pair(name, call.__name__, "single", members[args[1]]))
        return call(group, *args, **kwargs)

    def _before_batch(self, batch: Any, p2p_op_list: Any) -> Any:
        """Meets the peers before the batch, since NCCL's group call must not be left open."""
        is_valid = isinstance(p2p_op_list, list) and {*map(type, p2p_op_list)} == {dist.P2POp}
        if not is_valid or len({each.group for each in p2p_op_list}) > 1:
            return batch(p2p_op_list)  # torch raises its own error for this
        group: Any = p2p_op_list[0].group or dist.group.WORLD
        if not (name := self._about_to_launch(group, (p2p_op_list[0].tensor,))):
            return batch(p2p_op_list)
        methods = [("send" if each.op is dist.isend else "recv", each.peer) for each in p2p_op_list]
        self._hold_all([w for how, peer in methods for w in self._pair(name, how, "batch", peer)])
        try:
            return batch(p2p_op_list)
        finally:
            if self._tracker.is_coalescing(name):  # torch leaves the batch open after an exception
                groups.close_batch(group, p2p_op_list[0].tensor.device)

    def _about_to_launch(self, group: Any, args: tuple[Any, ...]) -> str | None:
        name, is_on_gpu = self._tracker.route(group, args)
        return name if name and is_on_gpu and not self._tracker.is_coalescing(name) else None

    def _pair(self, group: str, method: str, way: str, peer: int) -> list[Wait]:
        """The meeting that one send or receive needs. NCCL connects each direction separately."""
        ends = (self._rank, peer) if method == "send" else (peer, self._rank)
        wait = Wait(Operation(group, 1, method), (peer,), ("connect", group, way, *ends), 1)
        return [] if peer == self._rank else [wait]
