"""The rank's process groups: formed once, abortable from another thread, and formed again."""

import contextlib
import inspect
import os
import socket
import stat
import sys
import threading
import warnings
from collections.abc import Iterator
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d

from nb_ddp import system
from nb_ddp.rank import internals
from nb_ddp.rank.ledger import Ledger
from nb_ddp.rank.patching import around
from nb_ddp.state import references

# Slow work is never killed. The store counts milliseconds in 32 bits, which is 24 days.
PATIENCE = timedelta(days=20)
# gloo's event loop wakes every 10 ms, which is most of an idle pool's work. Closing a connection
# waits for one such turn, so much more than this would slow a recovery down.
_GLOO_LATENESS = 0.01


@contextlib.contextmanager
def _without_greeting() -> Iterator[None]:
    """The gloo of older torch prints a line on every rank whenever a group connects.

    Never use this inside a cell: an interrupt could leave the output shut.
    """
    if torch.__version__ >= "2.13":
        yield
        return
    with open(os.dup(1), "wb") as output, open(os.devnull, "wb") as nowhere:
        try:
            os.dup2(nowhere.fileno(), 1)
            yield
        finally:
            os.dup2(output.fileno(), 1)


class Groups:
    def __init__(self, backend: str, ledger: Ledger) -> None:
        self._backend = backend
        self._ledger = ledger
        self._rank, self._size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
        self._address = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
        self._init, self._destroy = dist.init_process_group, dist.destroy_process_group
        self._generation = 0
        self._aborting: threading.Thread | None = None
        self._sockets: dict[int, int] = {}
        self._store_sockets: dict[int, int] = {}
        self._recipes: dict[str, tuple[int, tuple[Any, ...], dict[str, Any]]] = {}
        internals.set_default_timeout(PATIENCE)
        warnings.filterwarnings("ignore", r"barrier\(\): using the device under current context")
        warnings.filterwarnings("ignore", r"No device id is provided via `init_process_group`")
        self._patch()
        self._form()

    def _patch(self) -> None:
        # A pasted script sets up and tears down the group that the pool keeps.
        @around(c10d, "init_process_group", dist)
        def keep_group(init: Any, *args: Any, **kwargs: Any) -> None:
            asked = inspect.signature(init).bind(*args, **kwargs).arguments.get("world_size")
            if asked not in (None, -1, self._size):
                raise ValueError(
                    f"init_process_group asks for a world size of {asked}, "
                    f"but the pool has {self._size} ranks"
                )

        @around(c10d, "destroy_process_group", dist)
        def destroy_subgroup(destroy: Any, group: Any = None) -> None:
            if group is not None and group is not dist.group.WORLD:
                destroy(group)

        @around(c10d, "_new_group_with_tag")
        def remember_recipe(make: Any, *args: Any, **kwargs: Any) -> Any:
            count = internals.world.group_count
            group = make(*args, **kwargs)
            if isinstance(group, dist.ProcessGroup):
                self._recipes[group.group_name] = (count, args, kwargs)
            return group

        @around(c10d, "_new_process_group_helper")
        def connect(make: Any, *args: Any, **kwargs: Any) -> Any:
            members, name = tuple(args[2]) or tuple(range(self._size)), args[5]
            is_member = self._rank in members
            wait = self._ledger.meeting("new_group", name, members) if is_member else None
            is_gloo = args[3] == "gloo"
            timers = system.late_timers(_GLOO_LATENESS) if is_gloo else contextlib.nullcontext()
            with _collecting_sockets(self._sockets), timers:
                return self._ledger.during(wait, make, *args, **kwargs)

    @_without_greeting()
    def _form(self) -> None:
        # A second init on the same keys would read the first one's addresses.
        self._generation += 1
        with _collecting_sockets(self._store_sockets):
            client = dist.TCPStore(*self._address, is_master=False, timeout=PATIENCE)
        store = dist.PrefixStore(f"nb_ddp/{self._generation}", client)
        excepthook = sys.excepthook
        self._init(
            self._backend, store=store, rank=self._rank, world_size=self._size, timeout=PATIENCE
        )
        sys.excepthook = excepthook  # each init wraps it once more

    def prove(self, device: torch.device) -> None:
        """An all-reduce whose result only a working group can give."""
        total = torch.full((256,), self._rank + 1, device=device)
        dist.all_reduce(total)
        expected = self._size * (self._size + 1) // 2
        if not bool((total == expected).all()):
            raise RuntimeError(f"a trial all-reduce gave {total.max().item()}, not {expected}")

    def begin_abort(self) -> None:
        """NCCL's abort can block, and the caller must go on answering probes."""
        self._aborting = threading.Thread(target=self._abort, name="nb_ddp abort", daemon=True)
        self._aborting.start()

    def _abort(self) -> None:
        """Make every blocked operation fail. gloo has no abort, so its sockets are shut."""
        _shut(self._sockets)
        if self._ledger.current is not None:
            _shut(self._store_sockets)
        if torch.cuda.is_initialized():
            internals.abort_nccl()

    @_without_greeting()
    def form_again(self, subgroups: list[str], group_count: int) -> None:
        """Replace the groups, in every variable and wrapper that holds one too."""
        old = internals.live_groups()
        if self._aborting:
            self._aborting.join()
        self._abort()
        self._destroy()
        self._sockets.clear()
        self._store_sockets.clear()
        self._ledger.reset()
        self._form()
        recipes, self._recipes = self._recipes, {}
        for name, (count, args, kwargs) in recipes.items():
            if name in subgroups:
                internals.world.group_count = count
                c10d._new_group_with_tag(*args, **kwargs)
        internals.world.group_count = group_count
        pairs = [
            (old.pop(name), new) for name, new in internals.live_groups().items() if name in old
        ]
        references.swap(pairs, vars(sys.modules["__main__"]))
        references.swap_in_all_defaults(pairs)


def _open_sockets() -> dict[int, int]:
    """Descriptors with their inodes, which tell a socket from a later one of the same number."""
    found = {}
    for descriptor in map(int, os.listdir("/dev/fd")):
        with contextlib.suppress(OSError):
            status = os.fstat(descriptor)
            if stat.S_ISSOCK(status.st_mode):
                found[descriptor] = status.st_ino
    return found


@contextlib.contextmanager
def _collecting_sockets(into: dict[int, int]) -> Iterator[None]:
    before = _open_sockets().items()
    try:
        yield
    finally:
        into.update(_open_sockets().items() - before)


def _shut(sockets: dict[int, int]) -> None:
    for descriptor, _ in sockets.copy().items() & _open_sockets().items():
        with contextlib.suppress(OSError), socket.socket(fileno=os.dup(descriptor)) as connection:
            connection.getpeername()  # a listening socket has none, and must stay as it is
            connection.shutdown(socket.SHUT_RDWR)
