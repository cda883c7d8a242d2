"""`torch.save` writes once, and the other ranks go on when the file is there."""

import os
import time
from collections import Counter
from typing import Any

import torch.distributed as dist

# A condition on a training loss, which is each rank's own, may keep rank 0 from saving.
_BEGINS_WITHIN = 2.0


class Saving:
    def __init__(self, cell_id: int, store: Any) -> None:
        self._store = store
        self._prefix = f"nb_ddp/saves/{cell_id}"
        self._counts: Counter[tuple[int, str]] = Counter()
        self._rank, self._local_rank = dist.get_rank(), int(os.environ["LOCAL_RANK"])

    def save(self, save: Any, moment: int, obj: Any, f: Any, *args: Any, **kwargs: Any) -> None:
        """`moment` is the same on all ranks. Each host's first rank writes."""
        if not isinstance(f, str | os.PathLike):
            save(obj, f, *args, **kwargs)
            return
        path, store = os.fspath(f), self._store
        self._counts[moment, path] += 1
        writer = self._rank - self._local_rank
        key = f"{self._prefix}/{writer}/{moment}/{self._counts[moment, path]}/{path}"
        if self._local_rank:
            due = time.monotonic() + _BEGINS_WITHIN
            while (stage := store.add(key, 0)) == 1 or (not stage and time.monotonic() < due):
                time.sleep(0.005)
            return
        store.add(key, 1)
        draft = f"{path}.rank{writer}" if writer else path  # hosts may share the folder
        try:
            save(obj, draft, *args, **kwargs)
            if writer:
                os.replace(draft, path)
        finally:
            store.add(key, 1)
