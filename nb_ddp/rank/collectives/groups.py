"""The rank's process groups: formed once, abortable from another thread, and formed again."""

import collections
import contextlib
import inspect
import os
import sys
import threading
import time
import warnings
from collections.abc import Iterator
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
import xxhash

from nb_ddp.base import system
from nb_ddp.base.threads import in_background
from nb_ddp.compat import patches
from nb_ddp.compat.accelerators import runtime
from nb_ddp.compat.internals import groups
from nb_ddp.compat.private import has_torch
from nb_ddp.model.traffic import Operation
from nb_ddp.rank.collectives import sockets
from nb_ddp.rank.collectives.communicators import Communicators, world_unbound
from nb_ddp.rank.collectives.neighbours import Neighbours
from nb_ddp.rank.collectives.tracker import Tracker
from nb_ddp.state import swap_everywhere

# This timeout never kills slow work. The store counts milliseconds in 32 bits, which is 24 days.
PATIENCE = timedelta(days=20)
# If a group's timeout is this short, a wait in gloo is left to time out, and is not reported as a
# hang.
_MEANT_TO_EXPIRE = timedelta(minutes=1)
# How late gloo's timers may fire. Its event loop wakes every 10 ms, which is most of an idle pool's
# work. Closing a connection waits for one wake-up, so a much larger value would slow a recovery
# down.
_GLOO_LATENESS = 0.01
_BOTH = "cpu:gloo,cuda:nccl"
# An abort takes about a second, unless something that we cannot reach holds a communicator.
_ABORT_MAY_TAKE = 10.0


@contextlib.contextmanager
def _silenced(descriptor: int) -> Iterator[None]:
    """Never use this inside a cell: an interrupt could leave the output shut."""
    with open(os.dup(descriptor), "wb") as output, open(os.devnull, "wb") as nowhere:
        try:
            os.dup2(nowhere.fileno(), descriptor)
            yield
        finally:
            os.dup2(output.fileno(), descriptor)


@contextlib.contextmanager
def _without_greeting() -> Iterator[None]:
    """The gloo of older torch prints a line on every rank whenever a group connects."""
    with contextlib.nullcontext() if has_torch("2.13") else _silenced(1):
        yield


