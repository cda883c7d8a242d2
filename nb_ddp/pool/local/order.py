"""What the fork server is asked to start."""

import os
import pickle
import sys
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from nb_ddp.base import system


class Order(NamedTuple):
    folder: Path
    environment: dict[str, str]
    address: str
    port: int
    size: int
    torchrun_flags: list[str]
    rank_arguments: list[str]

    def as_file(self) -> int:
        """Writes the order to an anonymous file, since the environment may hold secrets."""
        with open(descriptor := system.anonymous_file(), "wb", closefd=False) as file:
            pickle.dump(self, file)
        return descriptor

    @staticmethod
    def load(descriptor: int) -> "Order":
        found: Order = pickle.loads(os.pread(descriptor, os.fstat(descriptor).st_size, 0))
        return found


class Files(NamedTuple):
    """The descriptors that come with an order."""

    lifeline: int
    """A socket to the kernel. Any data on it ends the pool, and it closes when the reaper exits."""
    reports: int
    """A pipe that gets a line `pid status` when a rank ends, and `agent status` for the agent."""
    log: int
    store: int | None = None
    """The listening socket of the ranks' store. Only the first host has one."""


def fork(run: Callable[[], object]) -> int:
    """Calls `run` in a child that never returns, so none of the parent's clean-up runs there."""
    if pid := os.fork():
        return pid
    status = 1
    try:
        run()
        status = 0
    except BaseException:
        traceback.print_exc()
    finally:
        sys.stderr.flush()
        os._exit(status)


def take_environment(variables: dict[str, str]) -> None:
    os.environ.clear()
    os.environ.update(variables)
