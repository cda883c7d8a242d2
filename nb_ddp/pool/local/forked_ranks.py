"""Makes torchrun use forks of its agent as workers, instead of starting new interpreters."""

import functools
import os
import pickle
import runpy
import sys
import time
from pathlib import Path
from typing import Any

import threadpoolctl

from nb_ddp.base import workspace
from nb_ddp.compat import patches
from nb_ddp.compat.environment import LATE_THREADS
from nb_ddp.pool.local.order import fork, take_environment

_TIME_TO_NOTICE = 0.1


class _Worker:
    """The part of `Popen` that torchrun uses. It never polls, as its monitor interval is a year."""

    def __init__(self, folder: Path, to_close: list[int]) -> None:
        self._folder = folder
        reading, self._pipe = os.pipe()
        to_close.append(self._pipe)
        self.pid = fork(functools.partial(_become_rank, reading, to_close))
        os.close(reading)

    def start(self, command: tuple[str, ...], environment: dict[str, str]) -> "_Worker":
        with open(self._pipe, "wb") as pipe:
            pickle.dump((command, environment), pipe)
        return self

    def poll(self) -> None:
        return None

    def wait(self, timeout: float = 0) -> None:
        """torchrun has passed on a SIGTERM, and kills the rank when this returns."""
        end = time.monotonic() + timeout
        time.sleep(_TIME_TO_NOTICE)
        while workspace.is_saving(self._folder) and time.monotonic() < end:
            time.sleep(_TIME_TO_NOTICE)


def prepare(folder: Path, count: int, agents_files: list[int]) -> None:
    """Forks the ranks, which then wait for their command and environment from torchrun."""
    if patches.WORKER_START.is_whole():
        to_close = list(agents_files)
        waiting = [_Worker(folder, to_close) for _ in range(count)]
        patches.WORKER_START.wrap(lambda _, __, *launch: waiting.pop(0).start(*launch))


def _become_rank(orders: int, to_close: list[int]) -> None:
    for descriptor in to_close:
        os.close(descriptor)
    with open(orders, "rb") as pipe:
        if not (order := pipe.read()):
            return
    command, environment = pickle.loads(order)
    os.setsid()
    take_environment(environment)
    _start_anew()
    sys.argv = list(command[command.index("-m") + 1 :])
    runpy.run_module(sys.argv[0], run_name="__main__")


def _start_anew() -> None:
    """Seeds the generators and sets the thread counts, as importing the libraries afresh would."""
    torch: Any = sys.modules["torch"]
    torch.default_generator.seed()
    if generator := sys.modules.get("numpy.random"):
        generator.seed()
    if (threads := int(os.environ.pop(LATE_THREADS, 1))) > 1:
        threadpoolctl.threadpool_limits(threads)
        torch.set_num_threads(threads)
