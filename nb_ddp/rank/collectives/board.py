"""Keeps each rank's latest collective in a file.

The file outlives the rank, and the other ranks on its host can read it.
"""

import contextlib
import os
import pickle
from pathlib import Path

from nb_ddp.base import workspace
from nb_ddp.model.traffic import CollectiveMismatch, Operation

_LONGEST = 4096


class Board:
    def __init__(self, folder: Path, rank: int) -> None:
        first = rank - int(os.environ["LOCAL_RANK"])
        neighbours = range(first, first + int(os.environ["LOCAL_WORLD_SIZE"]))
        self._others = {
            each: os.open(workspace.last_collective_file(folder, each), os.O_RDWR | os.O_CREAT)
            for each in neighbours
        }
        self._own = self._others.pop(rank)

    def clear(self) -> None:
        os.ftruncate(self._own, 0)

    def post(self, operation: Operation) -> None:
        os.pwrite(self._own, pickle.dumps(operation), 0)

    def require_agreement(self, operation: Operation, members: tuple[int, ...]) -> None:
        """Raises if a peer's call does not match this one, since gloo would abort the process.

        Each rank posts its call before it reads the others', so the later one sees the mismatch.
        """
        for rank in self._others.keys() & members:
            if self._clashes(rank, operation) and self._clashes(rank, operation):
                raise CollectiveMismatch.between(rank, operation)

    def _clashes(self, rank: int, operation: Operation) -> bool:
        """A read during a write may give nonsense, so the caller requires two clashes in a row."""
        with contextlib.suppress(Exception):
            theirs: Operation = pickle.loads(os.pread(self._others[rank], _LONGEST, 0))
            return theirs[:2] == operation[:2] and theirs.form != operation.form
        return False
