"""A rank's part of `nb_ddp.map`."""

import reprlib
import sys
import time
from collections.abc import Callable
from typing import Any

from nb_ddp.base.sources import is_users_file
from nb_ddp.compat import generators, random_streams
from nb_ddp.features.map import items
from nb_ddp.features.map.work_queue import Request
from nb_ddp.rank.notebook import link

# A rank takes quick items several at a time. Any not done in this time go back to the queue.
_ITEMS_MAY_TAKE = 0.03
_MOST_AT_ONCE = 4096


def work(function: Callable[[Any], Any], shared: list[Any], given: list[Any]) -> None:
    kernel, streams = link.current(), random_streams.read()
    assert kernel
    seeds = kernel.request("map", None)
    seeded = list(zip(given, seeds[1:], strict=False))
    seeded += [(each, hash((seeds[0], n))) for n, each in enumerate(_in_own_modules(seeded))]
    put_back = [generators.saved(each) for each, _ in seeded]
    packer = items.Packer(shared, may_share_more=False)
    done: dict[int, bytes] = {}
    count = 1
    try:
        while taken := kernel.request("map", Request(done, count)):
            done, due = {}, time.monotonic() + _ITEMS_MAY_TAKE
            for index, data in taken.items():
                kernel.log_for_item(index)
                random_streams.seed(seeds[0] + index)  # the same seed on any rank
                for generator, seed in seeded:
                    generators.seed(generator, seed + index)
                done[index] = _call(function, index, items.unpack(data, shared), packer)
                if time.monotonic() > due:
                    count = max(1, len(done) // 2)
                    break
            else:
                count = min(2 * len(done), _MOST_AT_ONCE)
    except BaseException as error:
        kernel.tell("map", Request(done, 0, has_named_item=hasattr(error, "nb_ddp_item")))
        raise
    finally:
        kernel.log_for_item(None)
        random_streams.write(streams)
        for each in put_back:
            each()


def _in_own_modules(known: list[tuple[Any, int]]) -> list[Any]:
    """Returns the random generators in the user's own modules, which the kernel does not send."""
    scopes = (getattr(module, "__dict__", {}) for _, module in sorted(sys.modules.copy().items()))
    own = (it for it in scopes if it.get("__file__") and is_users_file(it["__file__"]))
    found = generators.among(it for scope in own for it in scope.values())
    return [each for each in found if not any(each is it for it, _ in known)]


def _call(function: Callable[[Any], Any], index: int, item: Any, packer: items.Packer) -> bytes:
    where = "That was"
    try:
        result = function(item)
        where = "The result cannot come back. That was"
        return packer.pack(result)
    except Exception as error:
        error.add_note(f"{where} in items[{index}]: {reprlib.repr(item)}")
        vars(error)["nb_ddp_item"] = index
        raise
