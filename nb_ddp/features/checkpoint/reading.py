"""One checkpoint, as one rank reads it."""

import functools
from collections.abc import Callable, Iterable
from typing import Any

from nb_ddp.errors import StateError
from nb_ddp.features.checkpoint.capture import Record, Reference
from nb_ddp.features.checkpoint.memory import Content
from nb_ddp.features.checkpoint.store import Folder, Json


class Checkpoint:
    def __init__(
        self,
        folder: Folder,
        name: str,
        rank: int,
        aside: Callable[[Callable[[], Any]], Any] = lambda work: work(),
    ) -> None:
        """`aside` runs whatever opens a file."""
        self.folder, self.name, self._aside = folder, name, aside
        self.manifest: Json = aside(lambda: folder.read(f"{name}.{rank}"))
        stored = aside(lambda: folder.get_object(self.manifest["state"]))
        self.state: dict[str, Any] = stored
        self._tables: dict[str, list[Any]] = {}
        self.given: dict[str, Content] = {}
        """By digest: what the checkpoint has left out, and the earlier cells have provided."""
        self.of_rank = functools.cache(lambda other: Checkpoint(folder, name, other, aside))

    @property
    def ranks(self) -> list[int]:
        return list(self.manifest["ranks"])

    def record(self, reference: Reference) -> Record:
        name, place = reference
        if name not in self._tables:
            digest = self.state["tables"][name]
            self._tables[name] = self._aside(lambda: self.folder.get_object(digest))
        return Record(*self._tables[name][place])

    def chunks(self, record: Record) -> Iterable[Any]:
        if type(record.content) is bytes:
            return [record.content]
        digest = record.content[0]
        if digest in self.given:
            return self.given[digest].chunks()
        if variable := self.manifest["left_out"].get(digest):
            raise StateError(f"the data in `{variable}` is not what it was at the checkpoint.")
        chunks = self.folder.chunks(digest)
        return iter(lambda: self._aside(lambda: next(chunks, None)), None)


def size_of(record: Record) -> int:
    return len(record.content) if type(record.content) is bytes else int(record.content[1])
