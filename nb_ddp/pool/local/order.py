"""What the fork server is asked to start."""

import os
import pickle
import sys
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple


class Order(NamedTuple):
    folder: Path
    environment: dict[str, str]
    address: str
    port: int
    size: int
    torchrun_flags: list[str]
    rank_arguments: list[str]

    def save(self) -> None:
        (self.folder / "order").write_bytes(pickle.dumps(self))

    @staticmethod
    def load(folder: Path) -> "Order":
        found: Order = pickle.loads((folder / "order").read_bytes())
        return found


class Files(NamedTuple):
    """The descriptors that come with an order."""

    lifeline: int
    """Anything that arrives on it ends the pool. It closes when the reaper has gone."""
    reports: int
    """Gets `pid status` as each rank ends, and `agent status`."""
    log: int
    store: int | None = None
    """A listening socket, on the first host."""


def fork(run: Callable[[], object]) -> int:
    """The child never returns, so none of its parent's clean-up can run there."""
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
