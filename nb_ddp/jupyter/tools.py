"""Looking into the ranks afterwards: `%ddp logs` and `%ddp debug`."""

import os

from nb_ddp.base import text
from nb_ddp.model import names
from nb_ddp.model.cells import Cell
from nb_ddp.model.options import BadOption, Options
from nb_ddp.model.protocol import POST_MORTEM
from nb_ddp.output.logs import Log
from nb_ddp.output.terminal import Terminal
from nb_ddp.session.session import Session
from nb_ddp.views import rows

_SHOWN = 400_000
_NO_TIMEOUT = 1e9


def logs(session: Session, words: list[str]) -> None:
    target = None
    if "--save" in words:
        if words[-2:-1] != ["--save"]:
            raise BadOption(
                "--save takes a file and comes last, as in `%ddp logs 1 --save out.log`."
            )
        *words, _, target = words
    outputs = session.last_run.outputs if session.last_run else []
    found = {output.rank: output.log for output in outputs if output.log}
    if not found:
        raise BadOption("there are no logs yet. Run a %%ddp cell first.")
    if (rank := _rank(words, len(found))) is not None:
        found = {rank: found[rank]}
    if target is not None:
        _save(found, os.path.expanduser(target))
        return
    for rank, log in found.items():
        print(_ending(rank, log, _SHOWN // len(found)))


def _ending(rank: int, log: Log, budget: int) -> str:
    start, terminal = max(0, log.size - budget), Terminal(kept=budget)
    for data in log.read(start):
        terminal.write(data)
    every = terminal.lines()
    lines = rows.fitting(every[::-1], budget, str)[::-1]
    heading = [f"--- rank {rank}: {text.size(log.size)}"]
    heading += [f" in {log.path}"] if log.path.exists() else []
    if start or len(lines) < len(every):
        heading.append(f". This is its end: `%ddp logs {rank} --save FILE` writes all of it")
    return "\n".join(["".join(heading) + _losses(log), *(line.text for line in lines)])


def _losses(log: Log) -> str:
    words = ". Older cells' text made room for newer" * log.has_restarted
    if log.lost:
        words += f". The last {text.size(log.lost)} did not fit (the cap is {text.size(log.cap)})"
    return words


def _save(found: dict[int, Log], path: str) -> None:
    try:
        with open(path, "wb") as file:
            for rank, log in found.items():
                if len(found) > 1:
                    file.write(f"--- rank {rank}\n".encode())
                file.writelines(log.read())
    except OSError as error:
        raise BadOption(f"cannot write {path}: {error.strerror}.") from None
    for rank, log in found.items():
        print(f"Wrote rank {rank}'s {text.size(log.size)} to {path}{_losses(log)}.")


def debug(session: Session, words: list[str]) -> None:
    failed = session.last_run
    if failed is None or not failed.has_failed or not failed.outputs:
        raise BadOption("the last %%ddp cell did not fail, so there is nothing to debug.")
    rank = _rank(words, len(failed.ranks))
    if rank is None:
        rank = failed.selected[0] if failed.culprit is None else failed.culprit
    pool = session.pool
    if pool is None or pool.damage or pool.statuses is not failed.ranks:
        raise BadOption("the ranks that failed are gone. `%ddp logs` has what they printed.")
    source = f"{names.HELPER}.post_mortem()"
    cell = Cell(compile(source, POST_MORTEM, "exec"), source, POST_MORTEM)
    try:
        session.execute(cell, Options(ranks=(rank,), timeout=_NO_TIMEOUT, plain=True))
    finally:
        session.last_run = failed


def _rank(words: list[str], size: int) -> int | None:
    if words and (len(words) > 1 or words[0] not in map(str, range(size))):
        raise BadOption(f"expected one of {text.ranks(range(size))}, not {' '.join(words)!r}.")
    return int(words[0]) if words else None
