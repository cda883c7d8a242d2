"""Makes a rank look like a lone process with one device, and gives all ranks the same surprises.

The clock, and the seed of a generator that has none, would otherwise make the ranks take different
branches.
"""

import contextlib
import ctypes
import datetime
import gc
import os
import random
import re
import sys
import time
import types
from collections import Counter
from collections.abc import Iterator
from typing import Any

import torch
from torch.utils.data import get_worker_info

from nb_ddp.base.sources import OWN_FOLDER, is_users_file
from nb_ddp.compat import patches
from nb_ddp.features.auto import stand_ins
from nb_ddp.features.auto.ranks import ranks
from nb_ddp.rank import launcher_variables, stacks

_ALONE = {"rank": 0, "local_rank": 0, "world_size": 1}
_KEEP_TIMES = re.compile(r"/transformers/trainer(_utils)?\.py|/trl/")
"""They put times into their logs, and read the clock at the same places on every rank."""
_KNOW_BETTER = (
    OWN_FOLDER,
    *(os.path.dirname(it.__file__ or "") for it in (torch.distributed, torch.cuda)),
)


def hide_the_rank(patched: stand_ins.StandIns, namespace: dict[str, Any]) -> None:
    real = {
        "rank": ranks.rank,
        "local_rank": int(os.environ["LOCAL_RANK"]),
        "world_size": ranks.count,
    }
    own = [
        name
        for name, it in real.items()
        if type(namespace.get(name)) is int and namespace[name] == it
    ]
    for name in set(own).intersection(*ranks.share(own)):
        namespace[name] = _ALONE[name]
        patched.callback(_put_back, namespace, name, real[name])


def hide_from_libraries(patched: stand_ins.StandIns) -> None:
    patched.enter_context(launcher_variables.hidden())
    patched.replace(patches.HAS_GROUP, _is_initialized)
    patched.replace(patches.GPU_COUNT, _count_gpus)


def _put_back(namespace: dict[str, Any], name: str, value: int) -> None:
    if namespace.get(name) is _ALONE[name]:
        namespace[name] = value


def _is_initialized(ask: Any) -> bool:
    return stand_ins.caller().f_code.co_filename.startswith(_KNOW_BETTER) and ask()


def _count_gpus(count: Any) -> int:
    file = stand_ins.caller().f_code.co_filename
    is_exempt = file.startswith((OWN_FOLDER, os.path.dirname(torch.__file__) + os.sep))
    return int(count() if is_exempt else min(count(), 1))


def follow_rank_0(patched: stand_ins.StandIns) -> None:
    clocks = (patches.CLOCK, patches.DEFAULT_TIMER)
    for each in *clocks, patches.URANDOM, patches.UUID, patches.FREE_MEMORY:
        patched.replace(each, _as_on_rank_0)
    patched.enter_context(_dates_of_rank_0())
    secret, counts = ranks.first_ranks(os.urandom(16).hex()), Counter[Any]()

    def entropy(bits: int) -> int | None:
        """Counted by the user's line, so that a library's use on one rank shifts no other."""
        worker = get_worker_info()
        is_shared = not ranks.is_apart and (worker or ranks.is_cells_thread())
        for frame in stacks.outward(sys._getframe()) if is_shared else ():
            file = frame.f_code.co_filename
            if file.startswith("<frozen importlib") or file.endswith("/tempfile.py"):
                break
            if is_users_file(file):
                counts[place := (worker and worker.seed, frame.f_code.co_name, frame.f_lineno)] += 1
                return random.Random(f"{secret} {place} {counts[place]}").getrandbits(bits)
        return None

    def seed_python(seed: Any, a: Any = None, *args: Any, **kwargs: Any) -> None:
        seed(entropy(128) if a is None else a, *args, **kwargs)

    def seed_generator(seed: Any, generator: Any, *args: Any, **kwargs: Any) -> None:
        seed_python(types.MethodType(seed, generator), *args, **kwargs)

    def seed_torch(seed: Any) -> int:
        return int(torch.manual_seed(found).initial_seed() if (found := entropy(63)) else seed())

    patched.replace(patches.NUMPY_ENTROPY, lambda draw, bits: entropy(bits) or draw(bits))
    patched.replace(patches.PYTHON_SEED, seed_python)
    patched.replace(patches.GENERATOR_SEED, seed_generator)
    patched.replace(patches.TORCH_ENTROPY, seed_torch)


def _as_on_rank_0(read: Any, *args: Any, **kwargs: Any) -> Any:
    file = stand_ins.caller().f_code.co_filename
    is_followed = (is_users_file(file) or _KEEP_TIMES.search(file)) and ranks.are_in_step()
    own = read(*args, **kwargs)
    return ranks.first_ranks(own) if is_followed else own


@contextlib.contextmanager
def _dates_of_rank_0() -> Iterator[None]:
    """`datetime` reads the clock in C, and its attributes can be set only in its own dict."""
    (table,) = gc.get_referents(vars(datetime.datetime))
    plain = table["now"]

    def now(cls: Any, tz: Any = None) -> Any:
        is_followed = is_users_file(sys._getframe(1).f_code.co_filename) and ranks.are_in_step()
        return (
            cls.fromtimestamp(ranks.first_ranks(time.time()), tz) if is_followed else plain(cls, tz)
        )

    def put(method: Any) -> None:
        table["now"] = method
        ctypes.pythonapi.PyType_Modified(ctypes.py_object(datetime.datetime))

    try:
        put(classmethod(now))
        yield
    finally:
        put(plain)
