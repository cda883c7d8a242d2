"""Warns when the notebook's own `rank`, `local_rank`, `world_size` or `device` hides a rank's."""

from collections.abc import Iterator
from typing import Any

from nb_ddp.compat.accelerators.runtime import names_a_gpu
from nb_ddp.model.layout import Layout

_WAYS = {"world_size": "use `dist.get_world_size()`", "device": "`del device` in the kernel"}


def notices(read: set[str], namespace: dict[str, Any], layout: Layout) -> Iterator[str]:
    numbers = range(layout.size)
    own: dict[str, Any] = {"rank": numbers, "world_size": [layout.size]}
    own["local_rank"] = range(layout.local_size)
    own["device"] = [layout.device(rank) for rank in numbers]
    for name in sorted(own.keys() & read & namespace.keys()):
        value = namespace[name]
        is_replaced = name == "device" and names_a_gpu(value)
        if not is_replaced and {str(value)} != set(map(str, own[name])):
            yield (
                f"`{name}` here is the notebook's own ({repr(value)[:40]}), not the rank's. "
                f"For the rank's, {_WAYS.get(name, 'use `dist.get_rank()`')}."
            )
