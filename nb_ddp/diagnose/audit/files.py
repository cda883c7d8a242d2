"""Did a rank read a file that another had yet to write, with nothing to order the two?"""

import os
from collections import defaultdict

from nb_ddp.diagnose.audit.ledger import Ledger
from nb_ddp.model.notes import Access, Written

_FIX = "Write it on one rank, and call `dist.barrier()` on all ranks before any reads it."


def race(ledger: Ledger) -> str | None:
    writes: dict[str, list[tuple[int, Access]]] = defaultdict(list)
    reads: list[tuple[int, Access]] = []
    for rank, accesses in ledger.of(Access).items():
        for each in accesses:
            (writes[each.path] if each.is_write else reads).append((rank, each))
    for reader, read in reads:
        for writer, write in writes.get(read.path, ()):
            if reader == writer or _are_ordered(reader, read, writer, write):
                continue
            if how := _harm(reader, read, writer, write, ledger):
                return (
                    f"Rank {reader} read {_short(read.path)}{ledger.place(read.frame)} "
                    f"{how[0].format(writer)}{ledger.place(write.frame)}{how[1]}. {_FIX}"
                )
    return None


def _are_ordered(reader: int, read: Access, writer: int, write: Access) -> bool:
    """Whether a collective between the accesses, or a send from the earlier rank, orders them."""
    for counter in read.clock.keys() | write.clock.keys():
        if counter[0] in ("collectives", "monitored_barrier"):
            counts = read.clock.get(counter), write.clock.get(counter)
            if counts[0] != counts[1] and (None not in counts or counter[0] != "collectives"):
                return True
    return _has_heard(read, reader, write, writer) or _has_heard(write, writer, read, reader)


def _has_heard(later: Access, receiver: int, earlier: Access, sender: int) -> bool:
    return any(
        count > earlier.clock.get(("send", *counter[1:3], receiver), 0)
        for counter, count in later.clock.items()
        if counter[0] == "recv any" or (counter[0] == "recv" and counter[3] == sender)
    )


def _harm(
    reader: int, read: Access, writer: int, write: Access, ledger: Ledger
) -> tuple[str, str] | None:
    """Says what went wrong, if anything. Polling for the file and then reading it all is fine."""
    failure = ledger.failures.get(reader)
    has_failed = failure is not None and read.frame[:2] in [each[:2] for each in failure.stack]
    if read.version == write.version:
        if read.version is None:
            return ("before rank {} wrote it", "") if has_failed else None
        return "before rank {} wrote it", ", so it got the older file"
    ends = {each.serial: each.version for each in ledger.of(Written).get(writer, ())}
    after = ends.get(write.serial)
    is_same_host = reader // ledger.ranks_per_host == writer // ledger.ranks_per_host
    if read.version is None or after is None or read.version[0] != after[0]:
        return None
    is_during = read.version[2] <= after[2] and read.version[2] >= (write.version or (0, 0, 0))[2]
    is_short = read.version[1] < after[1] and is_during
    if is_short or (has_failed and is_same_host):
        return "while rank {} was writing it", ""
    return None


def _short(path: str) -> str:
    return path.removeprefix(os.getcwd() + os.sep)