class Groups:
    def __init__(self, backend: str, tracker: Tracker, neighbours: Neighbours) -> None:
        self._backend, self._neighbours = backend, neighbours
        self._tracker = tracker
        self._rank, self._size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
        self._address = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
        self._init, self._destroy = dist.init_process_group, dist.destroy_process_group
        self._generation = 0
        self._aborting: list[threading.Thread] = []
        self._sockets: dict[int, int] = {}
        self._store_sockets: dict[int, int] = {}
        self._recipes: dict[str, dict[str, Any]] = {}
        self._splits: collections.Counter[tuple[int, ...]] = collections.Counter()
        streams = tracker.streams
        self._gpu = Communicators(self._rank, tracker, streams, PATIENCE) if streams else None
        self._sees_groups = patches.NEW_GROUP.is_whole() and groups.tables() is not None
        patches.TIMEOUTS.replace(lambda _: PATIENCE)
        warnings.filterwarnings("ignore", r"barrier\(\): using the device under current context")
        warnings.filterwarnings("ignore", r"No device id is provided via `init_process_group`")
        self._patch()
        self._form()
        sees_batches = not streams or (
            patches.START_BATCH.is_whole() & patches.END_BATCH.is_whole()
        )
        tracker.is_on = groups.can_count(dist.group.WORLD) and self._sees_groups and sees_batches

    def _patch(self) -> None:
        # A pasted script sets up and tears down the group that the pool keeps.
        @patches.INIT_GROUP.wrap
        def keep_group(init: Any, *args: Any, **kwargs: Any) -> None:
            self._check_request(_arguments(init, args, kwargs))

        @patches.DESTROY_GROUP.wrap
        def destroy_subgroup(destroy: Any, group: Any = None) -> None:
            if group is not None and group is not dist.group.WORLD:
                if self._gpu and groups.name_of(group):
                    self._gpu.graphs.drop(group.group_name)
                destroy(group)

        if self._sees_groups:
            patches.NEW_GROUP.wrap(self._make)
        if self._sees_groups and self._gpu:
            patches.SPLIT_GROUP.wrap(self._split)

    def _check_request(self, asked: dict[str, Any]) -> None:
        if (size := asked.get("world_size")) not in (None, -1, self._size):
            raise ValueError(
                f"init_process_group asks for a world size of {size}, "
                f"but the pool has {self._size} ranks"
            )
        # A script for GPUs may rehearse on CPU ranks, and one for gloo may run on GPUs.
        backends = {
            each.rpartition(":")[2] for each in str(asked.get("backend")).lower().split(",")
        }
        if not backends <= {"gloo", "nccl", "none", "undefined"}:
            has = "gloo for CPU tensors and NCCL for GPU tensors" if self._gpu else "gloo"
            raise ValueError(
                f"init_process_group asks for the backend {asked['backend']!r}, "
                f"but the pool's group has {has}. Leave out `backend`."
            )
        if self._gpu and (device := asked.get("device_id")) is not None:
            index = device if isinstance(device, int) else torch.device(device).index
            if index not in (None, self._gpu.device.index):
                raise ValueError(
                    f"init_process_group asks for device_id={device}, but rank {self._rank} is on "
                    f"{self._gpu.device}. Use the index in LOCAL_RANK."
                )

    def _make(self, make: Any, *args: Any, **kwargs: Any) -> Any:
        """torch makes every group through this function. Only the members wait for each other."""
        recipe = _arguments(make, args, kwargs)
        ranks, name = tuple(recipe["global_ranks_in_group"]), recipe["group_name"]
        members, asked = ranks or tuple(range(self._size)), recipe["backend"]
        wait = self._tracker.meeting("new_group", name, members) if self._rank in members else None
        if self._gpu:
            recipe |= {"backend": _BOTH if asked == "nccl" else asked, "device_id": None}
            if wait and ranks and "nccl" in asked:  # nccl2 connects as the group is made
                self._gpu.meetings.hold(Operation(name, 0, "new_group"), members, members)
        if (recipe.get("timeout") or PATIENCE) <= _MEANT_TO_EXPIRE:
            self._tracker.impatient_groups.add(name)
        has_gloo = "gloo" in recipe["backend"]
        timers = system.late_timers(_GLOO_LATENESS) if has_gloo else contextlib.nullcontext()
        known = groups.live().values()
        with sockets.collecting(self._sockets), timers, world_unbound():
            group, store = self._tracker.during(wait, make, **recipe)
        if isinstance(group, dist.ProcessGroup) and group not in known:
            groups.register(group, asked, store, members)
            if self._gpu:
                self._gpu.adopt(group)
            if ranks:
                self._recipes[name] = recipe | {"backend": asked}
                if self._gpu:
                    self._gpu.connect(group)
        return group, store

    def _split(self, split: Any, *args: Any, **kwargs: Any) -> Any:
        """Replaces `split_group`, which connects where no abort reaches, and cannot be repeated."""
        assert self._gpu
        asked = _arguments(split, args, kwargs)
        parent: Any = asked.get("parent_pg") or dist.group.WORLD
        everyone, parts = groups.members(parent), asked.get("split_ranks")
        listed = [rank for part in parts or () for rank in part]
        is_valid = len(set(listed)) == len(listed) and set(listed) <= set(range(len(everyone)))
        if not (parts and all(parts) and is_valid):
            raise ValueError(
                f"split_group needs lists of its parent's ranks 0 to {len(everyone) - 1}, "
                f"none empty and no rank twice, but split_ranks is {parts}"
            )
        self._splits[everyone] += 1
        serial = f"{self._generation}.{self._splits[everyone]}"
        meeting = Operation(parent.group_name, 0, "split_group")
        self._gpu.meetings.hold(meeting, everyone, "split_group", serial)
        for part in parts:
            if self._rank in (members := [everyone[rank] for rank in part]):
                return self._make_from(
                    group_size=len(members),
                    group_rank=members.index(self._rank),
                    global_ranks_in_group=members,
                    backend=dist.Backend(asked.get("backend") or dist.get_backend(parent)),
                    group_name=xxhash.xxh3_128_hexdigest(f"{serial} {everyone} {members}".encode()),
                    backend_options=asked.get("pg_options"),
                    timeout=asked.get("timeout") or PATIENCE,
                    group_desc=asked.get("group_desc"),
                )
        return dist.GroupMember.NON_GROUP_MEMBER

    def _make_from(self, **recipe: Any) -> Any:
        return groups.make(**recipe | {"store": self._tracker.store})

    @_without_greeting()
    def _form(self) -> None:
        # Use a new prefix, or a second init would read the first one's addresses from the store.
        self._generation += 1
        with sockets.collecting(self._store_sockets):
            client = dist.TCPStore(*self._address, is_master=False, timeout=PATIENCE)
        store = self._tracker.store = dist.PrefixStore(f"nb_ddp/{self._generation}", client)
        if self._gpu:
            self._gpu.reset()
        excepthook = sys.excepthook
        world: dict[str, Any] = {"rank": self._rank, "world_size": self._size, "timeout": PATIENCE}
        if self._sees_groups:
            self._init(self._backend, store=store, **world)
        else:
            with sockets.collecting(self._sockets):
                self._init(_BOTH if self._gpu else self._backend, store=store, **world)
            if self._gpu:
                self._gpu.adopt(dist.group.WORLD)
        sys.excepthook = excepthook  # each init_process_group wraps the hook once more
        with sockets.collecting(self._sockets):
            self._neighbours.connect()

    def prove(self, device: torch.device) -> None:
        """Checks the group with an all-reduce whose result only a working group can give."""
        total = torch.full((256,), self._rank + 1, device=device)
        dist.all_reduce(total)
        expected = self._size * (self._size + 1) // 2
        if not bool((total == expected).all()):
            raise RuntimeError(f"a trial all-reduce gave {total.max().item()}, not {expected}")

    def begin_abort(self) -> None:
        """Make every blocked operation fail. gloo has no abort, so its sockets are shut.

        NCCL's abort can block, and the caller must go on answering probes.
        """
        self._aborting.append(in_background(self._shut_sockets))
        if self._gpu:
            self._aborting.append(self._gpu.begin_abort())
        elif runtime.is_started(torch):  # a cell may have made an NCCL group of its own
            backends = filter(None, map(groups.nccl_backend, groups.live().values()))
            self._aborting += [in_background(backend.abort) for backend in backends]

    def _await_abort(self) -> None:
        deadline = time.monotonic() + _ABORT_MAY_TAKE
        if self._gpu and self._aborting:
            self._gpu.graphs.drop()  # a graph may have been in capture when the abort began
        for thread in self._aborting:
            thread.join(max(0, deadline - time.monotonic()))
        self._aborting = [thread for thread in self._aborting if thread.is_alive()]
        if self._aborting:
            raise RuntimeError(
                f"NCCL's abort had not ended after {_ABORT_MAY_TAKE:g} s. It waits for every "
                "kernel on the GPU, and for CUDA graphs that a library made in C++"
            )

    def _shut_sockets(self) -> None:
        sockets.shut(self._sockets)
        wait = self._tracker.current
        if not self._sees_groups or (wait and wait.counter[0] == "new_group"):
            sockets.shut(self._store_sockets)

    @_without_greeting()
    def form_again(self, subgroups: list[str], group_count: int) -> None:
        """Replace the groups, in every variable and wrapper that holds one too."""
        old = groups.live()
        self._await_abort()
        self.begin_abort()
        self._await_abort()
        with _silenced(2):  # nccl2 prints a C++ trace for each communicator that was aborted
            self._destroy()
        self._sockets.clear()
        self._store_sockets.clear()
        self._splits.clear()
        self._tracker.reset()
        self._form()
        if self._gpu:
            self._gpu.graphs.forget_compiled()
            self._gpu.connect(dist.group.WORLD)
        recipes, self._recipes = self._recipes, {}
        for name, recipe in recipes.items():
            if name in subgroups:
                self._make_from(**recipe)
        groups.set_made_so_far(group_count)
        pairs = [(old.pop(name), new) for name, new in groups.live().items() if name in old]
        swap_everywhere(pairs, vars(sys.modules["__main__"]))


def _arguments(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    return dict(inspect.signature(function).bind(*args, **kwargs).arguments)
