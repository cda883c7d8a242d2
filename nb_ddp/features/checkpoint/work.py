"""Checkpoints of a map, whose results are with the process that supervises it."""

import time
from typing import Any

from nb_ddp.features.checkpoint.store import Folder, Json
from nb_ddp.model.parts import RunPart

_NAME = "save-work"


class Work:
    def __init__(self, folder: Folder, holder: RunPart) -> None:
        self._folder, self._holder = folder, holder
        self._blobs: list[str] = []
        """The first has the plan, and each other one the results that a checkpoint has added."""
        self._saved: set[int] = set()

    def resume(self, source: Folder) -> None:
        manifest, results = source.read(f"{_NAME}.0"), dict[int, Any]()
        plan, *parts = map(source.get_object, manifest["blobs"])
        for each in parts:
            results |= each
        self._holder.take_work(plan, results)
        if source.path == self._folder.path:
            self._blobs, self._saved = manifest["blobs"], set(results)

    def save(self, about: Json) -> None:
        plan, results = self._holder.finished_work()
        if not (new := {index: results[index] for index in results.keys() - self._saved}):
            return
        self._folder.make()
        blobs = [*(self._blobs or [self._folder.put_object(plan)]), self._folder.put_object(new)]
        self._folder.flush_blobs()
        self._folder.write(f"{_NAME}.0", {"blobs": blobs})
        self._blobs, self._saved = blobs, {*self._saved, *new}
        latest = {"name": _NAME, "step": len(self._saved), "time": time.time(), "ranks": [0]}
        self._folder.write("latest", about | latest | {"is_a_map": True})
